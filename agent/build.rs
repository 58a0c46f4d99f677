//! Has the linker pack the relocations, which every process of ours reads as it starts. That saves 0.6 MiB of memory.

use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Only glibc 2.36 and later can load the result, and we know only the version of this machine's.
    let is_native = std::env::var_os("HOST") == std::env::var_os("TARGET");
    if is_native && glibc_minor_version().is_some_and(|minor| minor >= 36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor_version() -> Option<u32> {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    String::from_utf8(output.stdout).ok()?.trim().strip_prefix("glibc 2.")?.parse().ok()
}
