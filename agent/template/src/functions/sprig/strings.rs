//! Sprig's functions on strings and paths.

use bstr::ByteSlice;

use super::Sprig;
use crate::arguments::Rest;
use crate::fault::{Fault, Result};
use crate::functions::text::{lower, regex, spaces, split, upper};
use crate::go::fmt;
use crate::value::{TEXT_LIST, TEXT_MAP, Text, Value, key, nil_list, text, texts, typed_map};

/// Each member of a list as a string, without those that are nil. Anything else is a list of one.
fn strings(value: &Value) -> Vec<Vec<u8>> {
    let members = if let Value::List(list) = value { &list.items } else { std::slice::from_ref(value) };
    members.iter().filter(|member| **member != Value::Nil).map(fmt::plain).collect()
}

/// Changes each letter that starts a word.
fn at_starts(words: &str, is_separator: fn(char) -> bool, change: fn(char) -> char) -> String {
    let before = [' '].into_iter().chain(words.chars());
    words
        .chars()
        .zip(before)
        .map(|(letter, before)| if is_separator(before) { change(letter) } else { letter })
        .collect()
}

pub(super) fn add(sprig: &mut Sprig<'_>) {
    add_shapes(sprig);
    add_patterns(sprig);
    add_paths(sprig);
    sprig.add("hello", || "Hello!");
    sprig.add("contains", |part: Text, s: Text| s.contains_str(&**part));
    sprig.add("hasPrefix", |part: Text, s: Text| s.starts_with(&part));
    sprig.add("hasSuffix", |part: Text, s: Text| s.ends_with(&part));
    sprig.add("plural", |one: Text, many: Text, count: i64| Value::Text(if count == 1 { one } else { many }));
    sprig.add("toString", |value: Value| fmt::plain(&value));
    sprig.add("toStrings", |value: Value| texts(strings(&value)));
    sprig.add("join", |separator: Text, value: Value| bstr::join(&**separator, strings(&value)));
    sprig.add("sortAlpha", |value: Value| {
        let mut all = strings(&value);
        all.sort();
        texts(all)
    });
    type Wrap = fn(Vec<u8>) -> Vec<u8>;
    let wrappers: [(_, Wrap); 3] = [
        ("cat", |s| s),
        ("quote", |s| fmt::quote(&s, '"', false).into()),
        ("squote", |s| [b"'", &s[..], b"'"].concat()),
    ];
    for (name, wrap) in wrappers {
        sprig.add(name, move |Rest(values): Rest<Value>| {
            bstr::join(
                " ",
                values.iter().filter(|value| **value != Value::Nil).map(|value| wrap(fmt::plain(value))),
            )
        });
    }

    let numbered = |parts: Vec<&[u8]>| {
        typed_map(TEXT_MAP, text(""), (0..).zip(parts).map(|(at, part)| (key(format!("_{at}")), text(part))))
    };
    sprig.add("splitList", |separator: Text, s: Text| texts(split(&s, &separator)));
    sprig.add("split", move |separator: Text, s: Text| numbered(split(&s, &separator)));
    sprig.add("splitn", move |separator: Text, most: i64, s: Text| {
        numbered(s.splitn_str(most.try_into().unwrap_or(usize::MAX), &**separator).collect())
    });
}

