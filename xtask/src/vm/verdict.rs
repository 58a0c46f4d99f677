//! Decides from what a guest said whether it passed. Silence is a failure.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

// `init.sh` prints these two.
const BOOTED: &str = "guest: booted ";
const VERDICT: &str = "guest: verdict: exit status ";

const CRASHES: &[&str] = &["Kernel panic - ", "kernel BUG at ", "Oops: "];
const CONSOLE_LINES_SHOWN: usize = 60;

pub struct Transcript {
    /// What the init and the tests printed.
    pub output: String,
    /// What the kernel printed, then what QEMU did.
    pub console: String,
    /// The limit that passed, if one did.
    pub timed_out: Option<Duration>,
}

impl Transcript {
    pub fn console_tail(&self) -> String {
        let lines: Vec<&str> = self.console.lines().collect();
        lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n")
    }
}

pub fn booted(output: &str) -> bool {
    output.contains(BOOTED)
}

/// The number of tests that passed, if all is well.
pub fn judge(transcript: &Transcript) -> Result<u32> {
    let Transcript { output, console, timed_out } = transcript;
    if let Some(line) = console.lines().find(|line| CRASHES.iter().any(|crash| line.contains(crash))) {
        bail!("the kernel crashed: {}", line.trim());
    }
    ensure!(booted(output), "the guest did not boot");
    if let Some(limit) = timed_out {
        bail!("the tests were still running after {limit:?}; `--timeout` sets that limit");
    }
    let last = |prefix| output.lines().rev().find_map(|line| line.strip_prefix(prefix));
    let status = last(VERDICT).context("the guest stopped without a verdict")?;
    ensure!(status == "0", "the tests failed with exit status {status}");
    let passed = last("test result: ok. ").and_then(|counts| counts.split_once(" passed")?.0.parse().ok());
    passed.filter(|&passed| passed > 0).context("no test ran")
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSED: &str =
        "guest: booted Linux 6.1\ntest result: ok. 3 passed; 0 failed\n\nguest: verdict: exit status 0\n";

    fn outcome(output: &str, console: &str, timed_out: Option<Duration>) -> String {
        match judge(&Transcript { output: output.into(), console: console.into(), timed_out }) {
            Ok(passed) => format!("{passed} passed"),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_pass_needs_a_verdict_and_a_test() {
        let changed = |from, to| outcome(&PASSED.replace(from, to), "", None);
        assert_eq!(outcome(PASSED, "reboot: Power down", None), "3 passed");
        assert_eq!(changed("3 passed", "0 passed"), "no test ran");
        assert_eq!(changed("test result", "nothing"), "no test ran");
        assert_eq!(changed("status 0", "status 101"), "the tests failed with exit status 101");
        assert_eq!(changed("verdict", "nothing"), "the guest stopped without a verdict");
        assert_eq!(outcome("", "", None), "the guest did not boot");
    }

    #[test]
    fn a_crash_or_a_deadline_overrides_the_verdict() {
        assert_eq!(outcome(PASSED, "[9.1] Oops: 0002\r\n", None), "the kernel crashed: [9.1] Oops: 0002");
        assert_eq!(
            outcome(PASSED, "", Some(Duration::from_secs(5))),
            "the tests were still running after 5s; `--timeout` sets that limit"
        );
    }
}
