//! Boot logs: where the time goes, and what to do about it.
//!
//! Data flows one way: `input` → `log` → `timeline` → `report` → `diff`, `chart`. All times are
//! microseconds on the kernel's clock.

pub mod advice;
pub mod chart;
mod clock;
mod diagnosis;
pub mod diff;
pub mod input;
mod line;
mod log;
mod markers;
mod memory;
mod modules;
mod phases;
mod prefix;
pub mod report;
mod split;
pub mod timeline;
pub mod trace;
pub mod user_space;

pub use line::Quote;
pub use memory::select_largest;

/// A duration as people read it.
pub fn milliseconds(microseconds: u64) -> String {
    format!("{:.1} ms", microseconds as f64 / 1000.0)
}

/// `text`, cut to at most `width` characters.
pub fn shorten(text: &str, width: usize) -> String {
    if text.chars().nth(width).is_none() {
        return text.to_owned();
    }
    text.chars().take(width.saturating_sub(1)).chain(['…']).collect()
}
