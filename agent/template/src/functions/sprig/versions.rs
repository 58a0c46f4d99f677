//! Sprig's semantic versions, and their constraints.

use semver::Version;

use super::Sprig;
use crate::fault::Result;
use crate::functions::text::regex;
use crate::methods::VERSION;
use crate::value::{Value, structure, text};
use crate::version::parse;

pub(super) fn add(sprig: &mut Sprig<'_>) {
    sprig.add("semver", |written: String| {
        let (version, _) = parse(&written)?;
        #[rustfmt::skip]
        let fields = [
            ("Major", Value::Uint(version.major)), ("Minor", Value::Uint(version.minor)), ("Patch", Value::Uint(version.patch)),
            ("Prerelease", text(version.pre.as_str())), ("Metadata", text(version.build.as_str())),
            ("Original", text(written)), ("whole", text(version.to_string())),
        ];
        Result::Ok(structure(VERSION, fields))
    });
    sprig.add("semverCompare", |constraint: String, version: String| {
        let ((version, _), mut is_met) = (parse(&version)?, false);
        let (range, term) = (regex(r"(\S+)\s+-\s+(\S+)")?, regex(r"([<>=!~^]*)\s*([^\s,<>=!~^]+)")?);
        for choice in constraint.split("||") {
            let choice = range.replace_all(choice, ">=$1 <=$2");
            let terms = term.captures_iter(&choice).map(|term| meets(&version, &term[1], &term[2]));
            is_met |= !terms.collect::<Result<Vec<_>>>()?.contains(&false);
        }
        Result::Ok(is_met)
    });
}

fn meets(version: &Version, operator: &str, bound: &str) -> Result<bool> {
    let (bound, given) = parse(bound)?;
    let [own, wanted] = [version, &bound].map(|it| [it.major, it.minor, it.patch]);
    let shares = |count: usize| own[..count] == wanted[..count];
    // A bound such as `1.2` stands for every version that starts so.
    let order = if given == 3 { version.cmp_precedence(&bound) } else { own[..given].cmp(&wanted[..given]) };
    let is_met = match operator {
        "" | "=" => order.is_eq(),
        "!=" => order.is_ne(),
        ">" => order.is_gt(),
        "<" => order.is_lt(),
        ">=" | "=>" => order.is_ge(),
        "<=" | "=<" => order.is_le(),
        "~" | "~>" => order.is_ge() && shares(given.min(2)),
        "^" => {
            order.is_ge() && shares(wanted.iter().position(|&number| number > 0).map_or(given, |at| at + 1))
        }
        _ => return Err("was given an unknown operator".into()),
    };
    Ok(is_met && (version.pre.is_empty() || !bound.pre.is_empty()))
}
