//! Builds the BPF object that the binary embeds, and installs the toolchain for that.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use crate::host;

const OBJECT: &str = "ebpf/taskward.bpf.o";
const TARGET: &str = "bpfel-unknown-none";
const LINKER_VERSION: &str = "0.13.0";
/// The linker reads rustc's bitcode, so it needs the LLVM release that rustc uses.
const LLVM: &str = "22";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing: lint the programs, and fail if the committed object is stale
    #[arg(long)]
    pub check: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let toolchain = Toolchain::ensure()?;
    if args.check {
        host::run(host::cargo().args(["fmt", "--check", "--manifest-path", "ebpf/programs/Cargo.toml"]))?;
        host::run(toolchain.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
    }
    host::run(&mut toolchain.cargo("build")?)?;

    // Local symbols carry hashes of the build's paths, and the loader needs none of them.
    let built = target_dir().join(TARGET).join("release/taskward-programs");
    let stripped = target_dir().join("taskward.bpf.o");
    host::run(Command::new(llvm_bin().join("llvm-objcopy")).arg("--discard-all").arg(built).arg(&stripped))?;
    let object = std::fs::read(&stripped).with_context(|| format!("read {}", stripped.display()))?;
    refuse_local_paths(&object)?;

    let committed = host::workspace().join(OBJECT);
    if std::fs::read(&committed).is_ok_and(|bytes| bytes == object) {
        eprintln!("{OBJECT} is up to date");
    } else if args.check {
        bail!(
            "{OBJECT} is not what its source builds with this compiler. \
             Run `cargo xtask build-ebpf` and commit the result"
        );
    } else {
        std::fs::write(&committed, &object).with_context(|| format!("write {OBJECT}"))?;
        eprintln!("Wrote {OBJECT}, {} bytes", object.len());
    }
    Ok(())
}

fn refuse_local_paths(object: &[u8]) -> Result<()> {
    let text = String::from_utf8_lossy(object);
    let workspace = host::workspace().to_string_lossy();
    for trace in [&*workspace, ".cargo/", "rustlib/", ".rs"] {
        ensure!(!text.contains(trace), "the object holds a path of this machine: it contains {trace:?}");
    }
    Ok(())
}

fn target_dir() -> PathBuf {
    host::workspace().join("target/ebpf")
}

fn llvm_bin() -> PathBuf {
    PathBuf::from(format!("/usr/lib/llvm-{LLVM}/bin"))
}

struct Toolchain {
    linker_dir: PathBuf,
    /// The standard library's source, where it is not part of the Rust installation.
    rust_source: Option<PathBuf>,
}

impl Toolchain {
    fn ensure() -> Result<Self> {
        let version = host::output(Command::new("rustc").arg("-vV"))?;
        let field = |name| version.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        ensure!(
            field("LLVM version: ").starts_with(&format!("{LLVM}.")),
            "the BPF programs need a Rust built on LLVM {LLVM}, such as 1.95, and this one has LLVM {}",
            field("LLVM version: ")
        );
        host::apt_install(&[&format!("llvm-{LLVM}"), &format!("llvm-{LLVM}-dev")])?;
        Ok(Self { linker_dir: ensure_linker()?, rust_source: ensure_rust_source(field("release: "))? })
    }

    fn cargo(&self, subcommand: &str) -> Result<Command> {
        let mut command = host::cargo();
        command
            .current_dir(host::workspace().join("ebpf/programs"))
            .args([subcommand, "--quiet", "--locked", "--release", "--target", TARGET, "-Zbuild-std=core"])
            .env("CARGO_TARGET_DIR", target_dir())
            .env("PATH", path_with(&self.linker_dir)?)
            // `build-std` is unstable, and the BPF target ships no prebuilt `core`.
            .env("RUSTC_BOOTSTRAP", "1")
            .env_remove("RUSTFLAGS")
            .env_remove("CARGO_ENCODED_RUSTFLAGS");
        if let Some(source) = &self.rust_source {
            command.env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
        }
        Ok(command)
    }
}

fn path_with(first: &Path) -> Result<std::ffi::OsString> {
    let rest = std::env::var_os("PATH").unwrap_or_default();
    Ok(std::env::join_paths([first.to_owned()].into_iter().chain(std::env::split_paths(&rest)))?)
}

fn ensure_linker() -> Result<PathBuf> {
    let root = host::cache()?.join(format!("bpf-linker-{LINKER_VERSION}"));
    if !root.join("bin/bpf-linker").exists() {
        eprintln!("Installing bpf-linker {LINKER_VERSION}");
        host::run(
            host::cargo()
                .args(["install", "--quiet", "--locked", "bpf-linker", "--version", LINKER_VERSION])
                // LLVM does the work, so optimising the rest would only add minutes to this.
                .args(["--debug", "--config", "profile.dev.debug=false"])
                .args(["--no-default-features", "--features", &format!("llvm-{LLVM}"), "--root"])
                .arg(&root)
                .env("PATH", path_with(&llvm_bin())?),
        )?;
    }
    Ok(root.join("bin"))
}

fn ensure_rust_source(release: &str) -> Result<Option<PathBuf>> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let sysroot = host::output(Command::new("rustc").args(["--print", "sysroot"]))?;
    let prefix = host::cache()?.join(format!("rust-src-{release}"));
    if Path::new(sysroot.trim()).join(LIBRARY).exists() {
        return Ok(None);
    }
    if !prefix.join(LIBRARY).exists() {
        if host::run(Command::new("rustup").args(["component", "add", "rust-src"])).is_ok() {
            return Ok(None);
        }
        host::run(
            Command::new("micromamba")
                .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
                .arg(&prefix)
                .arg(format!("rust-src={release}")),
        )
        .context(
            "the standard library's source is missing. Run `rustup component add rust-src`, \
             or install micromamba to get it from conda-forge",
        )?;
    }
    Ok(Some(prefix.join(LIBRARY)))
}
