//! `yamldecode` and `yamlencode`. The encoder lays text out as Nomad's does, since it ends up in files.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle};

use super::time::Stamp;
use super::{Arguments, Function, Host, function};
use crate::diagnostic::{Fault, Result, fail};
use crate::limits::{MAX_DEPTH, check_weight, too_deep};
use crate::value::{Entries, Number, Value};

pub(super) const FUNCTIONS: &[Function] =
    &[function("yamldecode", 1..=1, decode), function("yamlencode", 1..=1, encode)];

fn decode(arguments: &Arguments) -> Result<Value> {
    let text = arguments.text(0)?;
    // The collections that are open, each with its anchor. A mapping's keys and values alternate.
    let mut open: Vec<(usize, Vec<Value>)> = vec![(0, Vec::new())];
    let mut anchors = HashMap::<usize, Value>::new();
    for event in Parser::new_from_str(&text) {
        let (anchor, value) = match event.map_err(|error| Fault::new(format!("invalid YAML: {error}")))?.0 {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push((anchor, Vec::new()));
                if open.len() > MAX_DEPTH {
                    return Err(too_deep(MAX_DEPTH));
                }
                continue;
            }
            Event::SequenceEnd => {
                open.pop().map(|(anchor, items)| (anchor, Value::tuple(items))).unwrap_or((0, Value::NULL))
            }
            Event::MappingEnd => {
                let (anchor, items) = open.pop().unwrap_or_default();
                (anchor, mapping(&items, arguments.host)?)
            }
            Event::Scalar(text, style, anchor, tag) => (
                anchor,
                match tag.as_ref().map(|tag| tag.suffix.as_str()) {
                    None if style != ScalarStyle::Plain => (*text).into(),
                    Some("str" | "binary") => (*text).into(),
                    None | Some("int" | "float" | "bool" | "null" | "timestamp") => plain(&text),
                    Some(other) => fail!("the tag `{other}` is not supported"),
                },
            ),
            Event::Alias(anchor) => {
                (0, anchors.get(&anchor).cloned().ok_or_else(|| Fault::new("an anchor holds itself"))?)
            }
            _ => continue,
        };
        arguments.host.charge(crate::limits::STEP)?;
        check_weight(value.weight())?;
        if value.depth() > MAX_DEPTH {
            return Err(too_deep(MAX_DEPTH));
        }
        if anchor != 0 {
            anchors.insert(anchor, value.clone());
        }
        if let Some((_, siblings)) = open.last_mut() {
            siblings.push(value);
        }
    }
    match open.pop().unwrap_or_default().1.as_slice() {
        [document] => Ok(document.clone()),
        documents => fail!("expected one YAML document, found {}", documents.len()),
    }
}

fn mapping(items: &[Value], host: &dyn Host) -> Result<Value> {
    let mut entries = Entries::new();
    for [key, value] in items.as_chunks().0 {
        match (key.to_text()?, value) {
            (key, _) if &*key != "<<" => drop(entries.insert(key, value.clone())),
            (_, merged) => {
                host.charge(merged.weight())?;
                let sources = merged.as_seq().map_or(std::slice::from_ref(merged), |seq| &seq.items);
                for source in sources {
                    entries.extend(source.as_dict()?.entries.clone());
                }
            }
        }
    }
    Ok(Value::object(entries))
}

/// What an unquoted scalar means. Booleans are YAML 1.1's.
fn plain(text: &str) -> Value {
    let radix = |prefix: &str, radix: u32| {
        i64::from_str_radix(text.strip_prefix(prefix)?, radix).ok().map(Value::from)
    };
    let time = || {
        let looks_like_date = text.len() >= 10 && text.as_bytes()[4] == b'-';
        let spellings = ["", "Z", "T00:00:00Z"].into_iter().filter(|_| looks_like_date);
        spellings
            .filter_map(|rest| Stamp::parse(&format!("{text}{rest}")))
            .map(|stamp| stamp.rfc3339().into())
            .next()
    };
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::NULL,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => false.into(),
        _ => radix("0x", 16)
            .or_else(|| radix("0o", 8))
            .or_else(|| Number::parse(text).ok().map(Value::from))
            .or_else(time)
            .unwrap_or_else(|| text.into()),
    }
}

