# More libraries than descriptors, each with thread-local data, load in the stock order.
EXPECT=hit

build() {
    cc -shared -fPIC -o template lib.c
    for number in $(seq 300); do cp template lib$number.so; done
    cc -o prog main.c -L. -Wl,--no-as-needed $(seq -f -l%g 300) -Wl,-rpath,'$ORIGIN'
}

run() { (ulimit -n 16; $LAUNCH ./prog); }
