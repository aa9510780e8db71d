//! This process's allocator. On request it puts each block against a page that faults, or fails a chosen block.
//!
//! The processor itself then checks every access, in any instruction set. `mmap64` and `munmap` are replaced too,
//! because repacked weights are mapped, which puts their ends out of a sanitizer's sight.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A smaller block cannot grow with a model or its inputs, and as anywhere in Rust, its failure aborts.
pub const LARGE_BYTES: usize = 16 << 10;
/// A multiple of every page size in use.
const PAGE: usize = 64 << 10;
/// Addresses are never reused, so a freed block faults too.
const REGION_BYTES: usize = 1 << 43;
/// `memmap2` asserts that a mapping starts a page. The kernels need no more than a cache line.
const MAPPING_ALIGNMENT: usize = if cfg!(debug_assertions) { 4096 } else { 64 };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The system's allocator, which a sanitizer watches.
    Plain,
    /// A block ends at a faulting page, and starts out as all ones.
    GuardAfter,
    /// A block begins at one, and starts out as zeros.
    GuardBefore,
    /// This many more large blocks are granted, and the next one is not.
    FailAfter(usize),
}

thread_local!(static MODE: Cell<Mode> = const { Cell::new(Mode::Plain) });
static REGION: OnceLock<usize> = OnceLock::new();
static USED: AtomicUsize = AtomicUsize::new(0);

/// Runs `work` with this thread's allocations in `mode`.
pub fn with<T>(mode: Mode, work: impl FnOnce() -> T) -> T {
    struct Restore(Mode);
    impl Drop for Restore {
        fn drop(&mut self) {
            MODE.set(self.0);
        }
    }
    let _restore = Restore(MODE.replace(mode));
    work()
}

/// Runs `work`, whose large block number `index` fails. `None` if it never asks for so many.
pub fn failing<T>(index: usize, work: impl FnOnce() -> T) -> Option<T> {
    with(Mode::FailAfter(index), || Some(work()).filter(|_| MODE.get() == Mode::Plain))
}

/// `None` leaves the block to the system, and null is a failure.
fn allocate(bytes: usize, alignment: usize, zeroed: bool) -> Option<*mut u8> {
    match MODE.get() {
        Mode::GuardAfter => Some(guarded(bytes, alignment, !zeroed, true)),
        Mode::GuardBefore => Some(guarded(bytes, alignment, false, false)),
        Mode::FailAfter(more) if bytes >= LARGE_BYTES => {
            MODE.set(more.checked_sub(1).map_or(Mode::Plain, Mode::FailAfter));
            (more == 0).then(ptr::null_mut)
        }
        Mode::FailAfter(_) | Mode::Plain => None,
    }
}

fn guarded(bytes: usize, alignment: usize, poisoned: bool, at_end: bool) -> *mut u8 {
    // SAFETY: the system chooses the address.
    let region = *REGION.get_or_init(|| unsafe { forbid(0, REGION_BYTES, 0) });
    let span = bytes.next_multiple_of(PAGE);
    let offset = USED.fetch_add(span + PAGE, Relaxed) + PAGE;
    let first = region.next_multiple_of(PAGE) + offset;
    let start = if at_end { (first + span - bytes) / alignment * alignment } else { first };
    // SAFETY: these pages of the region are this block's alone.
    unsafe {
        let fits = offset + span + 2 * PAGE <= REGION_BYTES;
        if !fits || libc::mprotect(first as *mut c_void, span, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return ptr::null_mut();
        }
        if poisoned {
            ptr::write_bytes(start as *mut u8, 0xff, bytes);
        }
    }
    start as *mut u8
}

/// Whether the block was a guarded one.
///
/// # Safety
/// The block is not used again.
unsafe fn release(start: usize, bytes: usize) -> bool {
    let is_ours = REGION.get().is_some_and(|&region| (region..region + REGION_BYTES).contains(&start));
    if is_ours {
        let first = start / PAGE * PAGE;
        // SAFETY: the caller's promise, and no other block shares these pages.
        unsafe { forbid(first, (start + bytes).next_multiple_of(PAGE) - first, libc::MAP_FIXED) };
    }
    is_ours
}

/// Maps pages that fault.
///
/// # Safety
/// As `mmap`.
unsafe fn forbid(address: usize, bytes: usize, flags: c_int) -> usize {
    let flags = flags | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the caller's promise.
    unsafe {
        let mapped = libc::syscall(libc::SYS_mmap, address, bytes, libc::PROT_NONE, flags, -1, 0_i64);
        if mapped == -1 {
            libc::perror(c"cannot reserve addresses for guarded blocks".as_ptr());
            libc::abort();
        }
        mapped as usize
    }
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: a block is the system's, or has pages of its own with the size and alignment asked for.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocate(layout.size(), layout.align(), false).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        allocate(layout.size(), layout.align(), true).unwrap_or_else(|| unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if !release(block as usize, layout.size()) {
                System.dealloc(block, layout);
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(at: *mut c_void, bytes: usize, mode: c_int, flags: c_int, file: c_int, from: i64) -> isize {
    // SAFETY: the caller's promise; `errno` is this thread's.
    unsafe {
        match (flags & libc::MAP_ANONYMOUS != 0).then(|| allocate(bytes, MAPPING_ALIGNMENT, true)).flatten() {
            None => libc::syscall(libc::SYS_mmap, at, bytes, mode, flags, file, from) as isize,
            Some(block) if block.is_null() => {
                *libc::__errno_location() = libc::ENOMEM;
                -1
            }
            Some(block) => block as isize,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(at: *mut c_void, bytes: usize) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { if release(at as usize, bytes) { 0 } else { libc::syscall(libc::SYS_munmap, at, bytes) as c_int } }
}
