//! An entry's format version is a digest of the source text that defines its layout.
//!
//! Any change to a field's name, type or position, or to an enum's variants, is then a new version
//! without a manual step. Comments and white space do not count.

/// The definitions that all kinds of entry share.
pub(crate) const COMMON: u64 = digest_source(
    0,
    concat!(
        include_str!("bindings.rs"),
        include_str!("container.rs"),
        include_str!("file.rs"),
        include_str!("patch.rs"),
        include_str!("region.rs"),
        include_str!("settings.rs"),
    ),
);

/// FNV-1a over `source`, continued from `seed`.
pub(crate) const fn digest_source(seed: u64, source: &str) -> u64 {
    const PRIME: u64 = 0x100_0000_01b3;
    let (mut digest, mut rest, mut is_comment) = (seed, source.as_bytes(), false);
    while let [byte, tail @ ..] = rest {
        is_comment = *byte != b'\n' && (is_comment || matches!(rest, [b'/', b'/', ..]));
        if !is_comment && *byte > b' ' {
            digest = (digest ^ *byte as u64).wrapping_mul(PRIME);
        }
        rest = tail;
    }
    digest
}

#[cfg(test)]
mod tests {
    use super::digest_source;

    const LAYOUT: &str = "struct Extent { offset: u64, length: u64 }";

    #[test]
    fn swapped_fields_change_the_version() {
        let swapped = "struct Extent { length: u64, offset: u64 }";
        assert_ne!(digest_source(0, LAYOUT), digest_source(0, swapped));
    }

    #[test]
    fn comments_and_white_space_keep_the_version() {
        let commented =
            "/// A range.\r\nstruct Extent {\n\toffset: u64, // In bytes.\n length: u64\n}";
        assert_eq!(digest_source(0, LAYOUT), digest_source(0, commented));
    }
}
