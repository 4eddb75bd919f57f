//! Android's `logcat -b all`, in the formats `threadtime` and `time`, also with `-v monotonic`.
//!
//! logd converts the kernel's timestamps to wall-clock times, and splits `tag: message` into a
//! padded tag and a message. This undoes both: the kernel's banner is time 0.

use std::fmt::Write;
use std::sync::LazyLock;

use regex::Regex;

use crate::line::{DAY_US, Record, parse_fractional_seconds, parse_time_of_day};
use crate::markers::get_banner_rank;
use crate::prefix::strip_vendor_prefix;

static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?x) ^ (?: (?<date> [0-9-]{5,10}) \ )? (?<time> [0-9:]+ \. [0-9]+) \ +
        (?: (?: [a-z0-9_]+ \ + )? (?<pid> [0-9]+) \ + [0-9]+ \ (?<priority> [VDIWEF]) \ (?<tag> .*?)
          | (?<short_priority> [VDIWEF]) / (?<short_tag> .*?) \( \ * (?<short_pid> [0-9]+) \) )
        : (?: \ | $ )",
    )
    .expect("the pattern is valid")
});

#[derive(Default)]
pub struct LogcatConverter {
    /// The date and time of the latest banner.
    origin: Option<(String, u64)>,
}

impl LogcatConverter {
    /// Appends `line` to `output` as a record. Returns `None` if it is no logcat entry.
    pub fn convert(&mut self, line: &str, output: &mut String) -> Option<()> {
        let line = line.trim();
        line.starts_with(|first: char| first.is_ascii_digit()).then_some(())?;
        let captures = ENTRY.captures(line)?;
        let get_either = |names: [&str; 2]| {
            names.iter().find_map(|name| captures.name(name)).map_or("", |group| group.as_str())
        };
        let (tag, message) = (get_either(["tag", "short_tag"]).trim(), &line[captures[0].len()..]);
        let joined = match tag.strip_suffix(']').and_then(|tag| tag.rsplit_once(':')) {
            _ if tag.is_empty() => message.to_owned(),
            // logd drops a message's own tag if it repeats the task in a vendor's prefix.
            Some((_, task)) if strip_vendor_prefix(tag).is_empty() => {
                format!("{tag}{}: {message}", task.trim())
            }
            _ => format!("{tag}: {message}"),
        };
        let text = strip_vendor_prefix(joined.trim_start());
        // logd takes a kernel line's pid from the vendor's prefix, where there is one.
        let is_kernel = get_either(["pid", "short_pid"]) == "0" || text.len() < joined.trim().len();
        let date = captures.name("date").map_or("", |date| date.as_str());
        let time_of_day = parse_time_of_day(&captures["time"]);
        let time = time_of_day.or_else(|| parse_fractional_seconds(&captures["time"]));
        if is_kernel && get_banner_rank(text).is_some() {
            self.origin = time.map(|time| (date.to_owned(), time));
        }
        let record = Record {
            is_kernel,
            level: Some(match get_either(["priority", "short_priority"]) {
                "F" => 2,
                "E" => 3,
                "W" => 4,
                "I" => 6,
                _ => 7,
            }),
            kernel_time: match &self.origin {
                Some(origin) => time.and_then(|time| get_elapsed_time(origin, date, time)),
                None => time.filter(|_| time_of_day.is_none()),
            },
            monotonic_time: None,
            text,
            unit: "",
        };
        writeln!(output, "{record}").ok()
    }
}

/// Returns `None` where the wall clock was evidently set since `origin`.
fn get_elapsed_time(
    (origin_date, origin_time): &(String, u64),
    date: &str,
    time: u64,
) -> Option<u64> {
    if date == origin_date {
        return time.checked_sub(*origin_time);
    }
    (time + DAY_US).checked_sub(*origin_time).filter(|elapsed| *elapsed < DAY_US / 24)
}
