//! What the commands that write a tree of modules anew have in common.

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgAction, Args};
use forelink_kmod::digest::Digest;
use forelink_kmod::signing_key::SigningKey;
use forelink_kmod::tree::Outcome;
use forelink_kmod::{Kernel, Module, Signatures, Tree};
use serde::Serialize;

use crate::output::{Format, progress};

#[derive(Args)]
pub struct Rewrite {
    /// The kernel that will load the modules: a vmlinuz, an arm64 Image or a vmlinux
    #[arg(long, value_name = "IMAGE")]
    pub kernel: PathBuf,
    /// Where to write the new tree; it must be absent or empty
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// The modules, such as /lib/modules/RELEASE; plain, xz, zstd or gzip
    #[arg(value_name = "MODULES_DIR")]
    pub modules: PathBuf,
    /// Sign every module with this private key and its certificate, in PEM or DER
    #[arg(long, num_args = 2, value_names = ["KEY", "CERT"], action = ArgAction::Set, group = "signatures")]
    sign: Option<Vec<PathBuf>>,
    /// sha256, sha384 or sha512 [default: that of the old signature, or else sha256]
    #[arg(long, requires = "sign", conflicts_with_all = ["drop_signatures", "keep_signatures"])]
    digest: Option<Digest>,
    /// Write unsigned modules, which a kernel that enforces signatures refuses
    #[arg(long, group = "signatures")]
    drop_signatures: bool,
    /// Only decompress signed modules, so that their signatures stay valid
    #[arg(long, group = "signatures")]
    keep_signatures: bool,
    #[command(flatten)]
    pub format: Format,
}

impl Rewrite {
    /// Passes each module of `tree` through `edit`, with progress and the choice about signatures.
    pub fn run<T: Send>(
        &self,
        kernel: &Kernel,
        tree: &Tree,
        edit: impl Fn(&mut Module) -> Result<T> + Sync,
    ) -> Result<Written<T>> {
        let signatures = match self.sign.as_deref() {
            Some([key, certificate]) => {
                Signatures::Sign(Box::new(SigningKey::open(key, certificate)?), self.digest)
            }
            _ if self.drop_signatures => Signatures::Drop,
            _ if self.keep_signatures => Signatures::Keep,
            _ => Signatures::Refuse,
        };
        let bar = progress("Rewriting", tree.modules().len());
        let outcomes = tree.rewrite(&self.out, kernel, &signatures, edit, |_| bar.inc(1));
        bar.finish_and_clear();
        let (out, release) = (self.out.display().to_string(), kernel.release().to_owned());
        Ok(Written {
            out,
            release,
            unfollowed_links: tree.list_unfollowed_links(),
            modules: outcomes?,
        })
    }
}

#[derive(Serialize)]
pub struct Written<T> {
    out: String,
    release: String,
    unfollowed_links: Vec<String>,
    pub modules: Vec<Outcome<T>>,
}

impl<T> Written<T> {
    /// The closing lines, with `totals` if any module was rewritten.
    pub fn summary(&self, totals: &str) -> String {
        let kept = self.modules.iter().filter(|module| module.edit.is_none()).count();
        let mut text = format!("Modules written to {}: {}\n", self.out, self.modules.len());
        for link in &self.unfollowed_links {
            text += &format!("Link copied but not followed: {link}\n");
        }
        if kept > 0 {
            text += &format!("Only decompressed, to keep their signatures: {kept}\n");
        }
        if kept < self.modules.len() {
            text += &format!("{totals}\n");
        }
        text + &format!("Run `depmod {}` once the tree is in place.", self.release)
    }

    /// The sum of a figure over the modules that were rewritten.
    pub fn total(&self, figure: impl Fn(&T) -> usize) -> usize {
        self.modules.iter().filter_map(|module| module.edit.as_ref()).map(figure).sum()
    }
}
