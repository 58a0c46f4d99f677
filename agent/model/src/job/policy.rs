//! When a job's allocations are made, updated and replaced: the blocks that the planner follows.

use std::sync::Arc;
use std::time::Duration;

use super::cursor::Cursor;
use super::support::{check_rest, refuse};
use super::{Constraint, Kind, Schedule, Severity};
use crate::time::Span;

/// How a new version replaces the old.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    pub max_parallel: u32,
    pub min_healthy_time: Duration,
    pub healthy_deadline: Duration,
    /// Zero fails the deployment at its first unhealthy allocation.
    pub progress_deadline: Duration,
    pub auto_revert: bool,
    /// So many allocations of a new version run beside the old ones, until they are promoted.
    pub canary: u32,
    pub auto_promote: bool,
    /// Running tasks count as healthy, whatever their checks say.
    pub ignores_checks: bool,
}

/// How a failed allocation is replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reschedule {
    /// The number of attempts and their interval, or `None` for no limit.
    pub limit: Option<(u32, Duration)>,
    pub delay: Duration,
    pub growth: Growth,
    pub max_delay: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    Constant,
    Exponential,
    Fibonacci,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Periodic {
    /// A periodic job that is disabled never runs. It does not become an ordinary job.
    pub enabled: bool,
    pub schedule: Schedule,
    pub prohibit_overlap: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// `None` makes the payload optional.
    pub payload_required: Option<bool>,
    pub meta_required: Vec<String>,
    pub meta_optional: Vec<String>,
}

/// A group's field, or else its job's.
fn layered<'a>([job, group]: &[Cursor<'a>; 2], key: &str) -> Cursor<'a> {
    if group.at(key).value.is_null() { job.at(key) } else { group.at(key) }
}

