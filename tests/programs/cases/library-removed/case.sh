# When the symlink that names a library is removed, the start fails with the stock message and status.
EXPECT=stale

build() {
    cc -shared -fPIC -Wl,-soname,libgone.so.1 -o libgone.so.1.0 lib.c
    ln -s libgone.so.1.0 libgone.so.1
    cc -o prog main.c libgone.so.1 -Wl,-rpath,'$ORIGIN'
}

run() { $LAUNCH ./prog 2>&1; }

change() { rm libgone.so.1; }
