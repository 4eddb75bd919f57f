# A link on the search path is pointed at another release, and no file itself changes.
EXPECT=stale

build() {
    for release in old new; do
        mkdir $release
        cc -shared -fPIC -DVARIANT="\"$release\"" -o $release/libvariant.so $COMMON/lib.c
    done
    ln -s old current
    cc -o prog $COMMON/main.c -Lold -lvariant -Wl,-rpath,'$ORIGIN/current'
}

change() { ln -sfn new current; }
