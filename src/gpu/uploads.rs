//! Copies from the host that do not wait for the device. They pass through pinned memory, whose parts take turns.

use std::ptr;
use std::sync::Mutex;

use super::{Device, Pointer, Stream, abi, lock};
use crate::error::Result;

/// The host waits only if the device is more than this many bytes of uploads behind.
const PART_BYTES: usize = 16 << 20;
const ALIGNMENT: usize = abi::UPLOAD_ALIGNMENT as usize;

#[derive(Default)]
pub struct Uploads(Mutex<Ring>);

#[derive(Default)]
struct Ring {
    /// The first is being filled.
    parts: [Part; 2],
    /// Its bytes that are taken.
    used: usize,
}

#[derive(Default)]
struct Part {
    /// From its first use until the process ends.
    memory: Option<Pointer>,
    /// It has followed the last upload from this part.
    follower: Option<Stream>,
}

impl Device {
    /// Enqueues a copy of `data` on the device's stream.
    ///
    /// # Safety
    /// `to` has room for it in the device's memory, until the stream has done the copy.
    pub unsafe fn send(&self, to: Pointer, data: &[u8]) -> Result<()> {
        let (library, queue, mut ring) = (self.library.streams()?, self.queue(self.stream()?), lock(&self.uploads.0));
        let piece_bytes = PART_BYTES / 4;
        for (index, piece) in data.chunks(piece_bytes).enumerate() {
            let (to, phase) = (to.at(index * piece_bytes), to.0 % ALIGNMENT);
            let from = ring.take(self, phase + piece.len())?.at(phase);
            // SAFETY: the caller's promise, and no upload that is still to run reads what `take` gives.
            self.library.check(unsafe {
                ptr::copy_nonoverlapping(piece.as_ptr(), ptr::with_exposed_provenance_mut(from.0), piece.len());
                (library.upload)(queue, &abi::Upload { to, from, bytes: piece.len() as i64 })
            })?;
        }
        Ok(())
    }
}

impl Ring {
    fn take(&mut self, device: &Device, bytes: usize) -> Result<Pointer> {
        if self.used + bytes > PART_BYTES {
            let [full, next] = &mut self.parts;
            let follower = device.stream_in(&mut full.follower)?;
            // SAFETY: all of these streams are the device's.
            unsafe {
                device.follow(follower, device.stream()?)?;
                next.follower.map_or(Ok(()), |stream| device.synchronize(stream))?;
            }
            self.parts.reverse();
            self.used = 0;
        }
        let mut memory = self.parts[0].memory.unwrap_or(Pointer::NULL);
        if memory == Pointer::NULL {
            let library = device.library.streams()?;
            // SAFETY: it only writes `memory`.
            let status = unsafe { (library.allocate_pinned)(device.index() as i32, PART_BYTES, &mut memory) };
            device.library.check(status)?;
            self.parts[0].memory = Some(memory);
        }
        let start = self.used;
        self.used += bytes.next_multiple_of(ALIGNMENT);
        Ok(memory.at(start))
    }
}
