# A library's ifunc resolver that looks at the outside world decides again at every start.
EXPECT=hit

build() {
    cc -shared -fPIC -o libpick.so lib.c
    cc -o prog main.c -L. -lpick -Wl,-z,now,-rpath,'$ORIGIN'
}

run() {
    $LAUNCH ./prog
    touch use-fast
    $LAUNCH ./prog
    rm use-fast
    $LAUNCH ./prog
}
