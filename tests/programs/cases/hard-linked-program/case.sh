# One inode in two directories finds the library beside the name that it was started by.
EXPECT=any

build() {
    mkdir other
    cc -shared -fPIC -DVARIANT='"here"' -o libvariant.so $COMMON/lib.c
    cc -shared -fPIC -DVARIANT='"other"' -o other/libvariant.so $COMMON/lib.c
    cc -o prog $COMMON/main.c -L. -lvariant -Wl,-rpath,'$ORIGIN'
    ln prog other/prog
}

run() {
    for name in ./prog other/prog ./prog; do $LAUNCH $name; done
}
