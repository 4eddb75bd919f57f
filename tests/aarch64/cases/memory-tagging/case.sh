# MTE is turned on by the tunable, and the heap gets tags. Before glibc 2.39 no start with a
# tunable has a snapshot.
EXPECT=hit
case $(getconf GNU_LIBC_VERSION) in *2.3[0-8]) EXPECT=any ;; esac
tagging=GLIBC_TUNABLES=glibc.mem.tagging=3

build() { cc -o prog main.c; }

prepare() { forelink prepare "$@" ./prog && env $tagging forelink prepare "$@" ./prog; }

run() {
    $LAUNCH ./prog
    # Without `env`: under QEMU 7.2, larger programs crash with tagging, whichever loader starts them.
    eval "$tagging ${LAUNCH#env} ./prog"
}
