//! Mixtures that keep some experts in the host's memory. See `docs/offload-design.md`.

mod cache;
mod client;
mod fetch;
mod hand_over;
mod host;
mod rates;
mod ring;
mod sharing;
mod split;
mod turn;
mod twin;
mod worker;

pub use client::{host_outcome, is_awaited};
pub use host::{Host, HostSettings};
pub(super) use ring::CopyStreams;
pub use split::Split;
pub(super) use turn::Turn;
pub(super) use twin::Twin;

use std::ptr;

use super::library::KernelFunction;
use super::{Device, Stream};
use crate::error::Result;

/// One of the headers' launches, with its structure `T`.
struct Function<T> {
    device: &'static Device,
    function: KernelFunction,
    _structure: std::marker::PhantomData<fn(T)>,
}

impl<T> Function<T> {
    /// # Safety
    /// `T` is the structure that `nibble_<name>` takes.
    unsafe fn named(device: &'static Device, name: &str) -> Result<Self> {
        Ok(Self { device, function: device.library.kernel_function(name)?, _structure: Default::default() })
    }

    /// # Safety
    /// The stream is the device's, and the launch keeps to its header's rules.
    unsafe fn launch(&self, stream: Stream, launch: &T) -> Result<()> {
        // SAFETY: the caller's promises, here and at `named`.
        self.device.library.check(unsafe { (self.function)(self.device.queue(stream), ptr::from_ref(launch).cast()) })
    }
}
