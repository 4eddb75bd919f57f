//! The command line: arguments, progress, tables and JSON.

mod commands;
mod launcher;
mod limits;
mod output;
mod root;

use std::process::ExitCode;

use clap::Parser;

/// Does Linux's start-up linking once, ahead of time.
#[derive(Parser)]
#[command(name = "forelink", version)]
struct Arguments {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    Arguments::parse().command.execute().unwrap_or_else(|error| {
        eprintln!("forelink: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::{Command, CommandFactory};

    fn leaves(command: &Command, path: &str) -> Vec<(String, Command)> {
        let below = |child: &Command| leaves(child, &format!("{path} {}", child.get_name()));
        match command.has_subcommands() {
            true => command.get_subcommands().flat_map(below).collect(),
            false => vec![(path.trim().to_owned(), command.clone())],
        }
    }

    #[test]
    fn each_command_has_an_example_and_is_in_the_reference() {
        let reference = include_str!("../docs/reference.md");
        for (name, command) in leaves(&super::Arguments::command(), "") {
            let example = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(example.contains(&format!("forelink {name}")), "{name} has no example");
            assert!(reference.contains(&format!("`{name}")), "{name} is not in the reference");
        }
    }
}
