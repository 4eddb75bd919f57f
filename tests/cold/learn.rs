//! What `learn` prepares and keeps.

use crate::Scratch;

/// Each recipe's program, by file name, and its state.
fn states(scratch: &Scratch) -> Vec<String> {
    let status = scratch.json("forelink status --json");
    let describe = |entry: &serde_json::Value| {
        let name = entry["program"].as_str().unwrap().rsplit('/').next().unwrap();
        format!("{name} {}", entry["state"].as_str().unwrap())
    };
    let mut states: Vec<_> = status["entries"].as_array().unwrap().iter().map(describe).collect();
    states.sort();
    states
}

#[test]
fn the_workload_keeps_its_input_output_and_status() {
    let scratch = Scratch::new();
    let output = scratch.attempt("echo text | forelink learn -- sh -c 'cat; exit 7'");
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"text\n"[..]));
    assert_eq!(states(&scratch), ["cat hit", "sh hit"]);
    assert_eq!(scratch.run("forelink learn -- sh -c 'kill $$' || echo $?"), "143\n");

    let missing = scratch.attempt("forelink learn -- no-such-program");
    assert!(!missing.status.success());
    assert!(String::from_utf8_lossy(&missing.stderr).contains("no-such-program"));
}

#[test]
fn each_start_has_its_own_variables_and_directory() {
    let scratch = Scratch::new();
    scratch.write("lib.c", "int answer(void) { return 0; }");
    scratch.write("main.c", "int answer(void); int main(void) { return answer(); }");
    scratch.run("mkdir sub; cc -shared -o sub/liba.so lib.c; cc -o app main.c -Lsub -la");
    scratch.run("forelink learn -- sh -c 'cd sub; LD_LIBRARY_PATH=. ../app'");
    assert_eq!(states(&scratch), ["app hit", "sh hit"]);
}

#[test]
fn programs_that_are_gone_or_static_leave_no_recipe() {
    let scratch = Scratch::new();
    scratch.write("main.c", "int main(void) {}");
    scratch.run("cc -o brief main.c; cc -static -o whole main.c");
    let report = scratch.run("forelink learn -- sh -ec './brief; ./whole; rm brief' 2>&1");
    assert!(report.contains("statically linked") && !report.contains("brief"), "{report}");
    assert_eq!(states(&scratch), ["rm hit", "sh hit"]);
}

#[test]
fn runs_add_up_under_any_name_and_outlast_prepare_and_refresh() {
    let scratch = Scratch::new();
    scratch.run("cp /bin/true app; ln -s app alias; forelink learn ./app; forelink learn ./alias");
    scratch.run("forelink prepare ./app; cp /bin/false app; forelink refresh");
    assert_eq!(scratch.json("cat cache/recipes/*.learned")["starts"], 2);
    assert_eq!(states(&scratch), ["app hit"]);
    assert_eq!(scratch.run("forelink clean ./app >/dev/null; find cache -type f"), "");
}

#[test]
fn a_later_format_is_not_overwritten() {
    let scratch = Scratch::new();
    scratch.run("forelink learn true; for f in cache/recipes/*.learned; do echo '{\"format\":99}' >$f; done");
    let output = scratch.attempt("forelink learn true");
    assert!(String::from_utf8_lossy(&output.stderr).contains("a later forelink"), "{output:?}");
    assert_eq!(scratch.json("cat cache/recipes/*.learned")["format"], 99);
}

#[test]
fn what_the_first_release_stored_is_read_whole() {
    let (scratch, stored) = (Scratch::new(), env!("CARGO_MANIFEST_DIR"));
    scratch.run(&format!(
        "install -D -m 644 -t cache/recipes '{stored}'/tests/cold/stored-by-0.1.0/*
        forelink refresh"
    ));
    assert_eq!(states(&scratch), ["python3 hit"]);
    assert_eq!(scratch.json("forelink prefetch --boot --json")[0]["program"], "/usr/bin/python3");
    let import = "forelink run --require -- /usr/bin/python3 -S -c 'import _bz2'";
    assert!(scratch.run(&format!("FORELINK_REPORT=dlopen {import} 2>&1")).contains("hit: "));
}

#[test]
fn a_full_cache_drops_nothing_that_was_learned() {
    let scratch = Scratch::new();
    scratch.run("forelink learn true; forelink prepare cat; forelink prepare --limit 1K ls");
    assert_eq!(states(&scratch), ["cat over_limit", "ls hit", "true hit"]);
}

#[test]
fn children_may_be_signalled_while_they_wait_to_be_prepared() {
    let scratch = Scratch::new();
    // The sender is static, so its calls do not wait for the tracer. Each child needs preparing.
    scratch.write(
        "send.c",
        r#"#include <signal.h>
        #include <stdio.h>
        #include <sys/wait.h>
        #include <unistd.h>
        int main(void) {
            int signals[] = {SIGSTOP, SIGCONT, SIGWINCH, SIGKILL, SIGTERM, SIGRTMIN}, status;
            for (int round = 0; round < 6; round++) {
                char variable[] = {'L', 'D', '_', 'A' + round, '=', 0}, *variables[] = {variable, 0};
                int ends[2];
                pipe(ends);
                int child = vfork();
                if (child == 0)
                    dup2(ends[0], 0), close(ends[1]), execle("/bin/cat", "cat", (char *)0, variables);
                usleep(5000);
                kill(child, signals[round]);
                close(ends[0]), close(ends[1]);
                waitpid(child, &status, WUNTRACED);
                printf("%x\n", status);
                if (WIFSTOPPED(status)) kill(child, SIGCONT), wait(0);
            }
        }"#,
    );
    scratch.run("cc -static -o send send.c");
    assert_eq!(scratch.run("forelink learn ./send"), scratch.run("./send"));
}
