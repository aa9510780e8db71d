//! The parts of a model's weight file that the runtime maps while a region is compiled.
//!
//! It holds them all until the end, so each weight that a back end copies would otherwise be resident twice.

use std::fs;
use std::ops::Range;

use crate::backend::{Buffer, Pointer};
use crate::program::Storage;

/// The process's mappings of files. Empty where the system does not list them.
pub struct MappedFiles(Vec<Range<usize>>);

impl MappedFiles {
    pub fn list() -> Self {
        let mapping = |line: &str| {
            let mut fields = line.split(' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let inode = fields.nth(3)?;
            let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
            (inode != "0").then_some(start?..end?)
        };
        let text = fs::read("/proc/self/maps").unwrap_or_default();
        Self(String::from_utf8_lossy(&text).lines().filter_map(mapping).collect())
    }

    /// Those that have been made since `earlier`.
    ///
    /// # Safety
    /// Nobody writes to a constant that lies in one of them.
    pub unsafe fn since(mut self, earlier: &Self) -> WeightFiles {
        self.0.retain(|new| !earlier.0.contains(new));
        WeightFiles(self.0)
    }
}

/// Mappings whose constants equal their files' bytes.
pub struct WeightFiles(Vec<Range<usize>>);

impl WeightFiles {
    /// The addresses of `bytes`, if they are in one of the mappings.
    fn find(&self, bytes: &[u8]) -> Option<Range<usize>> {
        let (start, end) = (bytes.as_ptr().expose_provenance(), bytes.as_ptr_range().end.addr());
        self.0.iter().any(|mapping| mapping.start <= start && end <= mapping.end).then_some(start..end)
    }
}

impl Storage for WeightFiles {
    fn evict(&self, bytes: &[u8]) {
        let Some(span) = self.find(bytes) else { return };
        let (start, end) = (span.start.next_multiple_of(page_bytes()), span.end / page_bytes() * page_bytes());
        // If it fails, the pages only stay.
        // SAFETY: reading the pages again reads the file, which has the same bytes.
        unsafe { libc::madvise(start as *mut _, end.saturating_sub(start), libc::MADV_DONTNEED) };
    }

    /// Linux does this from version 5.13 on.
    fn keep(&self, bytes: &[u8]) -> Option<Box<dyn Buffer>> {
        let span = self.find(bytes).filter(|span| span.start.is_multiple_of(size_of::<f32>()))?;
        let offset = span.start % page_bytes();
        let size = (offset + span.len()).next_multiple_of(page_bytes());
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_DONTUNMAP;
        // SAFETY: the runtime's mapping stays, and reads the file again.
        let start =
            unsafe { libc::mremap((span.start - offset) as *mut _, size, size, flags, std::ptr::null_mut::<u8>()) };
        (start != libc::MAP_FAILED)
            .then(|| Box::new(OwnMapping { start: start.expose_provenance(), size, offset }) as _)
    }
}

fn page_bytes() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

struct OwnMapping {
    start: usize,
    size: usize,
    /// Of the constant.
    offset: usize,
}

impl Buffer for OwnMapping {
    fn pointer(&self) -> Pointer {
        Pointer(self.start + self.offset)
    }
}

impl Drop for OwnMapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.start as *mut _, self.size) };
    }
}
