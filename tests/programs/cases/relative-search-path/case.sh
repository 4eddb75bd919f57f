# With a relative or empty entry on the search path, each working directory gets its own library.
EXPECT=hit

build() {
    for directory in left right; do
        mkdir $directory
        cc -shared -fPIC -DVARIANT="\"$directory\"" -o $directory/libvariant.so $COMMON/lib.c
    done
    cc -o prog $COMMON/main.c -Lleft -lvariant
}

everywhere() {
    for directory in left right left; do
        for path in . /nowhere:; do (cd $directory && LD_LIBRARY_PATH=$path "$@" ../prog); done
    done
}

prepare() { everywhere forelink prepare "$@"; }

run() { everywhere $LAUNCH; }
