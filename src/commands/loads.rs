//! The `dlopen` calls of a command, as `explain` and `bench` show them.

use forelink_record::DlopenCall;

use crate::output;

const MAX_CALLS_SHOWN: usize = 12;

/// The most expensive loads, and the sums. Empty if there are none.
pub fn render_calls(loads: &[DlopenCall]) -> String {
    if loads.is_empty() {
        return String::new();
    }
    let mut sorted: Vec<_> = loads.iter().collect();
    sorted.sort_by(|one, other| other.ms.total_cmp(&one.ms));
    let rows = sorted.iter().take(MAX_CALLS_SHOWN).map(|load| {
        let state = load.miss.as_ref().map_or("hit".into(), |it| format!("miss: {it}"));
        vec![format!("{:.2}", load.ms), load.objects.to_string(), load.path.clone(), state]
    });
    let sum = |is_hit| {
        let chosen = loads.iter().filter(|load| load.miss.is_none() == is_hit);
        chosen.fold((0, 0.0), |(count, ms), load| (count + 1, ms + load.ms))
    };
    let ((hits, hit_ms), (misses, miss_ms)) = (sum(true), sum(false));
    format!(
        "\n{}dlopen hits: {hits}, {hit_ms:.2} ms on the stock loader. Misses: {misses}, \
         {miss_ms:.2} ms.{}\n",
        output::table(&["stock ms", "objects", "dlopen", "state"], rows),
        if loads.len() > MAX_CALLS_SHOWN { " `--json` lists all." } else { "" }
    )
}
