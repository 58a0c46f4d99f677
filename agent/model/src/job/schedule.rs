//! When a periodic job is due.

use croner::Cron;
use croner::parser::CronParser;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::memo::Memo;

/// No two offsets differ by more than this.
const LARGEST_SHIFT: SignedDuration = SignedDuration::from_hours(48);
const NANOS: i64 = 1_000_000_000;

const LONG_NAMES: &str = "JANUARY FEBRUARY MARCH APRIL JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER \
    SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY";

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    /// Each expression, with its last search. One that never matches takes milliseconds to say so.
    crons: Vec<(Cron, Memo<Timestamp, Option<Timestamp>>)>,
    zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScheduleError {
    #[error("there is no cron expression")]
    Empty,
    #[error("{spec:?} is not a cron expression: {problem}")]
    Spec { spec: String, problem: String },
    #[error("{0:?} is not a time zone that this host knows; use a name such as \"Europe/Paris\"")]
    Zone(String),
}

impl Schedule {
    /// An empty `time_zone` is UTC.
    pub fn new(specs: &[String], time_zone: &str) -> Result<Self, ScheduleError> {
        if specs.is_empty() {
            return Err(ScheduleError::Empty);
        }
        let read = |spec: &String| {
            parse(spec)
                .map(|cron| (cron, Memo::default()))
                .map_err(|problem| ScheduleError::Spec { spec: spec.clone(), problem })
        };
        let crons = specs.iter().map(read).collect::<Result<_, _>>()?;
        let zone = match time_zone {
            "" | "UTC" => TimeZone::UTC,
            "Local" => TimeZone::system(),
            name => TimeZone::get(name).map_err(|_| ScheduleError::Zone(name.into()))?,
        };
        Ok(Self { crons, zone })
    }

    /// The first launch strictly later than `unix_nanos`.
    ///
    /// A launch is any instant at which the zone's clocks show a matching time. So, as in Nomad, a time
    /// that daylight saving skips is skipped, and one that it repeats launches twice.
    pub fn next_after(&self, unix_nanos: i64) -> Option<i64> {
        let from = Timestamp::from_second(unix_nanos.div_euclid(NANOS) + 1).ok()?;
        let holds = |&searched: &Timestamp, next: Option<Timestamp>| {
            searched <= from && next.is_none_or(|next| from <= next)
        };
        let each =
            self.crons.iter().filter_map(|(cron, last)| last.get(holds, || (from, self.search(cron, from))));
        each.min()?.as_second().checked_mul(NANOS)
    }

    fn search(&self, cron: &Cron, mut from: Timestamp) -> Option<Timestamp> {
        // Each pass searches as if the offset never changed. The search ends where nanoseconds no longer fit.
        while from.as_second() <= i64::MAX / NANOS {
            let offset = self.zone.to_offset(from);
            let next = cron.find_next_occurrence(&offset.to_datetime(from), true).ok();
            let next = next.and_then(|next| offset.to_timestamp(next).ok());
            let soon = from.checked_add(LARGEST_SHIFT).ok()?;
            // With no later match at this offset, only clocks being set back soon can produce one.
            let change = self.zone.following(from).next().map(|change| change.timestamp());
            let Some(change) = change.filter(|&change| change <= next.unwrap_or(soon)) else { return next };
            from = match next {
                // No offset gives a match between here and just before that one, so the changes between are skipped.
                Some(next) if change > soon => change.max(next.checked_sub(LARGEST_SHIFT).ok()?),
                _ => change,
            };
        }
        None
    }
}

