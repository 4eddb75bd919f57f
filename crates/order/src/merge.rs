//! One order from several runs.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail, ensure};

use crate::{Function, Object, Recording, Symbols};

/// A function of the merged order, which joins the calls of several files.
#[derive(Debug)]
pub struct MergedFunction {
    pub function: Function,
    pub(crate) is_from_library: bool,
}

/// Merges the calls in the objects that `names` picks, or else in those that the user built.
///
/// What all runs share comes first. Functions that the same runs called stay together, in the
/// order of their first calls, so a run like any one of them reads few pages that it does not need.
pub fn merge(recordings: &[Recording], names: &[String]) -> Result<Vec<MergedFunction>> {
    let objects: Vec<&Object> = recordings.iter().flat_map(|it| &it.objects).collect();
    for name in names {
        let known = objects.iter().any(|object| object.is_named(name));
        ensure!(known, "{name} was not recorded; these were: {}", list(&objects));
    }
    let is_selected = selection(&objects, names);

    let mut order: Vec<(MergedFunction, Vec<usize>)> = Vec::new();
    let mut indices = HashMap::new();
    for (run, recording) in recordings.iter().enumerate() {
        let objects = recording.objects.iter().filter(|it| is_selected(it));
        for (object, call) in objects.flat_map(|it| it.calls.iter().map(move |call| (it, call))) {
            let index =
                *indices.entry((&call.names, &call.source, call.position)).or_insert(order.len());
            match order.get_mut(index) {
                None => order.push((
                    MergedFunction { function: call.clone(), is_from_library: !object.program },
                    vec![run],
                )),
                Some((_, runs)) if runs.last() != Some(&run) => runs.push(run),
                Some(_) => {}
            }
        }
    }
    if order.is_empty() {
        match advice(recordings, names).first() {
            Some(advice) => bail!("no calls were recorded, because {advice}; then record again"),
            None => {
                bail!("no calls were recorded there; pass --object with one of: {}", list(&objects))
            }
        }
    }
    order.sort_by(|(_, a), (_, b)| (Reverse(a.len()), a).cmp(&(Reverse(b.len()), b)));
    Ok(order.into_iter().map(|(function, _)| function).collect())
}

/// What to do about the symbols that the objects of interest lack.
pub fn advice(recordings: &[Recording], names: &[String]) -> Vec<String> {
    let objects: Vec<&Object> = recordings.iter().flat_map(|it| &it.objects).collect();
    let is_selected = selection(&objects, names);
    let mut blamed: Vec<_> = objects.iter().filter(|object| is_selected(object)).collect();
    if blamed.is_empty() {
        blamed.extend(objects.iter().find(|object| object.program));
    }
    blamed.iter().filter_map(|object| object.advice()).collect()
}

/// A shell or `make` that only starts the user's program is of no interest, nor is the C library.
fn selection<'a>(objects: &[&Object], names: &'a [String]) -> impl Fn(&Object) -> bool + use<'a> {
    let built_any = objects.iter().any(|object| !object.is_from_system());
    move |object| match names {
        [] if built_any => !object.is_from_system(),
        [] => object.program && object.symbols == Symbols::Full,
        _ => names.iter().any(|name| object.is_named(name)),
    }
}

fn list(objects: &[&Object]) -> String {
    let names: BTreeSet<_> = objects.iter().filter_map(|it| it.path.rsplit('/').next()).collect();
    Vec::from_iter(names).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn object(path: &str, calls: &str) -> Object {
        let call = |name: char| Function { names: vec![name.into()], ..Function::default() };
        let calls = calls.chars().map(call).collect();
        let program = !path.contains(".so");
        Object { path: path.into(), program, symbols: Symbols::Full, functions: 26, calls }
    }

    fn merged(runs: Vec<Vec<Object>>, names: &[String]) -> String {
        let recordings: Vec<_> = runs.into_iter().map(Recording::new).collect();
        merge(&recordings, names).unwrap().iter().map(|it| it.function.names[0].as_str()).collect()
    }

    #[test]
    fn common_functions_come_first_and_each_runs_own_stay_together() {
        let runs = ["xmaybz", "pmbaqy", "mabr"].map(|calls| vec![object("/src/app", calls)]);
        assert_eq!(merged(runs.into(), &[]), "mabyxzpqr");
    }

    #[test]
    fn system_libraries_are_left_out_unless_named() {
        let run = |program| vec![vec![object(program, "a"), object("/usr/lib/libc.so.6", "c")]];
        assert_eq!(merged(run("/usr/local/bin/app"), &[]), "a");
        assert_eq!(merged(run("/usr/bin/app"), &[]), "a");
        let built = vec![object("/src/app", "a"), object("/libvips/build/libvips.so", "v")];
        assert_eq!(merged(vec![built], &[]), "av");
        assert_eq!(merged(run("/src/app"), &["libc.so".into()]), "c");
    }
}
