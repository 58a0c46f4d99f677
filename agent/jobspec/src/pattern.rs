//! Regular expressions as Go reads them.

use std::sync::LazyLock;

use regex::{Regex, RegexBuilder};

/// The error is the reason alone, without the pattern.
pub fn go_regex(pattern: &str) -> Result<Regex, String> {
    let built = RegexBuilder::new(&from_go(pattern)).size_limit(1 << 20).octal(true).build();
    built.map_err(|error| error.to_string().rsplit("error: ").next().unwrap_or_default().to_owned())
}

/// Translates a Go pattern. In Go, `\w` and similar classes are ASCII, a `{` that starts no count is literal, `\Q...\E`
/// quotes, and classes neither nest nor have operators.
fn from_go(pattern: &str) -> String {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?s)\\Q.*?(?:\\E|$)|\\[pPx]\{[^}]*\}|\\.|\[:\^?[a-z]+:\]|\[\^?\]?|\{[0-9]+(?:,[0-9]*)?\}|.",
        )
        .expect("the pattern is a constant")
    });
    let (mut out, mut in_class) = (String::new(), false);
    for token in TOKEN.find_iter(pattern).map(|token| token.as_str()) {
        match token {
            r"\d" => out.push_str("[0-9]"),
            r"\D" => out.push_str("[^0-9]"),
            r"\w" => out.push_str("[[:word:]]"),
            r"\W" => out.push_str("[[:^word:]]"),
            r"\s" => out.push_str(r"[\t\n\f\r ]"),
            r"\S" => out.push_str(r"[^\t\n\f\r ]"),
            r"\b" => out.push_str(r"(?-u:\b)"),
            r"\<" | r"\>" => out.push_str(&token[1..]),
            "{" | "&" | "~" => out.push_str(&regex::escape(token)),
            _ if token.starts_with(r"\Q") => out.push_str(&regex::escape(token[2..].trim_end_matches(r"\E"))),
            _ if in_class && token.starts_with('[') && !token.starts_with("[:") => {
                in_class = !token.ends_with(']');
                out.extend(["\\", token]);
            }
            _ => {
                in_class = if in_class { token != "]" } else { matches!(token, "[" | "[^" | "[]" | "[^]") };
                out.push_str(token);
            }
        }
    }
    out
}
