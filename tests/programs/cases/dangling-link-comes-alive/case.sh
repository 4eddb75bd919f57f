# A link that led nowhere, early on the search path, gets a target outside that path.
EXPECT=stale

build() {
    mkdir early late
    ln -s ../store/libvariant.so early/libvariant.so
    cc -shared -fPIC -DVARIANT='"late"' -o late/libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"store"' -o stored $COMMON/lib.c
    cc -o prog $COMMON/main.c -Llate -lvariant -Wl,-rpath,'$ORIGIN/early:$ORIGIN/late'
}

change() {
    mkdir store
    mv stored store/libvariant.so
}
