//! Three static programs of a few hundred bytes, which `build.rs` builds and the binary carries.
//!
//! - With `--cfg init`, the init of an `exec` task's pid namespace.
//! - With `--cfg anchor`, what a container runs so that another container can join a network namespace of ours.
//! - With `--cfg entrypoint`, what starts the program of a container that has secrets.
//!
//! They use no library, so they run in any root, and hold next to no memory.

#![no_std]
#![no_main]
#![no_builtins]

use core::arch::{asm, global_asm};

#[cfg(entrypoint)]
mod entrypoint;
#[cfg(entrypoint)]
use entrypoint::main;

// `main` is given the stack as the kernel made it.
#[cfg(target_arch = "x86_64")]
global_asm!(".globl _start", "_start: mov rdi, rsp", "call {}", sym main);
#[cfg(target_arch = "aarch64")]
global_asm!(".globl _start", "_start: mov x0, sp", "bl {}", sym main);
#[cfg(target_arch = "riscv64")]
global_asm!(".globl _start", "_start: mv a0, sp", "call {}", sym main);

/// A system call's number on x86-64, and in the table that the other architectures share.
#[derive(Clone, Copy)]
struct Call(usize, usize);

const EXIT: Call = Call(231, 94);
#[cfg(not(init))]
const OPENAT: Call = Call(257, 56);
#[cfg(not(entrypoint))]
const PPOLL: Call = Call(271, 73);

/// # Safety
/// The arguments must be what the call expects.
unsafe fn call(Call(x86, generic): Call, [a, b, c, d, e]: [usize; 5]) -> isize {
    let number = if cfg!(target_arch = "x86_64") { x86 } else { generic };
    let result: isize;
    // SAFETY: each is its kernel's calling convention, and the caller vouches for the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("syscall", in("rax") number, in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e,
            lateout("rax") result, out("rcx") _, out("r11") _);
        #[cfg(target_arch = "aarch64")]
        asm!("svc 0", in("x8") number, in("x0") a, in("x1") b, in("x2") c, in("x3") d, in("x4") e,
            lateout("x0") result);
        #[cfg(target_arch = "riscv64")]
        asm!("ecall", in("a7") number, in("a0") a, in("a1") b, in("a2") c, in("a3") d, in("a4") e,
            lateout("a0") result);
    }
    result
}

fn exit(code: isize) -> ! {
    loop {
        // SAFETY: the call takes only a number.
        unsafe { call(EXIT, [code as usize, 0, 0, 0, 0]) };
    }
}

/// Reaps every orphan, but never the task. That stays a zombie, whose status any later supervisor
/// can read, until the cgroup is killed.
#[cfg(init)]
extern "C" fn main() -> ! {
    const PRCTL: Call = Call(157, 167);
    const WAITID: Call = Call(247, 95);
    const PR_SET_NAME: usize = 15;
    const P_ALL: usize = 0;
    const P_PID: usize = 1;
    /// `WEXITED` and `__WALL`.
    const ANY_EXIT: usize = 0x4000_0004;
    const WNOWAIT: usize = 0x0100_0000;
    /// The first process forked in a namespace.
    const TASK: usize = 2;

    let mut info = core::mem::MaybeUninit::<[u32; 32]>::uninit();
    let info = info.as_mut_ptr();
    // SAFETY: `info` is the size of a `siginfo_t`, whose fifth word a successful wait sets to the pid.
    unsafe {
        call(PRCTL, [PR_SET_NAME, c"taskward-init".as_ptr() as usize, 0, 0, 0]);
        while call(WAITID, [P_ALL, 0, info as usize, ANY_EXIT | WNOWAIT, 0]) == 0 {
            match (*info)[4] as usize {
                TASK => break,
                orphan => call(WAITID, [P_PID, orphan, info as usize, ANY_EXIT, 0]),
            };
        }
        loop {
            call(PPOLL, [0; 5]);
        }
    }
}

/// Enters the namespace that is mounted at `/netns`, and stays long enough for a container to join it.
#[cfg(anchor)]
extern "C" fn main() -> ! {
    const SETNS: Call = Call(308, 268);
    const CLONE_NEWNET: usize = 0x4000_0000;

    let mut lifetime: [u64; 2] = [600, 0];
    // SAFETY: the path ends in a null, and `lifetime` is a `timespec`.
    unsafe {
        let namespace = call(OPENAT, [0, c"/netns".as_ptr() as usize, 0, 0, 0]);
        match call(SETNS, [namespace as usize, CLONE_NEWNET, 0, 0, 0]) {
            0 => exit(call(PPOLL, [0, 0, lifetime.as_mut_ptr() as usize, 0, 0])),
            error => exit(-error),
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    exit(127)
}