/// Nomad reads a sixth field as the year, and `croner` as seconds, so all seven are spelled out.
fn parse(spec: &str) -> Result<Cron, String> {
    let mut text = spec.to_ascii_uppercase().replace('?', "*");
    for name in LONG_NAMES.split_whitespace() {
        text = text.replace(name, &name[..3]);
    }
    if !text.is_ascii() {
        return Err("it holds a character that is not ASCII".into());
    }
    let text = match text.split_whitespace().count() {
        1 if text.trim().starts_with('@') => text,
        5 => format!("0 {text} *"),
        6 => format!("0 {text}"),
        7 => text,
        _ => return Err("it needs 5, 6 or 7 fields, or a name such as @daily".into()),
    };
    // Sloppy ranges are steps from a single value, such as `5/15`.
    CronParser::builder().sloppy_ranges(true).build().parse(&text).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(specs: &[&str], zone: &str) -> Result<Schedule, ScheduleError> {
        Schedule::new(&specs.iter().map(|spec| (*spec).to_owned()).collect::<Vec<_>>(), zone)
    }

    /// Up to `count` launches, in UTC.
    fn launches(specs: &[&str], zone: &str, after: &str, count: usize) -> Vec<String> {
        let schedule = schedule(specs, zone).unwrap();
        let after = i64::try_from(after.parse::<Timestamp>().unwrap().as_nanosecond()).unwrap();
        std::iter::successors(schedule.next_after(after), |last| schedule.next_after(*last))
            .take(count)
            .map(|nanos| Timestamp::from_nanosecond(nanos.into()).unwrap().to_string())
            .collect()
    }

    #[test]
    fn fields_mean_what_they_mean_in_nomad() {
        // A Thursday.
        let after = "2026-01-01T00:00:00Z";
        for (spec, expected) in [
            ("*/15 * * * *", "2026-01-01T00:15:00Z"),
            ("5/15 * * * *", "2026-01-01T00:05:00Z"),
            ("*/15 * * * * *", "2026-01-01T00:15:00Z"),
            ("30 4 * * * 2028", "2028-01-01T04:30:00Z"),
            ("*/15 * * * * * *", "2026-01-01T00:00:15Z"),
            ("@hourly", "2026-01-01T01:00:00Z"),
            ("@daily", "2026-01-02T00:00:00Z"),
            ("@weekly", "2026-01-04T00:00:00Z"),
            ("@monthly", "2026-02-01T00:00:00Z"),
            ("@annually", "2027-01-01T00:00:00Z"),
            ("0 0 L 2 *", "2026-02-28T00:00:00Z"),
            ("0 0 LW 2 *", "2026-02-27T00:00:00Z"),
            ("0 0 15W 2 ?", "2026-02-16T00:00:00Z"),
            ("0 0 * * 5L", "2026-01-30T00:00:00Z"),
            ("0 0 ? * mon#2", "2026-01-12T00:00:00Z"),
            ("0 0 * * 7", "2026-01-04T00:00:00Z"),
            ("0 0 * March tuesday-friday", "2026-03-03T00:00:00Z"),
            ("0 0 29 2 *", "2028-02-29T00:00:00Z"),
            // With both day fields set, either is enough.
            ("0 0 20 * MON", "2026-01-05T00:00:00Z"),
        ] {
            assert_eq!(launches(&[spec], "", after, 1), [expected], "{spec}");
        }
    }

    #[test]
    fn the_next_launch_is_strictly_later_and_the_earliest_of_all() {
        let specs = ["0 12 * * *", "0 6 * * *", "0 0 * * * 2020"];
        assert_eq!(
            launches(&specs, "", "2026-01-01T05:59:59.999999999Z", 3),
            ["2026-01-01T06:00:00Z", "2026-01-01T12:00:00Z", "2026-01-02T06:00:00Z"]
        );
    }

    #[test]
    fn a_skipped_time_is_skipped() {
        assert_eq!(
            launches(&["30 2 * * *"], "America/New_York", "2026-03-07T00:00:00Z", 2),
            ["2026-03-07T07:30:00Z", "2026-03-09T06:30:00Z"]
        );
    }

    #[test]
    fn a_repeated_time_launches_twice() {
        assert_eq!(
            launches(&["30 1 1 11 * 2026"], "America/New_York", "2026-01-01T00:00:00Z", 3),
            ["2026-11-01T05:30:00Z", "2026-11-01T06:30:00Z"]
        );
    }

    #[test]
    fn a_schedule_may_never_come() {
        assert_eq!(launches(&["0 0 30 2 *"], "Europe/Paris", "2026-01-01T00:00:00Z", 1), [""; 0]);
        assert_eq!(schedule(&["@daily"], "").unwrap().next_after(i64::MAX), None);
    }

    #[test]
    fn a_launch_far_away_is_found_across_many_changes_of_offset() {
        let after = "2026-01-01T00:00:00Z";
        assert_eq!(launches(&["0 0 30 2 *", "0 0 1 1 * 4999"], "Europe/Paris", after, 1), [""; 0]);
        assert_eq!(
            launches(&["0 0 30 2 *", "0 0 1 7 * 2200"], "Europe/Paris", after, 2),
            ["2200-06-30T22:00:00Z"]
        );
        // This time is skipped in every year.
        assert_eq!(launches(&["30 2 * 3 SUN#2"], "America/New_York", after, 1), [""; 0]);
    }

    #[test]
    fn bad_input_is_named() {
        for spec in
            ["", "* * * *", "60 * * * *", "*/0 * * * *", "@reboot", "@often", "* * * * é", "* * * * * * * *"]
        {
            assert!(matches!(schedule(&[spec], ""), Err(ScheduleError::Spec { .. })), "{spec}");
        }
        assert_eq!(schedule(&[], ""), Err(ScheduleError::Empty));
        assert_eq!(schedule(&["@daily"], "Mars/Gale"), Err(ScheduleError::Zone("Mars/Gale".into())));
    }
}
