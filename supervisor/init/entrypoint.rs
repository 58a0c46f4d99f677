//! Runs a command with more variables, both of which it reads from `/.taskward/command`.
//!
//! The Docker Engine stores a container's command and environment on its disk. Those that hold secrets
//! are in that file instead, which is in memory.
//!
//! The file has three lists: the paths to try, the arguments and the variables. Each item is a `+`, its
//! text and a null, and each list ends with one more null.

use core::ptr::null;

use super::{Call, OPENAT, call, exit};

const READ: Call = Call(0, 63);
const WRITE: Call = Call(1, 64);
const EXECVE: Call = Call(59, 221);
const O_CLOEXEC: usize = 0o200_0000;
const ENOENT: isize = 2;

/// The kernel's default limit on arguments and environment. Pages that are not touched cost nothing.
const MAX_BYTES: usize = 2 << 20;
/// An item takes two bytes at least, and the container's own variables need room as well.
const MAX_POINTERS: usize = MAX_BYTES;

type Text = *const u8;

static mut FILE: [u8; MAX_BYTES] = [0; MAX_BYTES];
static mut POINTERS: [Text; MAX_POINTERS] = [null(); MAX_POINTERS];

/// # Safety
/// `stack` must be the stack pointer that the kernel started the program with.
pub unsafe extern "C" fn main(stack: *const usize) -> ! {
    // SAFETY: there is one thread. The last bytes of `FILE` stay null, so every text and list ends within
    // it, and `POINTERS` has room for them all. The stack holds the count of the arguments, then the
    // arguments and the variables, each list ending in a null pointer.
    unsafe {
        let file = call(OPENAT, [0, c"/.taskward/command".as_ptr() as usize, O_CLOEXEC, 0, 0]);
        let mut item = (&raw mut FILE).cast::<u8>().cast_const();
        if call(READ, [file as usize, item as usize, MAX_BYTES - 4, 0, 0]) <= 0 {
            fail(c"cannot read ".as_ptr().cast(), c"/.taskward/command".as_ptr().cast(), 126);
        }

        let mut next = (&raw mut POINTERS).cast::<Text>();
        let mut take_list = || {
            let first = next;
            while *item != 0 {
                *next = item.add(1);
                (next, item) = (next.add(1), item.add(length(item) + 1));
            }
            (next, item) = (next.add(1), item.add(1));
            first
        };
        let (mut path, arguments, variables) = (take_list(), take_list(), take_list());

        let (mut end, mut inherited) = (next.sub(1), stack.add(*stack + 2).cast::<Text>());
        while !(*inherited).is_null() {
            if !has_namesake(variables, *inherited) {
                *end = *inherited;
                end = end.add(1);
            }
            inherited = inherited.add(1);
        }

        let mut error = ENOENT;
        while !(*path).is_null() {
            let failure = -call(EXECVE, [*path as usize, arguments as usize, variables as usize, 0, 0]);
            if failure != ENOENT {
                error = failure;
            }
            path = path.add(1);
        }
        // A shell's codes for the same failures.
        match error {
            ENOENT => fail(c"cannot find ".as_ptr().cast(), *arguments, 127),
            _ => fail(c"cannot execute ".as_ptr().cast(), *arguments, 126),
        }
    }
}

/// # Safety
/// The text must end in a null.
unsafe fn length(text: Text) -> usize {
    let mut length = 0;
    // SAFETY: no byte after the null is read.
    while unsafe { *text.add(length) } != 0 {
        length += 1;
    }
    length
}

/// # Safety
/// The list must end in a null pointer, and each variable in a null.
unsafe fn has_namesake(mut list: *const Text, variable: Text) -> bool {
    // SAFETY: the comparison stops at the first difference or null.
    unsafe {
        while !(*list).is_null() {
            let (mut a, mut b) = (*list, variable);
            while *a == *b && *a != 0 {
                if *a == b'=' {
                    return true;
                }
                (a, b) = (a.add(1), b.add(1));
            }
            list = list.add(1);
        }
    }
    false
}

/// # Safety
/// Each text must end in a null, or be a null pointer.
unsafe fn fail(deed: Text, object: Text, code: isize) -> ! {
    let say = |text: Text| {
        if !text.is_null() {
            // SAFETY: the call reads the text up to its null.
            unsafe { call(WRITE, [2, text as usize, length(text), 0, 0]) };
        }
    };
    say(c"taskward: ".as_ptr().cast());
    say(deed);
    say(object);
    say(c"\n".as_ptr().cast());
    exit(code)
}
