# What the scripts of these tests share. They run in a directory of their own.
# shellcheck shell=sh
unset FORELINK_CACHE

# usage: copy_programs ROOT PROG...
# The usual recipe for a `FROM scratch` image: each program, and what ldd lists.
copy_programs() {
    root=$1 && shift
    mkdir -p "$root"/bin "$root"/etc "$root"/proc "$root"/dev
    cp "$@" "$root/bin"
    ldd "$@" | sed -n 's|.*[[:space:]]\(/[^ ]*\) (0x.*|\1|p' | grep -v "^$PWD" | sort -u |
        xargs cp -L --parents -t "$root"
}

# usage: build_library OUTPUT one|two [LINKER_OPTION...]
# The two versions have one size, which is too large for a start to compare all of the file.
build_library() {
    output=$1 version=$2 && shift 2
    echo 'const char padding[100000] = {1};' >padding.c
    cc -shared -fPIC -DVERSION="$version" -o "$output" "${SOURCES:?}/versions/lib.c" padding.c "$@"
}

# usage: make_tree [LINKER_OPTION...]
# Creates ./tree, whose /bin/prog prints `1 1`, and `2 2` with two.so as /lib/libversion.so. A
# stale snapshot would mix the numbers.
make_tree() {
    mkdir -p tree/lib
    build_library tree/lib/libversion.so one "$@"
    build_library two.so two "$@"
    cc -o prog "$SOURCES/versions/main.c" -Ltree/lib -lversion
    copy_programs tree prog
}

# usage: finish_tree [PREPARE_ARGUMENT...]
finish_tree() {
    forelink prepare --root tree "$@" /bin/prog
    forelink enable --root tree
    forelink seal --root tree
} >&2

# usage: pack squashfs|erofs|tar TREE MOUNT_POINT
# Packs reproducibly, and mounts the result read-only.
pack() {
    mkdir -p "$3"
    case $1 in
    squashfs) mksquashfs "$2" "$3.img" -noappend -quiet -no-progress -all-time 0 -mkfs-time 0 ;;
    erofs) mkfs.erofs --quiet -zlz4 -T0 "$3.img" "$2" ;;
    tar) mkdir "$3.img" && tar -C "$2" --sort=name --mtime=@0 -c . | tar -C "$3.img" -x 2>/dev/null ;;
    esac >&2
    if [ "$1" = tar ]; then mount --bind -o ro "$3.img" "$3"; else mount -o ro "$3.img" "$3"; fi
}

# usage: start ROOT [NAME=VALUE...] PROG [ARG...]
# A hit is required, unless a variable says otherwise. The status is printed if it is not zero.
start() {
    root=$1 && shift
    variables=FORELINK=require
    while [ "${1#*=}" != "$1" ]; do variables="$variables $1" && shift; done
    [ -e chroot-exec ] || cc -static -o chroot-exec "$SOURCES/../images/chroot-exec.c"
    # shellcheck disable=SC2086,SC2016 # one word for each variable, and a script for the inner shell
    unshare --mount sh -c '[ ! -d "$0/proc" ] || mount --rbind /proc "$0/proc"; exec "$@"' "$root" \
        ${TRACER-} env $variables ./chroot-exec "$root" "$@" || echo "status $?"
}

# usage: assert_equal EXPECTED COMMAND...
assert_equal() {
    expected=$1 && shift
    actual=$("$@")
    [ "$actual" = "$expected" ] || { echo "$*: expected '$expected', got '$actual'" >&2 && exit 1; }
}

# usage: assert_fails MESSAGE COMMAND...
assert_fails() {
    expected=$1 status=0 && shift
    "$@" >output 2>errors || status=$?
    if [ $status != 1 ] || ! grep -qF -- "$expected" errors; then
        echo "$*: expected status 1 and '$expected', got $status: $(cat output errors)" >&2 && exit 1
    fi
}
