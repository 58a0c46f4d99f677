//! Reads from the start of a program's file why the kernel would not execute it.

/// Enough for a `#!` line, and for the name of an ELF file's loader where linkers put it.
pub const HEAD_BYTES: usize = 1024;

#[derive(Debug, PartialEq)]
pub enum Flaw {
    Crlf,
    ByteOrderMark,
    /// The file names this interpreter or loader, so it is at fault if a file was not found.
    Needs(String),
    OtherProcessor,
    UnknownFormat,
}

impl Flaw {
    /// `place` says where files were looked for.
    pub fn explain(&self, place: &str) -> String {
        match self {
            Self::Crlf => {
                "the script has Windows (CRLF) line ends, so its `#!` line ends in a carriage return. \
                           Save it with Unix line ends"
                    .into()
            }
            Self::ByteOrderMark => {
                "the script has a byte order mark before its `#!` line. Save it without one".into()
            }
            Self::Needs(path) => format!("its interpreter {path:?} is missing {place}"),
            Self::OtherProcessor => "it was built for another kind of processor".into(),
            Self::UnknownFormat => "it is not a binary, and does not start with a `#!` line".into(),
        }
    }
}

/// What could be wrong with a file that failed to start. `None` if its first bytes do not say.
pub fn flaw(head: &[u8]) -> Option<Flaw> {
    match head {
        [] => None,
        [b'#', b'!', ..] if env_flaw(head) == Some(Flaw::Crlf) => Some(Flaw::Crlf),
        [b'#', b'!', ..] => Some(needs(interpreter_line(head)?.0)),
        [0xef, 0xbb, 0xbf, b'#', b'!', ..] => Some(Flaw::ByteOrderMark),
        [0x7f, b'E', b'L', b'F', ..] if number(head, 18, 2)? != OWN_MACHINE => Some(Flaw::OtherProcessor),
        [0x7f, b'E', b'L', b'F', ..] => loader(head).map(Flaw::Needs),
        _ => Some(Flaw::UnknownFormat),
    }
}

/// The program that a script has `env` look for. Its exec succeeds even if there is none. This allocates nothing, so a
/// forked child may call it.
pub fn name_for_env(head: &[u8]) -> Option<&[u8]> {
    let (interpreter, argument) = interpreter_line(head)?;
    let is_name = !argument.is_empty() && !argument.starts_with(b"-") && !argument.contains(&b'/');
    let length = argument.len() - argument.iter().rev().take_while(|&&byte| byte == b' ').count();
    (interpreter.ends_with(b"/env") && is_name).then_some(&argument[..length])
}

/// What is wrong with a script for which `env` finds no program.
pub fn env_flaw(head: &[u8]) -> Option<Flaw> {
    name_for_env(head).map(needs)
}

fn needs(interpreter: &[u8]) -> Flaw {
    if interpreter.ends_with(b"\r") {
        Flaw::Crlf
    } else {
        Flaw::Needs(String::from_utf8_lossy(interpreter).into())
    }
}

/// The interpreter and its argument, split as the kernel splits them.
fn interpreter_line(head: &[u8]) -> Option<(&[u8], &[u8])> {
    let is_blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let line = head.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let line = &line[line.iter().position(|byte| !is_blank(byte))?..];
    let (interpreter, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    Some((interpreter, &rest[rest.iter().take_while(|byte| is_blank(byte)).count()..]))
}

/// The `e_machine` of elf(5).
const OWN_MACHINE: usize = if cfg!(target_arch = "x86_64") {
    62
} else if cfg!(target_arch = "aarch64") {
    183
} else {
    243
};

/// The path in the `PT_INTERP` segment of a 64-bit ELF file.
fn loader(head: &[u8]) -> Option<String> {
    const PT_INTERP: usize = 3;
    let (table, size, count) = (number(head, 32, 8)?, number(head, 54, 2)?, number(head, 56, 2)?);
    let mut segments = (0..count).map_while(|index| head.get(table.checked_add(index * size)?..));
    let segment = segments.find(|segment| number(segment, 0, 4) == Some(PT_INTERP))?;
    let path = std::ffi::CStr::from_bytes_until_nul(head.get(number(segment, 8, 8)?..)?).ok()?;
    Some(path.to_string_lossy().into())
}

fn number(bytes: &[u8], at: usize, length: usize) -> Option<usize> {
    Some(bytes.get(at..at + length)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scripts_flaw_is_read_from_its_first_line() {
        let needs = |path: &str| Some(Flaw::Needs(path.into()));
        for (head, expected) in [
            ("#!/bin/sh\r\necho\r\n", Some(Flaw::Crlf)),
            ("#! /usr/bin/env  python3\r\n", Some(Flaw::Crlf)),
            ("#!/usr/bin/env -S python3 -u\r\n", needs("/usr/bin/env")),
            ("#!/usr/bin/perl -w\r\n", needs("/usr/bin/perl")),
            ("#!\t/opt/ruby", needs("/opt/ruby")),
            ("\u{feff}#!/bin/sh\n", Some(Flaw::ByteOrderMark)),
            ("echo\n", Some(Flaw::UnknownFormat)),
            ("#! \n", None),
        ] {
            assert_eq!(flaw(head.as_bytes()), expected, "{head:?}");
        }
    }

    #[test]
    fn a_binary_names_its_loader_and_no_damage_to_it_causes_a_panic() {
        let head = std::fs::read("/bin/sh").unwrap()[..HEAD_BYTES].to_vec();
        assert!(matches!(flaw(&head), Some(Flaw::Needs(path)) if path.contains("/ld-")));
        assert_eq!(flaw(&[&head[..18], &[20, 0]].concat()), Some(Flaw::OtherProcessor));
        for at in 0..HEAD_BYTES - 8 {
            flaw(&head[..at]);
            flaw(&[&head[..at], &[0xff; 8], &head[at + 8..]].concat());
        }
    }
}
