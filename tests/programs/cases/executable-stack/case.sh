# A library that asks for an executable stack gets one, in the main thread and in new threads.
# A snapshot is declined, so it starts from bindings.
EXPECT=hit
SNAPSHOT=no

build() {
    cc -shared -fPIC -Wl,-z,execstack -o libnested.so lib.c
    cc -pthread -o prog main.c -L. -lnested -Wl,-z,noexecstack,-rpath,'$ORIGIN'
}
