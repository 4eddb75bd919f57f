# An auxiliary filter's definitions come first once it is installed.
EXPECT=stale

build() {
    cc -shared -fPIC -DVARIANT='"fallback"' -Wl,-f,libtuned.so,-rpath,'$ORIGIN' -o libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"tuned"' -o tuned $COMMON/lib.c
    cc -o prog $COMMON/main.c -L. -lvariant -Wl,-rpath,'$ORIGIN'
}

change() { mv tuned libtuned.so; }
