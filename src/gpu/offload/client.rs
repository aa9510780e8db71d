//! Brings a failure on the host's threads to the thread that waits for the result.
//!
//! A run's launches are enqueued before the device gets to its hand-overs, so the failure can show only after a wait.

use std::cell::RefCell;
use std::ptr;
use std::sync::{Arc, Weak};

use super::Host;
use super::worker::Desk;
use crate::error::Result;
use crate::gpu::Device;

/// The worker whose answers a thread has still to wait for.
struct Awaited {
    desk: Weak<Desk>,
    /// Its failures that came earlier, or that the thread has been told of.
    known_failures: u64,
}

thread_local!(static AWAITED: RefCell<Option<Awaited>> = const { RefCell::new(None) });

impl Host {
    /// On the thread that calls the session.
    pub fn begin_run(&self) {
        let desk = &self.worker.desk;
        AWAITED.with_borrow_mut(|awaited| {
            if !awaited.as_ref().is_some_and(|awaited| ptr::eq(awaited.desk.as_ptr(), &**desk)) {
                *awaited = Some(Awaited { desk: Arc::downgrade(desk), known_failures: desk.failures().0 });
            }
        });
    }

    /// Waits for the run, and fails if a request has. A run that is left on the device does not come here.
    pub fn finish_run(&self) -> Result<()> {
        let outcome = self.device.finish();
        AWAITED.set(None);
        outcome
    }
}

/// Whether this thread has given the host's threads work, and so should leave them its core while it waits.
pub fn is_awaited() -> bool {
    // A session may close while its thread ends.
    AWAITED.try_with(|awaited| awaited.borrow().as_ref().is_some_and(|awaited| awaited.desk.strong_count() > 0))
        == Ok(true)
}

/// Fails if a request of this thread's session has since the last call. It may have been that of another thread's run.
pub fn host_outcome() -> Result<()> {
    let news = AWAITED.with_borrow_mut(|awaited| {
        let Awaited { desk, known_failures } = awaited.as_mut()?;
        let (count, error) = desk.upgrade()?.failures();
        error.filter(|_| std::mem::replace(known_failures, count) != count)
    });
    news.map_or(Ok(()), Err)
}

impl Device {
    /// Waits for the device's own stream, and reports what the host's threads have failed to do for this thread.
    pub fn finish(&self) -> Result<()> {
        // SAFETY: the device's own stream is never destroyed.
        unsafe { self.synchronize(self.stream()?) }.and_then(|()| host_outcome())
    }
}
