# After its directory moves, an untouched program resolves $ORIGIN/../lib from the new location.
EXPECT=stale

build() {
    mkdir -p old/bin old/lib new/lib
    cc -shared -fPIC -DVARIANT='"old"' -o old/lib/libvariant.so lib.c
    cc -shared -fPIC -DVARIANT='"new"' -o new/lib/libvariant.so lib.c
    cc -o old/bin/tool main.c -Lold/lib -lvariant -Wl,-rpath,'$ORIGIN/../lib'
    ln -s old/bin/tool prog
}

change() {
    mv old/bin new/bin
    mkdir old/bin # the old path to the library still resolves
    ln -sf new/bin/tool prog
}
