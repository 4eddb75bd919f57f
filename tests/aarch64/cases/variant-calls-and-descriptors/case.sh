# In a lazy load that is replayed, functions with a variant calling convention are bound at once and
# plain ones are not, and TLS descriptors work in static and in dynamic TLS.
EXPECT=hit

build() {
    cc -shared -fPIC -o libprovider.so provider.c
    cc -shared -fPIC -Wl,-z,lazy -o plugin.so plugin.c -L. -lprovider -Wl,-rpath,'$ORIGIN'
    readelf -d plugin.so | grep -q VARIANT_PCS
    readelf -r plugin.so | grep -q TLSDESC
    cc -o prog main.c
}

prepare() {
    forelink prepare "$@" ./prog && forelink learn -- ./prog &&
        FORELINK_REPORT=dlopen forelink run --require -- ./prog 2>&1 | grep 'dlopen hit'
}
