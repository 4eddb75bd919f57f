//! When the background worker builds a start, so that it does not keep recording what goes stale or
//! vanishes before it pays.

use std::time::Duration;

/// Builds that are closer together than this count as one series.
pub const SERIES_GAP: Duration = Duration::from_secs(10 * 60);
/// A first build and one rebuild are normal, and wait for nothing.
const IMMEDIATE_BUILD_COUNT: u32 = 2;
const FIRST_DELAY: Duration = Duration::from_secs(4);
const MAX_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default)]
pub struct RequestState {
    /// Whether the program has been replaced or removed since the request, or a search path removed.
    pub is_obsolete: bool,
    /// Whether the start has no recipe, and has not been requested before.
    pub is_first_request: bool,
    /// Whether the program's path or a search path of its last new start has vanished since.
    pub has_temporary_predecessor: bool,
    /// The builds of the present series.
    pub build_count: u32,
    /// The time since the latest change to one of the start's files.
    pub stable_time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Build,
    /// Examine it again after this time.
    Wait(Duration),
    /// Build it only if it is requested again.
    Skip,
    Discard,
}

pub fn plan_request(state: &RequestState) -> Decision {
    let delay =
        state.build_count.checked_sub(IMMEDIATE_BUILD_COUNT).map_or(Duration::ZERO, |excess| {
            FIRST_DELAY.saturating_mul(2u32.saturating_pow(excess)).min(MAX_DELAY)
        });
    match *state {
        RequestState { is_obsolete: true, .. } => Decision::Discard,
        RequestState { is_first_request: true, has_temporary_predecessor: true, .. } => {
            Decision::Skip
        }
        RequestState { stable_time, .. } if stable_time < delay => {
            Decision::Wait(delay - stable_time)
        }
        _ => Decision::Build,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rebuild_doubles_the_time_for_which_the_files_must_be_stable() {
        let wait = |seconds| Decision::Wait(Duration::from_secs(seconds));
        for (build_count, stable_seconds, expected) in [
            (0, 0, Decision::Build),
            (1, 0, Decision::Build),
            (2, 1, wait(3)),
            (2, 4, Decision::Build),
            (4, 0, wait(16)),
            (u32::MAX, 0, wait(30)),
            (u32::MAX, 30, Decision::Build),
        ] {
            let stable_time = Duration::from_secs(stable_seconds);
            let state = RequestState { build_count, stable_time, ..RequestState::default() };
            assert_eq!(plan_request(&state), expected, "{state:?}");
        }
    }

    #[test]
    fn a_start_like_one_that_vanished_needs_a_second_request() {
        let state = RequestState { has_temporary_predecessor: true, ..RequestState::default() };
        assert_eq!(plan_request(&state), Decision::Build);
        let state = RequestState { is_first_request: true, ..state };
        assert_eq!(plan_request(&state), Decision::Skip);
        assert_eq!(plan_request(&RequestState { is_obsolete: true, ..state }), Decision::Discard);
    }
}
