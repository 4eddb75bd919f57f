//! The stubs from glibc's `crti.o` and GCC's `crtbeginS.o`, as x86-64 code.
//!
//! `None` means that the code is something else.

use super::Library;

const END_BRANCH: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// Matches the code at `address`, after any `endbr64`, against hexadecimal bytes. A `near` or
/// `short` in the pattern is a displacement, `near+1` one that an immediate byte follows; their
/// targets are returned.
fn targets<const N: usize>(library: &Library, address: u64, pattern: &str) -> Option<[u64; N]> {
    let code = library.code(address, 96)?;
    let mut rest = code.strip_prefix(&END_BRANCH).unwrap_or(&code);
    let mut targets = Vec::new();
    for part in pattern.split_whitespace() {
        let (bytes, after) = rest.split_at_checked(if part.starts_with("near") { 4 } else { 1 })?;
        rest = after;
        let next = address + (code.len() - rest.len()) as u64 + u64::from(part == "near+1");
        match *bytes {
            [a, b, c, d] => {
                targets.push(next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
            }
            [byte] if part == "short" => {
                targets.push(next.wrapping_add_signed((byte as i8).into()))
            }
            _ if u8::from_str_radix(part, 16) == Ok(bytes[0]) => {}
            _ => return None,
        }
    }
    targets.try_into().ok()
}

/// `_init` calls the profiler's `__gmon_start__`, if there is one.
pub fn is_idle_init(library: &Library, address: u64) -> Option<bool> {
    let [profiler] = targets(
        library,
        address,
        "48 83 ec 08  48 8b 05 near  48 85 c0  74 02  ff d0  48 83 c4 08  c3",
    )?;
    Some(library.is_null(profiler))
}

pub fn is_idle_fini(library: &Library, address: u64) -> Option<bool> {
    targets(library, address, "48 83 ec 08  48 83 c4 08  c3").map(|[]| true)
}

/// Both stubs walk a table for transactional memory, and return if it is empty.
fn finds_empty_table(library: &Library, address: u64, pattern: &str) -> Option<bool> {
    let [start, end, exit] = targets(library, address, pattern)?;
    targets(library, exit, "c3").map(|[]| start == end)
}

/// `frame_dummy` jumps to `register_tm_clones`.
pub fn is_idle_constructor(library: &Library, address: u64) -> Option<bool> {
    let [register] =
        targets(library, address, "e9 near").or_else(|| targets(library, address, "eb short"))?;
    let halves_the_size = "48 8d 3d near  48 8d 35 near  48 29 fe  48 89 f0  48 c1 ee 3f  48 c1 f8 03  48 01 c6  48 d1 fe  74 short";
    finds_empty_table(library, register, halves_the_size)
}

/// `__do_global_dtors_aux` calls `__cxa_finalize` and `deregister_tm_clones`, and sets a flag that
/// only it reads.
pub fn is_idle_destructor(library: &Library, address: u64) -> Option<bool> {
    let pattern = "80 3d near+1 00  75 2b  55  48 83 3d near+1 00  48 89 e5  74 0c  48 8b 3d near  e8 near  e8 near  c6 05 near+1 01  5d  c3  0f 1f 00  c3";
    let [flag, _, handle, finalize, deregister, same_flag] = targets(library, address, pattern)?;
    let [slot] = targets(library, finalize, "ff 25 near")
        .or_else(|| targets(library, finalize, "f2 ff 25 near"))?;
    // A null handle would finalize every library.
    let is_own_handle = library.own_pointer(handle) == Some(handle);
    let is_empty =
        finds_empty_table(library, deregister, "48 8d 3d near  48 8d 05 near  48 39 f8  74 short")?;
    Some(flag == same_flag && is_own_handle && is_empty && library.is_idle_finalizer(slot))
}