fn add_shapes(sprig: &mut Sprig<'_>) {
    sprig.add("title", |s: String| {
        at_starts(
            &s,
            |it| it.is_whitespace() || (it.is_ascii() && !it.is_ascii_alphanumeric() && it != '_'),
            upper,
        )
    });
    sprig.add("untitle", |s: String| at_starts(&s, char::is_whitespace, lower));
    sprig.add("swapcase", |s: String| {
        s.chars().map(|it| if it.is_uppercase() { lower(it) } else { upper(it) }).collect::<String>()
    });
    sprig.add("snakecase", |s: String| separate_words(&s, '_'));
    sprig.add("kebabcase", |s: String| separate_words(&s, '-'));
    sprig.add("camelcase", |s: String| join_words(&s));
    sprig.add("shuffle", |s: String| {
        let mut letters: Vec<char> = s.chars().collect();
        fastrand::shuffle(&mut letters);
        String::from_iter(letters)
    });
    sprig.add("nospace", |s: String| s.replace(char::is_whitespace, ""));
    sprig.add("initials", |s: String| {
        s.split_whitespace().filter_map(|word| word.chars().next()).collect::<String>()
    });
    sprig.add("repeat", |count: i64, s: Text| {
        usize::try_from(count).map(|count| s.repeat(count)).map_err(|_| Fault::from("takes a count from 0"))
    });
    let indent = |width: i64, s: &[u8]| {
        spaces(width).map(|margin| [margin.as_bytes(), &s.replace("\n", format!("\n{margin}"))].concat())
    };
    sprig.add("indent", move |width: i64, s: Text| indent(width, &s));
    sprig.add("nindent", move |width: i64, s: Text| {
        indent(width, &s).map(|lines| [b"\n".into(), lines].concat())
    });

    sprig.add("trunc", |count: i64, s: Text| {
        let kept = s.len().min(count.unsigned_abs() as usize);
        text(if count < 0 { &s[s.len() - kept..] } else { &s[..kept] })
    });
    sprig.add("substr", |from: i64, to: i64, s: Text| {
        let to = usize::try_from(to).map_or(s.len(), |to| to.min(s.len()));
        s.get(from.try_into().unwrap_or(0)..to).map(text).ok_or(Fault::from("is given bounds out of range"))
    });
    sprig.add("abbrev", |width: i64, s: Text| match usize::try_from(width) {
        Ok(width @ 4..) if s.len() > width => [&s[..width - 3], b"..."].concat(),
        _ => s.to_vec(),
    });
    sprig.add("abbrevboth", |offset: i64, width: i64, s: Text| match usize::try_from(width) {
        Ok(width @ 4..) if s.len() > width && (offset <= 0 || width >= 7) => {
            match (offset.max(0) as usize).min(s.len() - (width - 3)) {
                ..=4 => [&s[..width - 3], b"..."].concat(),
                from if from + width - 3 < s.len() => [b"...", &s[from..from + width - 6], b"..."].concat(),
                from => [b"...", &s[from..]].concat(),
            }
        }
        _ => s.to_vec(),
    });
    sprig.add("wrap", |width: i64, s: Text| wrap(&s, width, b"\n", false));
    sprig.add("wrapWith", |width: i64, line_end: Text, s: Text| wrap(&s, width, &line_end, true));
}

fn is_connector(letter: char) -> bool {
    letter.is_whitespace() || "_-".contains(letter)
}

/// A word starts at a capital, and at digits that small letters follow: `HTTPServer2xx` has three.
fn separate_words(words: &str, separator: char) -> String {
    let (letters, mut result, mut is_in_number): (Vec<char>, _, _) =
        (words.chars().collect(), String::new(), false);
    for (at, &letter) in letters.iter().enumerate() {
        let (before, after) = (at.checked_sub(1).map_or(' ', |at| letters[at]), &letters[at + 1..]);
        let is_small_next = |skips_digits: bool| {
            after.iter().find(|it| !(skips_digits && it.is_numeric())).is_some_and(|it| it.is_lowercase())
        };
        let starts_word = match letter.is_uppercase() {
            true => {
                before.is_lowercase()
                    || before.is_numeric()
                    || (before.is_uppercase() && is_small_next(false))
            }
            false => letter.is_numeric() && before.is_alphabetic() && !is_in_number && is_small_next(true),
        };
        is_in_number = letter.is_numeric() || (is_in_number && letter.is_lowercase());
        result.extend(starts_word.then_some(separator));
        result.push(if is_connector(letter) { separator } else { lower(letter) });
    }
    result
}

/// Of the connectors between two words, only the last is dropped.
fn join_words(words: &str) -> String {
    let (mut result, mut before, mut has_word) = (String::new(), ' ', false);
    for letter in words.chars() {
        let starts_word = is_connector(before) && !is_connector(letter);
        if starts_word && std::mem::replace(&mut has_word, true) {
            result.pop();
        }
        result.push(if starts_word {
            upper(letter)
        } else if before.is_uppercase() {
            lower(letter)
        } else {
            letter
        });
        before = letter;
    }
    result
}

