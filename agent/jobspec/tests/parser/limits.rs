//! These run on a test thread's 2 MiB of stack, unoptimised, which is the worst that the parser meets.

use taskward_jobspec::{ErrorKind, MAX_BYTES, MAX_DEPTH, Options, parse_bytes, parse_json};

use crate::{SAMPLES, assert_mentions, holding, parse};

const NESTINGS: [(&str, &str); 13] = [
    ("[", "]"),
    ("(", ")"),
    ("{ a = ", "}"),
    ("-", ""),
    ("abs(", ")"),
    ("try(", ")"),
    ("\"a${", "}\""),
    ("true ? 1 : ", ""),
    ("[for a in [1] : ", "]"),
    ("[0, 1][", "]"),
    ("", "[*]"),
    ("\"%{ for a in [1] }${", "}%{ endfor }\""),
    ("1 + 2 * (", ")"),
];

fn nest((open, close): (&str, &str), depth: usize) -> String {
    format!("{}1{}", open.repeat(depth), close.repeat(depth))
}

#[track_caller]
fn assert_limit(text: &str, limit: &str) {
    let error = parse(text).map(drop).unwrap_err();
    assert_mentions(&error.to_string(), &[limit]);
    assert_eq!(error.kind(), ErrorKind::Limit);
}

/// Each local is made from the one before, which is written `@`.
fn chain(first: &str, next: &str, length: usize) -> String {
    let local = |n: usize| format!("v{} = {}\n", n + 1, next.replace('@', &format!("local.v{n}")));
    format!("locals {{\n{}v0 = {first}\n}}\njob \"j\" {{}}", (0..length).rev().map(local).collect::<String>())
}

#[test]
fn every_kind_of_nesting_works_up_to_the_limit_and_is_refused_beyond() {
    for nesting in NESTINGS {
        let refused = (1..=MAX_DEPTH).find(|depth| parse(&holding(&nest(nesting, *depth))).is_err()).unwrap();
        assert!(refused > 16, "{nesting:?} fails at {refused}");
        assert_limit(&holding(&nest(nesting, refused)), "limit of 64 levels");
        assert_limit(&holding(&nest(nesting, 10_000)), "limit of 64 levels");
    }
    assert_limit(&"a {\n".repeat(10_000), "limit of 64 levels");
    assert_limit(&format!("a {} {{}}", "b ".repeat(10_000)), "limit of 64 levels");
    assert_limit(&holding(&format!("\"{}\"", "%{ if true }".repeat(10_000))), "limit of 64 levels");
    assert_limit(&"[".repeat(10_000), "limit of 100 levels");
    assert_limit(&chain("1", "[@]", 100), "limit of 64 levels");
    for decoder in ["jsondecode", "yamldecode"] {
        assert_limit(&holding(&format!("{decoder}(\"{}\")", nest(("[", "]"), 100))), "limit of 64 levels");
    }
}

#[test]
fn long_chains_are_not_nesting() {
    assert_eq!(crate::config(&crate::job(&holding(&nest(("1 + ", ""), 10_000))))["value"], 10_001);
    assert_eq!(crate::job(&chain("0", "@ + 1", 2000))["ID"], "j");
}

#[test]
fn oversized_input_is_refused() {
    assert_limit(&" ".repeat(MAX_BYTES + 1), "limit of 4 MiB");
    assert_eq!(parse_json(&vec![b' '; MAX_BYTES + 1]).unwrap_err().kind(), ErrorKind::Limit);
    assert_limit(&holding(&format!("[{}]", "1e-99,".repeat(4000))), "limit of 200000");
    assert_limit(&format!("[{}]", "1,".repeat(200_001)), "limit of 200000");
    assert_limit(
        &format!(r#"{{"TaskGroups": [{{"Tasks": [{}{{}}]}}]}}"#, "{},".repeat(30_000)),
        "limit of 200000",
    );
    assert_limit(&holding("format(\"%5000000d\", 1)"), "limit of 4 MiB");
}

#[test]
fn a_small_file_cannot_expand_without_bound() {
    assert_limit(&chain("1", "[@, @]", 60), "limit of 16 MiB");
    assert_limit(&chain("\"a\"", "\"${@}${@}\"", 60), "limit of 16 MiB");
    assert_limit(&chain("3", "@ * @", 60), "limit of 1000 digits");
    for expression in [
        "setproduct(range(1000), range(1000), range(1000))",
        "format(\"%99999999999s\", \"a\")",
        "indent(99999999999, \"a\")",
        "replace(format(\"%9999s\", \"\"), \"\", format(\"%9999s\", \"\"))",
    ] {
        assert_limit(&holding(expression), "limit of 16 MiB");
    }
    assert_limit(&holding("range(1e9)"), "limit of 1024");
    assert_limit(&holding("1e999999999"), "limit of 1000 digits");
    assert_limit(&holding("bcrypt(\"a\", 31)"), "limit of 14");

    let list = "locals { n = range(1000) }\n";
    let loops = "try([for a in local.n : [for b in local.n : [for c in local.n : 0 if false]]], 0)";
    assert_limit(&(list.to_owned() + &holding(loops)), "limit of 2000000 steps");
    let blocks = ["group", "task"]
        .map(|name| format!("dynamic {name} {{\nfor_each = local.n\nlabels = [1]\ncontent {{\n"));
    assert_limit(
        &format!("{list}job j {{\n{}{}", blocks.concat(), "}\n".repeat(5)),
        "limit of 2000000 steps",
    );
}

#[test]
fn damaged_files_are_parsed_or_refused_with_a_diagnostic() {
    let scraps = [
        "\"", "${", "%{", "}", "{", "[", "]", "(", "\n", "é", "\\", "-", "~", "<<E\n", "null", "9e99", "...",
        "\0", "",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let (mut parsed, rounds) = (0, 600);
    for _ in 0..rounds {
        let mut bytes = SAMPLES[random.usize(..SAMPLES.len())].as_bytes().to_vec();
        for _ in 0..random.usize(1..3) {
            let start = random.usize(..bytes.len());
            let end = bytes.len().min(start + random.usize(..4));
            bytes.splice(start..end, scraps[random.usize(..scraps.len())].bytes());
        }
        match parse_bytes("job.hcl", &bytes, &Options::default()) {
            Ok(_) => parsed += 1,
            Err(error) => assert_mentions(&error.to_string(), &["error: ", "job.hcl"]),
        }
    }
    assert!((1..rounds).contains(&parsed), "{parsed} parsed");
}
