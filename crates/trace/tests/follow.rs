//! Follows real workloads, and compares what was reported with what they do.

use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Result, bail};
use forelink_trace::{Breakpoint, Observer, SyscallStop, Tracee, follow, shell_status};

#[derive(Default)]
struct Counts {
    execs: usize,
    forks: usize,
    threads: usize,
    last_exits: usize,
    left: usize,
    syscalls: Option<Vec<(i64, SyscallStop)>>,
    fail: bool,
}

impl Observer for Counts {
    type Space = ();

    fn exec(&mut self, thread: &Tracee) -> Result<()> {
        assert_eq!(thread.syscall(libc::SYS_getpid, [0; 6])?, thread.pid().as_raw().into());
        self.execs += 1;
        Ok(())
    }

    fn fork(&mut self, _: &(), _: &Tracee) -> Result<()> {
        if self.fail {
            bail!("no forks");
        }
        self.forks += 1;
        Ok(())
    }

    fn thread(&mut self, _: &mut (), _: &Tracee) -> Result<()> {
        self.threads += 1;
        Ok(())
    }

    fn wants_syscalls(&self, _: &()) -> bool {
        self.syscalls.is_some()
    }

    fn syscall(&mut self, _: &mut (), thread: &Tracee, at: SyscallStop) -> Result<()> {
        self.syscalls.get_or_insert_default().push((thread.registers()?.syscall_number(), at));
        Ok(())
    }

    fn exit(&mut self, _: &mut (), thread: &Tracee, last: bool) -> Result<()> {
        thread.read_word(thread.registers()?.pc())?;
        self.last_exits += usize::from(last);
        Ok(())
    }

    fn leave(&mut self, _: &mut (), _: &Tracee) -> Result<()> {
        self.left += 1;
        Ok(())
    }
}

/// Follows `script`, in which `$0` is the compiled workload.c.
fn run(script: &str, counts: &mut Counts) -> ExitStatus {
    let scratch = tempfile::tempdir().unwrap();
    let program = scratch.path().join("workload");
    let compiled = Command::new("cc").args(["tests/workload.c", "-o"]).arg(&program).status();
    assert!(compiled.unwrap().success());
    follow(Command::new("sh").args(["-c", script]).arg(program), counts).unwrap()
}

#[test]
fn sees_threads_forks_vforks_and_an_exec_from_a_thread() {
    let mut counts = Counts::default();
    assert!(run("exec $0 family", &mut counts).success());
    assert_eq!((counts.execs, counts.forks, counts.threads, counts.last_exits), (4, 1, 5, 3));
}

#[test]
fn signals_and_statuses_pass_through() {
    let status = run("exec $0 signals", &mut Counts::default());
    assert_eq!(status.signal(), Some(libc::SIGRTMIN()));
    assert_eq!(shell_status(status), 128 + libc::SIGRTMIN() as u8);
    assert_eq!(shell_status(run("exit 42", &mut Counts::default())), 42);
}

#[test]
fn a_stopped_child_stays_stopped_until_continued() {
    assert_eq!(run("exec $0 stop", &mut Counts::default()).code(), Some(0));
}

#[test]
fn threads_killed_while_forking_leave_no_child_stuck() {
    let script = "for i in $(seq 60); do $0 exit-while-forking | timeout 300 cat || exit 1; done";
    assert!(run(script, &mut Counts::default()).success());
}

#[test]
fn system_calls_come_in_pairs() {
    let mut counts = Counts { syscalls: Some(Vec::new()), ..Counts::default() };
    assert!(follow(&mut Command::new("true"), &mut counts).unwrap().success());
    let calls = counts.syscalls.unwrap();
    let (pairs, last) = calls.as_chunks();
    assert_eq!(last, [(libc::SYS_exit_group, SyscallStop::Entry)]);
    assert!(pairs.len() > 5);
    for &[entry, exit] in pairs {
        assert_eq!((entry.1, exit), (SyscallStop::Entry, (entry.0, SyscallStop::Exit)));
    }
}

#[test]
fn a_daemon_is_let_go_and_runs_on() {
    let scratch = tempfile::tempdir().unwrap();
    let script = "(until [ -e go ]; do sleep 0.05; done; : >done) &";
    let mut counts = Counts::default();
    follow(Command::new("sh").args(["-c", script]).current_dir(&scratch), &mut counts).unwrap();
    assert!(counts.left > 0);
    std::fs::write(scratch.path().join("go"), "").unwrap();
    assert!((0..600).any(|_| {
        std::thread::sleep(Duration::from_millis(50));
        scratch.path().join("done").exists()
    }));
}

#[test]
fn a_missing_program_is_an_error() {
    let error = follow(&mut Command::new("/no/such/program"), &mut Counts::default()).unwrap_err();
    assert!(format!("{error:#}").contains("No such file"), "{error:#}");
}

#[test]
fn the_workload_continues_after_an_observer_error() {
    let mut counts = Counts { fail: true, ..Counts::default() };
    assert_eq!(run("true | true && exit 7", &mut counts).code(), Some(7));
    assert!(counts.left > 0);
}

/// Sets a breakpoint on each program's first instruction, and panics when it is hit.
struct PanickingObserver;

impl Observer for PanickingObserver {
    type Space = Breakpoint;

    fn exec(&mut self, thread: &Tracee) -> Result<Breakpoint> {
        thread.set_breakpoint(thread.registers()?.pc())
    }

    fn fork(&mut self, parent: &Breakpoint, _: &Tracee) -> Result<Breakpoint> {
        Ok(*parent)
    }

    fn trap(&mut self, _: &mut Breakpoint, _: &Tracee) -> Result<bool> {
        panic!("a deliberate panic");
    }

    fn leave(&mut self, breakpoint: &mut Breakpoint, thread: &Tracee) -> Result<()> {
        thread.clear_breakpoint(breakpoint)
    }
}

#[test]
fn the_workload_continues_after_a_panic_at_a_breakpoint() {
    let status = follow(Command::new("sh").args(["-c", "exit 7"]), &mut PanickingObserver);
    assert_eq!(status.unwrap().code(), Some(7));
}
