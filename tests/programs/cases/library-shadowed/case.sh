# A library that appears earlier on the search path, in a directory that did not exist, wins over the cached one.
EXPECT=stale

build() {
    mkdir late
    cc -shared -fPIC -DVARIANT='"late"' -o late/libvariant.so lib.c
    cc -shared -fPIC -DVARIANT='"early"' -o shadow lib.c
    cc -o prog main.c -Llate -lvariant -Wl,-rpath,'$ORIGIN/early/lib:$ORIGIN/late'
    mkdir early
}

change() {
    mkdir early/lib
    mv shadow early/lib/libvariant.so
}
