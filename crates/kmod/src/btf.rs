//! Just enough of BTF, the kernel's type information, to find structure members and variables.
//!
//! The format is in Documentation/bpf/btf.rst. A module's BTF continues that of a base: its string
//! offsets start where the base's strings end.

use anyhow::{Context, Result, bail, ensure};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use crate::strings::c_string;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const VARIABLE: u32 = 14;

pub struct Btf<'data> {
    types: Vec<Type<'data>>,
    strings: &'data [u8],
    base_strings: &'data [u8],
}

struct Type<'data> {
    name: u32,
    kind: u32,
    size: u32,
    /// For a structure or union, three words a member: name, type and offset in bits.
    tail: &'data [U32],
}

impl<'data> Btf<'data> {
    pub fn parse(data: &'data [u8], base: Option<&Btf<'data>>) -> Result<Self> {
        let (header, _) = <[U32; 6]>::read_from_prefix(data).ok().context("BTF is cut short")?;
        let [magic, header_size, types_at, types_size, strings_at, strings_size] =
            header.map(|word| word.get() as usize);
        ensure!(magic & 0xff_ffff == 0x01_eb9f, "BTF has an unknown version");
        let part = |at: usize, size: usize| {
            data.get(header_size + at..header_size + at + size).context("BTF is cut short")
        };
        let words = <[U32]>::ref_from_bytes(part(types_at, types_size)?);
        let mut words = words.ok().context("BTF is damaged")?;

        let mut types = Vec::new();
        while let Some(([name, info, size], rest)) = words.split_first_chunk() {
            let (kind, count) = (info.get() >> 24 & 0x1f, info.get() as usize & 0xffff);
            let length = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | VARIABLE | 17 => 1,
                3 => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                _ => bail!("BTF has the unknown kind {kind}"),
            };
            let tail;
            (tail, words) = rest.split_at_checked(length).context("BTF is cut short")?;
            types.push(Type { name: name.get(), kind, size: size.get(), tail });
        }
        let base_strings = base.map_or(&[][..], |base| base.strings);
        Ok(Self { types, strings: part(strings_at, strings_size)?, base_strings })
    }

    fn name(&self, offset: u32) -> Option<&'data str> {
        match (offset as usize).checked_sub(self.base_strings.len()) {
            Some(own) => c_string(self.strings.get(own..)?),
            None => c_string(&self.base_strings[offset as usize..]),
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = &'data str> {
        self.types.iter().filter(|t| t.kind == VARIABLE).filter_map(|t| self.name(t.name))
    }

    fn composite(&self, name: &str) -> Result<&Type<'data>> {
        let found = (self.types.iter())
            .find(|t| [STRUCT, UNION].contains(&t.kind) && self.name(t.name) == Some(name));
        found.with_context(|| format!("the kernel's BTF has no {name}"))
    }

    /// The size of a structure or union.
    pub fn size_of(&self, name: &str) -> Result<u64> {
        Ok(self.composite(name)?.size.into())
    }

    /// The offset of a member in bytes. Only for BTF without a base.
    pub fn offset_of(&self, name: &str, member: &str) -> Result<u64> {
        let bits = self.find_member(self.composite(name)?, member, 3);
        Ok(bits.with_context(|| format!("the kernel's {name} has no member {member}"))? / 8)
    }

    /// Searches unnamed structures and unions too, `depth` levels down.
    fn find_member(&self, outer: &Type, member_name: &str, depth: u32) -> Option<u64> {
        outer.tail.chunks_exact(3).find_map(|member| {
            // The top byte may hold the width of a bit field.
            let bits = u64::from(member[2].get() & 0xff_ffff);
            match self.name(member[0].get())? {
                "" => {
                    let inner = self.types.get((member[1].get() as usize).checked_sub(1)?)?;
                    [STRUCT, UNION].contains(&inner.kind).then_some(())?;
                    Some(bits + self.find_member(inner, member_name, depth.checked_sub(1)?)?)
                }
                name => (name == member_name).then_some(bits),
            }
        })
    }
}
