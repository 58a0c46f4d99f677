//! Containers under each client of a Nomad server, and under a bare Engine.

use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use serde_json::{Value, json};
use taskward_tests::{Driver, Endpoint, Engine, Signal, wait_until};

use crate::Effort;
use crate::agents::{Agent, Kind, World, json, service};
use crate::contender::{Contender, Name, await_long, have, settle};
use crate::probes::MATURE;
use crate::processes::pss_kib;
use crate::report::Table;
use crate::wire::{self, BLOCK_BYTES, Block};

const FLOODS: usize = 4;

pub fn run(effort: &Effort) {
    let (count, mib) = (effort.tasks / 2, effort.flood_mib.div_ceil(FLOODS));
    let mut start = Table::new(format!("Submit to {count} containers running, ms"));
    let mut memory = Table::new(format!("PSS of the supervising processes, {count} containers, MiB"));
    let mut deaths = Table::new("A container's death to a Nomad server showing it, ms");
    let mut logs =
        Table::new(format!("One container's logs, {mib} MiB, until the last line is in its file, MiB/s"));
    let mut kept = Table::new("The share of that output which reached the files, %");
    for (name, kind) in (0..effort.rounds.min(3)).flat_map(|_| Kind::clients(&effort.contenders)) {
        let world = World::new(kind);
        let _engine = have(Engine::start_with(world.node(), json!({})));
        let agent = Agent::start(&world, kind, mib);
        let job = |name, count| json(agent.node(), service(name, agent.task(Driver::Docker), count));

        // This first container also warms the Engine's caches.
        let (first, many) = (job("first", 1), job("probe", count));
        agent.reports().time(1, || agent.register(&first));
        agent.await_all("running");
        logs.add(name, (1..=FLOODS.min(effort.rounds)).map(|round| time_flood(&agent, mib, round)));
        let written = (FLOODS.min(effort.rounds) * mib) << 20;
        let files = agent.log_files();
        let bytes: u64 = files.iter().map(|file| file.metadata().expect("a log").len()).sum();
        kept.add(name, [100.0 * bytes as f64 / written as f64]);
        assert!(name == Name::Nomad || crate::logs::ends_rightly(&files, written), "its output is wrong");
        let bare = (name == Name::Taskward).then(|| time_bare_engine(&agent, count));
        agent.stop("first");

        settle();
        start.add(name, [agent.reports().time(count, || agent.register(&many))]);
        bare.into_iter().for_each(|time| start.add("a bare Engine", [time]));
        let running = || agent.api.get("/v1/job/probe/summary")["Summary"]["group"]["Running"] == count;
        wait_until("all to be reported", running);
        std::thread::sleep(MATURE);
        memory.add(name, [pss_kib(&agent.supervising()) / 1024.0]);
        deaths.add(name, agent.time_deaths(&agent.tasks()[..count.div_ceil(6)]));
        agent.stop("probe");
    }
    [start, deaths, logs, kept, memory].iter().for_each(Table::print);
}

/// A client that follows the Engine's log does not make the container wait, so the container's own time says little.
fn time_flood(agent: &Agent, mib: usize, round: usize) -> f64 {
    settle();
    let (mut block, last) = (Block::default(), ((round * mib) << 20) / BLOCK_BYTES - 1);
    agent.tasks()[0].signal(Signal::SIGUSR2);
    let (began, _ended) = (agent.reports().next(), agent.reports().next());
    await_long("the last line", || tail(&agent.log_files()).ends_with(block.numbered(last)));
    mib as f64 / (wire::now() - began).as_secs_f64()
}

/// The ends of the last two files, which hold the last block.
fn tail(files: &[PathBuf]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for mut file in files[files.len().saturating_sub(2)..].iter().flat_map(std::fs::File::open) {
        // A shorter file is read whole.
        let _ = file.seek(SeekFrom::End(-(BLOCK_BYTES as i64)));
        file.read_to_end(&mut bytes).expect("read a log");
    }
    bytes
}

/// Has the Engine create and start, all at once, copies of the one container that the agent has made.
fn time_bare_engine(agent: &Agent, count: usize) -> f64 {
    let engine = Endpoint::Socket(agent.node().path("docker.sock"));
    let id = engine.get("/containers/json")[0]["Id"].take();
    let mut model = engine.get(&format!("/containers/{}/json", id.as_str().expect("an id")));
    let mut body = model["Config"].take();
    (body["HostConfig"], body["Labels"]) = (model["HostConfig"].take(), Value::Null);
    body["HostConfig"]["CgroupParent"] = "".into();
    let (body, names) = (body.to_string(), || (0..count).map(|index| format!("bare-{index}")));
    let for_each = |act: &(dyn Fn(&str) + Sync)| {
        std::thread::scope(|scope| names().for_each(|name| _ = scope.spawn(move || act(&name))));
    };
    settle();
    let time = agent.reports().time(count, || {
        for_each(&|name| {
            engine.try_call("POST", &format!("/containers/create?name={name}"), &body).expect("create");
            engine.try_call("POST", &format!("/containers/{name}/start"), "").expect("start");
        });
    });
    for_each(&|name| _ = engine.call("DELETE", &format!("/containers/{name}?force=1"), ""));
    time
}
