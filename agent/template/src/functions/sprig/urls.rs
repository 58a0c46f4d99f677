//! Sprig's URLs. Go keeps each part as it is written, which the `url` crate does not.

use std::rc::Rc;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use super::Sprig;
use crate::fault::Result;
use crate::functions::text::regex;
use crate::go::fmt;
use crate::value::{Map, key, map, text};

/// The expression of RFC 3986, with the authority taken apart.
const PARTS: &str = r"(?s)^(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*):(?P<opaque>[^/?#][^?#]*)?)?(?://(?:(?P<userinfo>[^/?#]*)@)?(?P<host>(?P<hostname>\[[^\]]*\]|[^:/?#]*)[^/?#]*))?(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?(?:#(?P<fragment>.*))?$";
const ESCAPED: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'#').add(b'%').add(b'<').add(b'>').add(b'?').add(b'{').add(b'}');

pub(super) fn add(sprig: &mut Sprig<'_>) {
    sprig.add("urlParse", |url: String| {
        let pattern = regex(PARTS)?;
        let parts = pattern.captures(&url).ok_or("was given what is not a URL")?;
        let part = |name| match (name, parts.name(name).map_or("", |part| part.as_str())) {
            ("scheme", part) => text(part.to_lowercase()),
            ("hostname", part) => text(part.trim_matches(['[', ']'])),
            ("path" | "fragment", part) => text(percent_decode_str(part).collect::<Vec<_>>()),
            (_, part) => text(part),
        };
        Result::Ok(map(pattern.capture_names().flatten().map(|name| (key(name), part(name)))))
    });
    sprig.add("urlJoin", |parts: Rc<Map>| {
        let part = |before: &str, name: &str, after: &str| {
            let Some(value) = parts.get(&key(name)).filter(|value| value.is_true()) else {
                return String::new();
            };
            let part = String::from_utf8_lossy(&fmt::plain(&value)).into_owned();
            let part = if let "path" | "fragment" = name {
                utf8_percent_encode(&part, ESCAPED).to_string()
            } else {
                part
            };
            format!("{before}{part}{after}")
        };
        let (scheme, authority, path) = (
            part("", "scheme", ":"),
            part("", "userinfo", "@") + &part("", "host", ""),
            part("", "path", ""),
        );
        let middle = match part("", "opaque", "") {
            opaque if !opaque.is_empty() => opaque,
            _ if authority.is_empty() && (scheme.is_empty() || path.is_empty()) => path,
            _ => format!(
                "//{authority}{}{path}",
                if path.is_empty() || path.starts_with('/') { "" } else { "/" }
            ),
        };
        [scheme, middle, part("?", "query", ""), part("#", "fragment", "")].concat()
    });
}
