//! The names in a cache directory, and of the variables that lead to it.
//!
//! ```text
//! CACHE/KEY/VARIANT.snapshot     KEY comes from the program's mapped headers alone,
//!                                so an unprepared program costs one failed open
//! CACHE/KEY/VARIANT.origin       empty; the start has one snapshot for each real path
//! CACHE/KEY/VARIANT.target       which start the sealed snapshot of this name is for
//! CACHE/KEY/VARIANT.plan
//! CACHE/KEY/VARIANT.bindings     for the start, and VARIANT.dlopen for later loads
//! CACHE/PARTS_KEY/DIGEST.part    the words of libraries, which snapshots share
//! CACHE/runtime/forelink-runtime-DIGEST.so     what `run` names in LD_AUDIT
//! ```

use core::ffi::CStr;

use zerocopy::TryFromBytes;

pub const SYSTEM_CACHE: &str = "/var/cache/forelink";
pub const CACHE_VARIABLE: &str = "FORELINK_CACHE";
/// Lists caches, separated by colons, that starts read after the user's own.
pub const SITE_CACHE_VARIABLE: &str = "FORELINK_SITE_CACHE";
pub const MODE_VARIABLE: &str = "FORELINK";
/// Set to `allow`, it declares that the seccomp filter allows the optional system calls.
pub const OPTIONAL_CALLS_VARIABLE: &str = "FORELINK_OPTIONAL_CALLS";
pub const AUDIT_VARIABLE: &str = "LD_AUDIT";
/// The sixth argument of the runtime's `clone` calls, which the kernel ignores. It tells a tracer
/// that the thread runs none of the program's code.
pub const THREAD_MARKER: u64 = u64::from_le_bytes(*b"forelink");
pub const RUNTIME_PREFIX: &str = "/runtime/forelink-runtime-";
pub const SNAPSHOT_SUFFIX: &str = ".snapshot";
pub const ORIGIN_SUFFIX: &str = ".origin";
pub const TARGET_SUFFIX: &str = ".target";
pub const PART_SUFFIX: &str = ".part";
pub const PARTS_KEY: u64 = 0;
pub const BINDINGS_SUFFIX: &str = ".bindings";
pub const LOADS_SUFFIX: &str = ".dlopen";
/// Set to `dlopen`, it has the runtime print [`HIT_REPORT`] and a path for each load that hits.
pub const REPORT_VARIABLE: &str = "FORELINK_REPORT";
pub const HIT_REPORT: &str = "forelink: dlopen hit: ";
pub const PRELOAD_FILE: &CStr = c"/etc/ld.so.preload";

/// A path of fewer than `CAPACITY` bytes, built without an allocator.
#[derive(Clone, Copy)]
pub struct Name<const CAPACITY: usize> {
    bytes: [u8; CAPACITY],
    length: usize,
}

impl<const CAPACITY: usize> Default for Name<CAPACITY> {
    fn default() -> Self {
        Name { bytes: [0; CAPACITY], length: 0 }
    }
}

impl<const CAPACITY: usize> Name<CAPACITY> {
    pub fn push(&mut self, text: &[u8]) -> &mut Self {
        let end = self.length + text.len();
        if let Some(room) = self.bytes.get_mut(self.length..end) {
            room.copy_from_slice(text);
        }
        self.length = end;
        self
    }

    pub fn push_hex(&mut self, number: u64) -> &mut Self {
        let digit = |index: usize| b"0123456789abcdef"[(number >> (60 - 4 * index)) as usize & 15];
        self.push(&core::array::from_fn::<u8, 16, _>(digit))
    }

    pub fn push_decimal(&mut self, number: u64) -> &mut Self {
        if number >= 10 {
            self.push_decimal(number / 10);
        }
        self.push(&[b'0' + (number % 10) as u8])
    }

    /// Empty, and so the name of nothing, if it grew too long.
    pub fn as_c_str(&self) -> &CStr {
        let text = self.bytes.get(..=self.length).unwrap_or_default();
        CStr::from_bytes_with_nul(text).unwrap_or_default()
    }
}

