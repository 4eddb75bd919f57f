//! `--root`: it acts on the named root or refuses, whatever layout that root has.

use crate::support::Case;

/// Defines `make_root ROOT DIRECTORY`, which puts the loader and libc into `DIRECTORY` of `ROOT`,
/// and `make_debian_root ROOT`, which also links the loader path to that loader.
const FUNCTIONS: &str = r#"set -e; unset FORELINK_CACHE
    name=ld-linux-x86-64.so.2 triplet=x86_64-linux-gnu
    make_root() {
        mkdir -p $1/$2 $1/usr/bin $1/var/cache
        cp /lib/$triplet/$name /lib/$triplet/libc.so.6 $1/$2; cp /bin/echo /bin/sleep $1/usr/bin
    }
    make_debian_root() {
        make_root $1 lib/$triplet; mkdir $1/lib64; ln -s /lib/$triplet/$name $1/lib64
    }
    list_files() { find $1 -printf '%P %y %l\n' | sort; }
"#;

#[test]
fn the_copy_is_beside_the_real_loader_in_each_layout() {
    let merged =
        "make_root root usr/lib/$triplet; mkdir root/usr/lib64; ln -s usr/lib usr/lib64 root";
    let unmerged = "make_root root lib/$triplet; mkdir root/lib64";
    let layouts = [
        (format!("{unmerged}; ln -s /lib/$triplet/$name root/lib64"), "/lib/$triplet/"),
        (format!("{merged}; ln -s /lib/$triplet/$name root/lib64"), "/lib/$triplet/"),
        (format!("{merged}; ln -s ../lib/$triplet/$name root/lib64"), "../lib/$triplet/"),
        (
            format!(
                "{unmerged}; mv root/lib/$triplet/$name root/lib/$triplet/ld-2.36.so
                ln -s $triplet/ld-2.36.so root/lib/$name; ln -s ../lib/$name root/lib64"
            ),
            "../lib/$triplet/",
        ),
        // The loader path is the file, as on Fedora and on Arch.
        ("make_root root usr/lib64; mkdir root/usr/lib; ln -s usr/lib usr/lib64 root; ln -s ../lib64 root/lib/$triplet".into(), ""),
        ("make_root root usr/lib; ln -s usr/lib root; ln -s usr/lib root/lib64".into(), ""),
    ];
    for (layout, directory) in layouts {
        Case::new().sh(&format!(
            r#"{FUNCTIONS}{layout}
            forelink prepare --root root echo; list_files root >before
            umask 077; forelink enable --root root
            [ "$(readlink root/lib64/$name)" = "{directory}forelink/$name" ]
            forelink status --root root --json | grep '"loader": *"enabled"'
            cc -static -xc -o start - <<END
int main(int count, char **arguments) {{
    return putenv("FORELINK=require") || chroot("root") || setuid(65534) || execv(arguments[1], arguments + 1);
}}
END
            [ "$(./start /usr/bin/echo hit)" = hit ]
            [ "$(./start /usr/bin/sleep 0 || echo $?)" = 125 ]
            forelink disable --root root; list_files root | diff before -"#
        ));
    }
}

/// These are the mounts of `NoExecPaths=/` with `ExecPaths=` for programs and libraries.
#[test]
fn a_mount_that_covers_the_library_directory_covers_the_copy() {
    let script = format!(
        "{FUNCTIONS}make_debian_root root; forelink enable --root root >&2
        unshare --mount sh -ec 'mount --bind root root
            for path in usr/bin lib/x86_64-linux-gnu; do mount --bind root/$path root/$path; done
            mount -o remount,bind,noexec root; chroot root /usr/bin/echo started'"
    );
    assert_eq!(Case::new().sh(&script), "started\n");
}

/// Defines `run_on_host ARGUMENT...`, which runs forelink with the root `host` as its own system,
/// and starts process `$pid`, whose root is `guest`, by `$enter_guest`.
const HOST_AND_GUEST: &str = r#"
    make_debian_root host; make_debian_root guest; mkdir -p host/proc guest/old
    cp $(command -v forelink) host; forelink prepare --root host echo >&2; list_files host >before
    run_on_host() {
        unshare --mount sh -c 'mount --bind host host; mount --rbind /proc host/proc
            exec chroot host /forelink "$@"' sh "$@"
    }
    sh -c "exec $enter_guest /usr/bin/sleep 300" >/dev/null 2>&1 & pid=$!
    trap 'kill $pid' EXIT
    until [ /proc/$pid/exe -ef guest/usr/bin/sleep ]; do kill -0 $pid; sleep 0.01; done
"#;

#[test]
fn the_root_of_another_mount_namespace_is_refused() {
    let enter_guest = r#"unshare --mount sh -c 'mount --bind guest guest; cd guest; pivot_root . old; exec \$0 \$1'"#;
    Case::new().sh(&format!(
        r#"{FUNCTIONS}enter_guest="{enter_guest}"{HOST_AND_GUEST}
        list_files guest >guest-before
        for root in /proc/$pid/root /proc/$pid/root/ /proc/$pid/cwd /proc/$pid/root/usr/..; do
            for command in clean enable; do
                run_on_host $command --root $root 2>&1 | grep 'another mount namespace'
            done
        done
        list_files host | diff before -; list_files guest | diff guest-before -"#
    ));
}

#[test]
fn the_root_of_a_process_in_this_namespace_is_the_one_that_changes() {
    Case::new().sh(&format!(
        r#"{FUNCTIONS}enter_guest='chroot guest'{HOST_AND_GUEST}
        forelink prepare --root /proc/$pid/root echo; [ -d guest/var/cache/forelink ]"#
    ));
}

#[test]
fn a_link_that_leads_out_of_the_root_is_refused() {
    for (link, command) in [("var/cache", "clean"), ("lib64", "enable"), ("lib", "disable")] {
        Case::new().sh(&format!(
            r#"{FUNCTIONS}enter_guest='chroot guest'{HOST_AND_GUEST}
            make_debian_root image; rm -r image/{link}; ln -s /proc/$pid/root/{link} image/{link}
            list_files guest >before
            forelink {command} --root image 2>&1 | grep 'its /{link} is a link that leads out'
            list_files guest | diff before -; [ ! -e image/proc ]"#
        ));
    }
}

/// The command that created `/proc` ends while another one is stopped inside the root.
#[test]
fn commands_share_a_temporary_proc() {
    Case::new().sh(&format!(
        r#"{FUNCTIONS}make_debian_root root; ls -A root >before
        start_stopped() {{
            strace -qq -o $1.trace -e chroot -e inject=chroot:signal=STOP \
                sh -c 'echo $$ >$0.pid; exec forelink prepare --root root $0' $1 &
            until grep -qs 'stopped by SIGSTOP' $1.trace; do kill -0 $!; sleep 0.01; done
        }}
        start_stopped echo; first=$!; start_stopped sleep; second=$!
        kill -CONT $(cat echo.pid); wait $first
        kill -CONT $(cat sleep.pid); wait $second
        ls -A root | diff before -

        pids=
        for command in enable status 'prepare echo' enable verify 'prepare sleep' status refresh; do
            forelink $command --root root & pids="$pids $!"
        done
        for pid in $pids; do wait $pid; done
        ls -A root | diff before -"#
    ));
}
