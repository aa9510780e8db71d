//! Lets one run at a time enqueue a session's split layers, which share a mailbox and a ring.

use std::any::Any;
use std::sync::Arc;

use super::{Host, Split};
use crate::backend::{Launch, Work};
use crate::error::Result;
use crate::gpu::{Stream, lock};

/// What some launches ask of the host.
#[derive(Clone)]
pub struct Turn {
    host: Arc<Host>,
    hand_overs: u32,
    /// Whether experts are copied to the device, on other streams. Such launches are not recorded.
    pub streams: bool,
}

impl Turn {
    /// `None` if no layer is split.
    pub fn of(launches: &[Launch]) -> Option<Self> {
        let mut turn = None;
        for launch in launches {
            let Work::Layer { layer, rows, .. } = &launch.work else { continue };
            let Some(split) = (&**layer as &dyn Any).downcast_ref::<Split>() else { continue };
            let turn =
                turn.get_or_insert_with(|| Self { host: Arc::clone(&split.host), hand_overs: 0, streams: false });
            match split.hand_overs(*rows) {
                Some(count) => turn.hand_overs += count as u32,
                None => turn.streams = true,
            }
        }
        turn
    }

    /// Calls `enqueue`, which puts those launches on `stream`, once.
    ///
    /// # Safety
    /// `stream` is a live stream of the device.
    pub unsafe fn take<T>(&self, stream: Stream, enqueue: impl FnOnce() -> Result<T>) -> Result<T> {
        let Host { device, ref worker, .. } = *self.host;
        let (own, mut places_may_have_changed) = (device.stream()?, lock(&self.host.turn));
        // SAFETY: the caller's promise. The device's own stream keeps the order of turns on any others.
        let follow = |follower, leader| if stream == own { Ok(()) } else { unsafe { device.follow(follower, leader) } };
        follow(stream, own)?;
        if self.streams && *places_may_have_changed {
            device.copy_streams.wait_for(device, own)?;
            *places_may_have_changed = false;
        }
        if self.hand_overs > 0 {
            *places_may_have_changed = true;
            worker.expect(self.hand_overs);
        }
        let enqueued = enqueue();
        let outcome = follow(own, stream).and(enqueued);
        if outcome.is_err() {
            self.host.drain();
        }
        outcome
    }
}
