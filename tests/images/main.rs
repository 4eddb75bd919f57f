//! Finished images: profiles, the seal and the check, on real packed file systems.

mod gate;
mod profiles;
mod roots;
mod seal;
#[allow(dead_code)]
#[path = "../programs/support.rs"]
mod support;

use support::{Case, SOURCES};

/// Runs `script` with `functions.sh`, in a mount namespace that ends with it. `$PROFILES` holds
/// profiles that QEMU guests printed.
#[track_caller]
fn run_script(script: &str) -> String {
    let case = Case::new();
    case.write(
        "script",
        format!(
            "SOURCES='{SOURCES}'; PROFILES=$SOURCES/../images/profiles
            . \"$SOURCES/../images/functions.sh\"\n{script}"
        ),
    );
    case.sh("unshare --mount --propagation private sh -eu script")
}
