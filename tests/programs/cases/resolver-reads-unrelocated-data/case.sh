# A library's resolver reads a pointer in the program, which the loader has not relocated yet.
EXPECT=hit
SNAPSHOT=no
build() {
    cc -shared -fPIC -o libchoice.so lib.c
    cc -o prog main.c -L. -lchoice -Wl,-rpath,'$ORIGIN'
}
