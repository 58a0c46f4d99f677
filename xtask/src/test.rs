//! Every test of the project, with whatever it needs installed first.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{bench, compare, conda, demo, docker, ebpf, host, nomad, package, vm};

pub fn run() -> Result<()> {
    host::require_root("the tests make cgroups, mounts and network namespaces, and load BPF programs")?;

    eprintln!(
        "==> Unit tests and scenarios, on this kernel, against Docker, Nomad, Consul, Vault and Prometheus"
    );
    // Downloads, and the end of the build, each leave a processor free.
    let installing = std::thread::spawn(install);
    let built = host::run(host::cargo().args(["test", "--workspace", "--locked", "--no-run"]));
    let mut tests = installing.join().ok().context("a thread panicked")??;
    built?;
    // Scenarios spend much of their time waiting.
    let threads = std::thread::available_parallelism()?.get() * 3 / 2;
    tests.env("RUST_TEST_THREADS", threads.to_string());
    // With `CI` set, a test that cannot run fails instead of being skipped.
    host::run(tests.args(["test", "--workspace", "--locked", "--no-fail-fast"]).env("CI", "true"))?;

    eprintln!("==> The job parser agrees with Nomad");
    for folder in ["agent/jobspec/tests/jobs", "examples"] {
        compare::folder(&host::workspace().join(folder))?;
    }

    eprintln!("==> The packages");
    package::check(&crate::executables::build_taskward()?)?;

    eprintln!("==> The benchmark runs");
    bench::run(&bench::Args { arguments: vec!["--quick".into()] })?;

    eprintln!("==> The demo");
    demo::run(&demo::Args { quick: true })?;

    eprintln!("==> The kernel-facing and whole-machine scenarios, on Debian's kernels");
    vm::run(&vm::Args::default())
}

/// Checks the BPF object too. Returns a Cargo whose environment names the programs that the scenarios need.
fn install() -> Result<Command> {
    eprintln!("==> The committed BPF object is what its source builds");
    ebpf::run(&ebpf::Args { check: true })?;

    let mut tests = host::cargo();
    tests.env("TASKWARD_NOMAD", nomad::ensure(nomad::VERSION)?);
    tests.env("TASKWARD_NOMAD_OLD", nomad::ensure(nomad::OLD_VERSION)?);
    for (name, version) in [("consul", "1.7.3"), ("vault", "2.0.1"), ("nginx", "1.31.1")] {
        tests.env(format!("TASKWARD_{}", name.to_uppercase()), conda::ensure(name, version)?);
    }
    host::apt_install(&["bzip2", "chromium", "curl", "git", "openssl", "xz-utils", "zstd"])?;
    docker::ensure_engine()?;
    tests.env("TASKWARD_REGISTRY", host::unpacked("docker-registry")?.join("usr/bin/docker-registry"));
    for name in ["prometheus", "promtool"] {
        tests.env(
            format!("TASKWARD_{}", name.to_uppercase()),
            host::unpacked("prometheus")?.join("usr/bin").join(name),
        );
    }
    bench::install()?;
    // A machine that cannot have the guests still runs the rest, and then hears why.
    let _ = vm::install();
    Ok(tests)
}
