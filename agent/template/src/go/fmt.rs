//! One value under one verb of Go's `fmt`.

use std::fmt::Write;

use bstr::{ByteSlice, ByteVec};

use crate::methods;
use crate::value::Value;

/// What stands between a `%` and its verb.
#[derive(Clone, Copy, Default)]
pub struct Flags {
    pub plus: bool,
    pub minus: bool,
    pub sharp: bool,
    pub space: bool,
    pub zero: bool,
    pub width: usize,
    pub precision: Option<usize>,
}

/// The value as `%v` gives it.
pub fn plain(value: &Value) -> Vec<u8> {
    with_verb(value, 'v', Flags::default())
}

/// The value as an action prints it.
pub fn for_output(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => b"<no value>".into(),
        // A template follows a pointer before it prints.
        _ if value.type_name().starts_with('*') && methods::string(value).is_none() => {
            plain(value).split_off(1)
        }
        _ => plain(value),
    }
}

/// The values as `print` gives them: with a space between two that are not strings.
pub fn print(values: &[Value]) -> Vec<u8> {
    let is_text = |value: &Value| matches!(value, Value::Text(_) | Value::Digits(_));
    let spaced = |(at, value): (usize, &Value)| {
        let space = if at > 0 && !is_text(value) && !is_text(&values[at - 1]) { &b" "[..] } else { b"" };
        [space, &plain(value)].concat()
    };
    values.iter().enumerate().flat_map(spaced).collect()
}

pub fn with_verb(value: &Value, verb: char, flags: Flags) -> Vec<u8> {
    let is_go_syntax = verb == 'v' && flags.sharp;
    let formatted = match (value, verb) {
        (_, 'T') => Some(pad(value.type_name().into(), flags)),
        (_, 'v' | 's' | 'q' | 'x' | 'X') if let Some(string) = methods::string(value) => {
            Some(with_verb(&string, verb, flags))
        }
        (Value::Nil, 'v') => Some(pad(b"<nil>".into(), flags)),
        (Value::Bool(flag), 'v' | 't') => Some(pad(flag.to_string().into(), flags)),
        (&Value::Int(number), _) => integer(number.into(), verb, flags),
        (&Value::Uint(number), _) => integer(number.into(), verb, flags),
        (&Value::Float(number), _) => float(number, verb, flags),
        (Value::Text(bytes), _) if is_go_syntax => string(bytes, 'q', Flags { sharp: false, ..flags }),
        (Value::Text(bytes), _) => string(bytes, verb, flags),
        (Value::List(_) | Value::Map(_) | Value::Struct(_), _) => Some(collection(value, verb, flags)),
        _ => None,
    };
    formatted.unwrap_or_else(|| [format!("%!{verb}(").into(), with_type(value), b")".into()].concat())
}

/// The value as a complaint about a verb shows it.
pub fn with_type(value: &Value) -> Vec<u8> {
    if let Value::Nil = value {
        plain(value)
    } else {
        [value.type_name().into(), b"=".into(), plain(value)].concat()
    }
}

/// The verb applies to each of the members.
fn collection(value: &Value, verb: char, flags: Flags) -> Vec<u8> {
    let is_go_syntax = verb == 'v' && flags.sharp;
    let member = |value: &Value| match value {
        Value::Nil if is_go_syntax => b"interface {}(nil)".into(),
        Value::Nil => plain(value),
        _ => with_verb(value, verb, flags),
    };
    let named = |name: Vec<u8>, value| [name, b":".into(), member(&value)].concat();
    let (open, members, close): (_, Vec<_>, _) = match value {
        Value::List(list) => ("[", list.items.iter().map(member).collect(), "]"),
        Value::Map(map) => (
            "map[",
            map.pairs().into_iter().map(|(key, value)| named(member(&key.into()), value)).collect(),
            "]",
        ),
        Value::Struct(structure) => {
            let has_names = verb == 'v' && (flags.plus || flags.sharp);
            let field = |(name, value): &(&str, Value)| {
                if has_names { named((*name).into(), value.clone()) } else { member(value) }
            };
            (
                if structure.type_name.starts_with('*') { "&{" } else { "{" },
                structure.visible_fields().map(field).collect(),
                "}",
            )
        }
        _ => return Vec::new(),
    };
    match is_go_syntax {
        true => [value.type_name().replacen('*', "&", 1).as_bytes(), b"{", &members.join(&b", "[..]), b"}"]
            .concat(),
        false => [open.as_bytes(), &members.join(&b' '), close.as_bytes()].concat(),
    }
}

/// The width counts characters.
fn pad(bytes: Vec<u8>, flags: Flags) -> Vec<u8> {
    let padding = vec![
        if flags.zero && !flags.minus { b'0' } else { b' ' };
        flags.width.saturating_sub(bytes.chars().count())
    ];
    if flags.minus { [bytes, padding].concat() } else { [padding, bytes].concat() }
}

fn sign(is_negative: bool, verb: char, flags: Flags) -> &'static str {
    match () {
        () if is_negative => "-",
        // With `v` the flag asks for the names of fields.
        () if flags.plus && verb != 'v' => "+",
        () if flags.space => " ",
        () => "",
    }
}

