//! Brings a failure on the host's threads to the thread that waits for the result.
//!
//! A run returns before the device gets to its hand-overs, so the failure can show only at the next wait.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Weak};

use super::worker::Desk;
use crate::error::Result;
use crate::gpu::Device;

/// The worker that a thread has last given work to.
struct Latest {
    device: &'static Device,
    desk: Weak<Desk>,
    /// Its failures that came earlier, or that the thread has been told of.
    known_failures: u64,
}

thread_local!(static LATEST: RefCell<Option<Latest>> = const { RefCell::new(None) });

pub struct Client(Arc<Desk>);

impl Client {
    /// Notes that this thread is about to give `desk` work.
    pub(super) fn join(device: &'static Device, desk: &Arc<Desk>) {
        LATEST.with_borrow_mut(|latest| {
            if !latest.as_ref().is_some_and(|latest| ptr::eq(latest.desk.as_ptr(), &**desk)) {
                *latest = Some(Latest { device, desk: Arc::downgrade(desk), known_failures: desk.failures().0 });
            }
        });
    }

    /// `None` unless this thread has run a session that has experts on the host, and is still open.
    pub fn of_this_thread(device: &Device) -> Option<Self> {
        let find = |latest: &RefCell<Option<Latest>>| {
            latest.borrow().as_ref().filter(|latest| ptr::eq(latest.device, device))?.desk.upgrade()
        };
        // A session may close while its thread ends.
        LATEST.try_with(find).ok()?.map(Self)
    }

    /// Fails if a request has since the last call. It may have been that of another thread's run of the session.
    pub fn outcome(self) -> Result<()> {
        let (count, error) = self.0.failures();
        let known =
            LATEST.with_borrow_mut(|latest| Some(std::mem::replace(&mut latest.as_mut()?.known_failures, count)));
        error.filter(|_| known != Some(count)).map_or(Ok(()), Err)
    }
}
