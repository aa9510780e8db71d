//! Keeps a split layer's most used experts on the device. See `docs/expert-cache.md`.

use super::{Function, Twin};
use crate::error::Result;
use crate::gpu::{Allocation, Device, Stream, abi};
use crate::quant::cpu::zeroed;

/// What is left of an expert's score after each token. This and the next were chosen with `bench/routing.py`.
const DECAY: f32 = 0.98;
/// Between the square roots of two scores. Chance seldom parts them so far, whatever the number of experts.
const MARGIN: f32 = 2.0;
/// The state is a swap, and then the scores.
const NO_SWAP: [i32; 4] = [-1; 4];

pub struct Cache {
    state: Allocation,
    promote: Function<abi::Promote>,
    exchange: Function<abi::Exchange>,
    /// The same in every run.
    exchanged: abi::Exchange,
}

impl Cache {
    /// `experts` are those that have logits, and some are on each side. All weights must outlive the cache.
    pub fn new(device: &'static Device, twin: &Twin, host: [abi::Weights; 2], experts: usize) -> Result<Self> {
        let mut first = zeroed(NO_SWAP.len() + experts)?;
        first[..NO_SWAP.len()].copy_from_slice(&NO_SWAP);
        let state = Allocation::new(device, size_of_val(&first[..]))?;
        state.upload(0, bytemuck::cast_slice(&first))?;
        // SAFETY: those are the functions' structures.
        let (promote, exchange) =
            unsafe { (Function::named(device, "promote")?, Function::named(device, "exchange")?) };
        let exchanged = abi::Exchange { host, device: twin.weights, swap: state.pointer(), codings: twin.codings };
        // Loading a kernel takes memory. That must not fail in a run, once the places have changed.
        // SAFETY: the stream is the device's, and there is no swap.
        unsafe { exchange.launch(device.stream()?, &exchanged) }?;
        Ok(Self { state, promote, exchange, exchanged })
    }

    /// Lets two experts change places, and calls `ask`. The weights move while the host is at work, since none of its
    /// routes goes to the place that changes.
    ///
    /// # Safety
    /// The tiles of the choice are valid on `stream`.
    pub unsafe fn update(
        &self,
        stream: Stream,
        (choice, tiles): (abi::Choice, abi::PlacedTiles),
        ask: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let promote = abi::Promote {
            tiles,
            scores: self.state.pointer().at(size_of_val(&NO_SWAP)),
            swap: self.state.pointer(),
            experts: choice.experts,
            decay: DECAY.powi(choice.tokens),
            margin: MARGIN,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.promote.launch(stream, &promote)?;
            // The weights follow their places even if the request fails.
            ask().and(self.exchange.launch(stream, &self.exchanged))
        }
    }
}
