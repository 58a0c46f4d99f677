//! The programs that keep the record while no Taskward process is running.

#![no_std]
#![no_main]
#![expect(internal_features, reason = "the BPF target has no atomic add outside the intrinsics")]
#![feature(core_intrinsics)]

#[path = "../../src/abi.rs"]
#[expect(dead_code, reason = "shared with the loader, which uses the rest")]
mod abi;
mod binds;
mod exits;
mod failed_binds;
mod kernel;
mod maps;
mod memory;
mod report;
mod sender;
mod signals;

/// The kernel lends its tracing helpers only to programs under a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects this loop, so a program that can panic never loads.
    loop {}
}
