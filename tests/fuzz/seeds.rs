//! Seeded choices, and a loop over seeds that names the one that failed, even if it failed by a signal.

use std::cell::Cell;
use std::io::Write;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

thread_local!(static SEED: Cell<Option<u64>> = const { Cell::new(None) });

pub struct Dice(TestRng);

impl Dice {
    pub fn within(&mut self, range: Range<usize>) -> usize {
        self.0.random_range(range)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.within(0..odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.within(0..choices.len())].clone()
    }

    /// From -1 to 1.
    pub fn float(&mut self) -> f32 {
        self.0.random_range(-1.0..1.0)
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.fill_bytes(&mut bytes);
        bytes
    }

    /// From 1 to about `most`: small as often as large, and often at or beside a multiple of a tile.
    pub fn size(&mut self, most: usize) -> usize {
        let power = self.within(0..most.ilog2() as usize + 1);
        let size = self.within(1 << power..(2 << power).min(most + 1));
        if self.one_in(2) { size } else { size.next_multiple_of(self.pick(&[4, 16, 64])) + self.within(0..3) - 1 }
    }
}

/// Runs `case` for the first `count` seeds, or for those of `NIBBLE_FUZZ_SEEDS=FIRST..END`.
pub fn each(count: u64, mut case: impl FnMut(&mut Dice)) {
    let seeds = std::env::var("NIBBLE_FUZZ_SEEDS").map_or(0..count, |text| {
        let ends = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
        ends.expect("NIBBLE_FUZZ_SEEDS is FIRST..END")
    });
    for signal in [libc::SIGSEGV, libc::SIGABRT] {
        // SAFETY: the handler neither allocates nor locks.
        unsafe { libc::signal(signal, name_seed_and_die as *const () as libc::sighandler_t) };
    }
    for seed in seeds {
        SEED.set(Some(seed));
        let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4)));
        if let Err(cause) = panic::catch_unwind(AssertUnwindSafe(|| case(&mut dice))) {
            name_seed();
            panic::resume_unwind(cause);
        }
    }
}

fn name_seed() {
    let Some(seed) = SEED.get() else { return };
    let mut line = std::io::Cursor::new([0; 100]);
    let _ = writeln!(line, "failed with NIBBLE_FUZZ_SEEDS={seed}..{}", seed + 1);
    // SAFETY: the cursor has written that much.
    unsafe { libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize) };
}

extern "C" fn name_seed_and_die(signal: libc::c_int) {
    name_seed();
    // SAFETY: both calls are allowed in a handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
