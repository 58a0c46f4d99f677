//! Functions on strings. Lengths and offsets count characters as a reader sees them.

use unicode_segmentation::UnicodeSegmentation;

use super::{Arguments, Function, MANY, function};
use crate::diagnostic::{Fault, Result};
use crate::go_regex;
use crate::limits::{STEP, check_weight};
use crate::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    function("chomp", 1..=1, |a| Ok(a.text(0)?.trim_end_matches(['\r', '\n']).into())),
    function("indent", 2..=2, indent),
    function("join", 2..=MANY, join),
    function("lower", 1..=1, |a| {
        Ok(a.text(0)?.chars().filter_map(|c| c.to_lowercase().next()).collect::<String>().into())
    }),
    function("regex_replace", 3..=3, regex_replace),
    function("replace", 3..=3, |a| replace(&a.text(0)?, &a.text(1)?, &a.text(2)?)),
    // Nomad's `reverse` is for strings, not lists.
    function("reverse", 1..=1, reverse),
    function("split", 2..=2, split),
    function("strlen", 1..=1, |a| Ok((a.text(0)?.graphemes(true).count() as i64).into())),
    function("strrev", 1..=1, reverse),
    function("substr", 3..=3, substr),
    function("title", 1..=1, title),
    function("trim", 2..=2, trim),
    function("trimprefix", 2..=2, |a| {
        a.text(0).and_then(|text| Ok(text.strip_prefix(&*a.text(1)?).unwrap_or(&text).into()))
    }),
    function("trimspace", 1..=1, |a| Ok(a.text(0)?.trim().into())),
    function("trimsuffix", 2..=2, |a| {
        a.text(0).and_then(|text| Ok(text.strip_suffix(&*a.text(1)?).unwrap_or(&text).into()))
    }),
    function("upper", 1..=1, |a| Ok(a.text(0)?.chars().map(upper).collect::<String>().into())),
];

/// Go maps one character to one, so `ß` stays.
fn upper(c: char) -> char {
    let mut capital = c.to_uppercase();
    if capital.len() == 1 { capital.next().unwrap_or(c) } else { c }
}

fn title(arguments: &Arguments) -> Result<Value> {
    let (text, mut starts_word) = (arguments.text(0)?, true);
    let titled = text.chars().map(|c| {
        let separates = if c.is_ascii() { !c.is_ascii_alphanumeric() && c != '_' } else { c.is_whitespace() };
        if std::mem::replace(&mut starts_word, separates) { upper(c) } else { c }
    });
    Ok(titled.collect::<String>().into())
}

fn indent(arguments: &Arguments) -> Result<Value> {
    let spaces = arguments.count(0)?;
    check_weight(spaces)?;
    arguments.host.charge(spaces)?;
    replace(&arguments.text(1)?, "\n", &format!("\n{}", " ".repeat(spaces)))
}

fn join(arguments: &Arguments) -> Result<Value> {
    let separator = arguments.text(0)?;
    let texts =
        (1..arguments.values.len()).map(|index| arguments.texts(index)).collect::<Result<Vec<_>>>()?.concat();
    check_weight(separator.len().saturating_mul(texts.len()))?;
    Ok(texts.join(&separator).into())
}

fn replace(text: &str, old: &str, new: &str) -> Result<Value> {
    check_weight(text.matches(old).count().saturating_mul(new.len()))?;
    Ok(text.replace(old, new).into())
}

fn reverse(arguments: &Arguments) -> Result<Value> {
    Ok(arguments.text(0)?.graphemes(true).rev().collect::<String>().into())
}

fn split(arguments: &Arguments) -> Result<Value> {
    let (separator, text) = (arguments.text(0)?, arguments.text(1)?);
    check_weight(text.matches(&*separator).count().saturating_mul(STEP))?;
    Ok(Value::strings(text.split(&*separator).filter(|part| !part.is_empty() || !separator.is_empty())))
}

fn substr(arguments: &Arguments) -> Result<Value> {
    let (text, mut offset) = (arguments.text(0)?, arguments.int(1)?);
    if offset < 0 {
        offset += text.graphemes(true).count() as i64;
    }
    let length = usize::try_from(arguments.int(2)?).unwrap_or(usize::MAX);
    Ok(text
        .graphemes(true)
        .skip(usize::try_from(offset).unwrap_or(0))
        .take(length)
        .collect::<String>()
        .into())
}

fn trim(arguments: &Arguments) -> Result<Value> {
    let cut: std::collections::BTreeSet<char> = arguments.text(1)?.chars().collect();
    Ok(arguments.text(0)?.trim_matches(|c| cut.contains(&c)).into())
}

fn regex_replace(arguments: &Arguments) -> Result<Value> {
    let (text, pattern, replacement) = (arguments.text(0)?, arguments.text(1)?, arguments.text(2)?);
    // Compiling costs as much as many steps, and matching can cost the product of the lengths.
    arguments.host.charge((500 * STEP + text.len()).saturating_mul(pattern.len() / 8 + 1))?;
    let regex = go_regex(&pattern).map_err(|reason| Fault::new(format!("invalid pattern: {reason}")))?;
    let (mut out, mut copied, references) = (String::new(), 0, replacement.matches('$').count());
    for captures in regex.captures_iter(&text) {
        let whole = captures.get_match();
        arguments.host.charge(STEP + replacement.len())?;
        check_weight(out.len().saturating_add(references.saturating_mul(whole.len())))?;
        out.push_str(&text[copied..whole.start()]);
        captures.expand(&replacement, &mut out);
        copied = whole.end();
    }
    Ok((out + &text[copied..]).into())
}
