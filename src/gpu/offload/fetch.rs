//! Lets the bus and the cores share the host's routes: while the device fetches the first channels of FC2, the cores
//! compute FC1 and the other channels.

use std::sync::Arc;

use super::{Function, Twin};
use crate::error::Result;
use crate::gpu::{Allocation, Device, Stream, abi, int, weights};
use crate::quant::gpu::Layout;

pub struct Fetch {
    /// With more, an expert could have several tiles, or the tiles would not fit.
    pub max_tokens: usize,
    function: Function<abi::Fetch>,
    /// Without the tiles.
    launch: abi::Fetch,
    _room: Arc<Allocation>,
}

impl Fetch {
    /// `host` is FC2's part there, of which it fetches so many `channels`. The first bytes of the `room` are free
    /// during a hand-over. `None` if too few are.
    pub fn new(
        device: &'static Device,
        twin: &Twin,
        (layout, host, channels): (&Layout, abi::Weights, usize),
        (room, bytes): (Arc<Allocation>, usize),
        ranks: usize,
    ) -> Result<Option<Self>> {
        let part = |tokens: usize| layout.resized(tokens * ranks);
        let fitting = (1..=abi::TWIN_TILE_ROWS as usize).rfind(|&tokens| part(tokens).bytes() <= bytes);
        let Some(max_tokens) = fitting else { return Ok(None) };
        let fetched = abi::Weights { channels: int(channels), ..weights::view(&part(max_tokens), room.pointer()) };
        let launch = abi::Fetch { host, device: fetched, coding: twin.codings[1], ..Default::default() };
        // SAFETY: that is the function's structure.
        let function = unsafe { Function::named(device, "fetch") }?;
        Ok(Some(Self { max_tokens, function, launch, _room: room }))
    }

    pub fn channels(&self) -> i32 {
        self.launch.device.channels
    }

    /// Returns the weights that it brings.
    ///
    /// # Safety
    /// The tiles are valid on `stream`, and are those of at most [`Self::max_tokens`].
    pub unsafe fn launch(&self, stream: Stream, tiles: abi::PlacedTiles) -> Result<abi::Weights> {
        // SAFETY: the caller's promise.
        unsafe { self.function.launch(stream, &abi::Fetch { tiles, ..self.launch }) }.map(|()| self.launch.device)
    }
}
