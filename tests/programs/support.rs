//! What the tests of programs share. A test makes a [`Case`] and runs shell scripts in it.
//!
//! Each script has `forelink` on its path, the case's own cache in `$FORELINK_CACHE`, and
//! - `$LAUNCH`, to put before the program under test: it starts it in the script's [`Way`];
//! - `$WAIT`, a command that waits for the background work of earlier starts, as the script's end does;
//! - `$NOBODY`, to put before a command that must run without privileges.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

/// The status of a miss where a hit is required.
pub const MISS: i32 = 125;
pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
const SANDBOX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/sandbox");
const WAIT_FOR_WORKERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/wait-for-workers");
const RUN: &str = "forelink run --";
const SECONDS_ALLOWED: &str = "400";

/// Defines `kill_at_each_step CMD...`, which kills the command before each of its calls that change
/// a file, in turn, and prints how many there were. The script defines `before` and `after`.
pub const KILL_AT_EACH_STEP: &str = r#"
    set -e
    kill_at_each_step() {
        kills=0
        for call in mkdir chmod fchmod write fsync fdatasync link linkat symlink \
            rename renameat renameat2 unlink unlinkat rmdir wait4; do
            for count in $(seq 12); do
                before >/dev/null
                # The pipe stays open for as long as any descendant lives.
                strace -o calls -e inject=$call:signal=KILL:when=$count "$@" 2>&1 | cat >/dev/null
                after >/dev/null
                grep -q 'killed by SIGKILL' calls || break
                kills=$((kills + 1))
            done
        done
        echo $kills
    }
"#;

/// How `$LAUNCH` starts a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Stock,
    /// Through `forelink run`.
    Run,
    /// On an enabled root. All tests share it, so a script must change nothing outside its case.
    Enabled,
}

/// Both ways in. `Run` is last, because it repairs the cache.
pub const WAYS: [Way; 2] = [Way::Enabled, Way::Run];

/// A directory that any user can reach, for forelink and all cases, and the enabled root.
struct World {
    directory: PathBuf,
    root_process: String,
    /// Ends the root and removes the directory once its input closes, however the tests end.
    _keeper: Child,
}

static WORLD: LazyLock<World> = LazyLock::new(|| {
    assert!(nix::unistd::geteuid().is_root(), "these tests need root");
    let directory = create_public_directory(&std::env::temp_dir().canonicalize().unwrap()).keep();
    fs::copy(env!("CARGO_BIN_EXE_forelink"), directory.join("forelink")).unwrap();
    let script = r#"
        "$0" --share "$1" sh -c './forelink enable >/dev/null && echo $$ && read -r _'
        rm -rf "$1""#;
    let mut keeper = Command::new("sh");
    keeper.args(["-c", script, SANDBOX]).arg(&directory).current_dir(&directory);
    let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(keeper.stdout.take().unwrap()).lines().next();
    World {
        directory,
        root_process: line.expect("cannot enable a sandbox").unwrap(),
        _keeper: keeper,
    }
});

fn create_public_directory(parent: &Path) -> TempDir {
    let directory = tempfile::Builder::new().prefix("forelink-").tempdir_in(parent).unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    directory
}

/// What a script printed, and its status as a shell would give it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    pub stdout: String,
    pub stderr: String,
    pub status: i32,
}

impl Outcome {
    /// The output of a script that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status == 0, "status {}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn assert_fails(&self, status: i32, message: &str) {
        let is_expected = self.status == status && self.stderr.contains(message);
        assert!(is_expected, "expected status {status} and {message:?}: {self:#?}");
    }
}

/// A scratch directory with a cache of its own.
pub struct Case(TempDir);

impl Case {
    pub fn new() -> Case {
        Case(create_public_directory(&WORLD.directory))
    }

    /// With a copy of the files in a directory of `tests/programs`.
    pub fn from_directory(name: &str) -> Case {
        let case = Case::new();
        case.sh(&format!("cp -r '{SOURCES}/{name}/'* ."));
        case
    }