/// The name of a file in a program's folder.
pub fn entry(variant: u64, suffix: &str) -> Name<32> {
    *Name::default().push_hex(variant).push(suffix.as_bytes())
}

/// `run` sets `LD_AUDIT` to the runtime's path, then this, a [`OnMiss`] and a [`Scope`].
///
/// The loader never reads past the path, because the runtime does not return to it.
/// A privileged start skips each name with a slash in silence. The path alone is what children inherit.
pub const ORDER_SEPARATOR: &[u8] = b":/=";

/// The first argument with which the runtime goes back to `run`. [`REQUIRED`] or an empty one, the
/// program's path, and the arguments that the runtime was given follow.
pub const RETURN_MARK: &CStr = c"forelink: prepare and start again";
pub const REQUIRED: &CStr = c"required";

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum OnMiss {
    RunStock = b's',
    Fail = b'f',
    Prepare = b'p',
    PrepareOrFail = b'r',
}

impl OnMiss {
    /// After one miss, the runtime must not send the program back to the launcher again.
    pub fn choose(mode: Mode, is_required: bool, has_missed: bool) -> OnMiss {
        match (is_required || mode == Mode::Require, has_missed || mode == Mode::Cached) {
            (false, false) => OnMiss::Prepare,
            (true, false) => OnMiss::PrepareOrFail,
            (false, true) => OnMiss::RunStock,
            (true, true) => OnMiss::Fail,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum Scope {
    Program = b'p',
    Descendants = b'd',
}

/// The value of `LD_AUDIT`, if it names the runtime and nothing else.
#[derive(Clone, Copy)]
pub struct Audit<'a> {
    pub runtime: &'a [u8],
    pub cache: &'a [u8],
    /// Absent in a child that inherited the variable.
    pub order: Option<(OnMiss, Scope)>,
}

impl<'a> Audit<'a> {
    /// Whether `variable`, as `NAME=value`, is the one that names the runtime.
    pub fn is_variable(variable: &[u8]) -> bool {
        let value =
            variable.strip_prefix(AUDIT_VARIABLE.as_bytes()).and_then(|it| it.strip_prefix(b"="));
        value.and_then(Audit::parse).is_some()
    }

    pub fn parse(value: &'a [u8]) -> Option<Self> {
        let (runtime, rest) =
            value.split_at_checked(value.iter().take_while(|&&byte| byte != b':').count())?;
        let prefix = RUNTIME_PREFIX.as_bytes();
        let cache =
            runtime.get(..runtime.windows(prefix.len()).rposition(|window| window == prefix)?)?;
        let order = match rest.strip_prefix(ORDER_SEPARATOR) {
            Some(&[on_miss, scope]) => Some((
                OnMiss::try_read_from_bytes(&[on_miss]).ok()?,
                Scope::try_read_from_bytes(&[scope]).ok()?,
            )),
            _ if rest.is_empty() => None,
            _ => return None,
        };
        Some(Audit { runtime, cache, order })
    }
}

/// Whether `value`, that of [`OPTIONAL_CALLS_VARIABLE`], allows those calls.
pub fn declares_optional_calls(value: &[u8]) -> bool {
    value.trim_ascii().eq_ignore_ascii_case(b"allow")
}

/// The value of [`MODE_VARIABLE`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Off,
    Auto,
    /// As `Auto`, but `run` prepares and learns nothing.
    Cached,
    Require,
}

impl Mode {
    pub fn parse(value: Option<&[u8]>) -> Mode {
        match value.unwrap_or_default().trim_ascii() {
            word if word.eq_ignore_ascii_case(b"off") => Mode::Off,
            word if word.eq_ignore_ascii_case(b"require") => Mode::Require,
            word if word.eq_ignore_ascii_case(b"cached") => Mode::Cached,
            _ => Mode::Auto,
        }
    }
}
