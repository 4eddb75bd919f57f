//! A report takes at most 3 times the size of its log, and says so when it cannot have that.

use std::process::{Command, Output, Stdio};

use crate::{FORELINK, saved};

const LOG_BYTES: usize = 12 << 20;

/// Runs a report with `limit_bytes` of heap, which `ulimit -d` counts without the program's code.
fn run_with_limit(log: &str, limit_bytes: usize) -> Output {
    let script = format!("ulimit -d {}; exec \"$0\" boot report --json \"$1\"", limit_bytes / 1024);
    let file = saved(log);
    Command::new("sh")
        .args(["-c", &script, FORELINK])
        .arg(file.path())
        .stdout(Stdio::null())
        .output()
        .unwrap()
}

/// Repeats `template`, with a rising number for `#` and a rising timestamp for `TIME`.
fn generate_log(template: &str) -> String {
    let mut log = "[    0.000000] Linux version 6.12.0\n".to_owned();
    for index in 0.. {
        let time = format!("[{:5}.{:06}]", index / 50, index % 50 * 20_000);
        log += &template.replace("TIME", &time).replace('#', &index.to_string());
        if log.len() >= LOG_BYTES {
            break;
        }
    }
    log
}

#[test]
fn three_times_the_logs_size_is_enough() {
    for template in [
        "TIME hello #\n",
        "TIME calling  f#+0x0/0x10 @ 1\nTIME initcall f#+0x0/0x10 returned -19 after 15000 usecs\n",
        "TIME calling  f#+0x0/0x10 @ 1\n",
        "TIME box systemd[1]: Starting unit#.service...\n",
    ] {
        let output = run_with_limit(&generate_log(template), 3 * LOG_BYTES);
        assert!(output.status.success(), "{template}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn a_lower_limit_gives_an_error() {
    let log = generate_log("TIME hello #\n");
    // The first is too little for the text, and the second for its lines.
    for limit_bytes in [LOG_BYTES / 2, LOG_BYTES * 3 / 2] {
        let output = run_with_limit(&log, limit_bytes);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && error.contains("out of memory"), "{error}");
    }
}
