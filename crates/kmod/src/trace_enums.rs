//! Putting the values of enums into trace events' formats.
//!
//! A format names enums that user space cannot know. For each event and each `TRACE_DEFINE_ENUM` of
//! its trace system, a loading kernel scans the event's `print_fmt` and writes the value over the
//! name. This pass makes the same edits in the file and takes the maps off the kernel's list.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use object::elf;

use crate::arch::POINTER_SIZE;
use crate::btf::Btf;
use crate::module::{Contents, Module, Relocation};

/// An array of pointers to `struct trace_eval_map`.
const MAPS: &str = "_ftrace_eval_map";
/// An array of pointers to `struct trace_event_call`.
const EVENTS: &str = "_ftrace_events";

/// Where the kernel's structures have the members that this pass reads. They move between releases.
pub struct Layout {
    event_class: u64,
    event_format: u64,
    class_system: u64,
    class_fields: u64,
    field_type: u64,
    field_size: u64,
    map_system: u64,
    map_name: u64,
    map_value: u64,
}

impl Layout {
    pub fn from_btf(btf: &Btf) -> Result<Self> {
        ensure!(
            btf.size_of("trace_eval_map_item").is_err(),
            "the kernel lists every map in tracefs (CONFIG_TRACE_EVAL_MAP_FILE)"
        );
        Ok(Self {
            event_class: btf.offset_of("trace_event_call", "class")?,
            event_format: btf.offset_of("trace_event_call", "print_fmt")?,
            class_system: btf.offset_of("trace_event_class", "system")?,
            class_fields: btf.offset_of("trace_event_class", "fields_array")?,
            field_type: btf.offset_of("trace_event_fields", "type")?,
            field_size: btf.size_of("trace_event_fields")?.max(POINTER_SIZE),
            map_system: btf.offset_of("trace_eval_map", "system")?,
            map_name: btf.offset_of("trace_eval_map", "eval_string")?,
            map_value: btf.offset_of("trace_eval_map", "eval_value")?,
        })
    }
}

/// An address in a module that is not loaded yet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Place {
    section: usize,
    offset: u64,
}

impl Place {
    fn plus(self, bytes: u64) -> Self {
        Self { offset: self.offset.wrapping_add(bytes), ..self }
    }
}

/// A module's data as it will be after relocation.
struct Memory<'module> {
    module: &'module Module,
    pointers: HashMap<Place, &'module Relocation>,
}

impl<'module> Memory<'module> {
    fn new(module: &'module Module) -> Self {
        let pointers = module.sections.iter().flat_map(|section| {
            let target = section.info as usize;
            let pointers = section.relocations().iter().filter(|r| r.kind == module.arch.pointer());
            pointers.map(move |r| (Place { section: target, offset: r.offset }, r))
        });
        Self { module, pointers: pointers.collect() }
    }

    fn follow(&self, pointer: Place) -> Result<Place> {
        let relocation = self.pointers.get(&pointer).context("a pointer is missing")?;
        let symbol = &self.module.symbols[relocation.symbol];
        let section = symbol.section_index().context("a pointer leads out of the module")?;
        Ok(Place { section, offset: symbol.value.wrapping_add_signed(relocation.addend) })
    }

    fn bytes(&self, place: Place) -> &'module [u8] {
        self.module.sections[place.section].bytes().get(place.offset as usize..).unwrap_or_default()
    }

    fn string(&self, place: Place) -> Result<&'module [u8]> {
        Ok(CStr::from_bytes_until_nul(self.bytes(place)).context("a string has no end")?.to_bytes())
    }

    /// Where each element of the section `name` is.
    fn slots(&self, name: &str) -> impl Iterator<Item = Place> {
        self.module.section_index(name).into_iter().flat_map(|section| {
            let size = self.module.sections[section].bytes().len() as u64;
            (0..size).step_by(POINTER_SIZE as usize).map(move |offset| Place { section, offset })
        })
    }
}

