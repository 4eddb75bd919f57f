# The break is the kernel's and can grow, fork gets private data, and exec passes on an untouched environment.
EXPECT=hit

build() {
    cc -shared -fPIC -o libstate.so lib.c
    cc -o prog main.c -L. -lstate -Wl,-rpath,'$ORIGIN'
}

prepare() { forelink prepare "$@" ./prog sh env grep sort; }

run() { MARK=kept $LAUNCH ./prog; }
