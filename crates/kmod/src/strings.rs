//! C strings in binary files.

use std::ffi::CStr;

/// Returns the UTF-8 text before the first zero byte.
pub(crate) fn c_string(bytes: &[u8]) -> Option<&str> {
    CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}
