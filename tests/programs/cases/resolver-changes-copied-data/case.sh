# A resolver writes to another library's variable, which a copy relocation then overwrites.
EXPECT=hit

build() {
    echo 'int level = 1;' | cc -shared -fPIC -xc -o liblevel.so -
    cc -shared -fPIC -o libpick.so lib.c -L. -llevel -Wl,-z,now,-rpath,'$ORIGIN'
    cc -o prog main.c -L. -lpick -llevel -Wl,-rpath,'$ORIGIN'
}