/// `None` replaces every allocation at once, with no deployment.
pub(super) fn update(blocks: [Cursor<'_>; 2], kind: Kind) -> Option<Update> {
    let field = |key| layered(&blocks, key);
    let place = if blocks[1].is_set() { &blocks[1] } else { &blocks[0] };
    let max_parallel = field("MaxParallel").number("max_parallel", 0..=u32::MAX);
    if kind != Kind::Service {
        // One machine has one allocation of a system job, so there is nothing to roll.
        if max_parallel.is_some_and(|count| count > 0)
            || field("AutoRevert").is_set()
            || field("Canary").is_set()
        {
            place.report(
                Severity::Warning,
                format!("`update` has no effect on a {} job", kind.as_str()),
                None,
            );
        }
        return None;
    }
    for block in &blocks {
        #[rustfmt::skip]
        check_rest(block, &[
            "MaxParallel", "HealthCheck", "MinHealthyTime", "HealthyDeadline", "ProgressDeadline", "AutoRevert", "Stagger",
            "Canary", "AutoPromote",
        ]);
    }
    match field("HealthCheck").text().as_deref() {
        None | Some("checks" | "task_states") => {}
        Some("manual") => refuse(&field("HealthCheck"), "`health_check = \"manual\"`"),
        Some(other) => {
            _ = field("HealthCheck").invalid::<()>(format!("{other:?} is not a kind of health check"))
        }
    }

    let update = Update {
        max_parallel: max_parallel.unwrap_or(1),
        ignores_checks: field("HealthCheck").value == "task_states",
        min_healthy_time: field("MinHealthyTime")
            .duration("min_healthy_time")
            .unwrap_or(Duration::from_secs(10)),
        healthy_deadline: field("HealthyDeadline")
            .duration("healthy_deadline")
            .unwrap_or(Duration::from_mins(5)),
        progress_deadline: field("ProgressDeadline")
            .duration("progress_deadline")
            .unwrap_or(Duration::from_mins(10)),
        auto_revert: field("AutoRevert").is_set(),
        canary: field("Canary").number("canary", 0..=u32::MAX).unwrap_or(0),
        auto_promote: field("AutoPromote").is_set(),
    };
    if update.auto_promote && update.canary == 0 {
        field("AutoPromote").invalid::<()>("`auto_promote` needs a `canary` of at least 1");
    }
    if update.max_parallel == 0 {
        if update.canary > 0 {
            field("Canary").report(Severity::Warning, "`canary` has no effect with `max_parallel = 0`", None);
        }
        return None;
    }
    let (min, healthy, progress) =
        (update.min_healthy_time, update.healthy_deadline, update.progress_deadline);
    if min >= healthy {
        place.invalid::<()>(format!(
            "min_healthy_time ({}) must be below healthy_deadline ({})",
            Span(min),
            Span(healthy)
        ));
    } else if !progress.is_zero() && healthy >= progress {
        place.invalid::<()>(format!(
            "healthy_deadline ({}) must be below progress_deadline ({})",
            Span(healthy),
            Span(progress)
        ));
    }
    Some(update)
}

/// `None` never replaces a failed allocation.
pub(super) fn reschedule(blocks: [Cursor<'_>; 2], kind: Kind) -> Option<Reschedule> {
    let field = |key| layered(&blocks, key);
    let place = if blocks[1].is_set() { &blocks[1] } else { &blocks[0] };
    for block in &blocks {
        check_rest(block, &["Attempts", "Interval", "Delay", "DelayFunction", "MaxDelay", "Unlimited"]);
    }
    let (attempts, interval, delay, growth, max_delay) = match kind {
        Kind::Service => (0, Duration::ZERO, 30, Growth::Exponential, Duration::from_hours(1)),
        Kind::Batch => (1, Duration::from_hours(24), 5, Growth::Constant, Duration::ZERO),
        Kind::System | Kind::Sysbatch => {
            if field("Attempts").is_set() || field("Unlimited").is_set() {
                place.invalid::<()>(format!("a {} job cannot be rescheduled", kind.as_str()));
            }
            return None;
        }
    };
    let growth = match field("DelayFunction").text().as_deref() {
        None => growth,
        Some("constant") => Growth::Constant,
        Some("exponential") => Growth::Exponential,
        Some("fibonacci") => Growth::Fibonacci,
        Some(other) => {
            field("DelayFunction").invalid(format!("{other:?} is not a delay function")).unwrap_or(growth)
        }
    };
    let attempts = field("Attempts").number("attempts", 0..=u32::MAX).unwrap_or(attempts);
    let interval = field("Interval").duration("interval").unwrap_or(interval);
    let unlimited = field("Unlimited").value.as_bool().unwrap_or(kind == Kind::Service);
    if !unlimited && attempts == 0 {
        return None;
    }

    let policy = Reschedule {
        limit: (!unlimited).then_some((attempts, interval)),
        delay: field("Delay").duration("delay").unwrap_or(Duration::from_secs(delay)),
        growth,
        max_delay: field("MaxDelay").duration("max_delay").unwrap_or(max_delay),
    };
    let invalid = |message: &str, help| place.report(Severity::Invalid, message, Some(help));
    if unlimited && attempts > 0 {
        invalid("a number of attempts with `unlimited = true` is ambiguous", "add `unlimited = false`");
    } else if !unlimited && interval.is_zero() {
        invalid("a number of attempts needs an interval", "add one, such as `interval = \"1h\"`");
    } else if policy.delay < Duration::from_secs(1) {
        invalid("the delay before rescheduling is too short", "use 1s or more");
    } else if growth != Growth::Constant && policy.max_delay < policy.delay {
        invalid("`max_delay` is below `delay`", "raise `max_delay`");
    }
    Some(policy)
}

pub(super) fn constraints(owner: &Cursor<'_>, is_of_job: bool) -> Vec<Arc<Constraint>> {
    let read = |item: &Cursor<'_>| {
        let [left, operand, right] =
            ["LTarget", "Operand", "RTarget"].map(|key| item.at(key).text().unwrap_or_default());
        let mut constraint = Constraint::new(&left, &operand, &right)
            .map_or_else(|error| item.invalid(error.to_string()), Some)?;
        constraint.is_of_job = is_of_job;
        Some(constraint)
    };
    owner.at("Constraints").items().iter().filter_map(read).map(Arc::new).collect()
}

pub(super) fn periodic(block: &Cursor<'_>, kind: Kind) -> Option<Periodic> {
    if !block.is_set() {
        return None;
    }
    check_rest(block, &["Enabled", "Spec", "Specs", "SpecType", "ProhibitOverlap", "TimeZone"]);
    if !kind.runs_to_completion() {
        return block.invalid("only a batch or sysbatch job can be periodic");
    }
    let specs: Vec<String> = block.at("Spec").text().into_iter().chain(block.at("Specs").texts()).collect();
    if specs.is_empty() {
        return block.invalid("`periodic` needs `crons`");
    }
    match Schedule::new(&specs, &block.at("TimeZone").text().unwrap_or_default()) {
        Ok(schedule) => Some(Periodic {
            enabled: block.at("Enabled").value != false,
            schedule,
            prohibit_overlap: block.at("ProhibitOverlap").is_set(),
        }),
        Err(error) => block.invalid(error.to_string()),
    }
}

pub(super) fn parameters(block: &Cursor<'_>, kind: Kind) -> Option<Parameters> {
    if !block.is_set() {
        return None;
    }
    check_rest(block, &["Payload", "MetaRequired", "MetaOptional"]);
    if !kind.runs_to_completion() {
        return block.invalid("only a batch or sysbatch job can be parameterized");
    }
    let payload_required = match block.at("Payload").text().as_deref() {
        None | Some("optional") => None,
        Some("required") => Some(true),
        Some("forbidden") => Some(false),
        Some(_) => {
            block.at("Payload").invalid("`payload` must be \"optional\", \"required\" or \"forbidden\"")
        }
    };
    Some(Parameters {
        payload_required,
        meta_required: block.at("MetaRequired").texts(),
        meta_optional: block.at("MetaOptional").texts(),
    })
}
