//! `enable` and `disable`: the system always has a working loader, and ends up as it was.

use crate::support::{Case, KILL_AT_EACH_STEP, MISS};

const STATE: &str = r"link=$(ldd /bin/sh | awk '/ld-linux/ { print $1 }'); real=$(realpath $link)
mkdir -p /etc/apparmor.d/abstractions; touch /etc/apparmor.d/abstractions/base
state() {
    find ${link%/*}/ ${real%/*} /lib/ /etc/apparmor.d/abstractions -maxdepth 1 -printf '%p %l\n' | sort
    dpkg-divert --list
}";

/// Moves the files of an enabled system to where version 0.2.0 had them.
const USE_OLD_LOCATION: &str = "forelink enable; old=/lib/forelink/${link##*/}
    cp $link $old; : >/lib/forelink/witness; ln -sfn $old $link
    rm -r ${real%/*}/forelink /etc/apparmor.d/abstractions/base.d";

#[test]
fn disable_leaves_the_system_as_it_was() {
    let script = format!(
        r#"set -e; {STATE}; state >before
        forelink prepare ./prog
        forelink enable; forelink enable --json | grep '"loader": *"enabled"'
        forelink status --json | grep '"loader": *"enabled"'
        $LAUNCH ./prog
        [ "$(cp prog copy; $LAUNCH ./copy || echo $?)" = {MISS} ]
        forelink disable --json | grep '"was_enabled": *true'; forelink disable | grep 'not enabled'
        state | diff before -
        $LAUNCH ./copy"#
    );
    Case::with_versions().in_sandbox(&script).success();
}

#[test]
fn the_loader_still_works_as_a_command() {
    Case::with_versions().assert_same(
        "loader=/lib64/ld-linux-x86-64.so.2
        $LAUNCH $loader ./prog; $LAUNCH $loader --version; $LAUNCH $loader --verify ./prog
        $LAUNCH ldd ./prog | sed 's/(0x.*//'",
    );
}

#[test]
fn the_files_of_the_loader_count_as_they_are_at_each_start() {
    let script = "set -e; forelink enable >/dev/null
        cc -o plain main.c -L. -lversion; cp one.so /usr/lib/libversion.so; ldconfig
        both() { ./plain; forelink run --require ./plain; $LAUNCH ./plain; }
        both
        ldconfig; $LAUNCH ./plain
        cp two.so /usr/local/lib/libversion.so; ldconfig; both
        echo $PWD/one.so >/etc/ld.so.preload; both
        echo $PWD/two.so >/etc/ld.so.preload; both
        rm /etc/ld.so.preload /usr/local/lib/libversion.so; both";
    let expected = [("1 1\n", 4), ("2 2\n", 3), ("1 1\n", 3), ("2 2\n", 3), ("1 1\n", 3)];
    let expected = expected.map(|(line, count)| line.repeat(count)).concat();
    assert_eq!(Case::with_versions().in_sandbox(script).success(), expected);
}

#[test]
fn enable_changes_nothing_when_it_cannot_finish() {
    let case = Case::with_versions();
    for (obstacle, cause) in [
        ("$NOBODY", "needs root"),
        ("mount --bind -o ro /lib64/ /lib64/;", "Read-only file system"),
        ("mount --mkdir -t tmpfs -o size=16k none /lib/forelink;", "No space left"),
        (
            "mount --mkdir -t tmpfs -o size=16k none /lib/x86_64-linux-gnu/forelink;",
            "No space left",
        ),
    ] {
        let outcome = case.in_sandbox(&format!(
            "ls -l /lib64/ >before; {obstacle} forelink enable
            ls -l /lib64/ | diff before - && $LAUNCH ./prog"
        ));
        assert!(outcome.stderr.contains(cause), "{outcome:?}");
        assert_eq!(outcome.success(), "1 1\n");
    }
}

/// Kills `command`, which starts from the state that `before` makes, at each of its steps.
fn assert_recovers(before: &str, command: &str) {
    let script = format!(
        r#"{KILL_AT_EACH_STEP}{STATE}
        state >original; forelink prepare ./prog >/dev/null
        before() {{ {before}; }}
        after() {{
            [ "$(./prog)" = "1 1" ]
            forelink {command}
            [ "$($LAUNCH ./prog)" = "1 1" ]
            [ {command} = disable ] || [ "$(ls -A /lib/forelink) $(realpath $link)" = \
                "enabled.json ${{real%/*}}/forelink/${{link##*/}}" ]
            forelink disable
            state | diff original - >&2
        }}
        kill_at_each_step forelink {command}"#
    );
    let kills: u32 = Case::with_versions().in_sandbox(&script).success().trim().parse().unwrap();
    assert!(kills >= 5, "{kills}");
}

#[test]
fn enable_may_be_killed_at_any_step() {
    assert_recovers(":", "enable");
}

#[test]
fn disable_may_be_killed_at_any_step() {
    assert_recovers("forelink enable", "disable");
}

#[test]
fn the_move_from_the_old_location_may_be_killed_at_any_step() {
    assert_recovers(USE_OLD_LOCATION, "refresh");
}

#[test]
fn disable_of_the_old_location_may_be_killed_at_any_step() {
    assert_recovers(USE_OLD_LOCATION, "disable");
}

#[test]
fn refresh_repairs_each_stale_installation() {
    // The last ELF header in the copy is the runtime's. This changes a byte of its padding.
    let replace_runtime = r"forelink enable; cp $link other; chmod +x other
        perl -0777 -pi -e 's/.*\x7fELF\x02\x01\x01.{8}\K\0/x/s or die' other; mv other $(realpath $link)";
    let install_apparmor = "forelink enable; rm -r /etc/apparmor.d/abstractions/base.d";
    let replace_loader = "forelink enable
        sed 's/Free Software/free software/' $real >other; chmod +x other; mv other $real";
    for make_stale in [USE_OLD_LOCATION, replace_runtime, replace_loader, install_apparmor] {
        let script = format!(
            r#"set -e; {STATE}; forelink prepare ./prog; {make_stale}
            cp /lib/forelink/enabled.json record
            forelink status --json | grep '"loader": *"stale"'
            forelink refresh
            forelink status --json | grep '"loader": *"enabled"'
            grep '^/var/cache/forelink/' /etc/apparmor.d/abstractions/base.d/forelink
            cmp record /lib/forelink/enabled.json; $LAUNCH ./prog"#
        );
        Case::with_versions().in_sandbox(&script).success();
    }
}

#[test]
fn no_user_can_hold_up_enable_or_disable() {
    let script = "$NOBODY flock /lib64/ sh -c 'echo held; exec yes' | {
        read -r _; timeout 200 forelink enable && timeout 200 forelink disable; }";
    let printed = Case::new().in_sandbox(script).success();
    assert!(printed.contains("Enabled") && printed.contains("Disabled"), "{printed}");
}
