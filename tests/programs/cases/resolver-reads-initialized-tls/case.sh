# A resolver reads a thread-local variable, which the loader initializes while it relocates.
EXPECT=hit
SNAPSHOT=no
build() {
    cc -shared -fPIC -o libchoice.so lib.c
    cc -o prog main.c -L. -lchoice -Wl,-rpath,'$ORIGIN',-z,now
}
