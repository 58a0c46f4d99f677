//! Numbers, strings and characters, as Go writes them.

use bstr::ByteSlice;

use crate::fault::Result;
use crate::value::{Value, text};

/// Reads the literal that starts the text, and returns its length too. `None` if no literal starts there.
pub fn read(rest: &str) -> Option<Result<(Value, usize)>> {
    let is_digit_at = |at: usize| rest.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
    Some(match rest.bytes().next()? {
        b'`' => match rest[1..].split_once('`') {
            Some((raw, _)) => Ok((text(raw.replace('\r', "")), raw.len() + 2)),
            None => Err("a raw string is not closed".into()),
        },
        b'"' => quoted(rest, '"').map(|(bytes, length)| (text(bytes), length)),
        b'\'' => quoted(rest, '\'').and_then(|(bytes, length)| match (&bytes[..], bytes.chars().count()) {
            (&[byte], _) => Ok((Value::Int(byte.into()), length)),
            (_, 1) => Ok((Value::Int(bytes.chars().map(u32::from).sum::<u32>().into()), length)),
            _ => Err("single quotes hold one character; use double quotes for a string".into()),
        }),
        b'+' | b'-' | b'0'..=b'9' => number(rest),
        b'.' if is_digit_at(1) => number(rest),
        _ => return None,
    })
}

fn number(rest: &str) -> Result<(Value, usize)> {
    let bytes = rest.as_bytes();
    let is_hexadecimal =
        rest.trim_start_matches(['+', '-']).get(..2).is_some_and(|it| it.eq_ignore_ascii_case("0x"));
    let continues = |&at: &usize| match bytes[at] {
        b'+' | b'-' => !is_hexadecimal && bytes[at - 1].eq_ignore_ascii_case(&b'e'),
        byte => byte.is_ascii_alphanumeric() || byte == b'.' || byte == b'_',
    };
    let length = 1 + (1..bytes.len()).take_while(continues).count();
    let word = &rest[..length];
    let value = match !is_hexadecimal && word.contains(['.', 'e', 'E']) {
        true => {
            word.replace('_', "").parse().ok().filter(|number: &f64| number.is_finite()).map(Value::Float)
        }
        false => integer(word).map(Value::Int),
    };
    Ok((value.ok_or("a number is malformed or too large")?, length))
}

/// Reads a whole number in the base that its prefix names. A leading 0 means octal.
pub fn integer(word: &str) -> Option<i64> {
    let word = word.replace('_', "").to_ascii_lowercase();
    let (sign, digits) = word.split_at(usize::from(word.starts_with(['+', '-'])));
    let (digits, base) = match digits.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0o", digits)) => (digits, 8),
        Some(("0b", digits)) => (digits, 2),
        _ => (digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    i64::from_str_radix(&format!("{}{digits}", if sign.is_empty() { "+" } else { sign }), base).ok()
}

fn quoted(whole: &str, quote: char) -> Result<(Vec<u8>, usize)> {
    let (mut bytes, mut rest) = (Vec::new(), whole[1..].chars());
    loop {
        let letter =
            match rest.next().filter(|&letter| letter != '\n').ok_or("a quote is not closed on its line")? {
                letter if letter == quote => return Ok((bytes, whole.len() - rest.as_str().len())),
                '\\' => {
                    match escape(&mut rest, quote).ok_or("a string has an escape that Go does not know")? {
                        Escaped::Byte(byte) => {
                            bytes.push(byte);
                            continue;
                        }
                        Escaped::Letter(letter) => letter,
                    }
                }
                letter => letter,
            };
        bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes());
    }
}

enum Escaped {
    Byte(u8),
    Letter(char),
}

fn escape(rest: &mut std::str::Chars<'_>, quote: char) -> Option<Escaped> {
    let first = rest.next()?;
    let mut digits = |start: u32, count, base| {
        (0..count).try_fold(start, |sum, _| Some(sum * base + rest.next()?.to_digit(base)?))
    };
    Some(match first {
        'x' => Escaped::Byte(digits(0, 2, 16)?.try_into().ok()?),
        '0'..='7' => Escaped::Byte(digits(first.to_digit(8)?, 2, 8)?.try_into().ok()?),
        'u' => Escaped::Letter(digits(0, 4, 16)?.try_into().ok()?),
        'U' => Escaped::Letter(digits(0, 8, 16)?.try_into().ok()?),
        _ if first == quote || first == '\\' => Escaped::Letter(first),
        _ => Escaped::Byte(7 + u8::try_from("abtnvfr".find(first)?).ok()?),
    })
}
