//! Text, and its encodings.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, STANDARD, URL_SAFE};
use gotmpl::Value;
use regex::Regex;
use sha2::{Digest, Sha256};

use super::{Answer, Table, as_list, as_text};
use crate::value::{from_json, list, map, text, to_json};

pub(super) fn add(table: &mut Table) {
    table.texts("toLower", |[s]| Ok(text(s.to_lowercase())));
    table.texts("toUpper", |[s]| Ok(text(s.to_uppercase())));
    table.texts("toTitle", |[s]| Ok(text(title(s))));
    table.texts("trimSpace", |[s]| Ok(text(s.trim())));
    table.texts("trim", |[set, s]| Ok(text(s.trim_matches(|c| set.contains(c)))));
    table.texts("trimPrefix", |[prefix, s]| Ok(text(s.strip_prefix(prefix).unwrap_or(s))));
    table.texts("trimSuffix", |[suffix, s]| Ok(text(s.strip_suffix(suffix).unwrap_or(s))));
    table.texts("replaceAll", |[from, to, s]| Ok(text(s.replace(from, to))));
    table.texts("split", |[separator, s]| match (separator, s.trim()) {
        (_, "") => Ok(list([])),
        ("", s) => Ok(list(s.chars().map(|letter| text(letter.to_string())))),
        (_, s) => Ok(list(s.split(separator).map(text))),
    });
    table.texts("splitToMap", |[between, within, s]| {
        let pairs = s.trim().split(between).filter(|part| !part.is_empty());
        Ok(map(pairs
            .map(|pair| pair.split_once(within).unwrap_or((pair, "")))
            .map(|(key, value)| (key, text(value)))))
    });
    table.values("join", |[separator, items]| {
        let items: Result<Vec<_>, _> = as_list(items)?.iter().map(as_text).collect();
        Ok(text(items?.join(as_text(separator)?)))
    });
    table.values("indent", |[width, s]| {
        let width =
            width.as_int().and_then(|width| usize::try_from(width).ok()).ok_or("takes a width from 0")?;
        let indent = |line: &str| if line == "\n" { line.to_owned() } else { " ".repeat(width) + line };
        Ok(text(as_text(s)?.split_inclusive('\n').map(indent).collect::<String>()))
    });
    table.texts("regexMatch", |[pattern, s]| Ok(Value::Bool(regex(pattern)?.is_match(s))));
    table.texts("regexReplaceAll", |[pattern, to, s]| Ok(text(regex(pattern)?.replace_all(s, to))));

    table.texts("base64Encode", |[s]| Ok(text(STANDARD.encode(s))));
    table.texts("base64URLEncode", |[s]| Ok(text(URL_SAFE.encode(s))));
    table.texts("base64Decode", |[s]| decode(&STANDARD, s));
    table.texts("base64URLDecode", |[s]| decode(&URL_SAFE, s));
    table.texts("sha256Hex", |[s]| Ok(text(hex::encode(Sha256::digest(s)))));

    table.texts("parseJSON", |[s]| match s {
        "" => Ok(from_json(&serde_json::json!({}))),
        _ => serde_json::from_str(s).map(|json| from_json(&json)).or(Err("was given what is not JSON")),
    });
    table.values("toJSON", |[value]| Ok(text(escape(&format!("{}", to_json(value))))));
    table.values("toJSONPretty", |[value]| Ok(text(escape(&format!("{:#}", to_json(value))))));
    table.values("toUnescapedJSON", |[value]| Ok(text(format!("{}", to_json(value)))));
    table.values("toUnescapedJSONPretty", |[value]| Ok(text(format!("{:#}", to_json(value)))));
}

fn regex(pattern: &str) -> Result<Regex, &'static str> {
    Regex::new(pattern).or(Err("was given a bad regular expression"))
}

fn decode(engine: &GeneralPurpose, encoded: &str) -> Answer {
    let bytes = engine.decode(encoded.replace(['\r', '\n'], "")).or(Err("was given what is not Base64"))?;
    String::from_utf8(bytes)
        .map(text)
        .or(Err("gives bytes that are not UTF-8, and Taskward's templates hold only text"))
}

fn title(words: &str) -> String {
    let (mut titled, mut starts_word) = (String::new(), true);
    for letter in words.chars() {
        if starts_word {
            titled.extend(letter.to_uppercase())
        } else {
            titled.push(letter)
        }
        starts_word = !letter.is_alphanumeric() && letter != '_';
    }
    titled
}

/// Go makes its JSON safe to put in HTML.
fn escape(json: &str) -> String {
    let escape = |json: String, letter: char| json.replace(letter, &format!("\\u{:04x}", u32::from(letter)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(json.to_owned(), escape)
}
