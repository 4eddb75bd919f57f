//! The time that a snapshot would save one start of a program, for `boot report`.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use forelink_engine::Context;
use forelink_record::LinkWork;

use crate::gain::CostModel;
use crate::program::explain_program;

/// Returns `None` if a start of `program` hits already, or cannot be accelerated. The saving is
/// that of a warm start. None of the program's code runs.
pub fn estimate_start_saving(context: &Context, program: &Path) -> Result<Option<Duration>> {
    let explanation = explain_program(context, program.as_os_str())?;
    let is_hit = explanation.plain_start.unwrap_or(explanation.status).hit;
    let Some(cost) = explanation.cost.filter(|_| !is_hit) else { return Ok(None) };
    let work: LinkWork = cost.objects.iter().map(|it| LinkWork::read(Path::new(&it.path))).sum();
    let model = CostModel::measure()?;
    // `loader_ms` is wall-clock time, which a busy system inflates. The model uses CPU time.
    let modelled_ms = work.estimate_cost().stock.as_secs_f64() * 1e3 * model.machine_factor;
    let saving_ms = model.estimate_restore_saving(cost.loader_ms.min(modelled_ms), work);
    Ok(Some(Duration::from_secs_f64(saving_ms / 1e3)))
}
