//! What a job demands of a node.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use taskward_jobspec::go_regex;

use super::memo::Memo;
use super::version::{Dialect, inequality};

const NODE_FACTS: &[&str] =
    &["node.unique.id", "node.unique.name", "node.datacenter", "node.class", "node.pool"];

#[derive(Clone, Debug, PartialEq)]
pub struct Constraint {
    left: String,
    /// The operator as written, for messages.
    operand: String,
    right: String,
    test: Test,
    /// Its limit on allocations counts those of all groups.
    pub is_of_job: bool,
    /// The last two values that were compared, and the result.
    last: Memo<[Option<String>; 2], bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Test {
    Equal,
    Unequal,
    /// The orderings that satisfy the constraint.
    Order(&'static [Ordering]),
    IsSet,
    IsNotSet,
    Regexp,
    Version(Dialect),
    ContainsAll,
    ContainsAny,
    DistinctHosts(bool),
    DistinctProperty(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConstraintError {
    #[error("{0:?} is not a constraint operator")]
    Operator(String),
    #[error("the operator {0:?} needs an attribute")]
    NoAttribute(String),
    #[error("{0:?} is not a node attribute such as ${{attr.kernel.name}}, ${{meta.rack}} or ${{node.class}}")]
    Attribute(String),
    #[error("the operator {0:?} needs a value")]
    NoValue(String),
    #[error("the operator {0:?} takes no value")]
    Value(String),
    #[error("{0:?} cannot be used as a regular expression: {1}")]
    Regexp(String, String),
    #[error("{0:?} is not a version requirement such as \">= 1.2, < 2\"")]
    Version(String),
    #[error("distinct_property allows a number of allocations, 1 or more, and {0:?} is not one")]
    Count(String),
}

impl Constraint {
    /// Takes Nomad's `LTarget`, `Operand` and `RTarget`.
    pub fn new(left: &str, operand: &str, right: &str) -> Result<Self, ConstraintError> {
        let operand = if operand.is_empty() { "=" } else { operand };
        let test = Test::new(operand, right)?;
        test.check_value(operand, right)?;
        if !matches!(test, Test::DistinctHosts(_)) {
            check_attribute(operand, left)?;
        }
        Ok(Self {
            is_of_job: false,
            left: left.into(),
            operand: operand.into(),
            right: right.into(),
            test,
            last: Memo::default(),
        })
    }

    /// `facts` has keys such as `attr.kernel.name`, `meta.rack` and `node.class`.
    pub fn is_met(&self, facts: &BTreeMap<String, String>) -> bool {
        let sides = [resolve(&self.left, facts), resolve(&self.right, facts)];
        self.last.get(
            |last, _| last.each_ref().map(Option::as_deref) == sides,
            || (sides.map(|side| side.map(str::to_owned)), self.compare(sides)),
        )
    }

    fn compare(&self, [left, right]: [Option<&str>; 2]) -> bool {
        match (self.test, left, right) {
            (Test::DistinctHosts(_), ..) => true,
            (Test::IsSet | Test::DistinctProperty(_), left, _) => left.is_some(),
            (Test::IsNotSet, left, _) => left.is_none(),
            // The one comparison that a missing attribute can pass.
            (Test::Unequal, left, right) => left.unwrap_or("") != right.unwrap_or(""),
            (_, None, _) | (_, _, None) => false,
            (Test::Equal, Some(left), Some(right)) => left == right,
            (Test::Order(passing), Some(left), Some(right)) => {
                order(left, right).is_some_and(|order| passing.contains(&order))
            }
            (Test::Regexp, Some(left), Some(right)) => {
                go_regex(right).is_ok_and(|regex| regex.is_match(left))
            }
            (Test::Version(dialect), Some(left), Some(right)) => dialect.admits(right, left) == Some(true),
            (Test::ContainsAll, Some(left), Some(right)) => set(left).is_superset(&set(right)),
            (Test::ContainsAny, Some(left), Some(right)) => !set(left).is_disjoint(&set(right)),
        }
    }

    /// How many allocations one machine may have.
    pub fn limit(&self) -> Option<u32> {
        match self.test {
            Test::DistinctHosts(true) => Some(1),
            Test::DistinctProperty(count) => Some(count),
            _ => None,
        }
    }

    /// Describes the constraint, and the value that this node has instead.
    pub fn explain(&self, facts: &BTreeMap<String, String>) -> String {
        let Self { left, operand, right, test, .. } = self;
        let demand = match test {
            Test::DistinctHosts(true) => {
                return "distinct_hosts, which allows one allocation on a node".into();
            }
            Test::DistinctHosts(false) => return "distinct_hosts is off".into(),
            Test::DistinctProperty(count) => {
                format!("distinct_property allows {count} for each value of {left}")
            }
            Test::IsSet | Test::IsNotSet => format!("{left} {operand}"),
            _ => format!("{left} {operand} {right:?}"),
        };
        let found: Vec<String> = [left, right]
            .into_iter()
            .filter(|side| side.starts_with("${"))
            .map(|side| resolve(side, facts).map_or("no such attribute".into(), |value| format!("{value:?}")))
            .collect();
        if found.is_empty() { demand } else { format!("{demand}, and this node has {}", found.join(" and ")) }
    }
}

impl Test {
    fn new(operand: &str, right: &str) -> Result<Self, ConstraintError> {
        Ok(match operand {
            "=" | "==" | "is" => Self::Equal,
            "!=" | "not" => Self::Unequal,
            "is_set" => Self::IsSet,
            "is_not_set" => Self::IsNotSet,
            "regexp" => Self::Regexp,
            "version" => Self::Version(Dialect::Loose),
            "semver" => Self::Version(Dialect::Semver),
            "set_contains" | "set_contains_all" => Self::ContainsAll,
            "set_contains_any" => Self::ContainsAny,
            "distinct_hosts" => {
                Self::DistinctHosts(!matches!(right, "0" | "f" | "F" | "false" | "False" | "FALSE"))
            }
            "distinct_property" if right.is_empty() => Self::DistinctProperty(1),
            "distinct_property" => match right.parse::<u64>() {
                Ok(count @ 1..) => Self::DistinctProperty(count.try_into().unwrap_or(u32::MAX)),
                _ => return Err(ConstraintError::Count(right.into())),
            },
            _ => Self::Order(inequality(operand).ok_or_else(|| ConstraintError::Operator(operand.into()))?),
        })
    }

    fn check_value(self, operand: &str, right: &str) -> Result<(), ConstraintError> {
        match self {
            Self::Equal | Self::Unequal | Self::Order(_) | Self::ContainsAll | Self::ContainsAny
                if right.is_empty() =>
            {
                Err(ConstraintError::NoValue(operand.into()))
            }
            Self::IsSet | Self::IsNotSet if !right.is_empty() => Err(ConstraintError::Value(operand.into())),
            // A pattern that comes from an attribute is known only on the node, so it cannot be checked here.
            Self::Regexp if !right.starts_with("${") => {
                go_regex(right).map(drop).map_err(|error| ConstraintError::Regexp(right.into(), error))
            }
            Self::Version(dialect) if dialect.admits(right, "0").is_none() => {
                Err(ConstraintError::Version(right.into()))
            }
            _ => Ok(()),
        }
    }
}

fn check_attribute(operand: &str, left: &str) -> Result<(), ConstraintError> {
    let known = |key: &str| {
        NODE_FACTS.contains(&key) || ["attr.", "meta.", "device."].iter().any(|kind| key.starts_with(kind))
    };
    if left.is_empty() {
        Err(ConstraintError::NoAttribute(operand.into()))
    } else if left.starts_with('$') && !key(left).is_some_and(known) {
        Err(ConstraintError::Attribute(left.into()))
    } else {
        Ok(())
    }
}

fn key(side: &str) -> Option<&str> {
    side.strip_prefix("${")?.strip_suffix('}')
}

fn resolve<'a>(side: &'a str, facts: &'a BTreeMap<String, String>) -> Option<&'a str> {
    if !side.starts_with("${") {
        return Some(side);
    }
    let key = key(side)?;
    // A node without a class has an empty one, which counts as set.
    facts.get(key).map(String::as_str).or(NODE_FACTS.contains(&key).then_some(""))
}

/// Compares as integers if both values are integers, else as floats, else as text.
fn order(left: &str, right: &str) -> Option<Ordering> {
    if let (Ok(left), Ok(right)) = (left.parse::<i64>(), right.parse::<i64>()) {
        Some(left.cmp(&right))
    } else if let (Ok(left), Ok(right)) = (left.parse::<f64>(), right.parse::<f64>()) {
        left.partial_cmp(&right)
    } else {
        Some(left.cmp(right))
    }
}

fn set(list: &str) -> BTreeSet<&str> {
    list.split(',').map(str::trim).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn facts() -> BTreeMap<String, String> {
        [
            ("attr.kernel.name", "linux"),
            ("attr.cpu.numcores", "16"),
            ("meta.os", "linux"),
            ("meta.disks", "ssd, nvme"),
        ]
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .into()
    }

    fn check(cases: &[(&str, &str, &str, bool)]) {
        for &(left, operand, right, met) in cases {
            let constraint = Constraint::new(left, operand, right).unwrap();
            assert_eq!(constraint.is_met(&facts()), met, "{left} {operand} {right}");
        }
    }

    #[test]
    fn operators_compare_a_fact_with_a_value_or_another_fact() {
        check(&[
            ("${attr.kernel.name}", "", "linux", true),
            ("${attr.kernel.name}", "is", "${meta.os}", true),
            ("${attr.kernel.name}", "==", "windows", false),
            ("${attr.kernel.name}", "not", "linux", false),
            ("${attr.kernel.name}", "regexp", "in.x$", true),
            ("${attr.kernel.name}", "regexp", "^in", false),
            ("${attr.kernel.name}", "<", "minix", true),
            ("${attr.cpu.numcores}", ">", "9", true),
            ("${attr.cpu.numcores}", "<=", "9.5", false),
            ("${attr.cpu.numcores}", ">=", "16", true),
            ("9007199254740993", ">", "9007199254740992", true),
            ("${meta.disks}", "set_contains", "nvme,ssd", true),
            ("${meta.disks}", "set_contains_all", "ssd,tape", false),
            ("${meta.disks}", "set_contains_any", "ssd,tape", true),
            ("${meta.disks}", "set_contains_any", "tape", false),
        ]);
    }

    #[test]
    fn a_missing_fact_is_unequal_and_not_set_and_nothing_else() {
        check(&[
            ("${meta.rack}", "!=", "r1", true),
            ("${meta.rack}", "is_not_set", "", true),
            ("${meta.rack}", "is_set", "", false),
            ("${meta.rack}", "<", "r1", false),
            ("${meta.rack}", "regexp", ".*", false),
            ("${meta.rack}", "=", "${meta.row}", false),
            ("${meta.rack}", "distinct_property", "", false),
            ("${node.class}", "is_set", "", true),
        ]);
    }

    #[test]
    fn version_and_semver_differ_on_pre_releases() {
        check(&[
            ("1.10", "version", ">= 1.9, < 2", true),
            ("v2.0.0+build", "version", "2", true),
            ("2.0.0.1", "version", "!=2", true),
            ("1.9.1", "version", "~> 1.2", true),
            ("2.0", "version", "~> 1.2", false),
            ("1.3.0", "version", "~> 1.2.3", false),
            ("1.2.2", "version", "~> 1.2.3", false),
            ("6.1.0-13-amd64", "version", ">= 5.0", false),
            ("6.1.0-13-amd64", "semver", ">= 5.0", true),
            ("1.0.0-rc.10", "version", "> 1.0.0-rc.9", true),
            ("1.1.0rc1", "version", "> 1.0.0-rc1", false),
            ("1.0.0-rc1", "semver", "< 1.0.0", true),
            ("linux", "version", ">= 0", false),
        ]);
    }

    #[test]
    fn distinct_constraints_are_limits() {
        let limit = |left, operand, right| Constraint::new(left, operand, right).unwrap().limit();
        assert_eq!(limit("", "distinct_hosts", ""), Some(1));
        assert_eq!(limit("", "distinct_hosts", "false"), None);
        assert_eq!(limit("${meta.os}", "distinct_property", ""), Some(1));
        assert_eq!(limit("${meta.os}", "distinct_property", "3"), Some(3));
        assert_eq!(limit("${meta.os}", "=", "3"), None);
    }

    #[test]
    fn an_explanation_says_what_the_node_has() {
        let explain = |left, operand, right| Constraint::new(left, operand, right).unwrap().explain(&facts());
        assert_eq!(
            explain("${attr.kernel.name}", "", "windows"),
            r#"${attr.kernel.name} = "windows", and this node has "linux""#
        );
        assert_eq!(
            explain("${meta.rack}", "is_set", ""),
            "${meta.rack} is_set, and this node has no such attribute"
        );
    }

    #[test]
    fn malformed_constraints_are_refused() {
        for (left, operand, right, problem) in [
            ("a", "=~", "b", "not a constraint operator"),
            ("", "=", "b", "needs an attribute"),
            ("${node.name}", "=", "b", "not a node attribute"),
            ("${meta.a", "=", "b", "not a node attribute"),
            ("a", ">", "", "needs a value"),
            ("a", "is_set", "true", "takes no value"),
            ("a", "regexp", "(", "cannot be used as a regular expression"),
            ("a", "version", "> 1, =< 2", "not a version requirement"),
            ("a", "version", "1..2", "not a version requirement"),
            ("a", "version", "", "not a version requirement"),
            ("a", "semver", "~> 1.2", "not a version requirement"),
            ("a", "distinct_property", "0", "1 or more"),
        ] {
            let error = Constraint::new(left, operand, right).unwrap_err().to_string();
            assert!(error.contains(problem), "{left} {operand} {right} gave {error}");
        }
    }
}
