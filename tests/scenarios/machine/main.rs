//! The scenarios that need a whole machine: they set its clock and lose its power.
//!
//! This is a program, so that `cargo test` never runs it. `cargo xtask vm` boots a guest twice on one
//! disk, and gives it `first-boot` and then `second-boot`.

mod clock;
mod reboot;

use std::process::ExitCode;
use std::time::Instant;

use taskward_tests::read;

/// On the kernel's command line of our guests, and of no other machine.
const GUEST: &str = "taskward.disposable_guest";

macro_rules! scenarios {
    ($($scenario:path),+ $(,)?) => { &[$((stringify!($scenario), $scenario as fn())),+] };
}

fn main() -> ExitCode {
    if !read("/proc/cmdline").split_whitespace().any(|word| word == GUEST) {
        eprintln!(
            "This sets the machine's clock, so it runs only in a guest: `cargo xtask vm --only machine`"
        );
        return ExitCode::FAILURE;
    }
    let scenarios: &[(&str, fn())] = match std::env::args().nth(1).as_deref() {
        Some("first-boot") => scenarios![
            clock::no_deadline_moves_when_the_clock_jumps_under_the_agent,
            clock::no_deadline_moves_when_the_clock_jumps_between_two_agents,
            clock::a_schedule_goes_on_when_the_clock_goes_back,
            // Last, since the power goes when this program ends.
            reboot::work_is_under_way_when_the_power_is_cut,
        ],
        Some("second-boot") => scenarios![reboot::services_return_and_batch_tasks_do_not],
        other => panic!("{other:?} is not a boot"),
    };

    let mut failed = 0;
    for &(name, scenario) in scenarios {
        let started = Instant::now();
        // A node takes over its thread's network namespace.
        let thread = std::thread::Builder::new().name(name.into()).spawn(scenario).expect("start a thread");
        let passed = thread.join().is_ok();
        failed += usize::from(!passed);
        println!(
            "test machine::{name} ... {} in {:.0?}",
            if passed { "ok" } else { "FAILED" },
            started.elapsed()
        );
    }
    // In libtest's words, which the chore reads.
    let (result, status) =
        if failed == 0 { ("ok", ExitCode::SUCCESS) } else { ("FAILED", ExitCode::FAILURE) };
    println!("test result: {result}. {} passed; {failed} failed", scenarios.len() - failed);
    status
}
