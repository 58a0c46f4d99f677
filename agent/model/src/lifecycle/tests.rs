use std::sync::Arc;

use serde_json::json;

use super::*;
use crate::ids::GroupName;
use crate::job::Job;
use crate::ports::{CollisionKind, Party, Protocol};

struct Rig {
    alloc: Alloc,
    world: World,
}

fn main() -> TaskName {
    TaskName("main".into())
}

const PROCESS: Process = Process { pid: Some(7), started: 0 };

fn exited(code: u8) -> RunStatus {
    let outcome = Outcome::Exited(Exit::Code(code, Witness::Slot));
    RunStatus::Ended(Finish { process: Some(PROCESS), ..Finish::unwitnessed(0, outcome) })
}

impl Rig {
    /// An allocation whose task has been asked to start.
    fn starting(kind: &str) -> Self {
        let task = json!({"Name": "main", "Driver": "raw_exec", "Config": {"command": "x"}});
        let (job, _) =
            Job::read(&json!({"ID": "j", "Type": kind, "TaskGroups": [{"Name": "g", "Tasks": [task]}]}));
        let (job, id, now) = (
            Arc::new(JobVersion { job, version: 0, parent: None, payload: Vec::new(), set_aside: None }),
            AllocId(uuid::Uuid::nil()),
            Moment::default(),
        );
        let world = World {
            shutting_down: false,
            now,
            predecessor: None,
            hindered: false,
            unconfirmed: false,
            able_since: now.instant,
            port_wait: Duration::MAX,
            max_kill_timeout: Duration::MAX,
        };
        let placement = Placement {
            job,
            group: GroupName("g".into()),
            index: 0,
            is_canary: false,
            previous: None,
            failures: Vec::new(),
        };
        let mut rig = Self { alloc: Alloc::place(id, placement, 0, now), world };
        assert_eq!(rig.step(Input::Tick), [Effect::Prepare]);
        assert_eq!(
            rig.step(Input::Prepared(Ok(()))),
            [Effect::Start { task: main(), run: 1, durable: kind == "batch" }]
        );
        rig
    }

    fn behind_a_predecessor() -> Self {
        let mut rig = Self::starting("service");
        let job = Arc::clone(&rig.alloc.job);
        let placement = Placement {
            job,
            group: GroupName("g".into()),
            index: 0,
            is_canary: false,
            previous: None,
            failures: Vec::new(),
        };
        rig.world.predecessor = Some(rig.alloc.as_predecessor(Duration::MAX));
        rig.alloc = Alloc::place(rig.alloc.state.id, placement, 1, rig.world.now);
        rig
    }

    /// What the task waits for, and for how many seconds it has.
    fn wait(&self) -> (Option<Reason>, u64) {
        let why = self.alloc.explain(&main(), &self.alloc.state.tasks[&main()], &self.world);
        (why.wait, self.world.now.instant.since(why.since.instant).as_secs())
    }

    fn step(&mut self, input: Input) -> Vec<Effect> {
        let mut effects = self.alloc.step(input, &self.world);
        effects.retain(|effect| !matches!(effect, Effect::Announce(..) | Effect::Save));
        effects
    }

    fn report(&mut self, run: u32, status: RunStatus) -> Vec<Effect> {
        self.step(Input::Run(main(), run, status))
    }

    fn pass(&mut self, seconds: u64) {
        self.world.now.instant = self.world.now.instant + Duration::from_secs(seconds);
    }

    fn events(&self) -> Vec<&str> {
        self.alloc.state.tasks[&main()].events.iter().skip(2).map(|event| event.kind.name()).collect()
    }
}

#[test]
fn an_exit_that_is_reported_again_is_only_acknowledged_again() {
    let mut rig = Rig::starting("batch");
    let acknowledge = Effect::Acknowledge { task: main(), run: 1, durable: true };
    assert_eq!(rig.report(1, exited(0)), [Effect::Inspect]);
    assert_eq!(rig.step(Input::Inspected), [acknowledge.clone(), Effect::Release]);
    assert_eq!(rig.report(1, exited(0)), [acknowledge]);
    assert_eq!(
        (rig.events(), rig.alloc.client_status()),
        (vec!["Started", "Terminated"], ClientStatus::Complete)
    );
}

