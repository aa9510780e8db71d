//! What instruction sets and kernels are written with.

/// Defines methods whose bodies are intrinsics.
macro_rules! operations {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty { $($body:tt)* })*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and none of them touches memory.
            unsafe { $($body)* }
        }
    )*};
}

/// Defines `enter`, for the features that `Self` proves.
macro_rules! enter {
    ($features:literal) => {
        #[inline(always)]
        fn enter<T>(self, work: impl FnOnce() -> T) -> T {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn compiled<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `self` proves that the CPU has the features.
            unsafe { compiled(work) }
        }
    };
}

/// Defines `pinned`, which makes the compiler compute a sum where it is called. Left to itself the compiler regroups a
/// kernel's sums, and runs out of registers.
#[cfg(target_arch = "x86_64")]
macro_rules! pinned {
    ($feature:literal, $vector:ty, $registers:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn pinned(mut sum: $vector) -> $vector {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {0} */", inout($registers) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
    };
}

/// `for $index in 0..$count`, unrolled whatever the body's size. The count is at most 16, and known when compiling.
macro_rules! unrolled {
    ($index:ident < $count:expr => $body:block) => {
        unrolled!($index < $count, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 => $body)
    };
    ($index:ident < $count:expr, $($value:literal)* => $body:block) => {
        $(if const { $count > $value } {
            let $index: usize = std::convert::identity($value); // hides the unused copies from the bounds lint
            $body
        })*
    };
}

/// Evaluates `$body` with `$count`, from 1 to `$most`, as the constant `$name`. `$most` is a constant up to 8.
macro_rules! with_constant {
    ($name:ident = $count:expr, $most:expr => $body:expr) => {
        with_constant!($name = $count, $most, 1 2 3 4 5 6 7 8 => $body)
    };
    ($name:ident = $count:expr, $most:expr, $($value:literal)* => $body:expr) => {
        match $count {
            $($value if const { $most >= $value } => {
                const $name: usize = $value;
                $body
            })*
            _ => unreachable!("a tile is larger than its kernel"),
        }
    };
}

#[cfg(target_arch = "x86_64")]
pub(super) use pinned;
pub(super) use {enter, operations};
pub(in crate::cpu) use {unrolled, with_constant};
