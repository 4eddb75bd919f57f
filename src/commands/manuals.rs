//! `forelink manuals`, for those who package forelink.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

/// Write the man pages and the shell completions
#[derive(Args)]
#[command(after_help = "Example:\n  forelink manuals ~/.local/share")]
pub struct Manuals {
    /// A directory laid out like /usr/share
    #[arg(value_name = "DIR")]
    output_directory: PathBuf,
}

impl Manuals {
    pub fn execute(self) -> Result<ExitCode> {
        self.write()
            .with_context(|| format!("cannot write to {}", self.output_directory.display()))?;
        Ok(ExitCode::SUCCESS)
    }

    fn write(&self) -> Result<()> {
        let mut command = crate::Arguments::command();
        let pages = self.output_directory.join("man/man1");
        fs::create_dir_all(&pages)?;
        clap_mangen::generate_to(command.clone(), pages)?;
        for (shell, subdirectory, name) in [
            (Shell::Bash, "bash-completion/completions", "forelink"),
            (Shell::Fish, "fish/vendor_completions.d", "forelink.fish"),
            (Shell::Zsh, "zsh/vendor-completions", "_forelink"),
        ] {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command, "forelink", &mut script);
            fs::create_dir_all(self.output_directory.join(subdirectory))?;
            fs::write(self.output_directory.join(subdirectory).join(name), script)?;
        }
        Ok(())
    }
}
