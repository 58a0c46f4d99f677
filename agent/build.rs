//! Two settings of the linker, both of which save memory in every process of ours.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io};

/// The functions that the long-lived processes run, in the order of first use. `cargo xtask function-order` writes it.
const ORDER: &str = "function-order.txt";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    // Packed relocations save 0.6 MiB. Only glibc 2.36 and later can load them, and we know only this machine's.
    let is_native = env::var_os("HOST") == env::var_os("TARGET");
    if is_native && glibc_minor_version().is_some_and(|minor| minor >= 36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }

    // The default linkers understand the script, but gold and mold do not.
    let has_own_linker = env::var_os("RUSTC_LINKER").is_some()
        || env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("link"));
    if env::var("PROFILE").is_ok_and(|profile| profile == "release") && !has_own_linker {
        println!("cargo::rerun-if-changed={ORDER}");
        let script = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("order.ld");
        fs::write(&script, linker_script(&fs::read_to_string(ORDER)?))?;
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }
    Ok(())
}

fn glibc_minor_version() -> Option<u32> {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    String::from_utf8(output.stdout).ok()?.trim().strip_prefix("glibc 2.")?.parse().ok()
}

/// Puts these functions together. The kernel maps 64 KiB around each page that is used, so if they lay among the rest,
/// nearly all of the program would be in memory.
///
/// A name ends in a hash, which changes with the compiler and the dependencies. So the functions that have the same
/// names but for the hash come next, and an outdated list still does about half as well.
fn linker_script(order: &str) -> String {
    let without_hash = |name: &'_ str| name.rsplit_once("17h").map(|(path, _)| format!("{path}17h"));
    let paths: std::collections::BTreeSet<String> = order.lines().filter_map(without_hash).collect();
    let mut script = String::from("SECTIONS { .text.used : {\n");
    for name in order.lines().chain(paths.iter().map(String::as_str)) {
        // The compilers number the copies that they make of a function.
        let rest = if name.starts_with('_') || name.contains('.') { "*" } else { "" };
        let _ = writeln!(script, "*(.text.{name}{rest} .text.unlikely.{name}{rest})");
    }
    script + "} } INSERT BEFORE .text;\n"
}
