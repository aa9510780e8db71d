//! Reads a run's result while later runs are still on the device's stream.

use std::sync::Mutex;

use super::{Device, Pointer, Stream, lock};
use crate::error::Result;

/// A second stream, which has waited for the results that have been published and not yet read.
#[derive(Default)]
pub struct Readback(Mutex<State>);

#[derive(Default)]
struct State {
    stream: Option<Stream>,
    results: Vec<Pointer>,
}

/// Older results are forgotten, and reading one waits for the device's own stream.
const MAX_RESULTS: usize = 64;

impl Readback {
    /// Notes that what is now on `stream` leaves a finished result at `address`.
    ///
    /// # Safety
    /// `stream` is a live stream of `device`.
    pub unsafe fn publish(&self, device: &Device, stream: Stream, address: Pointer) -> Result<()> {
        let mut state = lock(&self.0);
        let follower = device.stream_in(&mut state.stream)?;
        // SAFETY: the caller's promise.
        unsafe { device.follow(follower, stream) }?;
        state.results.retain(|&result| result != address);
        if state.results.len() == MAX_RESULTS {
            state.results.remove(0);
        }
        state.results.push(address);
        Ok(())
    }

    /// The stream on which the result at `address` can be read, once, if it was published.
    pub fn take(&self, address: Pointer) -> Option<Stream> {
        let mut state = lock(&self.0);
        let index = state.results.iter().position(|&result| result == address)?;
        state.results.remove(index);
        state.stream
    }
}
