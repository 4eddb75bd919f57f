# Relocations inside a library's code are applied, and the code is not left writable.
EXPECT=declined
REASON='text relocations'

build() {
    cc -shared -Wl,-z,notext -o libtext.so text.S
    cc -o prog main.c -L. -ltext -Wl,-rpath,'$ORIGIN'
}
