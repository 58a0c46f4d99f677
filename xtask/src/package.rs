//! A `.deb` and a tarball, from one tree of files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::host::{self, made_room};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// From the checkout, to beneath the prefix.
const FILES: &[(&str, &str)] = &[
    ("packaging/systemd", "lib/systemd/system"),
    ("packaging/monitoring/alerts.yml", "share/taskward/alerts.yml"),
    ("packaging/monitoring/dashboard.json", "share/taskward/dashboard.json"),
    ("packaging/taskward.hcl", "share/taskward/taskward.hcl"),
    ("README.md", "share/doc/taskward/README.md"),
    ("CHANGELOG.md", "share/doc/taskward/CHANGELOG.md"),
    ("docs", "share/doc/taskward/docs"),
    ("examples", "share/taskward/examples"),
    ("LICENSE-MIT", "share/doc/taskward/copyright"),
    ("LICENSE-APACHE", "share/doc/taskward/LICENSE-APACHE"),
];

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/taskward"),
    ("zsh", "share/zsh/vendor-completions/_taskward"),
    ("fish", "share/fish/vendor_completions.d/taskward.fish"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Where to put them [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let out = args.out.clone().unwrap_or_else(|| host::workspace().join("target/dist"));
    let Packages { deb, tarball } = build(&host::build_release()?, VERSION, &out)?;
    println!("{}\n{}", deb.display(), tarball.display());
    Ok(())
}

pub fn build(binary: &Path, version: &str, out: &Path) -> Result<Packages> {
    host::apt_install(&["binutils", "dpkg-dev"])?;
    let scratch = tempfile::tempdir()?;
    let (root, prefix) = (scratch.path().join("root"), scratch.path().join("root/usr"));
    stage(binary, &prefix)?;
    copy(&host::workspace().join("packaging/taskward.hcl"), &root.join("etc/taskward.d/taskward.hcl"))?;
    let architecture = host::output(Command::new("dpkg").arg("--print-architecture"))?.trim().to_owned();
    describe(&root, version, &architecture)?;
    // Whatever our umask.
    host::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;

    fs::create_dir_all(out).with_context(|| format!("create {}", out.display()))?;
    let name = format!("taskward-{version}-{}-linux", std::env::consts::ARCH);
    let (deb, tarball) =
        (out.join(format!("taskward_{version}_{architecture}.deb")), out.join(format!("{name}.tar.gz")));
    host::output(
        Command::new("dpkg-deb").args(["--root-owner-group", "-Zgzip", "-z6", "--build"]).args([&root, &deb]),
    )?;
    // Where zsh looks beneath /usr/local.
    fs::rename(prefix.join("share/zsh/vendor-completions"), prefix.join("share/zsh/site-functions"))?;
    fs::rename(prefix, scratch.path().join(&name))?;
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--owner=0", "--group=0", "--sort=name", "--file"]).arg(&tarball);
    host::run(tar.arg("--directory").arg(scratch.path()).arg(name))?;
    Ok(Packages { deb, tarball })
}

fn stage(binary: &Path, prefix: &Path) -> Result<()> {
    FILES.iter().try_for_each(|(from, to)| copy(&host::workspace().join(from), &prefix.join(to)))?;
    let program = made_room(prefix.join("bin/taskward"))?;
    host::run(Command::new("strip").arg("-o").arg(&program).arg(binary))?;
    for (shell, path) in COMPLETIONS {
        fs::write(
            made_room(prefix.join(path))?,
            host::output(Command::new(&program).args(["completions", shell]))?,
        )?;
    }
    let pages = prefix.join("share/man/man1");
    fs::create_dir_all(&pages)?;
    host::run(Command::new(&program).arg("man").arg(&pages))?;
    host::run(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(pages))
}

/// Writes the package's own files.
fn describe(root: &Path, version: &str, architecture: &str) -> Result<()> {
    let size = host::output(Command::new("du").args(["--summarize", "-k"]).arg(root))?;
    // It insists on a source package around it.
    let source = tempfile::tempdir()?;
    fs::write(made_room(source.path().join("debian/control"))?, "")?;
    let mut libraries = Command::new("dpkg-shlibdeps");
    libraries.args(["-O", "--warnings=0"]).arg(root.join("usr/bin/taskward")).current_dir(&source);
    let libraries = host::output(&mut libraries)?;
    let depends =
        libraries.trim().strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps named no library")?;

    let own = root.join("DEBIAN");
    copy(&host::workspace().join("packaging/debian"), &own)?;
    let control = fs::read_to_string(own.join("control"))?
        .replace("@VERSION@", version)
        .replace("@ARCHITECTURE@", architecture)
        .replace("@SIZE@", size.split_whitespace().next().unwrap_or("0"))
        .replace("@DEPENDS@", depends);
    fs::write(own.join("control"), control)?;
    fs::write(own.join("conffiles"), "/etc/taskward.d/taskward.hcl\n")?;
    for script in ["postinst", "prerm", "postrm"] {
        fs::set_permissions(own.join(script), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

/// Unpacks both, and has each one's program check the example that came with it.
pub fn check(binary: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let Packages { deb, tarball } = build(binary, VERSION, scratch.path())?;
    host::run(Command::new("dpkg-deb").arg("--extract").arg(deb).arg("deb").current_dir(&scratch))?;
    let mut tar = Command::new("tar");
    tar.args(["--extract", "--strip-components=1", "--one-top-level=tar", "--file"]).arg(tarball);
    host::run(tar.current_dir(&scratch))?;
    for prefix in ["deb/usr", "tar"].map(|prefix| scratch.path().join(prefix)) {
        let mut validate = Command::new(prefix.join("bin/taskward"));
        host::run(validate.args(["validate", "share/taskward/examples/web.nomad.hcl"]).current_dir(&prefix))?;
        for file in
            ["share/man/man1/taskward-why.1.gz", "lib/systemd/system/taskward.service", COMPLETIONS[0].1]
        {
            ensure!(prefix.join(file).is_file(), "{} lacks {file}", prefix.display());
        }
    }
    Ok(())
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    host::run(Command::new("cp").args(["--recursive", "--no-target-directory"]).arg(from).arg(made_room(to)?))
}
