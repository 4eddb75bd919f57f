//! Runs the commands of the README and the guides, and compares their output with the page.
//!
//! Each `sh` block, and each `$ ` line of a `console` block, must exit with status 0. A block is
//! skipped if the comment `<!-- tested in PATH -->` precedes it, where PATH is the test that covers it.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use regex::{Captures, Regex};

use crate::{package, script, with_dpkg};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const STEP_SEPARATOR: &str = "=== next step ===";

#[derive(Debug, PartialEq)]
struct Step {
    command: String,
    expected_output: String,
}

fn parse_console_block(block: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for line in block.lines() {
        match (line.strip_prefix("$ "), steps.last_mut()) {
            (Some(command), _) => {
                steps.push(Step { command: command.into(), expected_output: String::new() })
            }
            (None, Some(step)) => step.expected_output += &format!("{line}\n"),
            (None, None) => panic!("a console block does not begin with a command: {line}"),
        }
    }
    steps
}

fn parse_steps(markdown: &str) -> Vec<Step> {
    let (mut steps, mut is_skipped) = (Vec::new(), false);
    let mut events = Parser::new(markdown);
    while let Some(event) = events.next() {
        match event {
            Event::Html(html) => {
                if let Some(comment) = html.strip_prefix("<!-- tested in ") {
                    let path = comment.split_whitespace().next().unwrap();
                    assert!(Path::new(REPOSITORY).join(path).exists(), "{path} does not exist");
                    is_skipped = true;
                }
            }
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) if !is_skipped => {
                let read_text = |event| match event {
                    Event::Text(text) => Some(text.into_string()),
                    _ => None,
                };
                let block: String = events.by_ref().map_while(read_text).collect();
                match &*language {
                    "sh" => steps.push(Step { command: block, expected_output: String::new() }),
                    "console" => steps.extend(parse_console_block(&block)),
                    _ => {}
                }
            }
            Event::End(TagEnd::CodeBlock) => is_skipped = false,
            _ => {}
        }
    }
    steps
}

/// Masks what varies between machines and runs: column widths, measurements, and non-zero counts.
fn normalize_line(line: &str) -> String {
    static NUMBER: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"-?\d+(\.\d+)*(%| [KMG]iB)?").unwrap());
    let masked = NUMBER.replace_all(line, |it: &Captures| if &it[0] == "0" { "0" } else { "N" });
    masked.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Returns the first line of `expected` that `actual` lacks. The lines must occur in order, and `…`
/// stands for the rest of a line. A speed-up is not compared, since its wording depends on timing.
fn find_missing_line<'a>(expected: &'a str, actual: &str) -> Option<&'a str> {
    let mut actual_lines = actual.lines().map(normalize_line);
    expected.lines().find(|line| {
        let line = normalize_line(line);
        match line.split_once('…') {
            _ if line.is_empty() || line == "…" || line.contains(" Nx") => false,
            Some((prefix, _)) => !actual_lines.any(|it| it.starts_with(prefix)),
            None => !actual_lines.any(|it| it == line),
        }
    })
}

fn read_steps(page: &str) -> Vec<Step> {
    parse_steps(&std::fs::read_to_string(Path::new(REPOSITORY).join(page)).unwrap())
}

/// Runs `steps` in one shell of `user`. `enter_arguments` select the root for `enter`.
fn run_steps(steps: &[Step], user: &str, enter_arguments: &[&str]) {
    assert!(steps.iter().any(|step| !step.expected_output.is_empty()), "no step has output");
    let mut commands = String::new();
    for Step { command, .. } in steps {
        // `set -e` ignores a failure on the left of `&&`.
        commands += &format!("echo '{STEP_SEPARATOR}'\n{command}\n[ $? = 0 ]\n");
        if command.contains("forelink run") {
            commands += &format!("sudo '{REPOSITORY}/tests/wait-for-workers' \"$HOME\"\n");
        }
    }
    let arguments = [enter_arguments, &["/tests/manual", user, &commands]].concat();
    let transcript = script("tests/systems/enter", &arguments);
    let outputs: Vec<_> = transcript.split(STEP_SEPARATOR).skip(1).collect();
    assert_eq!(outputs.len(), steps.len(), "{transcript}");
    for (Step { command, expected_output }, output) in steps.iter().zip(outputs) {
        println!("$ {command}{output}");
        assert_eq!(find_missing_line(expected_output, output), None, "`{command}` lacks a line");
    }
}

#[test]
fn readme() {
    let mut steps = read_steps("README.md");
    for step in &mut steps {
        step.command = step.command.replace("cargo run --release --", "forelink");
    }
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).output().unwrap().stdout;
    let command = format!("PATH=$PATH:'{}/bin'", String::from_utf8(sysroot).unwrap().trim_end());
    steps.insert(0, Step { command, expected_output: String::new() });
    // Another user may be unable to read the toolchain.
    run_steps(&steps, "root", &["/"]);
}

#[test]
fn programs_guide() {
    run_steps(&read_steps("docs/programs.md"), "alice", &["/"]);
}

#[test]
fn builds_guide() {
    run_steps(&read_steps("docs/builds.md"), "alice", &["/"]);
}

#[test]
fn systems_guide() {
    let enter_arguments = ["--copy", package(), &with_dpkg("bookworm")];
    run_steps(&read_steps("docs/systems.md"), "alice", &enter_arguments);
}

#[test]
fn clusters_guide() {
    run_steps(&read_steps("docs/clusters.md"), "alice", &["/"]);
}

#[test]
fn images_guide() {
    // In a chroot, another user cannot create the user namespace that `--root` needs.
    run_steps(&read_steps("docs/images.md"), "root", &["/"]);
}

#[test]
fn only_marked_blocks_are_skipped() {
    let markdown = "<!-- tested in tests/run -->\n```sh\nskipped\n```\n\n```sh\nfirst\n```\n\n\
                    ```lua\nfile\n```\n\n```console\n$ second\noutput\n$ third\n```\n";
    let expected = [("first\n", ""), ("second", "output\n"), ("third", "")]
        .map(|(command, output)| Step { command: command.into(), expected_output: output.into() });
    assert_eq!(parse_steps(markdown), expected);
}

#[test]
fn changed_words_zero_counts_and_another_order_are_reported() {
    let expected = "hits  5 (100%)\n…\nsize 1.50 MiB in …\n";
    for (actual, missing_line) in [
        ("hits 2 (50%)\nmore\nsize 900.00 KiB in /cache", None),
        ("hits 0 (0%)\nsize 1.50 MiB in /cache", Some("hits  5 (100%)")),
        ("misses 5 (100%)\nsize 1.50 MiB in /cache", Some("hits  5 (100%)")),
        ("size 1.50 MiB in /cache\nhits 5 (100%)", Some("size 1.50 MiB in …")),
    ] {
        assert_eq!(find_missing_line(expected, actual), missing_line, "{actual}");
    }
}
