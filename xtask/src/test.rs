//! Every test of the project, or one suite, with whatever it needs installed first.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{bench, compare, conda, demo, docker, ebpf, host, nomad, package, vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run only this suite
    suite: Option<Suite>,
    /// Run only the tests whose names contain one of these
    #[arg(requires = "suite")]
    filters: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// The tests inside each crate. They need neither root nor other programs
    Unit,
    /// The reconciler under seeded faults, which is one of the unit tests
    Simulation,
    /// The binary on this kernel, with Docker, Consul, Vault and Prometheus
    Scenarios,
    /// The binary as a client of Nomad's servers
    Cluster,
    /// Jobs on the binary, against the recorded answers of Nomad's client
    Differential,
}

const ROOT_REASON: &str = "the tests make cgroups, mounts and network namespaces, and load BPF programs";
const CARGO_TEST: [&str; 3] = ["test", "--workspace", "--locked"];

pub fn run(args: &Args) -> Result<()> {
    let Some(suite) = args.suite else { return run_all() };
    let (mut tests, selection) = match suite {
        Suite::Unit => (host::cargo(), ["--lib", "--bins"]),
        Suite::Simulation => (host::cargo(), ["--lib", "simulation"]),
        Suite::Scenarios => (prepare(|| install(false))?, ["--test", "scenarios"]),
        Suite::Cluster => (prepare(|| install(true))?, ["--test", "cluster"]),
        Suite::Differential => (prepare(|| install(true))?, ["--test", "differential"]),
    };
    host::run(tests.args(CARGO_TEST).args(selection).arg("--").args(&args.filters))
}

/// A Cargo that runs the differential suite's cases, and shows what it prints.
pub fn differential() -> Result<Command> {
    let mut tests = prepare(|| install(true))?;
    tests.args(CARGO_TEST).args(["--test", "differential", "--", "--nocapture", "every_case"]);
    Ok(tests)
}

/// A Cargo that runs the chaos scenarios, and shows what they print.
pub fn chaos() -> Result<Command> {
    let mut tests = prepare(|| install(true))?;
    tests.args(CARGO_TEST).args([
        "--test",
        "scenarios",
        "--test",
        "cluster",
        "--",
        "--nocapture",
        "whatever_is_killed",
    ]);
    Ok(tests)
}

fn run_all() -> Result<()> {
    eprintln!(
        "==> Unit tests and scenarios, on this kernel, against Docker, Nomad, Consul, Vault and Prometheus"
    );
    let mut tests = prepare(|| {
        eprintln!("==> The committed BPF object is what its source builds");
        ebpf::run(&ebpf::Args { check: true })?;
        bench::install()?;
        // A machine that cannot have the guests still runs the rest, and then hears why.
        let _ = vm::install();
        install(false)
    })?;
    host::run(tests.args(CARGO_TEST).arg("--no-fail-fast"))?;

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

/// Builds the tests while `install` runs, and returns the Cargo that is to run them.
fn prepare(install: fn() -> Result<Command>) -> Result<Command> {
    host::require_root(ROOT_REASON)?;
    // Downloads, and the end of the build, each leave a processor free.
    let installing = std::thread::spawn(install);
    let built = host::run(host::cargo().args(CARGO_TEST).arg("--no-run"));
    let mut tests = installing.join().ok().context("a thread panicked")??;
    built?;
    // Scenarios spend much of their time waiting.
    let threads = std::thread::available_parallelism()?.get() * 3 / 2;
    // With `CI` set, a test that cannot run fails instead of being skipped.
    tests.env("RUST_TEST_THREADS", threads.to_string()).env("CI", "true");
    Ok(tests)
}

/// Returns a Cargo whose environment names the programs that the tests need.
fn install(is_for_cluster_only: bool) -> Result<Command> {
    let mut tests = host::cargo();
    let variable = |name: &str| format!("TASKWARD_{}", name.to_uppercase());
    tests.env("TASKWARD_NOMAD", nomad::ensure(nomad::VERSION)?);
    tests.env("TASKWARD_NOMAD_OLD", nomad::ensure(nomad::OLD_VERSION)?);
    for (name, version) in
        [("consul", "1.7.3"), ("vault", "2.0.1"), ("nginx", "1.31.1"), ("traefik", "3.7.1")]
    {
        tests.env(variable(name), conda::ensure(name, version)?);
    }
    host::apt_install(&["bzip2", "chromium", "curl", "git", "openssl", "xz-utils", "zstd"])?;
    tests.env("TASKWARD_PODMAN_DRIVER", docker::ensure_podman()?);
    host::apt_install(&["default-jre-headless", "qemu-system-x86"])?;
    docker::ensure_engine()?;
    tests.env("TASKWARD_REGISTRY", host::unpacked("docker-registry")?.join("usr/bin/docker-registry"));
    for name in ["prometheus", "promtool"] {
        tests.env(variable(name), host::unpacked("prometheus")?.join("usr/bin").join(name));
    }
    if !is_for_cluster_only {
        host::apt_install(&["libwrap0", "openssh-client", "postgresql"])?;
        tests.env("TASKWARD_SSHD", host::unpacked("openssh-server")?.join("usr/sbin/sshd"));
    }
    Ok(tests)
}
