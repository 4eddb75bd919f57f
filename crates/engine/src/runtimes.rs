//! Installs the runtime beside new entries, for those who run them from a cache that they cannot write.

use forelink_model::PrepareMode;
use forelink_record::peek_stat_call;

use crate::context::Context;
use crate::launch::install_runtime;
use crate::report::Row;

/// Root's entries for smaller programs serve direct starts: `run` costs about what they gain.
const MIN_LIBRARY_COUNT: usize = 8;

/// Installs the runtime that each of `rows` needs. Where that fails, `run` reports the cause.
pub fn install_runtimes<'a>(context: &Context, rows: impl IntoIterator<Item = &'a Row>) {
    let (store, mut installed) = (&context.store, Vec::new());
    let is_root = nix::unistd::geteuid().is_root();
    let is_for_run = |row: &Row| {
        !is_root || row.mode == PrepareMode::Portable || row.library_count >= MIN_LIBRARY_COUNT
    };
    let accelerated = rows.into_iter().filter(|row| row.kind.is_some() && is_for_run(row));
    for stat_call in accelerated.filter_map(|row| peek_stat_call(store.path(), &row.key)) {
        if !installed.contains(&stat_call) {
            let _ = install_runtime(store, stat_call);
            installed.push(stat_call);
        }
    }
}
