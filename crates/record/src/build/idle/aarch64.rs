//! The stubs from glibc's `crti.o` and GCC's `crtbeginS.o`, as aarch64 code.
//!
//! `None` means that the code is something else.

use super::Library;

/// `nop`, `bti c`, `paciasp` and `autiasp`.
const HINTS: [u32; 4] = [0xd503_201f, 0xd503_245f, 0xd503_233f, 0xd503_23bf];

/// Matches the code at `address` against hexadecimal instructions, of which `a|b` is either and
/// `hint` may be absent. One with a suffix may have any immediate: a `page` for `adrp`, an offset
/// from that page in units of a `byte` or a `word`, or a `jump`. The last three's targets are returned.
fn targets<const N: usize>(library: &Library, address: u64, pattern: &str) -> Option<[u64; N]> {
    let code = library.code(address, 96)?;
    let words = code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word));
    let mut words = (address..).step_by(4).zip(words).peekable();
    let (mut targets, mut pages) = (Vec::new(), [0; 32]);
    for part in pattern.split_whitespace() {
        if part == "hint" {
            words.next_if(|(_, word)| HINTS.contains(word));
            continue;
        }
        let (at, word) = words.next()?;
        let (choices, kind) = part.split_once(':').unwrap_or((part, ""));
        let signed =
            |value: u32, bits: u32| i64::from((value << (32 - bits)) as i32 >> (32 - bits));
        let immediate = match kind {
            "page" => {
                let distance = signed(word >> 5 << 2 | word >> 29 & 3, 21) << 12;
                pages[word as usize & 31] = (at & !0xfff).wrapping_add_signed(distance);
                0x60ff_ffe0
            }
            "byte" | "word" => {
                let offset = u64::from(word >> 10 & 0xfff) * if kind == "word" { 8 } else { 1 };
                targets.push(pages[word as usize >> 5 & 31] + offset);
                0x003f_fc00
            }
            "jump" => {
                targets.push(at.wrapping_add_signed(signed(word, 26) * 4));
                0x03ff_ffff
            }
            _ => 0,
        };
        choices.split('|').find(|it| u32::from_str_radix(it, 16) == Ok(word & !immediate))?;
    }
    targets.try_into().ok()
}

/// `_init` calls `call_weak_fn`, which jumps to the profiler's `__gmon_start__` if there is one.
pub fn is_idle_init(library: &Library, address: u64) -> Option<bool> {
    let [call] =
        targets(library, address, "hint a9bf7bfd 910003fd 94000000:jump a8c17bfd hint d65f03c0")?;
    let [profiler, _] =
        targets(library, call, "90000000:page f9400000:word b4000040 14000000:jump d65f03c0")?;
    Some(library.is_null(profiler))
}

pub fn is_idle_fini(library: &Library, address: u64) -> Option<bool> {
    targets(library, address, "hint a9bf7bfd 910003fd a8c17bfd hint d65f03c0").map(|[]| true)
}

/// Both stubs walk a table for transactional memory, and return if it is empty. `rest` follows the
/// loading of its two ends.
fn finds_empty_table(library: &Library, address: u64, rest: &str) -> Option<bool> {
    let pattern = format!("90000000:page 91000000:byte 90000001:page 91000021:byte {rest}");
    targets(library, address, &pattern).map(|[start, end, _]| start == end)
}

/// `frame_dummy` jumps to `register_tm_clones`.
pub fn is_idle_constructor(library: &Library, address: u64) -> Option<bool> {
    let [register] = targets(library, address, "hint 14000000:jump")?;
    let halves_the_size = "cb000021 d37ffc22 8b810c41 9341fc21 b40000c1
        90000002:page f9400042:word b4000062 aa0203f0 d61f0200 d65f03c0";
    finds_empty_table(library, register, halves_the_size)
}

/// `__do_global_dtors_aux` calls `__cxa_finalize` and `deregister_tm_clones`, and sets a flag that
/// only it reads.
pub fn is_idle_destructor(library: &Library, address: u64) -> Option<bool> {
    let pattern = "hint a9be7bfd 910003fd f9000bf3  90000013:page 39400260:byte 35000140|37000140
        90000000:page f9400000:word b4000080  90000000:page f9400000:word 94000000:jump
        94000000:jump 52800020 39000260:byte  f9400bf3 a8c27bfd hint d65f03c0";
    let [flag, _, handle, finalize, deregister, same_flag] = targets(library, address, pattern)?;
    let [slot, _] =
        targets(library, finalize, "hint 90000010:page f9400211:word 91000210:byte d61f0220")?;
    // A null handle would finalize every library.
    let is_own_handle = library.own_pointer(handle) == Some(handle);
    let compares =
        "eb00003f 540000c0 90000001:page f9400021:word b4000061 aa0103f0 d61f0200 d65f03c0";
    let is_empty = finds_empty_table(library, deregister, compares)?;
    Some(flag == same_flag && is_own_handle && is_empty && library.is_idle_finalizer(slot))
}
