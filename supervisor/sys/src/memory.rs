//! Lets go of the memory that only a start, or a burst of work, needed.

/// Before any thread is started. Ours seldom allocate at the same moment, and each arena keeps its own slack.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

pub fn return_unused() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only gives free pages back to the kernel.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Unmaps the program's code and constants, once it has started. What is still in use maps back
/// from the page cache. What only read flags, the configuration and the kernel's types does not.
pub fn unmap_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let page = rustix::param::page_size();
    // SAFETY: every linker puts only read-only segments between these two, and they have no
    // relocations. So each whole page there is the file's, and reads the same afterwards.
    unsafe {
        libc::madvise(start.cast_mut().cast(), (end.addr() - start.addr()) / page * page, libc::MADV_DONTNEED)
    };
}
