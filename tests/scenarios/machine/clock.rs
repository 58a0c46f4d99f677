//! The wall clock jumps by hours while a restart delay, a `kill_timeout` and a `port_wait` are running.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use taskward_tests::{Alloc, Job, Node, Signal, Task, now, wait_until};

/// Long enough for an emulated machine to set three of them going, jump, and start an agent.
const WAIT: Duration = Duration::from_secs(10);
const JUMP: Duration = Duration::from_secs(5 * 3600);
const PORT: u16 = 8001;

pub fn no_deadline_moves_when_the_clock_jumps_under_the_agent() {
    jump_either_way(|_, jump| jump());
}

/// The second agent has the deadlines only from the store.
pub fn no_deadline_moves_when_the_clock_jumps_between_two_agents() {
    jump_either_way(|node, jump| {
        let _ = node.end_agent(Signal::SIGKILL);
        jump();
        node.start_agent();
    });
}

pub fn a_schedule_goes_on_when_the_clock_goes_back() {
    let node = Node::start("").expect("a node");
    let job = Job::batch("tick", Task::workload(&["exit 0"]));
    node.submit(job.with_top("periodic {\ncrons = [\"*/3 * * * * * *\"]\n}"));
    set_clock(now() - JUMP);
    let before = node.allocs("tick").len();
    wait_until("two more launches", || node.allocs("tick").len() >= before + 2);
    set_clock(now() + JUMP);
}

fn jump_either_way(around: impl Fn(&Node, &dyn Fn())) {
    let node = Node::start(&format!("taskward {{\nport_wait = \"{WAIT:?}\"\n}}")).expect("a node");
    let _squatter = TcpListener::bind(("0.0.0.0", PORT)).expect("take the port");
    for forward in [true, false] {
        let mut deadlines = arm(&node, if forward { "forward" } else { "back" });
        around(&node, &|| set_clock(if forward { now() + JUMP } else { now() - JUMP }));
        let spent = deadlines[0].armed.elapsed();
        println!("the jump was over {spent:.1?} into waits of {WAIT:?}");
        assert!(spent < WAIT, "the machine is too slow to show an early deadline");
        // The jump is far longer than this will wait, so a deadline that it put off fails here.
        wait_until("every deadline to fire", || {
            let allocs = node.all_allocs();
            deadlines.retain(|Deadline { job, armed, has_fired }| {
                let fired = allocs.iter().any(|alloc| alloc.job_id == *job && has_fired(alloc));
                assert!(!fired || armed.elapsed() >= WAIT, "{job} fired after {:?}", armed.elapsed());
                !fired
            });
            deadlines.is_empty()
        });
    }
}

struct Deadline {
    job: String,
    /// No later than when its wait began.
    armed: Instant,
    has_fired: fn(&Alloc) -> bool,
}

/// Returns once the agent says that each of the three is being waited for.
fn arm(node: &Node, direction: &str) -> Vec<Deadline> {
    let [delay, timeout, port] = ["delay", "timeout", "port"].map(|kind| format!("{kind}-{direction}"));
    node.submit(Job::batch(&delay, node.puppet_task(&delay)).restart(1, &format!("{WAIT:?}"), "1h", "fail"));
    let stubborn =
        node.puppet_task(&timeout).with(&format!("kill_signal = \"SIGTERM\"\nkill_timeout = \"{WAIT:?}\""));
    node.submit(Job::batch(&timeout, stubborn));
    node.puppet(&timeout).does("block SIGTERM");
    node.puppet(&delay).process();

    let deadline = |job: &str, has_fired| Deadline { job: job.into(), armed: Instant::now(), has_fired };
    let mut deadlines = vec![deadline(&port, |alloc| alloc.client_status == "failed")];
    node.submit(Job::batch(&port, Task::workload(&["hold"])).ports(&[PORT]));
    deadlines.push(deadline(&timeout, Alloc::has_ended));
    node.cli(&["stop", "--detach", &timeout]).success();
    deadlines.push(deadline(&delay, |alloc| alloc.events("Started").len() == 2));
    node.puppet(&delay).ends("exit 1");

    wait_until("the three waits to begin", || {
        let allocs = node.all_allocs();
        let waits = [(&port, "Port Collision"), (&timeout, "Killing"), (&delay, "Restarting")];
        waits
            .iter()
            .all(|(job, kind)| allocs.iter().any(|it| it.job_id == **job && !it.events(kind).is_empty()))
    });
    deadlines
}

fn set_clock(to: Duration) {
    let time = libc::timespec { tv_sec: to.as_secs().cast_signed(), tv_nsec: to.subsec_nanos().into() };
    // SAFETY: the call reads one `timespec`, which outlives it.
    let result = unsafe { libc::clock_settime(libc::CLOCK_REALTIME, &time) };
    assert_eq!(result, 0, "set the clock: {}", std::io::Error::last_os_error());
}
