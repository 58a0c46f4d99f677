//! Gives arbitrary bytes to each parser that we wrote. None may panic, hang or use up memory, and each target checks
//! what else must hold for any input.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::json;
use taskward_jobspec::{Level, Options, parse_bytes, parse_json};
use taskward_model::environment::{Environment, Node, Surroundings};
use taskward_model::ids::{AllocId, GroupName, TaskName};
use taskward_model::job::Job;
use taskward_model::lifecycle::{Alloc, JobVersion, Placement};
use taskward_nomad::codec::Decoder;
use taskward_nomad::messages::{acl, allocs, calls, node};

pub type Target = fn(&[u8]);

pub const TARGETS: [(&str, Target); 4] =
    [("hcl", hcl), ("config", config), ("interpolation", interpolation), ("wire", wire)];

/// A job file, in HCL or JSON, on its whole way to a job.
fn hcl(input: &[u8]) {
    let parsed = match parse_bytes("job", input, &Options::default()) {
        Ok(parsed) => parsed,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let sent = parse_json(parsed.job.to_string().as_bytes());
    let (job, findings) = Job::read(&parsed.job);
    assert!(sent.is_ok() || !findings.is_empty(), "the agent refuses what `validate` accepts: {sent:?}");
    job.precompute(&Default::default(), 1_800_000_000_000_000_000);
    for finding in findings {
        parsed.render(Level::Error, &finding.pointer, &finding.message, finding.help.as_deref());
    }
}

/// The agent's configuration, and an ACL policy, which has the same syntax.
fn config(input: &[u8]) {
    let memory = rustix::fs::memfd_create(c"config", rustix::fs::MemfdFlags::CLOEXEC).expect("a memfd");
    let mut file = std::fs::File::from(memory);
    file.write_all(input).expect("room in memory");
    if let Err(error) = taskward_config::load(&[format!("/proc/self/fd/{}", file.as_raw_fd()).into()]) {
        assert!(!error.to_string().is_empty());
    }
    let _ = taskward_config::acl::Grants::default().add("policy", &String::from_utf8_lossy(input));
}

/// The lines are in turn a `meta` key and its value, a variable's value, and texts to interpolate.
fn interpolation(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut lines = text.split('\n');
    let [key, meta, variable] = [(); 3].map(|()| lines.next().unwrap_or_default());
    let task = json!({"Name": "t", "Meta": {key: meta}, "Env": {"A": variable}});
    let job = Job::read(&json!({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]})).0;
    let job = Arc::new(JobVersion { job, version: 0, parent: None, payload: Vec::new(), set_aside: None });
    let placement = Placement {
        job,
        group: GroupName("g".into()),
        index: 0,
        is_canary: false,
        previous: None,
        failures: Vec::new(),
    };
    let (alloc, name) =
        (Alloc::place(AllocId(Default::default()), placement, 0, Default::default()), TaskName("t".into()));
    let node = Node { facts: [("attr.a".into(), "${A}".into())].into(), ..Node::default() };
    let (shared, local, secrets, base, from_hooks) = Default::default();
    let around = Surroundings {
        shared,
        local,
        secrets_dir: secrets,
        secrets: Default::default(),
        base,
        address: None,
        from_hooks,
    };
    let environment = Environment::new(&alloc, &name, alloc.task(&name).expect("the task"), &node, around);
    for line in lines {
        let (loose, strict) = (environment.expand(line), environment.expand_config(line));
        assert!(line.contains("${") || loose == line, "text without a reference has changed");
        assert!(
            line.contains("$${") || strict.ok().is_none_or(|strict| strict == loose),
            "the two rules disagree"
        );
    }
}

/// The first byte chooses the message's type, and the second the size of the pieces in which it arrives.
fn wire(input: &[u8]) {
    let [kind, piece, bytes @ ..] = input else { return };
    let decode = [
        decode::<serde_json::Value>,
        decode::<allocs::Fetched>,
        decode::<allocs::Listed>,
        decode::<calls::Arguments>,
        decode::<calls::ExecInput>,
        decode::<node::Pulse>,
        decode::<node::Found>,
        decode::<acl::WhoAmI>,
    ][usize::from(kind % 8)];
    assert_eq!(decode(bytes, usize::from(*piece) + 1), decode(bytes, usize::MAX), "the pieces' size matters");
}

/// Returns how many messages were read, and whether an error followed.
fn decode<T: DeserializeOwned>(bytes: &[u8], piece: usize) -> (usize, bool) {
    let (mut decoder, mut count) = (Decoder::default(), 0);
    for piece in bytes.chunks(piece) {
        decoder.buffer.extend(piece);
        loop {
            match decoder.take::<T>() {
                Ok(Some(_)) => count += 1,
                Ok(None) => break,
                Err(_) => return (count, true),
            }
        }
    }
    (count, false)
}

#[cfg(test)]
mod tests {
    /// The seeds include each input with which the fuzzer has found a fault.
    #[test]
    fn every_seed_passes() {
        for (name, target) in super::TARGETS {
            let seeds = std::fs::read_dir(format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
            let seeds: Vec<_> = seeds.map(|seed| std::fs::read(seed.unwrap().path()).unwrap()).collect();
            assert!(!seeds.is_empty(), "{name} has no seeds");
            seeds.iter().for_each(|seed| target(seed));
        }
    }
}
