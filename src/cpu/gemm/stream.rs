//! What to prefetch while a kernel reads whole panels, one after the other.

use std::sync::LazyLock;

use crate::cpu::isa::{Level, is_intel, prefetch};
use crate::cpu::tile::Product;
use crate::quant::cpu::{LINE, Panel};

/// The span of a hardware prefetcher's stream. One page ahead is also enough to cover a busy memory's latency.
const PAGE: usize = 4096;
/// Pages that are prefetched by turns, while as many before them are read.
const PAGES: usize = 4;
const WINDOW: usize = PAGES * PAGE;

/// Intel's L2 cache keeps only so many reads in flight for each page, so one page at a time leaves the memory idle.
static GAINS_BY_TURNS: LazyLock<bool> = LazyLock::new(is_intel);

/// A panel that is read whole, and what to prefetch meanwhile.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    pub panel: Panel<'a>,
    values: Lookahead,
    scales_ahead: *const u8,
}

/// The addresses that follow those of a product's values.
#[derive(Clone, Copy)]
struct Lookahead {
    end: usize,
    /// From the end to the values that are read next, modulo the range of `usize`.
    gap: usize,
    by_turns: bool,
}

impl Lookahead {
    /// What to prefetch with a read of `bytes`, a power of two that divides the `address`.
    #[inline(always)]
    fn of(self, address: usize, bytes: usize) -> usize {
        let ahead = if self.by_turns {
            let turn = address % WINDOW / bytes;
            (address / WINDOW + 1) * WINDOW + turn % PAGES * PAGE + turn / PAGES * bytes
        } else {
            address + PAGE
        };
        ahead.wrapping_add(if ahead < self.end { 0 } else { self.gap })
    }
}

impl<'a> Stream<'a> {
    /// For panel `index`, one of the product's.
    #[inline(always)]
    pub fn new<R>(product: &Product<'a, R>, index: usize) -> Self {
        let (panel, panels) = (product.weights.panel(index), &product.panels);
        let (Panel { values, scales, .. }, skipped) = (panel, product.next.wrapping_sub(panels.end));
        let is_long = skipped == 0 || panels.len() * values.len() >= WINDOW;
        let values = Lookahead {
            end: values.as_ptr().addr() + (panels.end - index) * values.len(),
            gap: skipped.wrapping_mul(values.len()),
            by_turns: is_long && *GAINS_BY_TURNS,
        };
        let jumps = skipped != 0 && index + 1 == panels.end;
        let ahead = if jumps { skipped.wrapping_add(1).wrapping_mul(scales.len()) } else { PAGE / 4 };
        Self { panel, values, scales_ahead: scales.as_ptr().wrapping_add(ahead) }
    }

    /// Goes with a read of `bytes` at `offset` in the panel's values.
    #[inline(always)]
    pub fn prefetch_values(&self, offset: usize, bytes: usize) {
        let start = self.panel.values.as_ptr();
        let ahead = start.with_addr(self.values.of(start.addr() + offset, bytes));
        for line in 0..bytes / LINE {
            prefetch(ahead.wrapping_add(line * LINE), Level::First);
        }
    }

    /// Goes with a read at `offset` in the panel's scales.
    #[inline(always)]
    pub fn prefetch_scales(&self, offset: usize) {
        prefetch(self.scales_ahead.wrapping_add(offset), Level::First);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_but_the_first_values_are_prefetched_once_before_they_are_read() {
        let (first, next) = (8 * WINDOW..11 * WINDOW, 2 * WINDOW..5 * WINDOW);
        for (by_turns, lead) in [(false, PAGE), (true, WINDOW)] {
            let lookahead = Lookahead { end: first.end, gap: next.start.wrapping_sub(first.end), by_turns };
            for bytes in [2 * LINE, 4 * LINE, 32 * LINE] {
                let reads = Vec::from_iter(first.clone().chain(next.clone()).step_by(bytes));
                let place = |ahead| reads.iter().position(|&read| read == ahead).expect("it is read");
                let mut places = Vec::from_iter(first.clone().step_by(bytes).map(|at| place(lookahead.of(at, bytes))));
                assert!(places.iter().enumerate().all(|(now, later)| now + PAGE / bytes <= *later));
                places.sort_unstable();
                assert_eq!(places, Vec::from_iter(lead / bytes..(lead + first.len()) / bytes));
            }
        }
    }

    #[test]
    fn pages_take_turns_and_each_is_prefetched_in_order() {
        let lookahead = Lookahead { end: usize::MAX, gap: 0, by_turns: true };
        let offsets = [0, 1, 2, 3, 4, 5].map(|read| lookahead.of(read * LINE, LINE) - WINDOW);
        assert_eq!(offsets, [0, PAGE, 2 * PAGE, 3 * PAGE, LINE, PAGE + LINE]);
    }
}
