//! Launches that the device takes in one call: a CUDA graph.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Device, Pointer, Stream, lock};
use crate::error::Result;

/// Those of a device, the longest unused first. Under a cap, that one goes when a new one needs its memory.
#[derive(Default)]
pub struct Graphs(Mutex<Vec<Graph>>);

struct Graph {
    device: &'static Device,
    id: u64,
    /// Null until it has been recorded.
    handle: Pointer,
    launches: usize,
}

impl Graph {
    /// Enters it in the device's ledger.
    fn new(device: &'static Device, launches: usize) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut others = lock(&device.graphs.0);
        let add = || lock(&device.pool).ledger.add_graph(launches);
        while let Err(error) = add() {
            if others.is_empty() {
                return Err(error);
            }
            others.remove(0);
        }
        Ok(Self { device, id: NEXT_ID.fetch_add(1, Ordering::Relaxed), handle: Pointer::NULL, launches })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Some(library) = self.device.library.streams().ok().filter(|_| self.handle != Pointer::NULL) {
            // SAFETY: the handle is ours. This fails only once the device or the process is going down.
            unsafe { (library.record_destroy)(self.device.index() as i32, self.handle) };
        }
        lock(&self.device.pool).ledger.remove_graph(self.launches);
    }
}

pub struct Recording {
    device: &'static Device,
    id: u64,
}

impl Recording {
    /// Records what `enqueue` puts on the stream that it is given, about so many `launches`, and runs none of it.
    ///
    /// That is not the device's own stream, where other threads' launches would be recorded too. Scratch that is leased
    /// on it is therefore used by recordings alone, which the device's stream keeps apart.
    pub fn of(device: &'static Device, launches: usize, enqueue: impl FnOnce(Stream) -> Result<()>) -> Result<Self> {
        let (library, mut turn) = (device.library.streams()?, lock(&device.recorder));
        let stream = device.stream_in(&mut turn)?;
        let (queue, mut graph) = (device.queue(stream), Graph::new(device, launches)?);
        let set_recording = |is_recording| lock(&device.pool).set_recording(is_recording);
        set_recording(true);
        // SAFETY: the stream is ours, and the lock keeps other threads off it.
        device.library.check(unsafe { (library.record_begin)(queue) }).inspect_err(|_| set_recording(false))?;
        let (enqueued, mut handle) = (enqueue(stream), Pointer::NULL);
        // SAFETY: likewise; it writes only `handle`.
        let ended = device.library.check(unsafe { (library.record_end)(queue, &mut handle) });
        set_recording(false);
        enqueued.and(ended.map(|()| graph.handle = handle))?;
        let id = graph.id;
        lock(&device.graphs.0).push(graph);
        Ok(Self { device, id })
    }

    /// Enqueues it on the device's stream, and says so, unless it has had to make room for another.
    ///
    /// # Safety
    /// All that the launches use is still there.
    pub unsafe fn replay(&self) -> Result<bool> {
        let (device, mut graphs) = (self.device, lock(&self.device.graphs.0));
        let Some(index) = graphs.iter().rposition(|graph| graph.id == self.id) else { return Ok(false) };
        let handle = graphs[index].handle;
        graphs[index..].rotate_left(1);
        // SAFETY: the caller's promise, and the lock keeps the graph.
        device.library.check(unsafe { (device.library.streams()?.replay)(device.queue(device.stream()?), handle) })?;
        Ok(true)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        lock(&self.device.graphs.0).retain(|graph| graph.id != self.id);
    }
}