struct Map<'module> {
    slot: Place,
    /// The kernel compares systems by address, so a map never reaches another module's events.
    system: Place,
    name: &'module [u8],
    value: String,
    /// Field types are shared constants, which the kernel copies before it edits them.
    needed_by_field: bool,
}

/// The events that share one format string.
struct Format {
    system: Place,
    events: usize,
}

pub fn map_count(module: &Module) -> usize {
    module.section(MAPS).map_or(0, |section| section.bytes().len() / POINTER_SIZE as usize)
}

/// Returns how many maps the kernel is spared. On an error the module is unchanged.
pub fn apply(module: &mut Module, layout: &Layout) -> Result<usize> {
    let Some(list) = module.section_index(MAPS) else { return Ok(0) };
    let memory = Memory::new(module);
    let maps = memory.slots(MAPS).map(|slot| read_map(&memory, layout, slot));
    let mut maps = maps.collect::<Result<Vec<_>>>()?;
    let formats = read_events(&memory, layout, &mut maps)?;

    let mut edits = Vec::new();
    for (place, format) in formats {
        let original = memory.string(place)?;
        let maps: Vec<&Map> = maps.iter().filter(|map| map.system == format.system).collect();
        let mut text = final_text(original, &maps, format.events)?;
        if text != original {
            let flags = module.sections[place.section].flags;
            ensure!(flags.contains(elf::SHF_WRITE), "a format is not writable");
            text.resize(original.len(), 0);
            edits.push((place, text));
        }
    }
    let kept: Vec<Relocation> = (maps.iter().filter(|map| map.needed_by_field).zip(0..))
        .map(|(map, i)| Relocation { offset: i * POINTER_SIZE, ..*memory.pointers[&map.slot] })
        .collect();
    let spared = maps.len() - kept.len();

    for (place, text) in edits {
        module.overwrite(place.section, place.offset, &text);
    }
    module.sections[list].contents = Contents::Bytes(vec![0; kept.len() * POINTER_SIZE as usize]);
    module.set_relocations(list, kept);
    Ok(spared)
}

fn read_map<'m>(memory: &Memory<'m>, layout: &Layout, slot: Place) -> Result<Map<'m>> {
    let map = memory.follow(slot)?;
    let value = map.plus(layout.map_value);
    ensure!(!memory.pointers.contains_key(&value), "an enum's value is an address");
    let value = memory.bytes(value).first_chunk().context("a map is cut short")?;
    Ok(Map {
        slot,
        system: memory.follow(map.plus(layout.map_system))?,
        name: memory.string(memory.follow(map.plus(layout.map_name))?)?,
        value: i64::from_le_bytes(*value).to_string(),
        needed_by_field: false,
    })
}

/// Finds the formats, and marks the maps that a field's type names, as in `char[NAME_LENGTH]`.
fn read_events(
    memory: &Memory,
    layout: &Layout,
    maps: &mut [Map],
) -> Result<BTreeMap<Place, Format>> {
    let mut formats = BTreeMap::new();
    for slot in memory.slots(EVENTS) {
        let event = memory.follow(slot)?;
        let class = memory.follow(event.plus(layout.event_class))?;
        let system = memory.follow(class.plus(layout.class_system))?;
        let place = memory.follow(event.plus(layout.event_format))?;
        let format = formats.entry(place).or_insert(Format { system, events: 0 });
        ensure!(format.system == system, "two trace systems share a format");
        format.events += 1;

        let mut field = memory.follow(class.plus(layout.class_fields))?.plus(layout.field_type);
        ensure!(
            memory.pointers.contains_key(&field)
                || memory.bytes(field).iter().take(POINTER_SIZE as usize).all(|&byte| byte == 0),
            "an event defines its fields at run time"
        );
        while memory.pointers.contains_key(&field) {
            let field_type = memory.string(memory.follow(field)?)?;
            // Linux 6.17 and later remove attributes from field types, if the module has any map.
            if let Some(map) = maps.first_mut() {
                map.needed_by_field |= memmem::find(field_type, b"__attribute__(").is_some();
            }
            for bound in field_type.split(|&byte| byte == b'[').skip(1) {
                for map in maps.iter_mut().filter(|map| map.system == system) {
                    map.needed_by_field |= bound.starts_with(map.name);
                }
            }
            field = field.plus(layout.field_size);
        }
    }
    Ok(formats)
}

