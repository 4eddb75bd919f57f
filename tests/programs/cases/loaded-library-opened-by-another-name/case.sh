# dlopen knows a loaded library by its device and inode, and does not load it twice.
EXPECT=hit

build() {
    cc -shared -fPIC -o libcount.so lib.c
    ln libcount.so alias.so
    cp libcount.so copy.so
    cc -o prog main.c -L. -lcount -Wl,-rpath,'$ORIGIN'
}
