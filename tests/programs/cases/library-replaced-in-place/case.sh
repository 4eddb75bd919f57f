# A library overwritten in place, keeping its inode, size, mtime and build ID, is noticed.
EXPECT=stale

build() {
    cc -shared -fPIC -DCHOICE=before -Wl,--build-id=0x0123456789abcdef -o libchoice.so lib.c
    cc -shared -fPIC -DCHOICE=after -Wl,--build-id=0x0123456789abcdef -o replacement lib.c
    [ "$(wc -c <libchoice.so)" = "$(wc -c <replacement)" ]
    cc -o prog main.c -L. -lchoice -Wl,-rpath,'$ORIGIN'
}

change() {
    touch -r libchoice.so replacement
    cat replacement >libchoice.so
    touch -r replacement libchoice.so
}
