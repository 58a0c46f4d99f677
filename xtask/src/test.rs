//! Every test of the project, with whatever it needs installed first.

use anyhow::Result;

use crate::{compare, demo, docker, ebpf, host, nomad, vm};

pub fn run() -> Result<()> {
    host::require_root("the tests make cgroups, mounts and network namespaces, and load BPF programs")?;

    eprintln!("==> The committed BPF object is what its source builds");
    ebpf::run(&ebpf::Args { check: true })?;

    eprintln!("==> Unit tests and scenarios, on this kernel, against Docker and against Nomad's servers");
    let mut tests = host::cargo();
    tests.env("TASKWARD_NOMAD", nomad::ensure(nomad::VERSION)?);
    tests.env("TASKWARD_NOMAD_OLD", nomad::ensure(nomad::OLD_VERSION)?);
    docker::ensure_engine()?;
    tests.env("TASKWARD_REGISTRY", docker::ensure_registry()?);
    // With `CI` set, a test that cannot run fails instead of being skipped.
    host::run(tests.args(["test", "--workspace", "--locked", "--no-fail-fast"]).env("CI", "true"))?;

    eprintln!("==> The job parser agrees with Nomad");
    for folder in ["agent/jobspec/tests/jobs", "examples"] {
        compare::folder(&host::workspace().join(folder))?;
    }

    eprintln!("==> The demo");
    demo::run(&demo::Args { quick: true })?;

    eprintln!("==> The kernel-facing and whole-machine scenarios, on Debian's kernels");
    vm::run(&vm::Args::default())
}
