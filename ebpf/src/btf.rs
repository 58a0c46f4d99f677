//! Finds structure members in the kernel's BTF, which aya parses but keeps private.
//!
//! The format is described in the kernel's `Documentation/bpf/btf.rst`.

use crate::Error;

const MAGIC: u16 = 0xeb9f;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
/// `typedef`, `volatile`, `const`, `restrict` and type tags, which wrap another type.
const WRAPPERS: [u32; 5] = [8, 9, 10, 11, 18];
/// Anonymous members nest two or three deep. The limit stops a cycle.
const MAX_NESTING: u32 = 16;

pub struct Btf<'a> {
    /// The type with id `n` is at `n - 1`.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    info: u32,
    size_or_type: u32,
    items: &'a [u8],
}

impl Type<'_> {
    fn kind(&self) -> u32 {
        self.info >> 24 & 0x1f
    }
}

fn word(bytes: &[u8], index: usize) -> Result<u32, Error> {
    let bytes = bytes.get(index * 4..).and_then(|rest| rest.first_chunk());
    bytes.map(|bytes| u32::from_ne_bytes(*bytes)).ok_or(Error::MalformedBtf("it ends early"))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        if bytes.first_chunk() != Some(&MAGIC.to_ne_bytes()) {
            return Err(Error::MalformedBtf("wrong magic number"));
        }
        let section = |field: usize| {
            let start = word(bytes, 1)? as usize + word(bytes, field)? as usize;
            let range = start..start + word(bytes, field + 1)? as usize;
            bytes.get(range).ok_or(Error::MalformedBtf("a section lies outside the file"))
        };

        let mut types = Vec::new();
        let mut rest = section(2)?;
        while !rest.is_empty() {
            let head =
                Type { name: word(rest, 0)?, info: word(rest, 1)?, size_or_type: word(rest, 2)?, items: &[] };
            let count = (head.info & 0xff_ffff) as usize;
            let length = match head.kind() {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * count,
                ENUM | 13 => 8 * count,
                2 | 7..=12 | 16 | 18 => 0,
                _ => {
                    return Err(Error::MalformedBtf("it has a kind of type that this version does not know"));
                }
            };
            let (items, after) =
                rest[12..].split_at_checked(length).ok_or(Error::MalformedBtf("it ends early"))?;
            types.push(Type { items, ..head });
            rest = after;
        }
        Ok(Self { types, strings: section(4)? })
    }

    pub fn size(&self, structure: &str) -> Result<u32, Error> {
        Ok(self.structure(structure)?.size_or_type)
    }

    /// The offset in bits of a member, named like `sock.__sk_common.skc_num`.
    pub fn bit_offset(&self, path: &str) -> Result<u32, Error> {
        let missing = || Error::MissingField(path.to_owned());
        let mut names = path.split('.');
        let mut within = Some(self.structure(names.next().ok_or_else(missing)?)?);
        let mut total = 0_u32;
        for name in names {
            let (offset, member) =
                within.and_then(|within| self.member(within, name, 0)).ok_or_else(missing)?;
            total = total.checked_add(offset).ok_or_else(missing)?;
            within = self.resolve(member);
        }
        Ok(total)
    }

    /// The value of a constant in an enum.
    pub fn constant(&self, enumeration: &str, name: &str) -> Result<u32, Error> {
        let enums = self.types.iter().filter(|ty| ty.kind() == ENUM && self.is_named(ty.name, enumeration));
        let mut items = enums.flat_map(|ty| ty.items.chunks_exact(8));
        let item = items.find(|item| word(item, 0).is_ok_and(|own| self.is_named(own, name)));
        word(item.ok_or_else(|| Error::MissingField(name.to_owned()))?, 1)
    }

    fn structure(&self, name: &str) -> Result<Type<'a>, Error> {
        let found = self.types.iter().find(|ty| ty.kind() == STRUCT && self.is_named(ty.name, name));
        found.copied().ok_or_else(|| Error::MissingField(format!("struct {name}")))
    }

    /// A member's offset and type id, looking inside anonymous members as C does.
    fn member(&self, within: Type<'a>, name: &str, depth: u32) -> Option<(u32, u32)> {
        if !matches!(within.kind(), STRUCT | UNION) || depth > MAX_NESTING {
            return None;
        }
        // With the kind flag set, the top byte is a bitfield's width.
        let mask = if within.info >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        within.items.chunks_exact(12).find_map(|item| {
            let (member, ty, offset) = (word(item, 0).ok()?, word(item, 1).ok()?, word(item, 2).ok()? & mask);
            if member != 0 {
                return self.is_named(member, name).then_some((offset, ty));
            }
            let (inner, ty) = self.member(self.resolve(ty)?, name, depth + 1)?;
            Some((offset.checked_add(inner)?, ty))
        })
    }

    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let by_id = |id: u32| self.types.get((id as usize).checked_sub(1)?).copied();
        std::iter::successors(by_id(id), |ty| by_id(ty.size_or_type))
            .take(MAX_NESTING as usize)
            .find(|ty| !WRAPPERS.contains(&ty.kind()))
    }

    fn is_named(&self, offset: u32, name: &str) -> bool {
        let rest = self.strings.get(offset as usize..).and_then(|text| text.strip_prefix(name.as_bytes()));
        rest.is_some_and(|rest| rest.first() == Some(&0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct outer { int a; const union { int b: 3; }; }`, with the union at bit 64.
    fn sample() -> Vec<u8> {
        let strings = b"\0outer\0a\0b\0";
        #[rustfmt::skip]
        let types: &[u32] = &[
            0, 1 << 24, 4, 32,
            0, 1 << 31 | UNION << 24 | 1, 4, 9, 1, 3 << 24 | 5,
            0, 10 << 24, 2,
            1, STRUCT << 24 | 2, 16, 7, 1, 0, 0, 3, 64,
        ];
        let length = types.len() as u32 * 4;
        let header = [u32::from(MAGIC) | 1 << 16, 24, 0, length, length, strings.len() as u32];
        header.iter().chain(types).flat_map(|word| word.to_ne_bytes()).chain(*strings).collect()
    }

    #[test]
    fn finds_a_bitfield_inside_an_anonymous_member() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.size("outer").unwrap(), 16);
        assert_eq!(btf.bit_offset("outer.a").unwrap(), 0);
        assert_eq!(btf.bit_offset("outer.b").unwrap(), 69);
        assert_eq!(
            btf.bit_offset("outer.c").unwrap_err().to_string(),
            "the kernel's BTF does not describe outer.c"
        );
    }

    #[test]
    fn refuses_every_truncation() {
        let bytes = sample();
        for length in 0..bytes.len() {
            assert!(Btf::parse(&bytes[..length]).is_err(), "accepted {length} bytes");
        }
    }
}
