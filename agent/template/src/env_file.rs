//! The `NAME=value` lines that a template with `env = true` renders.

use std::collections::BTreeMap;

/// An error gives the line's number and never its text, which may be a secret.
pub fn read_env(text: &str) -> Result<BTreeMap<String, String>, String> {
    let lines =
        text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    lines
        .map(|(line, number)| assignment(line).map_err(|problem| format!("line {number} {problem}")))
        .collect()
}

fn assignment(line: &str) -> Result<(String, String), &'static str> {
    let (name, value) = line.split_once('=').ok_or("has no `=`")?;
    let name = name.strip_prefix("export ").unwrap_or(name).trim();
    let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_./".contains(c));
    if !is_name {
        return Err("does not start with a variable's name");
    }
    let value = unquote(value.trim())?;
    if value.contains('\0') { Err("holds a NUL character") } else { Ok((name.to_owned(), value)) }
}

/// Quoted and bare parts may follow each other. Double quotes take JSON's escapes.
fn unquote(mut rest: &str) -> Result<String, &'static str> {
    let mut value = String::new();
    while let Some(at) = rest.find(['"', '\'', '#']) {
        let (bare, part) = rest.split_at(at);
        if part.starts_with('#') {
            return Ok(value + bare.trim_end());
        }
        value.push_str(bare);
        rest = if let Some(quoted) = part.strip_prefix('\'') {
            let (inside, after) = quoted.split_once('\'').ok_or("has a `'` that is not closed")?;
            value.push_str(inside);
            after
        } else {
            let mut strings = serde_json::Deserializer::from_str(part).into_iter::<String>();
            let inside = strings.next().and_then(Result::ok);
            value.push_str(&inside.ok_or("has a `\"` that is not closed, or a bad escape; try `toJSON`")?);
            &part[strings.byte_offset()..]
        };
    }
    Ok(value + rest)
}
