# A build for this processor that is installed under glibc-hwcaps wins over the cached baseline one.
EXPECT=stale

build() {
    mkdir -p glibc-hwcaps/x86-64-v2
    cc -shared -fPIC -DVARIANT='"baseline"' -o libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"v2"' -o tuned $COMMON/lib.c
    cc -o prog $COMMON/main.c -L. -lvariant -Wl,-rpath,'$ORIGIN'
}

change() { mv tuned glibc-hwcaps/x86-64-v2/libvariant.so; }
