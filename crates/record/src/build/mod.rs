//! From recordings to a snapshot: find what moves, prove it on one more recording, plan the restore.

mod conditions;
mod directories;
mod idle;
mod library_cache;
mod model;
mod parts;
mod patches;
mod plan;
mod plt;
mod resolvers;

use anyhow::Result;
use forelink_format::Span;

use crate::Declined;
use crate::entry::BuildFailure;
use crate::file_system::Marker;
use crate::inputs::Inputs;
use crate::machine::build_for;
use crate::record::{Layout, Pin, Recording, Subject, fixed_bases, record};
use library_cache::ReportedWords;
use model::Model;
pub use parts::{Part, part_name};
use plan::Plan;

/// What is left to chance, so that `verify` can make the same choices again.
#[derive(Clone, Copy, Default)]
pub struct Choices<'a> {
    pub cpu: Option<usize>,
    pub fixed: Option<FixedBase>,
    /// The cache's file system marker.
    pub marker: Option<&'a std::path::Path>,
}

#[derive(Clone, Copy)]
pub enum FixedBase {
    Random,
    At(u64),
}

pub struct Built {
    pub bytes: Vec<u8>,
    pub parts: Vec<Part>,
    pub inputs: Inputs,
    /// Set if the snapshot only records that, and under which conditions, the program is declined.
    pub declined: Option<Declined>,
    pub libraries: usize,
}

pub fn build(subject: Subject, choices: Choices) -> Result<Built> {
    build_for(subject.loader.machine.as_deref(), || record_and_plan(subject, choices))
}

fn record_and_plan(subject: Subject, choices: Choices) -> Result<Built> {
    let pin = Pin::to(choices.cpu)?;
    let mut inputs = Inputs::new(subject.program)?;
    let (mut plan, first, declined) = match observe_and_plan(subject, &mut inputs, choices) {
        Ok((plan, first)) => (plan, Some(first), None),
        Err(error) => (
            Plan::default(),
            None,
            Some(BuildFailure::wrap(error, &inputs).downcast::<Declined>()?),
        ),
    };
    let draft = &mut plan.draft;
    if let Some(Declined(reason)) = &declined {
        inputs.settle()?;
        draft.header.declined = Span::append_string(&mut draft.text, reason.as_bytes());
    }
    // A profile describes its machine's first processor.
    draft.header.cpu = if subject.loader.machine.is_some() { 0 } else { pin.cpu as u32 };
    let marker = choices.marker.and_then(Marker::open);
    conditions::add_conditions(draft, subject, &inputs, first.as_ref(), marker)?;

    let (parts, bytes) = (std::mem::take(&mut plan.parts), plan.into_bytes());
    Ok(Built {
        bytes,
        parts,
        inputs,
        declined,
        libraries: first.map_or(0, |it| it.objects.len() - 1),
    })
}

fn observe_and_plan(
    subject: Subject,
    inputs: &mut Inputs,
    choices: Choices,
) -> Result<(Plan, Recording)> {
    subject.vet()?;
    let first = record(subject, inputs, Layout::FIRST)?;
    inputs.settle()?;
    let alignment = first.alignment;
    let later = |round| Layout { round, alignment, bind_now: false };
    let second = record(subject, inputs, later(1))?;
    let reported = ReportedWords::find(&first, &second);
    let first = reported.clear(first);
    let mut model = Model::compare(&first, &reported.clear(second), inputs)?;
    model.prove(&reported.clear(record(subject, inputs, later(2))?), inputs)?;

    library_cache::normalize_dangling_pointers(&mut model);
    match inputs.get_library_cache_index() {
        Some(index) => reported.add_fills(&mut model, &first, index),
        None if first.keeps_library_cache => crate::decline!("the loader cannot read ld.so.cache"),
        None => {}
    }
    model.take_devices(&first, inputs)?;
    resolvers::defer(&mut model, &first, inputs)?;
    plt::bind(&mut model, subject, &first, inputs)?;
    resolvers::check_relocation_order(&model, &first, inputs)?;
    idle::leave_out(&mut model, &first, inputs)?;

    let fixed_base = choices.fixed.map(|base| match base {
        FixedBase::At(address) => address,
        FixedBase::Random => fastrand::u64(fixed_bases()).next_multiple_of(first.alignment),
    });
    let mut plan = plan::plan(model, &first, inputs, fixed_base)?;
    resolvers::list_copies(&mut plan.draft, inputs)?;
    crate::bind::add_dlopen_offsets(&mut plan.draft.header, subject, inputs)?;
    plan.draft.header.resume = subject.loader.resume;
    plan.draft.header.debug_state = subject.loader.debug_state;
    plan.draft.header.debug_probe = subject.loader.debug_probe;
    Ok((plan, first))
}

impl Subject<'_> {
    pub fn vet(&self) -> Result<()> {
        /// These make the loader print, or bind otherwise than a snapshot does.
        const UNSUPPORTED: [&str; 7] = [
            "LD_AUDIT",
            "LD_BIND_NOT",
            "LD_DEBUG",
            "LD_DYNAMIC_WEAK",
            "LD_PROFILE",
            "LD_SHOW_AUXV",
            "LD_TRACE_",
        ];
        self.program.vet()?;
        self.loader.vet(&self.program.interpreter)?;
        let mut names = Vec::new();
        for variable in
            self.variables.iter().map(|variable| variable.to_string_lossy().into_owned())
        {
            let name = variable.split('=').next().unwrap_or_default().to_owned();
            if UNSUPPORTED.iter().any(|unsupported| name.starts_with(unsupported)) {
                crate::decline!("{name} is set");
            }
            if names.contains(&name) {
                crate::decline!("{name} is set twice");
            }
            names.push(name);
        }
        Ok(())
    }
}
