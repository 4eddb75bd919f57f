# Each start signs with keys of its own, and signed frames can be left and unwound.
EXPECT=hit

build() { cc -mbranch-protection=pac-ret+leaf -rdynamic -o prog main.c; }

run() {
    for _ in 1 2 3 4 5 6; do $LAUNCH ./prog; done >samples
    echo "keys differ: $(grep '^signed' samples | sort -u | sed -n '2s/.*/yes/p')"
    grep -v '^signed' samples | sort | uniq -c
}
