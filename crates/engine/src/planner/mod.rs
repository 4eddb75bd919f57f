//! All decisions about the cache, as pure functions: which recipe a start gets, what to do next for
//! it, what its result is, and what to evict.

mod backoff;
mod eviction;
mod recipes;
mod steps;
mod trust;

pub use backoff::{Decision, RequestState, SERIES_GAP, plan_request};
pub use eviction::{Eviction, Owner, plan_evictions};
pub use recipes::{choose_recipe, choose_recipe_id};
pub use steps::{
    Action, EVICTED, EntryState, Outcome, StartGoal, StartState, State, Step, plan_next_step,
};
pub use trust::choose_loader_trust;
