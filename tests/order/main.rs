//! `forelink order`, against real compilers and linkers.

mod check;
mod link;
mod recipes;
mod record;

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

/// A scratch directory in which scripts run, with forelink on their path.
struct Project(TempDir);

impl Project {
    fn new() -> Project {
        Project(tempfile::tempdir().unwrap())
    }

    /// With `work.c`, which has `count` functions, and `main.c`, which calls one in ten of them.
    fn generated(count: usize) -> Project {
        let (mut work, mut declared, mut calls) = (String::new(), String::new(), String::new());
        for index in 0..count {
            let body =
                (0..5).map(|step| format!("x = (x ^ x >> 7) * {}u;", index * 10 + step * 2 + 99));
            let body: String = body.collect();
            writeln!(work, "unsigned f{index}(unsigned x) {{ {body} return x; }}").unwrap();
        }
        for index in (0..count / 10).map(|call| call * 7 % (count / 10) * 10) {
            writeln!(declared, "unsigned f{index}(unsigned);").unwrap();
            writeln!(calls, "x = f{index}(x);").unwrap();
        }
        let main = format!("{declared} int main() {{ unsigned x = 1; {calls} return !x; }}");
        Project::new().with("work.c", &work).with("main.c", &main)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with(self, name: &str, text: &str) -> Project {
        fs::write(self.path(name), text).unwrap();
        self
    }

    fn command(&self, script: &str) -> Command {
        let tools = Path::new(env!("CARGO_BIN_EXE_forelink")).parent().unwrap();
        let path = format!("{}:{}", tools.display(), std::env::var("PATH").unwrap());
        let mut command = Command::new("bash");
        command.args(["-ec", script]).current_dir(&self.0).env("PATH", path);
        command.env_remove("CARGO_TARGET_DIR");
        command
    }

    fn output(&self, script: &str) -> Output {
        self.command(script).output().unwrap()
    }

    /// Returns the standard output of a script that must succeed.
    fn run(&self, script: &str) -> String {
        let Output { status, stdout, stderr } = self.output(script);
        let (stdout, stderr) = (String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
        assert!(status.success(), "{script}\n{status}\n{stdout}{stderr}");
        stdout.into()
    }

    /// Asserts that a script fails, and that its error contains `message`.
    fn refuses(&self, script: &str, message: &str) {
        let output = self.output(script);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains(message), "{script}: {error}");
    }

    fn check(&self, program: &str) -> Value {
        let report = self.run(&format!("forelink order check --json start.order {program}"));
        serde_json::from_str(&report).unwrap()
    }
}

/// The first block of `language` after `heading` in the manual.
fn recipe(heading: &str, language: &str) -> &'static str {
    let section = include_str!("../../docs/function-order.md").split_once(heading).unwrap().1;
    section.split_once(&format!("```{language}\n")).unwrap().1.split_once("```").unwrap().0
}
