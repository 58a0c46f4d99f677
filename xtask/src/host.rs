//! The machine that the chores run on: paths, privileges, commands and packages.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

/// Where installed tools and kernels are kept. Outside the checkout, so that `cargo clean` and a
/// second clone do not download them again.
pub fn cache() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| std::env::home_dir().map(|home| home.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    let dir = base.join("taskward-xtask");
    std::fs::create_dir_all(&dir).with_context(|| format!("create {}", dir.display()))?;
    Ok(dir)
}

/// The Cargo that runs us, at the root of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    command
}

/// Builds the binary as it is shipped, and returns its path.
pub fn build_release() -> Result<PathBuf> {
    build(&["--release", "--locked", "--package=taskward"])
}

pub fn build(arguments: &[&str]) -> Result<PathBuf> {
    let messages =
        output(cargo().args(["build", "--message-format=json-render-diagnostics"]).args(arguments))?;
    let artifacts = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    artifacts
        .filter(|artifact| artifact["target"]["name"] == "taskward")
        .find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from))
        .context("the workspace built no `taskward` binary")
}

/// The path, once its directory exists.
pub fn made_room<P: AsRef<Path>>(path: P) -> Result<P> {
    let parent = path.as_ref().with_file_name("");
    std::fs::create_dir_all(&parent).with_context(|| format!("create {}", parent.display()))?;
    Ok(path)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Fails with the exact command to run unless we are root.
pub fn require_root(reason: &str) -> Result<()> {
    let task = std::env::args().skip(1).collect::<Vec<_>>().join(" ");
    ensure!(
        is_root(),
        "{reason}, which needs root. Run:\n\n    sudo -E env \"PATH=$PATH\" \"HOME=$HOME\" cargo xtask {task}\n"
    );
    Ok(())
}

pub fn which(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    // Those of daemons are not on every user's path.
    std::env::split_paths(&path)
        .chain(["/usr/sbin".into()])
        .map(|dir| dir.join(program))
        .find(|file| file.is_file())
}

/// Runs a command with our standard streams, and fails unless it succeeds.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

/// Runs a command and returns its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output().with_context(|| format!("start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    String::from_utf8(output.stdout).with_context(|| format!("read the output of {command:?}"))
}

/// Refreshes the package lists, once for each run of xtask.
pub fn apt_update() -> Result<()> {
    static DONE: OnceLock<()> = OnceLock::new();
    if DONE.set(()).is_ok() {
        // One unreachable third-party source fails the update, yet leaves Debian's lists usable.
        if let Err(error) = run(Command::new("apt-get").args(["update", "-qq"])) {
            eprintln!("warning: {error:#}");
        }
    }
    Ok(())
}

/// Installs those of the Debian packages that are missing, or says how to.
pub fn apt_install(packages: &[&str]) -> Result<()> {
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    if which("apt-get").is_none() {
        bail!("install this system's equivalent of the Debian packages: {list}");
    }
    ensure!(is_root(), "packages are missing. Run:\n\n    sudo apt-get install {list}\n");
    eprintln!("Installing {list}");
    apt_update()?;
    run(Command::new("apt-get")
        .args(["install", "-y", "-qq", "--no-install-recommends"])
        .args(&missing)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .stdout(Stdio::null()))
}

fn is_installed(package: &str) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}", package])
        .output()
        .is_ok_and(|output| output.stdout == b"installed")
}

/// Downloads a Debian package without installing it. The directory appears whole or not at all.
pub fn unpack(package: &str, dir: &Path) -> Result<()> {
    eprintln!("Downloading {package}");
    let scratch = tempfile::tempdir_in(cache()?).context("create a directory in the cache")?;
    run(Command::new("apt-get").args(["download", "-qq", package]).current_dir(&scratch))?;
    let deb = std::fs::read_dir(&scratch).and_then(|mut entries| entries.next().transpose());
    let deb = deb.ok().flatten().with_context(|| format!("apt-get downloaded nothing for {package}"))?;
    let tree = scratch.path().join("tree");
    run(Command::new("dpkg-deb").arg("--extract").arg(deb.path()).arg(&tree))?;
    match std::fs::rename(&tree, dir) {
        // Another run got there first.
        Err(_) if dir.is_dir() => Ok(()),
        result => result.with_context(|| format!("move {package} to {}", dir.display())),
    }
}

/// The files of a Debian package, which is only unpacked: installing it would start a service on this machine.
pub fn unpacked(package: &str) -> Result<PathBuf> {
    let directory = cache()?.join(package);
    if !directory.is_dir() {
        apt_update()?;
        unpack(package, &directory)?;
    }
    Ok(directory)
}
