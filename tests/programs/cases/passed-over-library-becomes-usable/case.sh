# A 32-bit library that the loader passed over is overwritten with one that it takes.
EXPECT=stale

build() {
    mkdir early late
    case $(cc -dumpmachine) in aarch64-*) narrow='-mabi=ilp32 -nostdlib' ;; *) narrow=-m32 ;; esac
    cc $narrow -shared -fPIC -DVARIANT='"32-bit"' -o early/libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"late"' -o late/libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"early"' -o usable $COMMON/lib.c
    cc -o prog $COMMON/main.c -Llate -lvariant -Wl,-rpath,'$ORIGIN/early:$ORIGIN/late'
}

change() { cat usable >early/libvariant.so; }
