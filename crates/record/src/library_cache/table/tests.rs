use super::*;

type Listed<'a> = (&'a str, &'a str, u64);

const Z: Listed = ("libz.so.1", "/lib/libz.so.1", 0);
const M: Listed = ("libm.so.6", "/lib/libm.so.6", 0);
const FAST_M: Listed = ("libm.so.6", "/lib/glibc-hwcaps/v3/libm-2.so", HWCAPS_FLAG);
const A: Listed = ("liba.so.1", "/lib/liba.so.1", 0);

fn file(listed: &[Listed], hwcaps_names: &[&str]) -> Vec<u8> {
    let extensions = size_of::<Header>() + listed.len() * size_of::<Entry>();
    let list = extensions + 24;
    let mut text = Vec::new();
    let mut add = |string: &str| {
        text.extend(string.bytes().chain([0]));
        (list + 4 * hwcaps_names.len() + text.len() - string.len() - 1) as u32
    };
    let mut entry = |&(name, path, capabilities): &Listed| Entry {
        flags: 0x303,
        name: add(name),
        path: add(path),
        oldest_kernel: 0,
        capabilities,
    };
    let entries: Vec<Entry> = listed.iter().map(&mut entry).collect();
    let mut words =
        vec![EXTENSIONS_MAGIC, 1, HWCAPS_TAG, 0, list as u32, 4 * hwcaps_names.len() as u32];
    words.extend(hwcaps_names.iter().map(|name| add(name)));
    let header = Header {
        magic: MAGIC,
        count: listed.len() as u32,
        text_size: text.len() as u32,
        flags: [OWN_BYTE_ORDER, 0, 0, 0],
        extensions: extensions as u32,
        reserved: [0; 3],
    };
    [header.as_bytes(), entries.as_bytes(), words.as_bytes(), &text].concat()
}

fn seen(listed: &[Listed], hwcaps_names: &[&str], path: &str) -> u64 {
    Table::parse(&file(listed, hwcaps_names)).unwrap().digest([path.as_bytes()])
}

#[test]
fn only_the_entries_with_a_name_that_was_sought_count() {
    let before = seen(&[M], &[], M.1);
    assert_eq!(before, seen(&[Z, ("libm.so.10", "/a", 0), M, A], &["v3"], M.1));
    // ld.so takes each of these for the same name.
    for name in ["libm.so.6", "libm.so.006", "libm.so.4294967302"] {
        assert_ne!(before, seen(&[(name, "/opt/other", 0), M], &[], M.1), "{name}");
    }
    assert_ne!(before, seen(&[FAST_M, M], &["v3"], M.1));
    assert_ne!(before, seen(&[(M.0, M.1, 1)], &[], M.1));
    assert_ne!(before, seen(&[Z], &[], M.1));
    // It was found in a default directory, and now has an entry.
    assert_ne!(seen(&[Z], &[], "/usr/lib/libm.so.6"), seen(&[Z, M], &[], "/usr/lib/libm.so.6"));
}

#[test]
fn a_file_in_a_hwcaps_directory_has_a_name_of_its_own() {
    let before = seen(&[FAST_M, M], &["v3"], FAST_M.1);
    assert_eq!(before, seen(&[Z, FAST_M, M], &["v3"], FAST_M.1));
    assert_ne!(before, seen(&[FAST_M], &["v3"], FAST_M.1));
    assert_ne!(before, seen(&[M, FAST_M], &["v3"], FAST_M.1));
    assert_ne!(before, seen(&[FAST_M, M], &["v4"], FAST_M.1));
    assert_ne!(before, seen(&[FAST_M, M], &["v3", "v4"], FAST_M.1));
}

#[test]
fn a_table_in_which_bisecting_might_go_astray_is_refused() {
    let parses =
        |names: [&str; 2]| Table::parse(&file(&names.map(|it| (it, "/a", 0)), &[])).is_some();
    for [higher, lower] in
        [["b", "a"], ["a10", "a9"], ["a1", "az"], ["aa", "a"], ["bé", "a99999999999"]]
    {
        assert!(parses([higher, lower]) && !parses([lower, higher]), "{higher} {lower}");
    }
    for [one, other] in [["é", "a"], ["a2147483648", "a1"]] {
        assert!(!parses([one, other]) && !parses([other, one]), "{one} {other}");
    }
}

#[test]
fn what_a_later_glibc_might_add_is_refused() {
    let known = file(&[M], &[]);
    // The version, the flags, the reserved words, and an extension's tag and flags.
    for offset in [19, 28, 29, 36, 47, 80, 84] {
        let mut changed = known.clone();
        changed[offset] ^= 4;
        assert!(Table::parse(&changed).is_none(), "{offset}");
    }
}

#[test]
fn damage_never_panics_and_never_hides_a_change_to_a_path() {
    let whole = file(&[Z, FAST_M, M, A], &["v2", "v3"]);
    let digest = |file: &[u8]| Table::parse(file).map(|it| it.digest([M.1.as_bytes()]));
    let holds = |file: &[u8], path: &str| memchr::memmem::find(file, path.as_bytes()).is_some();
    assert!((0..whole.len()).all(|length| digest(&whole[..length]).is_none()));

    let old = [OLD_MAGIC, &[0; 5], &file(&[M], &[])].concat();
    let system = std::fs::read("/etc/ld.so.cache").unwrap();
    assert!(digest(&system).is_some());
    let (mut random, mut unchanged) = (fastrand::Rng::with_seed(1), 0);
    for (sample, rounds) in [(&whole, 50_000), (&old, 10_000), (&system, 300)] {
        let before = digest(sample);
        for _ in 0..rounds {
            let mut damaged = sample.clone();
            for _ in 0..random.usize(1..4) {
                let byte = [0, 255, random.u8(..)][random.usize(..3)];
                damaged[random.usize(..sample.len())] = byte;
            }
            if digest(&damaged) == before && *sample == whole {
                assert!(holds(&damaged, M.1) && holds(&damaged, FAST_M.1));
                unchanged += 1;
            }
        }
    }
    assert!(unchanged > 1000, "{unchanged}");
}
