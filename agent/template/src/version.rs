//! Semantic versions, as Sprig reads them.

use semver::{BuildMetadata, Prerelease, Version};

use crate::fault::{Fault, Result};
use crate::value::Value;

/// Also returns how many of the three numbers are given. The others, and wildcards, count as 0.
pub fn parse(written: &str) -> Result<(Version, usize)> {
    let bad = || Fault::from("was given what is not a version");
    let (rest, build) = written.split_once('+').unwrap_or((written, ""));
    let (numbers, pre) = rest.split_once('-').unwrap_or((rest, ""));
    let given =
        numbers.trim_start_matches('v').splitn(3, '.').take_while(|part| !matches!(*part, "x" | "X" | "*"));
    let given = given.map(str::parse).collect::<std::result::Result<Vec<u64>, _>>().map_err(|_| bad())?;
    let [major, minor, patch] = [0, 1, 2].map(|at| given.get(at).copied().unwrap_or(0));
    let (pre, build) = Prerelease::new(pre).ok().zip(BuildMetadata::new(build).ok()).ok_or_else(bad)?;
    Ok((Version { major, minor, patch, pre, build }, given.len()))
}

/// The result of a version's `Compare` method.
pub fn compare(a: &Value, b: &Value) -> Result<i64> {
    let read = |value: &Value| match value.field("whole") {
        Some(Value::Text(whole)) => parse(&whole.to_string()),
        _ => Err(Fault::wrong_type("a version", value)),
    };
    Ok(read(a)?.0.cmp_precedence(&read(b)?.0) as i64)
}