    /// With `./prog`, which prints `1 1` with `libversion.so`, a copy of `one.so`, and `2 2` with
    /// `two.so`. The first number comes from relocated data and the second from code, so a stale
    /// snapshot would mix them. The two libraries have the same size and build id.
    pub fn with_versions() -> Case {
        let case = Case::from_directory("versions");
        case.sh("for version in one two; do
                cc -shared -fPIC -DVERSION=$version -Wl,--build-id=0x1234 -o $version.so lib.c
            done
            cp one.so libversion.so
            cc -o prog main.c -L. -lversion -Wl,-rpath,'$ORIGIN'");
        case
    }

    /// Adds `./large` to [`Case::with_versions`]. It prints `1 1`, and has enough relocated pages for
    /// every trick of a restore.
    pub fn add_large(&self) {
        let table = "static int one = 1; int *const table[200000] = {[0 ... 199999] = &one};
        int from_data(void) { return *table[one]; }
        int from_code(void) { return *table[200000 - one]; }";
        self.compile("libtable.so", table, "");
        self.sh("cc -o large main.c -L. -ltable -Wl,-rpath,'$ORIGIN'");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Another process writes the file, because a child that another test has just forked could hold
    /// this process's descriptor, and `execve` would fail with `ETXTBSY`.
    pub fn write_executable(&self, name: &str, contents: impl AsRef<[u8]>) {
        self.write("contents", contents);
        self.sh(&format!("install contents {name}"));
    }

    /// Compiles C. `$ORIGIN` is on the result's search path, and the case's libraries can be named.
    #[track_caller]
    pub fn compile(&self, output: &str, source: &str, flags: &str) {
        self.write(&format!("{output}.c"), source);
        let kind = if output.ends_with(".so") { "-shared -fPIC" } else { "" };
        self.sh(&format!("cc {kind} -o {output} {output}.c -L. -Wl,-rpath,'$ORIGIN' {flags}"));
    }

    /// Runs a script in which every command must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.attempt(Way::Stock, &format!("set -e\n{script}")).success()
    }

    #[track_caller]
    pub fn json(&self, script: &str) -> Value {
        serde_json::from_str(&self.sh(script)).unwrap()
    }

    /// Runs a script in which `$LAUNCH` may step aside.
    pub fn attempt(&self, way: Way, script: &str) -> Outcome {
        self.launch(way, [RUN, "env"], script)
    }

    /// Runs a script in which `$LAUNCH` must hit, or else exits with [`MISS`].
    pub fn require(&self, way: Way, script: &str) -> Outcome {
        self.launch(way, ["forelink run --require --", "env FORELINK=require"], script)
    }

    /// Runs a script in a sandbox of its own, which is not enabled yet and may be changed at will.
    pub fn in_sandbox(&self, script: &str) -> Outcome {
        let entry = [SANDBOX, "--share", WORLD.directory.to_str().unwrap()];
        self.execute(&entry, "env FORELINK=require", script)
    }

    /// Both ways in must hit, and match stock in all output and status. Returns that outcome.
    #[track_caller]
    pub fn assert_hits(&self, script: &str) -> Outcome {
        self.compare(script, Case::require)
    }

    /// Both ways in must match stock, whether they hit or step aside. Returns that outcome.
    #[track_caller]
    pub fn assert_same(&self, script: &str) -> Outcome {
        self.compare(script, Case::attempt)
    }

    /// The one snapshot in the cache.
    #[track_caller]
    pub fn snapshot(&self) -> PathBuf {
        let found = self.sh("ls $FORELINK_CACHE/*/*.snapshot");
        assert_eq!(found.lines().count(), 1, "{found}");
        found.trim().into()
    }

    #[track_caller]
    fn compare(&self, script: &str, start: fn(&Case, Way, &str) -> Outcome) -> Outcome {
        let stock = self.attempt(Way::Stock, script);
        assert!(!stock.stdout.is_empty(), "the stock run printed nothing: {stock:#?}");
        for way in WAYS {
            assert_eq!(stock, start(self, way, script), "Stock (left) and {way:?} in: {script}");
        }
        stock
    }

    fn launch(&self, way: Way, [run, enabled]: [&str; 2], script: &str) -> Outcome {
        let root = ["nsenter", "--mount", "--root", "--target", &WORLD.root_process];
        match way {
            Way::Stock => self.execute(&[], "env", script),
            Way::Run => self.execute(&[], run, script),
            Way::Enabled => self.execute(&root, enabled, script),
        }
    }

    fn has_forelink_process(&self) -> bool {
        let directory = self.0.path().as_os_str().as_encoded_bytes();
        let read =
            |process: &fs::DirEntry, name| fs::read(process.path().join(name)).unwrap_or_default();
        fs::read_dir("/proc").unwrap().flatten().any(|process| {
            // During `execve` the environment reads as empty.
            let is_ours =
                |it: Vec<u8>| it.is_empty() || memchr::memmem::find(&it, directory).is_some();
            read(&process, "comm") == b"forelink\n" && is_ours(read(&process, "environ"))
        })
    }

    fn execute(&self, entry: &[&str], launch: &str, script: &str) -> Outcome {
        let mut command = Command::new("timeout");
        command.args(["--signal=KILL", SECONDS_ALLOWED]).args(entry);
        command.args(["env", "--chdir"]).arg(self.0.path()).args(["sh", "-c", script]);
        command.current_dir(&self.0).env_clear().env("HOME", self.0.path());
        command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", WORLD.directory.display()));
        command.env("FORELINK_CACHE", self.path("cache")).env("LAUNCH", launch);
        command.env("WAIT", format!("{WAIT_FOR_WORKERS} {}", self.0.path().display()));
        command.env("NOBODY", "setpriv --reuid=65534 --regid=65534 --clear-groups");
        let output = command.output().unwrap();
        // A worker would change the cache while a later script examines it.
        if (launch.starts_with("forelink run") || script.contains(" run "))
            && self.has_forelink_process()
        {
            let mut waiter = Command::new(WAIT_FOR_WORKERS);
            assert!(waiter.arg("--stop").arg(self.0.path()).status().unwrap().success());
        }
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let status = output.status.code().or(output.status.signal().map(|signal| 128 + signal));
        Outcome {
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            status: status.unwrap(),
        }
    }
}

/// The seeds in `SEEDS=FROM..TO`, or else the usual ones.
pub fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return usual };
    let (from, to) = text.split_once("..").expect("SEEDS is FROM..TO");
    from.parse().unwrap()..to.parse().unwrap()
}
