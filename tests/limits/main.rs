//! The limits on a job, and the cost of reading one. Bytes allocated stand in for time, since they do not vary.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use serde_json::{Value, json};
use taskward_model::job::{Job, Severity};
use taskward_tests::edges::{self, EDGES};

#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    allocated: usize,
    live: usize,
    peak: usize,
}

thread_local!(static COST: Cell<Cost> = const { Cell::new(Cost { allocated: 0, live: 0, peak: 0 }) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call is passed on to the system's allocator, and the counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Cost { allocated, live, peak } = COST.get();
        let live = live + layout.size();
        COST.set(Cost { allocated: allocated + layout.size(), live, peak: peak.max(live) });
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        COST.set(Cost { live: COST.get().live.saturating_sub(layout.size()), ..COST.get() });
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Returns the refusals.
fn read(json: &Value) -> (Vec<String>, Cost) {
    COST.take();
    let findings = Job::read(json).1.into_iter().filter(|finding| finding.severity != Severity::Warning);
    (findings.map(|finding| finding.message).collect(), COST.take())
}

fn at(edge: &edges::Edge, size: usize) -> Value {
    let mut job = edges::plain("job");
    (edge.grow)(&mut job, size);
    job
}

#[test]
fn a_job_at_a_limit_is_accepted_and_one_past_it_is_refused_by_name() {
    for edge in EDGES {
        assert_eq!(read(&at(edge, edge.limit)).0, [""; 0], "{}", edge.name);
        let refusals = read(&at(edge, edge.limit + 1)).0;
        assert!(matches!(&refusals[..], [only] if only.contains(edge.name)), "{}: {refusals:?}", edge.name);
    }
}

#[test]
fn ten_times_the_size_costs_about_ten_times_as_much() {
    for edge in EDGES {
        // What is set up once, such as the table of time zones, is not counted.
        read(&at(edge, 1));
        let [small, large] = [1, 10].map(|factor| read(&at(edge, edge.limit / 10 * factor)).1);
        let is_linear = large.allocated <= small.allocated * 13 && large.peak <= small.peak * 13;
        assert!(is_linear, "{}: from {small:?} to {large:?}", edge.name);
    }
}

#[test]
fn jobs_at_several_limits_get_the_right_verdict_in_bounded_memory() {
    for seed in 0..40 {
        let (job, past) = edges::random("job", &mut fastrand::Rng::with_seed(seed));
        let (refusals, cost) = read(&job);
        let is_due = |refusal: &String| past.iter().any(|name| refusal.contains(name));
        assert!(
            refusals.is_empty() == past.is_empty() && refusals.iter().all(is_due),
            "seed {seed}: {refusals:?}"
        );
        assert!(cost.peak < 32 << 20, "seed {seed}: {cost:?}");
    }
}

#[test]
fn a_stored_job_beyond_the_limits_opens_without_a_copy_of_its_meta_for_each_task() {
    let mut job = at(&EDGES[0], 1000);
    job["Meta"] = (0..10).map(|index| (format!("k{index}"), json!("m".repeat(100_000)))).collect();
    assert!(read(&job).0[0].contains("limit of 16 MiB"));
    assert_eq!(Job::read_stored(&job).groups[1].tasks.len(), 1000);
    assert!(COST.take().peak < 8 << 20);
}
