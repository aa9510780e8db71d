//! Takes the pages of a model's weight file out of the process once a back end has copied them.
//!
//! The runtime maps all of a region's weights until the region is compiled, so each would otherwise be resident twice.

use std::fs;
use std::ops::Range;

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
    pub fn since(mut self, earlier: &Self) -> Self {
        self.0.retain(|new| !earlier.0.contains(new));
        self
    }

    /// Drops the whole pages of `bytes` if they are in one of the mappings. Reading them again reads the file.
    ///
    /// # Safety
    /// Nobody has written to `bytes` since they were mapped.
    pub unsafe fn evict(&self, bytes: &[u8]) {
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let start = bytes.as_ptr().addr().next_multiple_of(page);
        let end = bytes.as_ptr_range().end.addr() / page * page;
        if start < end && self.0.iter().any(|mapping| mapping.start <= start && end <= mapping.end) {
            // If it fails, the pages only stay.
            // SAFETY: the pages equal the file's, by the caller's promise.
            unsafe {
                libc::madvise(bytes.as_ptr().with_addr(start).cast_mut().cast(), end - start, libc::MADV_DONTNEED)
            };
        }
    }
}
