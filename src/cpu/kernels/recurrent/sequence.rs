//! Where each sequence of a launch has its tokens and its states.

use super::Array;
use crate::backend::{Pointer, abi};
use crate::cpu::memory::{bytes, bytes_mut};

#[derive(Clone, Copy)]
pub struct Sequence {
    pub first_row: usize,
    pub tokens: usize,
    /// Its slots in the past and the present.
    pub source: Option<usize>,
    pub target: Option<usize>,
}

/// The integers have been checked, since they are on the host.
pub unsafe fn all(packing: &abi::Packing, batch: i32, tokens: i32) -> Vec<Sequence> {
    let integer = |array: Pointer, index: usize| {
        // SAFETY: the caller's promise.
        usize::try_from(bytemuck::pod_read_unaligned::<i32>(unsafe { bytes(array.at(4 * index), 4) })).ok()
    };
    let bound = |index: usize| match packing.cumulative {
        Pointer::NULL => index * tokens as usize,
        bounds => integer(bounds, index).unwrap_or(0),
    };
    let sequence = |index: usize| {
        let [source, target] = [0, 1].map(|side| match packing.states {
            Pointer::NULL => Some(index),
            states => integer(states, 2 * index + side),
        });
        Sequence { first_row: bound(index), tokens: bound(index + 1) - bound(index), source, target }
    };
    (0..batch as usize).map(sequence).collect()
}

/// Zeroes the rows of `width` that follow those of the last sequence.
pub unsafe fn clear_padding(sequences: &[Sequence], tokens: i32, output: Array, width: usize) {
    let end = sequences.last().map_or(0, |last| last.first_row + last.tokens);
    if let Some(rows @ 1..) = (tokens as usize).checked_sub(end) {
        // SAFETY: the caller's promise.
        unsafe { bytes_mut(output.skip(end * width).address, output.bytes_of(rows * width)) }.fill(0);
    }
}
