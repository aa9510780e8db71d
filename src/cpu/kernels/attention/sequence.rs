//! A launch's sequences: where their tokens are, and what each token sees.

use std::ops::Range;

use crate::backend::{Pointer, abi};
use crate::cpu::memory::bytes;

/// Its rows are its positions, counted without those of unmapped pages.
pub struct Sequence {
    /// Among all of the launch's.
    pub first_token: usize,
    /// This step's tokens that are not padding.
    pub fresh: usize,
    /// With those.
    pub length: usize,
    /// The positions of each unmapped page that a token would see.
    pub holes: Vec<Range<usize>>,
    window: usize,
}

impl Sequence {
    pub fn new(a: &abi::Attention, tokens: Range<usize>, length: usize) -> Self {
        Self { first_token: tokens.start, fresh: tokens.len(), length, holes: Vec::new(), window: a.window as usize }
    }

    /// Those of a launch that is not paged.
    pub unsafe fn all(a: &abi::Attention) -> Vec<Self> {
        let tokens = a.tokens as usize;
        let sequence = |(batch, &last): (usize, &i32)| {
            let length = last as usize + 1;
            Self::new(a, batch * tokens..batch * tokens + length.min(tokens), length)
        };
        // SAFETY: the caller's promise.
        unsafe { integers(a.last_positions, a.batch as usize) }.iter().enumerate().map(sequence).collect()
    }

    /// That of one of this step's tokens.
    #[inline(always)]
    pub fn position(&self, token: usize) -> usize {
        self.length - self.fresh + token
    }

    /// The earliest position that one of this step's tokens sees.
    pub fn first_seen(&self) -> usize {
        (self.position(0) + 1).saturating_sub(self.window)
    }

    /// The rows that some of this step's tokens see between them.
    #[inline(always)]
    pub fn seen_by(&self, tokens: Range<usize>) -> Range<usize> {
        let row = |position: usize| {
            position - self.holes.iter().map(|hole| position.clamp(hole.start, hole.end) - hole.start).sum::<usize>()
        };
        row((self.position(tokens.start) + 1).saturating_sub(self.window))..row(self.position(tokens.end))
    }

    pub fn seen(&self) -> Range<usize> {
        self.seen_by(0..self.fresh)
    }
}

/// # Safety
/// As [`bytes`].
pub unsafe fn integers<'a>(array: Pointer, count: usize) -> &'a [i32] {
    // SAFETY: the caller's promise.
    bytemuck::cast_slice(unsafe { bytes(array, count * size_of::<i32>()) })
}
