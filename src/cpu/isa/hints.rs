//! Instructions that change no result, and that every CPU of an architecture has.

/// Which cache a line is brought into.
#[derive(Clone, Copy)]
pub enum Level {
    First,
    Second,
}

/// Takes any address.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables))]
pub fn prefetch(address: *const u8, level: Level) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match level {
            Level::First => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Level::Second => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: likewise.
    unsafe {
        use std::arch::asm;
        match level {
            Level::First => asm!("prfm pldl1keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags)),
            Level::Second => {
                asm!("prfm pldl2keep, [{0}]", in(reg) address, options(readonly, nostack, preserves_flags))
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub fn is_intel() -> bool {
    // SAFETY: every x86-64 CPU has the instruction.
    #[allow(unused_unsafe, reason = "Rust 1.92 needs it")]
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    vendor.ebx.to_le_bytes() == *b"Genu"
}

#[cfg(not(target_arch = "x86_64"))]
pub fn is_intel() -> bool {
    false
}
