# BTI guards the same code as under the stock loader, also where a filter forbids making memory
# executable. The loader's call for it must not let the program's resolver run while it is prepared.
EXPECT=hit

build() {
    # One unmarked start file would leave the whole object unguarded.
    flags='-mbranch-protection=standard -nostartfiles -mno-outline-atomics'
    cc $flags -shared -fPIC -o libguarded.so lib.c
    cc $flags -o prog main.c -L. -lguarded -Wl,-z,now,-rpath,'$ORIGIN'
    readelf -n prog libguarded.so | grep -c 'feature: BTI' | grep -qx 2
    cc -o deny-exec deny-exec.c
}

prepare() {
    rm -f resolved
    forelink prepare "$@" ./prog && ! [ -e resolved ]
}

run() {
    # The runtime is more code in the loader's copy.
    $LAUNCH ./prog | uniq && rmdir resolved
    ./deny-exec $LAUNCH ./prog | uniq && rmdir resolved
}
