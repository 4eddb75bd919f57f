//! The help for `forelink run`. The work is in `launcher`, which starts before `main`.

use std::ffi::OsString;

use clap::Args;

/// Start a program accelerated, and prepare it in the background on first use or when stale
///
/// It needs no root and installs nothing. Whatever forelink cannot accelerate runs as usual. With
/// FORELINK=cached it uses the cache and never prepares.
#[derive(Args)]
#[command(after_help = "Example:\n  forelink run -- ffprobe film.mkv")]
pub struct Run {
    /// Prepare first; print the reason and exit 125 if the start would still miss
    #[arg(long)]
    require: bool,
    /// Also accelerate the program's child processes
    #[arg(long)]
    inherit: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROG")]
    command: Vec<OsString>,
}
