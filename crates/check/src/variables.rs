//! The environment variables that ld.so reads. No others are stored or compared.

use forelink_format::digest;

/// All names that glibc 2.31 to 2.44 reads during a start. `prepare` declines a loader whose
/// strings name another one.
const LOADER_VARIABLES: &[u8] =
    b"GLIBC_TUNABLES LD_ASSUME_KERNEL LD_AUDIT LD_BIND_NOT LD_BIND_NOW \
    LD_DEBUG LD_DEBUG_OUTPUT LD_DYNAMIC_WEAK LD_HWCAP_MASK LD_LIBRARY_PATH LD_ORIGIN_PATH \
    LD_PREFER_MAP_32BIT_EXEC LD_PRELOAD LD_PROFILE LD_PROFILE_OUTPUT LD_SHOW_AUXV \
    LD_TRACE_LOADED_OBJECTS LD_TRACE_PRELINKING LD_USE_LOAD_BIAS LD_VERBOSE LD_WARN \
    MALLOC_ARENA_MAX MALLOC_ARENA_TEST MALLOC_CHECK_ MALLOC_MMAP_MAX_ MALLOC_MMAP_THRESHOLD_ \
    MALLOC_PERTURB_ MALLOC_TOP_PAD_ MALLOC_TRIM_THRESHOLD_";

/// Whether ld.so reads `variable`, which is `NAME=value` or a name alone.
pub fn is_loader_variable(variable: &[u8]) -> bool {
    let name = variable.split(|&byte| byte == b'=').next().unwrap_or_default();
    (name.starts_with(b"LD_") || name.starts_with(b"GLIBC_") || name.starts_with(b"MALLOC_"))
        && LOADER_VARIABLES.split(|&byte| byte == b' ').any(|known| known == name)
}

/// Names bindings and page plans. It leaves out the tunables, whose values ld.so only stores: they
/// change no symbol look-up, and bindings are validated against the objects that were found.
pub fn variables_digest<'a>(variables: impl Iterator<Item = &'a [u8]>) -> u64 {
    digest_all_variables(variables.filter(|variable| variable.starts_with(b"LD_")))
}

/// The same for any order of the variables.
pub(crate) fn digest_all_variables<'a>(variables: impl Iterator<Item = &'a [u8]>) -> u64 {
    variables.fold(0, |sum, variable| sum.wrapping_add(digest(variable, 0)))
}
