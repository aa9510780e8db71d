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

/// Takes `bytes` out of every cache.
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), allow(unused_variables))]
pub fn evict(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the addresses are readable, and CPUID says which instruction there is.
    unsafe {
        use std::arch::x86_64::{__cpuid_count, _mm_clflush, _mm_mfence};
        let lines = bytes.chunks(64).map(<[u8]>::as_ptr);
        // Intel's older instruction waits for each line.
        if is_x86_feature_detected!("avx2") && __cpuid_count(7, 0).ebx >> 23 & 1 == 1 {
            lines.for_each(|line| std::arch::asm!("clflushopt [{0}]", in(reg) line, options(nostack, preserves_flags)));
        } else {
            lines.for_each(|line| _mm_clflush(line));
        }
        _mm_mfence();
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the addresses are readable.
    unsafe {
        use std::arch::asm;
        bytes
            .chunks(64)
            .for_each(|line| asm!("dc civac, {0}", in(reg) line.as_ptr(), options(nostack, preserves_flags)));
        asm!("dsb ish", options(nostack, preserves_flags));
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