fn encode(arguments: &Arguments) -> Result<Value> {
    let value = arguments.get(0, Ok)?;
    // Every line can gain indentation.
    check_weight(value.weight().saturating_mul(value.depth() / 4 + 1))?;
    let mut writer = Writer::default();
    writer.node(value, 0, true);
    if writer.column > 0 {
        writer.put("\n");
    }
    if let Value::Null(_) | Value::Bool(_) | Value::Number(_) = value {
        writer.put("...\n");
    }
    Ok(writer.out.into())
}

#[derive(Default)]
struct Writer {
    out: String,
    column: usize,
}

impl Writer {
    const WIDTH: usize = 80;

    fn put(&mut self, text: &str) {
        self.out.push_str(text);
        self.column = if text.ends_with('\n') { 0 } else { self.column + text.chars().count() };
    }

    fn new_line(&mut self, indent: usize) {
        if self.column > 0 {
            self.put("\n");
        }
        self.put(&" ".repeat(indent));
    }

    /// `inline` says that a collection's first item goes on this line, as after `- `.
    fn node(&mut self, value: &Value, indent: usize, inline: bool) {
        let start_item = |writer: &mut Writer, index: usize, indent: usize| {
            if index > 0 || !inline {
                writer.new_line(indent);
            }
        };
        match value {
            Value::Seq(seq) if !seq.items.is_empty() => {
                // A key's list is not indented under it.
                let indent = if inline { indent } else { indent - 2 };
                for (index, item) in seq.items.iter().enumerate() {
                    start_item(self, index, indent);
                    self.put("- ");
                    self.node(item, indent + 2, true);
                }
            }
            Value::Dict(dict) if !dict.entries.is_empty() => {
                for (index, (key, item)) in dict.entries.iter().enumerate() {
                    start_item(self, index, indent);
                    let explicit = key.len() > 128 || key.contains(is_break);
                    if explicit {
                        self.put("? ");
                        self.string(key, indent + 2);
                        self.new_line(indent);
                        self.put(": ");
                    } else {
                        self.quoted(key, None);
                        self.put(":");
                    }
                    self.node(item, indent + 2, explicit);
                }
            }
            _ => {
                self.put(if inline { "" } else { " " });
                match value {
                    Value::String(text) => self.string(text, indent.max(2)),
                    _ => self.put(&super::encoding::to_json_text(value)),
                }
            }
        }
    }

    fn string(&mut self, text: &str, indent: usize) {
        let fits_block = text.chars().all(is_printable) && !text.ends_with(' ') && !text.contains(" \n");
        if !text.contains('\n') || !fits_block {
            return self.quoted(text, Some(indent));
        }
        self.put(if text.starts_with([' ', '\n']) { "|2" } else { "|" });
        self.put(match text.strip_suffix('\n') {
            None => "-\n",
            Some(rest) if rest.is_empty() || rest.ends_with('\n') => "+\n",
            Some(_) => "\n",
        });
        for line in text.split_inclusive('\n') {
            if line != "\n" {
                self.new_line(indent);
            }
            self.put(line);
        }
    }

    /// With an `indent`, a long string is folded at a space.
    fn quoted(&mut self, text: &str, indent: Option<usize>) {
        self.put("\"");
        for (at, c) in text.char_indices() {
            let (before, after) = (&text[..at], &text[at + c.len_utf8()..]);
            let foldable = c == ' ' && !before.is_empty() && !before.ends_with(' ') && !after.is_empty();
            match indent {
                Some(indent) if foldable && self.column > Self::WIDTH => {
                    self.new_line(indent);
                    self.put(if after.starts_with(' ') { "\\" } else { "" });
                }
                _ if is_printable(c) && !is_break(c) && c != '"' && c != '\\' => {
                    self.put(c.encode_utf8(&mut [0; 4]))
                }
                _ => self.put(&escape(c)),
            }
        }
        self.put("\"");
    }
}

fn is_break(c: char) -> bool {
    matches!(c, '\n' | '\r' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

fn is_printable(c: char) -> bool {
    matches!(c, '\n' | ' '..='~' | '\u{a0}'..='\u{fffd}') && c != '\u{feff}'
}

fn escape(c: char) -> String {
    let named =
        "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{2028}\u{2029}".chars().zip("0abtnvfre\"\\NLP".chars());
    match (named.into_iter().find(|(plain, _)| *plain == c), u32::from(c)) {
        (Some((_, letter)), _) => format!("\\{letter}"),
        (_, code @ ..0x100) => format!("\\x{code:02X}"),
        (_, code @ ..0x10000) => format!("\\u{code:04X}"),
        (_, code) => format!("\\U{code:08X}"),
    }
}