fn integer(number: i128, verb: char, flags: Flags) -> Option<Vec<u8>> {
    let (size, letter) =
        (number.unsigned_abs(), u32::try_from(number).ok().and_then(char::from_u32).unwrap_or('\u{fffd}'));
    let (digits, prefix) = match verb {
        'v' | 'd' => (size.to_string(), ""),
        'b' => (format!("{size:b}"), "0b"),
        'o' => (format!("{size:o}"), "0"),
        'O' => (format!("{size:o}"), "0o"),
        'x' => (format!("{size:x}"), "0x"),
        'X' => (format!("{size:X}"), "0X"),
        'c' => return Some(pad(letter.to_string().into(), flags)),
        'q' => return Some(pad(quote(letter.to_string().as_bytes(), '\'', flags.plus).into(), flags)),
        'U' => return Some(pad(format!("U+{size:04X}").into(), flags)),
        _ => return None,
    };
    let (sign, prefix) =
        (sign(number < 0, verb, flags), if flags.sharp || verb == 'O' { prefix } else { "" });
    let least = flags.precision.unwrap_or(if flags.zero && !flags.minus {
        flags.width.saturating_sub(sign.len())
    } else {
        0
    });
    let zeroes = "0".repeat(least.saturating_sub(digits.len()));
    Some(pad(format!("{sign}{prefix}{zeroes}{digits}").into(), Flags { zero: false, ..flags }))
}

fn float(number: f64, verb: char, flags: Flags) -> Option<Vec<u8>> {
    // Rust's own formatting takes no greater precision.
    let (size, precision) = (number.abs(), flags.precision.map(|digits| digits.min(u16::MAX.into())));
    let digits = match verb.to_ascii_lowercase() {
        'v' | 'f' | 'e' | 'g' if number.is_nan() => return Some(pad(b"NaN".into(), flags)),
        'v' | 'f' | 'e' | 'g' if number.is_infinite() => {
            return Some(pad(if number < 0.0 { b"-Inf" } else { b"+Inf" }.into(), flags));
        }
        'f' => format!("{size:.*}", precision.unwrap_or(6)),
        'e' => with_exponent(&format!("{size:.*e}", precision.unwrap_or(6))),
        'v' | 'g' => general(size, precision),
        _ => return None,
    };
    let digits = if verb.is_uppercase() { digits.to_uppercase() } else { digits };
    let sign = sign(number.is_sign_negative(), verb, flags);
    let zeroes =
        if flags.zero && !flags.minus { flags.width.saturating_sub(sign.len() + digits.len()) } else { 0 };
    Some(pad(format!("{sign}{}{digits}", "0".repeat(zeroes)).into(), flags))
}

/// Go gives an exponent a sign and at least two digits.
fn with_exponent(scientific: &str) -> String {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    format!("{mantissa}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
}

/// The verb `g`: as few digits as will do, with an exponent only if the number is very large or small.
pub fn general(number: f64, precision: Option<usize>) -> String {
    let rounded = precision
        .map_or(number, |digits| format!("{number:.*e}", digits.max(1) - 1).parse().unwrap_or(number));
    let scientific = format!("{rounded:e}");
    let exponent: i64 =
        scientific.split_once('e').and_then(|(_, exponent)| exponent.parse().ok()).unwrap_or_default();
    match (-4..precision.map_or(6, |digits| digits.max(1) as i64)).contains(&exponent) {
        true => rounded.to_string(),
        false => with_exponent(&scientific),
    }
}

fn string(bytes: &[u8], verb: char, flags: Flags) -> Option<Vec<u8>> {
    let cut = |count: usize| bytes.char_indices().nth(count).map_or(bytes, |(start, ..)| &bytes[..start]);
    let shown = flags.precision.map_or(bytes, cut);
    let can_be_raw =
        || shown.is_utf8() && shown.chars().all(|it| it == '\t' || !(it.is_control() || it == '`'));
    let result = match verb {
        'v' | 's' => shown.into(),
        'q' if flags.sharp && can_be_raw() => [b"`", shown, b"`"].concat(),
        'q' => quote(shown, '"', flags.plus).into(),
        'x' | 'X' => {
            let (mut digits, prefix) = (String::new(), if flags.sharp { "0x" } else { "" });
            for (at, byte) in bytes.iter().take(flags.precision.unwrap_or(usize::MAX)).enumerate() {
                let before = [
                    if at > 0 && flags.space { " " } else { "" },
                    if at == 0 || flags.space { prefix } else { "" },
                ];
                let _ = write!(digits, "{}{byte:02x}", before.concat());
            }
            Vec::from_slice(if verb == 'X' { digits.to_uppercase() } else { digits })
        }
        _ => return None,
    };
    Some(pad(result, flags))
}

pub fn is_printable(letter: char) -> bool {
    // Rust escapes what it cannot print, apart from a combining mark that follows a letter.
    letter.is_ascii_graphic() || format!("a{letter}").escape_debug().count() == 2
}

/// A literal that Go would read back as these bytes.
pub fn quote(bytes: &[u8], mark: char, is_ascii_only: bool) -> String {
    let mut quoted = String::from(mark);
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            let _ = match u32::from(letter) {
                _ if letter == mark || letter == '\\' => write!(quoted, "\\{letter}"),
                _ if is_printable(letter) && (letter.is_ascii() || !is_ascii_only) => {
                    write!(quoted, "{letter}")
                }
                code @ 7..=13 => write!(quoted, "\\{}", &"abtnvfr"[code as usize - 7..][..1]),
                code @ ..0x80 => write!(quoted, "\\x{code:02x}"),
                code @ ..0x10000 => write!(quoted, "\\u{code:04x}"),
                code => write!(quoted, "\\U{code:08x}"),
            };
        }
        chunk.invalid().iter().for_each(|byte| _ = write!(quoted, "\\x{byte:02x}"));
    }
    quoted + mark.encode_utf8(&mut [0; 4])
}
