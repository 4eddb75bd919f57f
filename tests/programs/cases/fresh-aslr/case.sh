# The program, its libraries, the loader, the vDSO, TLS, the heap and the stack move at every start.
EXPECT=hit
FIXED=no

build() {
    cc -shared -fPIC -o libwhere.so lib.c
    cc -fPIE -pie -o prog main.c -L. -lwhere -Wl,-rpath,'$ORIGIN'
}

# One repeat in eight is allowed, because stock ASLR produces it now and then.
run() {
    for _ in 1 2 3 4 5 6 7 8; do $LAUNCH ./prog; done | sort -u | cut -d' ' -f1 | uniq -c |
        while read -r distinct region; do
            [ "$distinct" -lt 7 ] || distinct='7 or 8'
            echo "$region: $distinct distinct"
        done
}