fn wrap(mut rest: &[u8], width: i64, line_end: &[u8], breaks_words: bool) -> Vec<u8> {
    let (width, mut lines) = (width.max(1) as usize, Vec::new());
    while rest.len() > width {
        let (line, after) = match rest[..=width].rfind_byte(b' ') {
            _ if rest[0] == b' ' => (None, &rest[1..]),
            Some(space) => (Some(&rest[..space]), &rest[space + 1..]),
            None if breaks_words => (Some(&rest[..width]), &rest[width..]),
            None if let Some((word, after)) = rest.split_once_str(" ") => (Some(word), after),
            None => break,
        };
        lines.extend(line);
        rest = after;
    }
    bstr::join(line_end, lines.into_iter().chain([rest]))
}

fn add_patterns(sprig: &mut Sprig<'_>) {
    let most = |count: i64| usize::try_from(count).unwrap_or(usize::MAX);
    sprig.add("regexMatch", |pattern: String, s: String| {
        regex(&pattern).is_ok_and(|regex| regex.is_match(&s))
    });
    sprig.add("regexFind mustRegexFind", |pattern: String, s: String| {
        Result::Ok(text(regex(&pattern)?.find(&s).map_or("", |it| it.as_str())))
    });
    sprig.add("regexFindAll mustRegexFindAll", move |pattern: String, s: String, count: i64| {
        let found = texts(regex(&pattern)?.find_iter(&s).take(most(count)).map(|it| it.as_str()));
        Result::Ok(if found.is_true() { found } else { nil_list(TEXT_LIST) })
    });
    sprig.add("regexSplit mustRegexSplit", move |pattern: String, s: String, count: i64| {
        let (pattern, mut parts, mut from) = (regex(&pattern)?, Vec::new(), 0);
        // In Go, an empty match at either end of the text splits nothing off.
        let cuts = pattern.find_iter(&s).filter(|cut| cut.end() > 0 && cut.start() < s.len());
        for cut in cuts.take(most(count).saturating_sub(1)) {
            parts.push(&s[std::mem::replace(&mut from, cut.end())..cut.start()]);
        }
        Result::Ok(texts(parts.into_iter().chain([&s[from..]]).take(most(count))))
    });
    sprig.add("regexReplaceAll mustRegexReplaceAll", |pattern: String, s: String, to: String| {
        Result::Ok(text(&*regex(&pattern)?.replace_all(&s, to)))
    });
    sprig.add(
        "regexReplaceAllLiteral mustRegexReplaceAllLiteral",
        |pattern: String, s: String, to: String| {
            Result::Ok(text(&*regex(&pattern)?.replace_all(&s, regex::NoExpand(&to))))
        },
    );
    sprig.add("regexQuoteMeta", |s: String| {
        s.chars()
            .flat_map(|it| r"\.+*?()|[]{}^$".contains(it).then_some('\\').into_iter().chain([it]))
            .collect::<String>()
    });
}

fn add_paths(sprig: &mut Sprig<'_>) {
    sprig.add("isAbs osIsAbs", |path: String| path.starts_with('/'));
    sprig.add("clean osClean", |path: String| clean(&path));
    sprig.add("dir osDir", |path: String| clean(&path[..path.rfind('/').map_or(0, |at| at + 1)]));
    sprig.add("base osBase", |path: String| {
        text(path.rsplit('/').find(|part| !part.is_empty()).unwrap_or(if path.is_empty() {
            "."
        } else {
            "/"
        }))
    });
    sprig.add("ext osExt", |path: String| {
        text(
            path.rfind(['.', '/']).map(|at| &path[at..]).filter(|it| it.starts_with('.')).unwrap_or_default(),
        )
    });
}

fn clean(path: &str) -> String {
    let (root, mut kept) = (if path.starts_with('/') { "/" } else { "" }, Vec::new());
    for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
        if part != ".." || (kept.pop_if(|last| *last != "..").is_none() && root.is_empty()) {
            kept.push(part);
        }
    }
    if kept.is_empty() && root.is_empty() { ".".into() } else { format!("{root}{}", kept.join("/")) }
}
