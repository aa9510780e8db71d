//! A thread's floating-point mode. The program around us may have set it to flush subnormals, and new threads inherit it.

use std::marker::PhantomData;

/// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing.
pub struct StandardFloats {
    earlier: u64,
    /// It belongs to one thread.
    thread: PhantomData<*const ()>,
}

impl StandardFloats {
    pub fn enter() -> Self {
        Self { earlier: exchange(STANDARD), thread: PhantomData }
    }

    /// The opposite, as ONNX Runtime's `session.set_denormal_as_zero` has it.
    #[cfg(test)]
    pub fn flush_subnormals() -> Self {
        Self { earlier: exchange(if cfg!(target_arch = "x86_64") { 0x9fc0 } else { 1 << 24 }), thread: PhantomData }
    }
}

impl Drop for StandardFloats {
    fn drop(&mut self) {
        exchange(self.earlier);
    }
}

const STANDARD: u64 = if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 };

/// Sets the mode, and returns the one before.
#[cfg(target_arch = "x86_64")]
fn exchange(mode: u64) -> u64 {
    let mut earlier = 0;
    // SAFETY: both addresses are those of variables, and the mode is the standard one or one that the thread had.
    unsafe {
        std::arch::asm!("stmxcsr [{0}]", "ldmxcsr [{1}]", in(reg) &raw mut earlier, in(reg) &raw const mode, options(nostack))
    };
    earlier
}

#[cfg(target_arch = "aarch64")]
fn exchange(mode: u64) -> u64 {
    let earlier;
    // SAFETY: the mode is the standard one or one that the thread had.
    unsafe { std::arch::asm!("mrs {0}, fpcr", "msr fpcr, {1}", out(reg) earlier, in(reg) mode, options(nostack)) };
    earlier
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn exchange(mode: u64) -> u64 {
    mode
}