#[test]
fn a_restart_that_was_never_stored_is_adopted_and_not_repeated() {
    let mut rig = Rig::starting("service");
    rig.report(1, exited(1));
    assert_eq!(
        rig.report(2, RunStatus::Running(PROCESS)),
        [Effect::Acknowledge { task: main(), run: 1, durable: false }]
    );
    assert_eq!(rig.events(), ["Started", "Terminated", "Restarting", "Started"]);
}

#[test]
fn a_start_is_not_given_up_for_the_time_that_the_agent_was_down() {
    // In the second case the agent returns one second before the timeout.
    for down in [3600, 59] {
        let mut rig = Rig::starting("service");
        rig.pass(down);
        rig.world.able_since = rig.world.now.instant;
        assert_eq!(rig.step(Input::Reconnected(vec![(main(), 1, RunStatus::Starting)])), []);
        rig.pass(59);
        assert_eq!(rig.step(Input::Tick), []);
        assert_eq!(rig.alloc.state.tasks[&main()].since, Moment::default(), "the wait keeps its age");
        rig.pass(1);
        assert!(matches!(rig.step(Input::Tick)[..], [Effect::Stop { .. }]));
    }
}

#[test]
fn a_stop_that_the_supervisor_does_not_finish_is_forced() {
    let mut rig = Rig::starting("service");
    rig.report(1, RunStatus::Running(PROCESS));
    let stop = Effect::Stop { task: main(), run: 1, signal: Signal::INT, timeout: Duration::from_secs(5) };
    assert_eq!(rig.step(Input::Stop("asked".into())), [stop]);
    rig.pass(8);
    assert_eq!(rig.step(Input::Tick), []);
    rig.pass(1);
    assert_eq!(rig.step(Input::Tick), [Effect::Kill { task: main(), run: 1 }]);
}

#[test]
fn a_burst_of_collisions_does_not_hide_a_later_one() {
    let mut rig = Rig::starting("service");
    rig.report(1, RunStatus::Running(PROCESS));
    let collide = |rig: &mut Rig, pid| {
        let (holder, address) = (Party { pid: Some(pid), ..Party::default() }, ([127, 0, 0, 1], 80).into());
        let collision = Collision {
            kind: CollisionKind::Held,
            protocol: Protocol::Tcp,
            address,
            holder,
            contender: None,
        };
        rig.step(Input::Collision(None, collision));
        rig.events().iter().filter(|name| **name == "Port Collision").count()
    };
    assert_eq!((0..100).map(|pid| collide(&mut rig, pid)).last(), Some(16));
    rig.pass(30);
    assert_eq!([collide(&mut rig, 99), collide(&mut rig, 99)], [17, 17]);
}

#[test]
fn a_reboot_restarts_a_service_and_is_no_success_for_a_batch_task() {
    for kind in ["service", "batch"] {
        let mut rig = Rig::starting(kind);
        rig.report(1, RunStatus::Running(PROCESS));
        assert!(rig.step(Input::Rebooted(Vec::new())).contains(&Effect::Prepare));
        assert_eq!(rig.events()[..3], ["Started", "Terminated", "Restarting"]);
        assert_eq!(
            rig.step(Input::Prepared(Ok(()))).is_empty(),
            kind == "batch",
            "only a batch task waits out its delay"
        );
    }
}

#[test]
fn time_in_which_we_could_not_act_does_not_count_against_health() {
    let mut rig = Rig::starting("service");
    rig.pass(3600);
    rig.world.able_since = rig.world.now.instant;
    rig.step(Input::Reconnected(vec![(main(), 1, RunStatus::Running(PROCESS))]));
    rig.pass(10);
    rig.step(Input::Tick);
    assert_eq!(rig.alloc.state.health, super::Health::Healthy(rig.world.now.instant));
}

