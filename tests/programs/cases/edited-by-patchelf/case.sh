# Headers and dynamic tables that patchelf moved to the end of the file are found there.
EXPECT=hit

build() {
    cc -shared -fPIC -DVARIANT='"edited"' -o libvariant.so $COMMON/lib.c
    cc -o prog $COMMON/main.c -L. -lvariant
    long=$(seq -s: -f /nowhere/%g 500)
    patchelf --set-rpath "\$ORIGIN:$long" prog
    patchelf --add-needed libm.so.6 prog
    patchelf --set-rpath "$long" libvariant.so
}