/// What the kernel makes of a format. It goes through all maps once for each event that uses it.
fn final_text(original: &[u8], maps: &[&Map], events: usize) -> Result<Vec<u8>> {
    ensure!(maps.is_empty() || original.is_ascii(), "a format is not ASCII");
    let mut text = original.to_vec();
    for _ in 0..events {
        let mut changed = false;
        for map in maps {
            changed |= substitute(&mut text, map.name, &map.value)?;
        }
        if !changed {
            break;
        }
    }
    for map in maps.iter().filter(|map| map.needed_by_field) {
        ensure!(!substitute(&mut text, map.name, &map.value)?, "a format would be edited twice");
    }
    Ok(text)
}

/// Replaces `name` where the kernel's `update_event_printk` does: not in quotes, numbers or member
/// names. Like the kernel, it passes over the character after a word unseen, even a quote.
fn substitute(text: &mut Vec<u8>, name: &[u8], value: &str) -> Result<bool> {
    if memmem::find(text, name).is_none() {
        return Ok(false);
    }
    let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let span = |text: &[u8], from: usize, inside: &dyn Fn(&u8) -> bool| {
        from + text.iter().skip(from).take_while(|byte| inside(byte)).count()
    };
    let (mut at, mut quoted, mut changed) = (0, false, false);
    while let Some(byte) = text.get(at) {
        match byte {
            b'\\' => at += 1,
            b'"' => quoted = !quoted,
            _ if quoted || !in_word(byte) => {}
            b'0'..=b'9' => at = span(text, at, &u8::is_ascii_alphanumeric),
            _ if text[at..].starts_with(name)
                && !text.get(at + name.len()).is_some_and(in_word) =>
            {
                if value.len() > name.len() {
                    bail!("the value of {} is longer than its name", name.escape_ascii());
                }
                text.splice(at..at + name.len(), value.bytes());
                at += value.len();
                changed = true;
            }
            _ => loop {
                at = span(text, at + 1, &in_word);
                match text.get(at..).unwrap_or_default() {
                    [b'.', ..] => at += 1,
                    [b'-', b'>', ..] => at += 2,
                    _ => break,
                }
            },
        }
        at += 1;
    }
    Ok(changed)
}

#[cfg(test)]
mod tests {
    use super::substitute;

    fn substituted(text: &str, name: &str, value: &str) -> String {
        let mut text = text.as_bytes().to_vec();
        substitute(&mut text, name.as_bytes(), value).unwrap();
        String::from_utf8(text).unwrap()
    }

    #[test]
    fn replaces_whole_names_outside_quotes() {
        for (text, expected) in [
            (r#"{ RED, "RED" }, { RED|RED }"#, r#"{ 7, "RED" }, { 7|7 }"#),
            (r#""a \" RED", RED"#, r#""a \" RED", 7"#),
            ("REDDER, _RED, RED_, RED2, 0xRED", "REDDER, _RED, RED_, RED2, 0xRED"),
            ("REC->RED, a.b->RED, a - RED", "REC->RED, a.b->RED, a - 7"),
            ("RED x.", "7 x."),
            ("RED x->", "7 x->"),
            ("RED \\", "7 \\"),
            // The kernel does not see a quote that follows a word directly.
            (r#"L" RED""#, r#"L" 7""#),
        ] {
            assert_eq!(substituted(text, "RED", "7"), expected);
        }
        assert_eq!(substituted("1 + sizeof(int) * 2", "sizeof(int)", "-4"), "1 + -4 * 2");
    }

    #[test]
    fn a_value_must_fit_in_place_of_its_name() {
        assert_eq!(substituted("RED", "RED", "123"), "123");
        assert!(substitute(&mut b"RED".to_vec(), b"RED", "1234").is_err());
    }
}
