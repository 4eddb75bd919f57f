//! No file in the cache shows another user what that user could not see otherwise.

use crate::support::Case;

const HIDE_DIRECTORY: [&str; 5] = [
    "chmod 700 hidden",
    "chmod 711 hidden",
    "chgrp 65534 hidden; chmod 705 hidden",
    "setfacl -m u:65534:- hidden",
    "mkdir -m 700 outer; mv hidden outer; ln -s outer/hidden .",
];

/// Returns the files in which an unprivileged user finds the text `secret`.
fn find_leaks(case: &Case) -> String {
    assert_ne!(case.sh("grep -rl secret cache"), "");
    case.sh("$NOBODY grep -rls secret cache || true")
}

#[test]
fn no_public_file_names_a_file_in_a_hidden_directory() {
    for hide in HIDE_DIRECTORY {
        for command in [
            "FILE=$PWD/hidden/secret forelink learn -- sh -c '. $FILE'",
            "LD_LIBRARY_PATH=$PWD/hidden/secret-lib forelink prepare true",
            "LD_LIBRARY_PATH=$PWD/hidden/secret-lib forelink prepare --portable true",
            "ln -s /usr/bin/true hidden/secret-link; forelink prepare hidden/secret-link",
        ] {
            let case = Case::new();
            case.sh(&format!("mkdir hidden; echo true >hidden/secret; {hide}; {command}"));
            assert_eq!(find_leaks(&case), "", "{hide}; {command}");
        }
    }
}

#[test]
fn refresh_follows_a_directory_that_is_hidden_later() {
    for option in ["", "--portable"] {
        let case = Case::with_versions();
        case.sh(&format!(
            "mkdir -p hidden/secret; mv prog libversion.so hidden/secret
            forelink prepare {option} hidden/secret/prog"
        ));
        assert_ne!(find_leaks(&case), "");
        case.sh("chmod 700 hidden; forelink refresh");
        assert_eq!(find_leaks(&case), "");
        assert_eq!(case.sh("find cache/???????????????? -type f -size +0 -perm -o=r"), "");
    }
}

#[test]
fn an_unrelated_variable_is_neither_stored_nor_compared() {
    let case = Case::with_versions();
    case.sh("LD_RELAY_URL=secret forelink prepare ./prog; ! grep -r secret cache");
    case.assert_hits("LD_RELAY_URL=other $LAUNCH ./prog");
}
