//! Launches that the device takes in one call: a CUDA graph.

use super::{Device, Pointer, Stream, lock};
use crate::error::Result;

pub struct Recording {
    device: &'static Device,
    handle: Pointer,
    _charge: Charge,
}

/// Keeps a graph of so many launches on the device's ledger.
struct Charge(&'static Device, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.0.pool).ledger.remove_graph(self.1);
    }
}

impl Recording {
    /// Records what `enqueue` puts on the stream that it is given, about so many `launches`, and runs none of it.
    ///
    /// That is not the device's own stream, where other threads' launches would be recorded too. Scratch that is leased
    /// on it is therefore used by recordings alone, which the device's stream keeps apart.
    pub fn of(device: &'static Device, launches: usize, enqueue: impl FnOnce(Stream) -> Result<()>) -> Result<Self> {
        let (library, mut turn) = (device.library.streams()?, lock(&device.recorder));
        let stream = device.stream_in(&mut turn)?;
        let (queue, mut handle) = (device.queue(stream), Pointer::NULL);
        lock(&device.pool).ledger.add_graph(launches)?;
        let _charge = Charge(device, launches);
        let set_recording = |is_recording| lock(&device.pool).set_recording(is_recording);
        set_recording(true);
        // SAFETY: the stream is ours, and the lock keeps other threads off it.
        device.library.check(unsafe { (library.record_begin)(queue) }).inspect_err(|_| set_recording(false))?;
        let enqueued = enqueue(stream);
        // SAFETY: likewise; it writes only `handle`.
        let ended = device.library.check(unsafe { (library.record_end)(queue, &mut handle) });
        set_recording(false);
        let recording = ended.map(|()| Self { device, handle, _charge });
        enqueued.and(recording)
    }

    /// Enqueues it on the device's stream.
    ///
    /// # Safety
    /// All that the launches use is still there.
    pub unsafe fn replay(&self) -> Result<()> {
        let Self { device, handle, .. } = *self;
        // SAFETY: the caller's promise.
        device.library.check(unsafe { (device.library.streams()?.replay)(device.queue(device.stream()?), handle) })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Ok(library) = self.device.library.streams() {
            // SAFETY: the handle is ours. This fails only once the device or the process is going down.
            unsafe { (library.record_destroy)(self.device.index() as i32, self.handle) };
        }
    }
}
