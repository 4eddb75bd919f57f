# A lazily bound function that a later dlopen supplies is found at its first call, beside bound ones.
EXPECT=hit

build() {
    cc -shared -fPIC -o libcaller.so lib.c -Wl,-z,lazy
    echo 'const char *late(void) { return "supplied"; }' | cc -shared -fPIC -xc -o plugin.so -
    cc -o prog main.c -L. -lcaller -Wl,-rpath,'$ORIGIN'
}
