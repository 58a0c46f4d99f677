//! Versions, and the requirements that constraints put on them.

use std::cmp::Ordering::{self, Equal, Greater, Less};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dialect {
    /// Has `~>`, and keeps a pre-release out of any range that does not name one of the same version.
    Loose,
    /// Orders pre-releases like any other version.
    Semver,
}

impl Dialect {
    /// `None` if the requirements are malformed.
    pub fn admits(self, requirements: &str, version: &str) -> Option<bool> {
        let version = Version::parse(version, Self::Loose);
        requirements.split(',').map(str::trim).try_fold(true, |all, requirement| {
            let bound = requirement.trim_start_matches(['<', '>', '=', '!', '~']);
            let operator = requirement.strip_suffix(bound)?;
            let bound = Version::parse(bound.trim_start(), self)?;
            let met = self.compare(version.as_ref().unwrap_or(&bound), operator, &bound)?;
            Some(all && met && version.is_some())
        })
    }

    fn compare(self, version: &Version, operator: &str, bound: &Version) -> Option<bool> {
        let order = version.order(bound);
        let same_release = version.order_numbers(bound, usize::MAX) == Equal;
        let in_reach =
            self == Self::Semver || version.pre.is_empty() || (!bound.pre.is_empty() && same_release);
        Some(match operator {
            "" | "=" => order == Equal,
            "!=" => order != Equal,
            // Only the last number written may grow.
            "~>" if self == Self::Loose => {
                in_reach
                    && version.pre.is_empty() == bound.pre.is_empty()
                    && order != Less
                    && version.order_numbers(bound, bound.numbers.len() - 1) == Equal
            }
            _ => inequality(operator)?.contains(&order) && in_reach,
        })
    }
}

/// Looser than SemVer, as kernels' versions are: any count of numbers, and perhaps a leading `v`.
struct Version<'a> {
    /// Never empty.
    numbers: Vec<u64>,
    pre: Vec<Identifier<'a>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Identifier<'a> {
    Number(u64),
    Text(&'a str),
}

impl<'a> Version<'a> {
    fn parse(text: &'a str, dialect: Dialect) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text);
        let text = match text.split_once('+') {
            Some((text, build)) => identifiers(build).and(Some(text))?,
            None => text,
        };
        let (numbers, rest) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let pre = match rest.strip_prefix('-') {
            Some(pre) => identifiers(pre)?,
            None if rest.is_empty() => Vec::new(),
            None if dialect == Dialect::Loose => identifiers(rest)?,
            None => return None,
        };
        Some(Self {
            numbers: numbers.split('.').map(|number| number.parse().ok()).collect::<Option<_>>()?,
            pre,
        })
    }

    /// Compares the first `count` numbers. Missing ones count as zero.
    fn order_numbers(&self, other: &Self, count: usize) -> Ordering {
        let count = count.min(self.numbers.len().max(other.numbers.len()));
        let number = |version: &Self, index| version.numbers.get(index).copied().unwrap_or(0);
        (0..count).map(|index| number(self, index)).cmp((0..count).map(|index| number(other, index)))
    }

    fn order(&self, other: &Self) -> Ordering {
        self.order_numbers(other, usize::MAX)
            .then(self.pre.is_empty().cmp(&other.pre.is_empty()))
            .then(self.pre.cmp(&other.pre))
    }
}

fn identifiers(text: &str) -> Option<Vec<Identifier<'_>>> {
    text.split('.')
        .map(|part| {
            let valid =
                !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '~');
            valid.then(|| part.parse().map_or(Identifier::Text(part), Identifier::Number))
        })
        .collect()
}

/// The orderings that satisfy an operator.
pub fn inequality(operator: &str) -> Option<&'static [Ordering]> {
    match operator {
        "<" => Some(&[Less]),
        "<=" => Some(&[Less, Equal]),
        ">" => Some(&[Greater]),
        ">=" => Some(&[Greater, Equal]),
        _ => None,
    }
}
