//! What one job may cost. Every limit is refused with its number.

use crate::diagnostic::{ErrorKind, Fault};

/// The largest job file, variable file or `file()` that is read, and the largest job as JSON.
pub const MAX_BYTES: usize = 4 << 20;

/// How deep blocks, expressions and values may nest in HCL.
pub const MAX_DEPTH: usize = 64;

/// How deep JSON may nest. Higher than for HCL, where one block becomes an array and an object.
pub const MAX_JSON_DEPTH: usize = 100;

/// How many values a file may spell out. Each takes far more memory than its text.
pub(crate) const MAX_VALUES: usize = 200_000;

/// The largest value that an expression may produce, as `Value::weight` counts it.
pub(crate) const MAX_WEIGHT: usize = 16 << 20;

/// The weight of one value, apart from its text. Also the work of one evaluation step.
pub(crate) const STEP: usize = 64;

/// The work that evaluating one job may take, in bytes handled.
pub(crate) const MAX_WORK: usize = 2_000_000 * STEP;

pub(crate) fn exceeded(message: impl Into<String>) -> Fault {
    Fault::new(message).kind(ErrorKind::Limit)
}

pub(crate) fn too_deep(limit: usize) -> Fault {
    exceeded(format!("nested deeper than the limit of {limit} levels"))
}

pub(crate) fn too_many_values() -> Fault {
    exceeded(format!("more values than the limit of {MAX_VALUES}"))
}

pub(crate) fn too_large(what: &str) -> Fault {
    exceeded(format!("{what} is larger than the limit of {} MiB", MAX_BYTES >> 20))
}

/// Refuses a value of this weight. Call it before building anything that can outgrow its inputs.
pub(crate) fn check_weight(weight: usize) -> Result<(), Fault> {
    if weight > MAX_WEIGHT {
        return Err(exceeded(format!("this value is larger than the limit of {} MiB", MAX_WEIGHT >> 20)));
    }
    Ok(())
}
