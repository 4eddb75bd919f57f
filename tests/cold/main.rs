//! `learn` and page plans, end to end.

mod learn;
mod plans;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use tempfile::TempDir;

const FORELINK: &str = env!("CARGO_BIN_EXE_forelink");

/// A directory with a cache of its own.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Scratch {
        Scratch(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A shell command in the directory, with `forelink` in its path.
    fn command(&self, script: &str) -> Command {
        let tools = std::path::Path::new(FORELINK).parent().unwrap().display();
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", script]).current_dir(&self.0).env_clear();
        command.env("PATH", format!("{tools}:/usr/sbin:/usr/bin:/sbin:/bin"));
        command.env("FORELINK_CACHE", self.path("cache"));
        command
    }

    fn attempt(&self, script: &str) -> Output {
        self.command(script).output().unwrap()
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        let output = self.attempt(script);
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, script: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(script)).unwrap()
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::write(self.path(name), text).unwrap();
    }
}
