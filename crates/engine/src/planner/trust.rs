//! Which loader a command may run for a start.

use forelink_model::Recipe;
use forelink_record::LoaderTrust;

use super::steps::StartGoal;

/// `is_declared` is the value of `prepare --trust-loader`.
pub fn choose_loader_trust(
    goal: StartGoal,
    is_declared: bool,
    stored: Option<&Recipe>,
) -> LoaderTrust<'_> {
    use StartGoal::*;
    match goal {
        // These commands run the program, and so its loader.
        Run | Learn | EnsureCurrent => LoaderTrust::Any,
        Prepare(_) if is_declared => LoaderTrust::Any,
        Prepare(_) | ApplyPolicy(_) => LoaderTrust::SystemOnly,
        LearnCalls | Refresh | Explain | Check | Verify => {
            let fingerprint = stored.and_then(|recipe| recipe.trusted_loader.as_deref());
            fingerprint.map_or(LoaderTrust::SystemOnly, LoaderTrust::Fingerprint)
        }
    }
}
