use std::collections::{BTreeMap, BTreeSet};

use super::judge::Observation;
use super::*;
use crate::job::PortRequest;

fn id(number: u128) -> AllocId {
    AllocId(uuid::Uuid::from_u128(number))
}

/// A trailing `+` is dual-stack.
fn endpoint(text: &str) -> Endpoint {
    Endpoint { address: text.trim_end_matches('+').parse().unwrap(), dual_stack: text.ends_with('+') }
}

fn pool() -> Pool {
    let network =
        HostNetwork { address: Some([10, 0, 0, 1].into()), reserved: [105].into(), ..HostNetwork::default() };
    Pool { dynamic: 100..=139, networks: [("default".to_owned(), network)].into() }
}

fn request(label: usize, number: Option<u16>) -> PortRequest {
    PortRequest {
        task: None,
        to: None,
        label: label.to_string(),
        number,
        host_network: "default".into(),
        shared: false,
    }
}

#[test]
fn endpoints_overlap_where_traffic_could_go_to_either() {
    let cases = [
        ("10.0.0.1:80", "10.0.0.1:80", true),
        ("10.0.0.1:80", "10.0.0.1:81", false),
        ("10.0.0.1:80", "10.0.0.2:80", false),
        ("0.0.0.0:80", "10.0.0.1:80", true),
        ("0.0.0.0:80", "[::1]:80", false),
        ("[::]:80", "[::1]:80", true),
        ("[::]:80", "0.0.0.0:80", false),
        ("[::]:80+", "0.0.0.0:80", true),
        ("[::1]:80+", "0.0.0.0:80", false),
    ];
    for (a, b, expected) in cases {
        assert_eq!(
            [endpoint(a).overlaps(&endpoint(b)), endpoint(b).overlaps(&endpoint(a))],
            [expected; 2],
            "{a} {b}"
        );
    }
}

#[test]
fn no_sequence_of_claims_and_releases_leases_a_port_twice() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut leases, mut requests) = (Leases::default(), BTreeMap::new());
        for _ in 0..100 {
            let alloc = id(random.u128(0..12));
            if random.u8(0..4) == 0 {
                leases.set(alloc, Vec::new());
                requests.remove(&alloc);
                continue;
            }
            let fixed = random.bool().then(|| random.u16(100..110));
            let wanted =
                requests.entry(alloc).or_insert([request(0, None), request(1, fixed), request(2, None)]);
            let busy: BTreeSet<u16> = (0..5).map(|_| random.u16(100..140)).collect();
            let Ok(ports) = leases.choose(alloc, wanted, &pool(), &busy, &mut random) else { continue };
            for port in ports.iter().filter(|port| port.kind == PortKind::Dynamic) {
                assert!(!busy.contains(&port.address.port()), "seed {seed}");
            }
            leases.set(alloc, ports);
            let all: Vec<u16> =
                leases.allocs().flat_map(|alloc| leases.of(alloc)).map(|port| port.address.port()).collect();
            assert_eq!(all.len(), leases.numbers().count(), "seed {seed}: {all:?}");
            assert!(all.iter().all(|number| (100..140).contains(number) && *number != 105), "seed {seed}");
        }
    }
}

#[test]
fn a_stranger_on_another_address_collides_only_once_the_task_asks_for_the_wildcard() {
    let mut leases = Leases::default();
    let ports =
        leases.choose(id(1), &[request(0, Some(80))], &pool(), &BTreeSet::new(), &mut fastrand::Rng::new());
    leases.set(id(1), ports.unwrap());
    let holder = Party { pid: Some(7), ..Party::default() };
    let stranger = Socket {
        protocol: Protocol::Tcp,
        endpoint: endpoint("127.0.0.1:80"),
        state: SocketState::Listening,
        holder,
    };
    let by = Party { alloc: Some(id(1)), ..Party::default() };
    let attempt = |protocol| Bind {
        protocol,
        endpoint: endpoint("0.0.0.0:80"),
        outcome: BindOutcome::Attempted,
        by: by.clone(),
    };
    let kinds = |binds| -> Vec<_> {
        let verdicts = Observation::new(vec![stranger.clone()], binds).verdicts(&leases);
        verdicts.iter().map(|verdict| (verdict.collision.kind, verdict.collision.holder.pid)).collect()
    };
    assert_eq!(kinds(vec![]), []);
    assert_eq!(kinds(vec![attempt(Protocol::Udp)]), []);
    assert_eq!(kinds(vec![attempt(Protocol::Tcp)]), [(CollisionKind::Held, Some(7))]);
}
