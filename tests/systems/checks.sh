#!/bin/sh
# What the scripts in this directory assert with.
set -eu

fail() { echo "FAILED: $*" >&2 && exit 1; }

# The output of CMD... holds a line that matches PATTERN, whatever its status.
says() {
    pattern=$1 && shift
    said=$("$@" 2>&1) || true
    printf '%s\n' "$said" | grep -Eq -- "$pattern" || fail "$* did not say '$pattern' but: $said"
}

# CMD... starts from the cache, and prints what it prints under the stock loader.
hits() {
    stock=$(FORELINK=off "$@" 2>&1) || fail "$* fails under the stock loader: $stock"
    ours=$(FORELINK=require "$@" 2>&1) || fail "$* ended with $?: $ours"
    [ "$ours" = "$stock" ] || fail "$* printed '$ours' and not '$stock'"
    # Where the runtime is not loaded, nothing reads `require`.
    FORELINK=require FORELINK_CACHE=/absent "$@" >/dev/null 2>&1 && fail "$* does not look in the cache"
    return 0
}

# The same through `forelink run`.
hits_by_run() {
    stock=$(FORELINK=off "$@" 2>&1) || fail "$* fails under the stock loader: $stock"
    ours=$(forelink run --require -- "$@" 2>&1) || fail "run $* ended with $?: $ours"
    [ "$ours" = "$stock" ] || fail "run $* printed '$ours' and not '$stock'"
    discard_background_work
}

# Ends the workers of this system's own forelink, which would change the cache at any later time.
discard_background_work() {
    # A worker can fork during a scan.
    while kill_own_workers; do sleep 0.01; done 2>/dev/null
    rm -rf /var/cache/forelink/activity
}

# Fails if there is none.
kill_own_workers() {
    worker_count=0
    for process in /proc/[0-9]*; do
        # shellcheck disable=SC3013 # dash has -ef
        if [ "$process/exe" -ef /usr/local/bin/forelink ] && kill -KILL "${process#/proc/}"; then
            worker_count=$((worker_count + 1))
        fi
    done
    [ $worker_count != 0 ]
}

# CMD... misses for a reason that matches PATTERN, and then runs as under the stock loader.
misses() {
    pattern=$1 && shift
    status=0
    said=$(FORELINK=require "$@" 2>&1) || status=$?
    [ "$status" = 125 ] || fail "$* ended with $status, not with a miss: $said"
    printf '%s\n' "$said" | grep -Eq -- "$pattern" || fail "$* missed for another reason: $said"
    stock=$(FORELINK=off "$@" 2>&1) || fail "$* fails under the stock loader: $stock"
    [ "$(FORELINK=auto "$@" 2>&1)" = "$stock" ] || fail "$* runs differently after a miss"
}

# Builds probe.cc as /usr/local/bin/probe. The arguments go to the compiler.
build_probe() {
    mkdir -p /usr/local/bin /opt/probe
    g++ "$@" -DLIBRARY -shared -fPIC -o /opt/probe/libprobe.so /tests/probe.cc
    cp /opt/probe/libprobe.so /opt/probe/libplugin.so
    g++ "$@" -pthread -o /usr/local/bin/probe /tests/probe.cc \
        -ldl -L/opt/probe -lprobe -Wl,--disable-new-dtags,-rpath,/opt/probe
}

# Bindings also satisfy FORELINK=require, so a hit is a snapshot's only if the cache has none.
assert_only_snapshots() {
    ls /var/cache/forelink/*/*.snapshot >/dev/null || fail "the cache has no snapshot"
    ! ls /var/cache/forelink/*/*.bindings 2>/dev/null || fail "a program has bindings: $(forelink status)"
}

# The output of `jobs` in the file $2 is that of the stock loader in $1, and the runtime was present.
assert_same_jobs() {
    says '^\[\(42,\)\]$' cat "$1"
    sed 's/^status without a cache: 0$/status without a cache: 125/' "$1" | diff - "$2" || fail "$2 differs from $1"
}
