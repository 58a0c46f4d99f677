//! Seeded fuzzing of all that decodes a server's bytes. `TASKWARD_FUZZ_CASES` sets its length.

use fastrand::Rng;

use super::*;
use crate::messages::{acl, allocs, calls, node};

/// The names that our messages look for, so that random maps reach their fields.
#[rustfmt::skip]
const KEYS: &[&str] = &[
    "Allocs", "Alloc", "Index", "ID", "Job", "Payload", "Meta", "AllocatedResources", "Shared", "Ports", "Value", "HostIP",
    "Tasks", "Cpu", "HeartbeatTTL", "Servers", "Stdin", "Data", "TtySize", "Height", "Cmd", "Offset", "Identity",
    "ACLToken", "Roles", "Policies", "Rules", "TaskGroups", "Name", "Update", "DesiredTransition",
];

fn cases() -> std::ops::Range<u64> {
    0..std::env::var("TASKWARD_FUZZ_CASES").map_or(3000, |cases| cases.parse().unwrap())
}

fn random_value(rng: &mut Rng, depth: u32) -> Value {
    let bytes = |rng: &mut Rng| {
        let length = [0, 1, 2, 4, 8, 15, 16, 40, 300][rng.usize(..9)];
        std::iter::repeat_with(|| rng.u8(..)).take(length).collect::<Vec<u8>>()
    };
    let members = rng.usize(..if depth == 0 { 20 } else { 4 });
    match rng.u8(..if depth > 4 { 8 } else { 14 }) {
        0 => Value::Nil,
        1 => rng.bool().into(),
        2 => (rng.u64(..) >> rng.u32(..64)).into(),
        3 => (rng.i64(..) >> rng.u32(..64)).into(),
        4 => [Value::F64(rng.f64()), Value::F32(rng.f32())][rng.usize(..2)].clone(),
        5 => "x".repeat(bytes(rng).len()).into(),
        6 => Value::Binary(bytes(rng)),
        7 => Value::Ext(rng.i8(..), bytes(rng)),
        8 | 9 => Value::Array((0..members).map(|_| random_value(rng, depth + 1)).collect()),
        _ => {
            let entry = |_| (KEYS[rng.usize(..KEYS.len())].into(), random_value(rng, depth + 1));
            Value::Map((0..members).map(entry).collect())
        }
    }
}

fn encoded(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, value).unwrap();
    bytes
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<Option<T>, Error> {
    Decoder { buffer: bytes.into(), ..Decoder::default() }.take()
}

#[test]
fn each_message_ends_at_its_last_byte_however_it_arrives() {
    for seed in cases() {
        let mut rng = Rng::with_seed(seed);
        let mut decoder = Decoder::default();
        for _ in 0..2 {
            let value = random_value(&mut rng, 0);
            let bytes = encoded(&value);
            for piece in bytes.chunks(rng.usize(1..40)) {
                assert!(decoder.take::<Value>().unwrap().is_none(), "seed {seed} ended early");
                decoder.buffer.extend(piece);
            }
            assert_eq!(decoder.take().unwrap(), Some(without_nils(value)), "seed {seed}");
            assert!(decoder.buffer.is_empty(), "seed {seed}");
        }
    }
}

#[test]
fn garbled_messages_end_where_the_library_says_and_never_panic() {
    for seed in cases() {
        let mut rng = Rng::with_seed(seed);
        let mut bytes = encoded(&random_value(&mut rng, 0));
        for _ in 0..rng.u8(..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        let mut decoder = Decoder { buffer: bytes.clone(), ..Decoder::default() };
        if let Ok(complete) = decoder.scan() {
            let mut rest = &bytes[..];
            let end = rmpv::decode::read_value(&mut rest).ok().map(|_| bytes.len() - rest.len());
            assert_eq!(complete.then_some(decoder.scanned), end, "seed {seed}");
        }
        let _ = decode::<allocs::Fetched>(&bytes);
        let _ = decode::<allocs::Allocation>(&bytes).map(|alloc| alloc.map(|alloc| alloc.job.payload()));
        let _ = decode::<allocs::Listed>(&bytes);
        let _ = decode::<node::Pulse>(&bytes);
        let _ = decode::<calls::Arguments>(&bytes);
        let _ = decode::<calls::ExecInput>(&bytes);
        let _ = decode::<acl::WhoAmI>(&bytes);
        let _ = decode::<acl::Policies>(&bytes);
    }
}

#[test]
fn a_claim_of_too_much_is_refused_before_it_arrives() {
    for (bytes, unit) in [
        (&[0xdb, 255, 255, 255, 255][..], "bytes"),
        (&[0xdf, 0, 32, 0, 0], "values"),
        (&[0x91; 100], "levels"),
    ] {
        assert!(matches!(decode::<Value>(bytes), Err(Error::TooLarge(_, found)) if found == unit), "{unit}");
    }
}

#[test]
fn bytes_come_as_strings_and_nil_is_absent_except_in_meta() {
    let stdin = b"\x82\xa5Stdin\x82\xa4Data\xa2\xff\x00\xa5Close\xc0\xa5Other\xa1\xfe";
    let input: calls::ExecInput = decode(stdin).unwrap().unwrap();
    assert_eq!(input.stdin.unwrap().data.0, [255, 0]);

    let arguments: calls::Arguments = decode(b"\x82\xa4Meta\x81\xa1k\xc0\xa3Cmd\xc0").unwrap().unwrap();
    assert_eq!(arguments.meta, [("k".to_owned(), None)].into());
}