#[test]
fn a_predecessor_is_given_the_time_that_its_own_stop_may_take() {
    let task = |name, leader| json!({"Name": name, "Leader": leader, "ShutdownDelay": 100_000_000_000_u64});
    let group = json!({"Name": "g", "ShutdownDelay": 50_000_000_000_u64, "Tasks": [task("a", true), task("b", false)]});
    let mut alloc = Rig::starting("service").alloc;
    let job = Job::read(&json!({"ID": "j", "TaskGroups": [group]})).0;
    alloc.job = Arc::new(JobVersion { job, version: 0, parent: None, payload: Vec::new(), set_aside: None });
    assert_eq!(
        alloc.as_predecessor(Duration::from_secs(30)).time_limit.unwrap().as_secs(),
        50 + 2 * 105 + 30
    );
}

#[test]
fn after_a_reboot_nothing_starts_until_the_servers_have_confirmed_it() {
    let mut rig = Rig::starting("service");
    rig.report(1, RunStatus::Running(PROCESS));
    rig.world.unconfirmed = true;
    assert_eq!(rig.step(Input::Rebooted(Vec::new())), [Effect::Prepare]);
    assert_eq!(rig.step(Input::Prepared(Ok(()))), []);
    rig.world.unconfirmed = false;
    assert_eq!(rig.step(Input::Tick), [Effect::Start { task: main(), run: 2, durable: false }]);
}

#[test]
fn the_wait_for_the_servers_does_not_count_against_health_but_a_hung_start_still_fails() {
    let mut rig = Rig::starting("service");
    rig.world.unconfirmed = true;
    rig.pass(3600);
    assert!(matches!(rig.step(Input::Tick)[..], [Effect::Stop { .. }]));
    assert!(matches!(rig.alloc.state.health, super::Health::Undecided(_)));
}

#[test]
fn the_wait_for_setup_has_an_age_of_its_own_and_keeps_it_while_the_store_fails() {
    let mut rig = Rig::behind_a_predecessor();
    rig.pass(240);
    rig.step(Input::Tick);
    assert_eq!(rig.wait(), (Some(Reason::Predecessor), 240));
    rig.world.predecessor = None;
    rig.step(Input::Tick);
    assert_eq!(rig.wait(), (Some(Reason::Setup), 0));
    rig.world.hindered = true;
    rig.pass(150);
    rig.step(Input::Tick);
    assert_eq!(rig.wait(), (Some(Reason::Setup), 150));
}

#[test]
fn the_wait_for_a_predecessor_does_not_count_against_health() {
    let mut rig = Rig::behind_a_predecessor();
    rig.pass(3600);
    rig.step(Input::Tick);
    rig.world.predecessor = None;
    assert_eq!(rig.step(Input::Tick), [Effect::Prepare]);
    assert_eq!(rig.alloc.state.health, super::Health::Undecided(rig.world.now.instant));
}

#[test]
fn a_death_is_shown_at_once_and_nothing_follows_it_until_its_driver_is_done() {
    let RunStatus::Ended(finish) = exited(3) else { unreachable!() };
    let mut rig = Rig::starting("service");
    assert_eq!(rig.report(1, RunStatus::Died(finish.clone())), [Effect::Inspect]);
    assert_eq!(rig.step(Input::Inspected), []);
    assert_eq!(rig.events(), ["Started", "Terminated"]);

    rig.pass(60);
    assert_eq!(rig.report(1, RunStatus::Died(finish)), []);
    assert_eq!(rig.events(), ["Started", "Terminated"]);

    assert_eq!(rig.report(1, exited(3)), [Effect::Acknowledge { task: main(), run: 1, durable: false }]);
    assert_eq!(rig.events(), ["Started", "Terminated", "Restarting"]);
}
