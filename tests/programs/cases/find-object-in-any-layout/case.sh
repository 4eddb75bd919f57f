# The unwinder finds each segment's object, though the kernel may put the vDSO between the loader's.
EXPECT=hit
FIXED=no

build() { cc -o prog main.c && cp prog upwards; }

# Without a stack limit, the kernel hands out addresses upwards.
each_layout() {
    "$@" ./prog
    (ulimit -s unlimited && "$@" ./upwards)
}

prepare() { each_layout forelink prepare "$@"; }

run() { each_layout $LAUNCH; }
