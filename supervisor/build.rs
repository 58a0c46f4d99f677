//! Builds `init/main.rs`, which links nothing and so cannot be a target of Cargo's own.

use std::env::{var, var_os};
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "init/main.rs";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=init");
    for name in ["init", "anchor", "entrypoint"] {
        let mut rustc = Command::new(var("RUSTC")?);
        rustc.args([SOURCE, "--edition=2024", "--cfg", name, "--target", &var("TARGET")?]);
        for option in [
            "opt-level=s",
            "panic=abort",
            "relocation-model=static",
            "strip=symbols",
            "link-args=-nostartfiles -static",
        ] {
            rustc.args(["-C", option]);
        }
        if let Some(linker) = var_os("RUSTC_LINKER") {
            rustc.arg("-C").arg(format!("linker={}", linker.display()));
        }
        if !rustc.arg("-o").arg(Path::new(&var("OUT_DIR")?).join(name)).status()?.success() {
            return Err(format!("{rustc:?} failed").into());
        }
    }
    Ok(())
}
