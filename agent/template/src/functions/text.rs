//! consul-template's functions on strings.

use bstr::ByteSlice;
use regex::Regex;
use unicode_segmentation::UnicodeSegmentation;

use super::Table;
use crate::fault::{Fault, Result};
use crate::value::{TEXT_MAP, Text, key, text, texts, typed_map};

pub(super) fn add(table: &mut Table) {
    table.add("toLower sprig_lower", |s: String| s.chars().map(lower).collect::<String>());
    table.add("toUpper sprig_upper", |s: String| s.chars().map(upper).collect::<String>());
    table.add("toTitle", |s: String| s.split_word_bounds().map(title).collect::<String>());
    table.add("trimSpace sprig_trim", |s: Text| text(s.trim()));
    table.add("trim sprig_trimAll sprig_trimall", |set: String, s: Text| {
        text(s.trim_with(|letter| set.contains(letter)))
    });
    table.add("trimPrefix sprig_trimPrefix", |prefix: Text, s: Text| {
        text(s.strip_prefix(&prefix[..]).unwrap_or(&s))
    });
    table.add("trimSuffix sprig_trimSuffix", |suffix: Text, s: Text| {
        text(s.strip_suffix(&suffix[..]).unwrap_or(&s))
    });
    table.add("replaceAll sprig_replace", |from: Text, to: Text, s: Text| match from.is_empty() {
        true => s.to_str_lossy().replace("", &to.to_str_lossy()).into(),
        false => s.replace(&**from, &**to),
    });
    table.add("split", |separator: Text, s: Text| {
        texts(if s.trim().is_empty() { Vec::new() } else { split(s.trim(), &separator) })
    });
    table.add("splitToMap", |between: Text, within: Text, s: Text| {
        let pairs = split(s.trim(), &between).into_iter().filter_map(|pair| pair.split_once_str(&**within));
        typed_map(TEXT_MAP, text(""), pairs.map(|(name, value)| (key(name), text(value))))
    });
    table.add("join", |separator: Text, items: Vec<Text>| {
        bstr::join(&**separator, items.iter().map(|item| &item[..]))
    });
    table.add("indent", |width: i64, s: Text| {
        let margin = spaces(width)?;
        Result::Ok(
            s.lines_with_terminator()
                .flat_map(|line| [if line == b"\n" { b"" } else { margin.as_bytes() }, line].concat())
                .collect::<Vec<u8>>(),
        )
    });
    table.add("regexMatch sprig_mustRegexMatch", |pattern: String, s: String| {
        regex(&pattern).map(|regex| regex.is_match(&s))
    });
    table.add("regexReplaceAll", |pattern: String, to: String, s: String| {
        regex(&pattern).map(|regex| text(&*regex.replace_all(&s, to)))
    });
}

/// Go maps one letter to one, so `ß` has no capital.
pub(super) fn upper(letter: char) -> char {
    Some(letter.to_uppercase())
        .filter(|capital| capital.len() == 1)
        .and_then(|mut it| it.next())
        .unwrap_or(letter)
}

pub(super) fn lower(letter: char) -> char {
    letter.to_lowercase().next().unwrap_or(letter)
}

/// Makes a capital of the word's first letter that has a case.
fn title(word: &str) -> String {
    let (before, rest) =
        word.split_at(word.find(|it: char| it.is_lowercase() || it.is_uppercase()).unwrap_or(word.len()));
    let mut letters = rest.chars();
    before.chars().chain(letters.next().map(upper)).chain(letters).collect()
}

/// An empty separator splits between characters.
pub(super) fn split<'a>(whole: &'a [u8], separator: &[u8]) -> Vec<&'a [u8]> {
    match separator.is_empty() {
        true => whole.char_indices().map(|(start, end, _)| &whole[start..end]).collect(),
        false => whole.split_str(separator).collect(),
    }
}

pub(super) fn spaces(width: i64) -> Result<String> {
    Ok(" ".repeat(width.try_into().or(Err("takes a width from 0"))?))
}

pub(super) fn regex(pattern: &str) -> Result<Regex> {
    taskward_jobspec::go_regex(pattern).map_err(|_| Fault::from("was given a bad regular expression"))
}
