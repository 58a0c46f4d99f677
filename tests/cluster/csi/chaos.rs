//! Jobs come and go on volumes while the agent, the supervisor and the plugin are killed, and calls hang or fail.

use std::time::Duration;

use taskward_grpc::Code;
use taskward_tests::{Process, Signal, chaos_settings, need, read, wait_for_within};

use super::*;

const VOLUMES: [&str; 3] = ["a", "b", "c"];
const METHODS: [&str; 6] = [
    "ControllerPublishVolume",
    "NodeStageVolume",
    "NodePublishVolume",
    "NodeUnpublishVolume",
    "NodeUnstageVolume",
    "ControllerUnpublishVolume",
];

fn plugin_process(cluster: &Cluster) -> Option<Process> {
    let is_plugin = |pid: &u32| read(format!("/proc/{pid}/comm")) == "plugin\n";
    cluster.pids().into_iter().filter(is_plugin).find_map(Process::open)
}

#[test]
fn no_mount_or_claim_is_left_whatever_is_killed() {
    let (cluster, plugin) = need!(start());
    let (kills, seed) = chaos_settings(10, 12);
    let (mut rng, mut running) = (fastrand::Rng::with_seed(seed), [false; 3]);
    VOLUMES.into_iter().for_each(|id| create(&cluster, "disks", id, ""));
    // The file shows a start without the volume, and its lock two users at once.
    let task = script(
        "[ -e /data/mark ] || exit 9; flock -n /data/mark sh -c 'echo up >> /data/runs; exec sleep 1000'; [ $? != 1 ] || touch /data/doubled",
    );
    VOLUMES
        .into_iter()
        .for_each(|id| taskward_tests::write(plugin.directory.join("volumes").join(id).join("mark"), ""));
    let job = |id: &str, version: u64| {
        user(
            "service",
            id,
            id,
            WRITER,
            task.clone().with(&format!("kill_timeout = \"10ms\"\nenv {{ VERSION = {version} }}")),
        )
    };

    for number in 0..kills {
        let (index, method) = (rng.usize(..3), METHODS[rng.usize(..METHODS.len())]);
        match rng.u8(..4) {
            0 => plugin.hang(method),
            1 => plugin.fail(method, Code::Unavailable),
            _ => {}
        }
        running[index] = !running[index] || rng.bool();
        match running[index] {
            true => cluster.register(job(VOLUMES[index], number)),
            false => stop(&cluster, VOLUMES[index]),
        }
        // This waits for nothing: it places the fault.
        std::thread::sleep(Duration::from_millis(300).mul_f64(rng.f64().powi(2)));
        let (victims, supervisor) = (rng.u8(1..8), cluster.supervisor());
        let agent = (victims & 1 != 0).then(|| cluster.end_agent(Signal::SIGKILL));
        (victims & 2 != 0).then(|| supervisor.kill());
        // A real plugin refuses a call while an abandoned one about that volume goes on. This one dies with it instead.
        let is_abandoned = agent.is_some() && plugin.directory.join(format!("hang-{method}")).exists();
        plugin_process(&cluster)
            .filter(|_| victims & 4 != 0 || is_abandoned)
            .inspect(|process| process.kill());
        plugin.mend();
        agent.inspect(|_| cluster.start_agent());
    }

    for (id, _) in VOLUMES.into_iter().zip(running).filter(|(_, is_running)| *is_running) {
        // The servers do not try again by themselves once they have found a volume's plugin unhealthy.
        wait_for_within(Duration::from_secs(60), &format!("{id} to run, with the seed {seed}"), || {
            cluster.nomad(&["job", "eval", "-detach", id]).success();
            cluster
                .placed(id)
                .iter()
                .any(|alloc| alloc.desired_status == "run" && alloc.client_status == "running")
                .then_some(())
        });
        stop(&cluster, id);
    }
    await_released(&cluster, &plugin, &VOLUMES);
    let allocs: Vec<_> = VOLUMES.into_iter().flat_map(|id| cluster.placed(id)).collect();
    assert!(allocs.iter().all(|alloc| alloc.client_status != "failed"), "seed {seed}: {allocs:#?}");
    assert!(VOLUMES.iter().all(|id| !plugin.directory.join("volumes").join(id).join("doubled").exists()));
    eprintln!(
        "chaos of CSI: {kills} kills, {} allocations, {} publications",
        allocs.len(),
        plugin.calls("NodePublish").len()
    );
}
