//! libFuzzer's entry point. `FUZZ_TARGET` names the parser.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<taskward_fuzz::Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    taskward_fuzz::TARGETS.into_iter().find(|(known, _)| *known == name).expect("a known target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
