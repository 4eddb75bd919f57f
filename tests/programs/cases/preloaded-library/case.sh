# A start that was prepared with LD_PRELOAD or LD_BIND_NOW hits, beside the one without.
EXPECT=hit

build() {
    cc -shared -fPIC -DVARIANT='"linked"' -o libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"preloaded"' -o preload.so $COMMON/lib.c
    cc -o prog $COMMON/main.c -L. -lvariant -Wl,-rpath,'$ORIGIN'
}

each_way() {
    for variable in "LD_PRELOAD=$PWD/preload.so" LD_PRELOAD= LD_BIND_NOW=1 OTHER=1; do
        env "$variable" "$@" ./prog
    done
}

prepare() { each_way forelink prepare "$@"; }

run() { each_way $LAUNCH; }
