//! Keeps a split layer's most used experts on the device. See `docs/expert-cache.md`.

use std::sync::Once;

use super::{Function, Twin};
use crate::error::{Error, Result};
use crate::gpu::mixture::Mixture;
use crate::gpu::pass::Pass;
use crate::gpu::{Allocation, Context, Device, Pointer, Stream, abi, self_check};
use crate::quant::gpu::Layout;

/// What is left of an expert's score after each token. This and the next were chosen with `bench/routing.py`.
const DECAY: f32 = 0.98;
/// Between the square roots of two scores. Chance seldom parts them so far, whatever the number of experts.
const MARGIN: f32 = 2.0;
/// The state is a swap, and then the scores.
const NO_SWAP: [i32; 4] = [-1; 4];

pub enum Caching {
    On(Box<Cache>),
    Off,
    /// The device has failed the self-check. The first run says so.
    Barred(Error, Once),
}

impl Caching {
    /// Some of the experts with logits are on each side. The `places` and all weights must outlive the cache.
    pub fn new(
        mixture: &Mixture,
        layouts: &[Layout; 2],
        host_weights: [abi::Weights; 2],
        places: Pointer,
    ) -> Result<Self> {
        let Mixture { device, problem, .. } = *mixture;
        let Some(twin) = Twin::new(device, problem, layouts, mixture.gemms.weights())? else { return Ok(Self::Off) };
        match self_check::require_twin(device, &problem, layouts) {
            Ok(()) => Ok(Self::On(Cache::new(device, twin, host_weights, (places, problem.experts))?.into())),
            Err(error @ Error::OutOfMemory(_)) => Err(error),
            Err(error) => {
                Ok(Self::Barred(error.within(format!("the self-check failed on {}", device.name())), Once::new()))
            }
        }
    }

    pub fn warn(&self, context: &Context) {
        if let Self::Barred(cause, once) = self {
            once.call_once(|| {
                (context.warn)(&format!("a mixture keeps its experts in fixed places, which is slower: {cause}"))
            });
        }
    }
}

pub struct Cache {
    twin: Twin,
    /// The host's part of FC1 and of FC2.
    host_weights: [abi::Weights; 2],
    places: Pointer,
    state: Allocation,
    promote: Function<abi::Promote>,
    exchange: Function<abi::Exchange>,
}

impl Cache {
    /// `experts` are those that have logits.
    fn new(
        device: &'static Device,
        twin: Twin,
        host_weights: [abi::Weights; 2],
        (places, experts): (Pointer, usize),
    ) -> Result<Self> {
        let first = Vec::from_iter(NO_SWAP.into_iter().chain(std::iter::repeat_n(0, experts)));
        let state = Allocation::new(device, size_of_val(&first[..]))?;
        state.upload(0, bytemuck::cast_slice(&first))?;
        // SAFETY: those are the functions' structures.
        let (promote, exchange) =
            unsafe { (Function::named(device, "promote")?, Function::named(device, "exchange")?) };
        let cache = Self { twin, host_weights, places, state, promote, exchange };
        // Loading a kernel takes memory. That must not fail in a run, once the places have changed.
        // SAFETY: the stream is the device's, and there is no swap.
        unsafe { cache.exchange(device.stream()?) }.map(|()| cache)
    }

    /// Lets two experts change places, calls `hand_over`, and computes the device's routes. The weights move while
    /// the host is at work, since none of its routes goes to the place that changes.
    ///
    /// # Safety
    /// As [`Pass::sort`], which has run with tiles of [`abi::TWIN_TILE_ROWS`].
    pub unsafe fn multiply(&self, stream: Stream, pass: &Pass, hand_over: impl FnOnce() -> Result<()>) -> Result<()> {
        let (route, host_places) = (pass.route.expect("a split layer always sorts"), self.host_weights[0].experts);
        let tiles =
            abi::PlacedTiles { tiles: route.tiles, places: self.places, tile_slots: route.tile_slots, host_places };
        let promote = abi::Promote {
            tiles,
            scores: self.state.pointer().at(size_of_val(&NO_SWAP)),
            swap: self.state.pointer(),
            experts: route.choice.experts,
            decay: DECAY.powi(route.choice.tokens),
            margin: MARGIN,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.promote.launch(stream, &promote)?;
            // The weights follow their places even if the hand-over fails.
            hand_over().and(self.exchange(stream))?;
            self.twin.launch(stream, (tiles, route.tokens_of_rows), pass.x, pass.outputs)
        }
    }

    /// # Safety
    /// The stream is the device's, and the swap has not been carried out yet.
    unsafe fn exchange(&self, stream: Stream) -> Result<()> {
        let Twin { weights: device, codings, .. } = self.twin;
        let launch = abi::Exchange { host: self.host_weights, device, swap: self.state.pointer(), codings };
        // SAFETY: the caller's promise.
        unsafe { self.exchange.launch(stream, &launch) }
    }
}
