//! A seccomp filter that refuses new user namespaces, and nothing else. Nothing here allocates.
//!
//! In a new user namespace, a task that has made itself uid 0 could mount its own cgroup, lift its limits and rewrite
//! its record.

use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, sock_filter};
use rustix::io::Result;

use super::gate::checked;

/// The audit number of this architecture, and the numbers of `clone` and `unshare` there and in its 32-bit form.
#[cfg(target_arch = "x86_64")]
const CALLS: (u32, [u32; 2], [u32; 2]) = (0xc000_003e, [56, 272], [120, 310]);
#[cfg(target_arch = "aarch64")]
const CALLS: (u32, [u32; 2], [u32; 2]) = (0xc000_00b7, [220, 97], [120, 337]);
const CLONE3: u32 = 435;
const X32: u32 = 0x4000_0000;

/// A jump passes over `jt` instructions if it holds, and `jf` if not.
const fn op(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

const LOAD: u32 = BPF_LD | BPF_W | BPF_ABS;
const EQUALS: u32 = BPF_JMP | BPF_JEQ;
/// Offsets into `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FLAGS: u32 = 16;

static PROGRAM: [sock_filter; 15] = [
    op(LOAD, ARCHITECTURE, 0, 0),
    op(EQUALS, CALLS.0, 0, 4),
    op(LOAD, NUMBER, 0, 0),
    op(BPF_ALU | BPF_AND, !X32, 0, 0),
    op(EQUALS, CALLS.1[0], 6, 0),
    op(EQUALS, CALLS.1[1], 5, 3),
    op(LOAD, NUMBER, 0, 0),
    op(EQUALS, CALLS.2[0], 3, 0),
    op(EQUALS, CALLS.2[1], 2, 0),
    // A filter cannot read `clone3`'s flags, so it gets `ENOSYS`, which makes libc fall back to `clone`.
    op(EQUALS, CLONE3, 0, 4),
    op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32, 0, 0),
    op(LOAD, FLAGS, 0, 0),
    op(BPF_JMP | BPF_JSET, libc::CLONE_NEWUSER as u32, 0, 1),
    op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0, 0),
    op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
];

pub fn install() -> Result<()> {
    let program = libc::sock_fprog { len: PROGRAM.len() as u16, filter: PROGRAM.as_ptr().cast_mut() };
    // SAFETY: the kernel only reads the program, which has that length.
    checked(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) })
        .map(drop)
}
