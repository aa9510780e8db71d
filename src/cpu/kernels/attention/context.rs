//! Finds a sequence's keys and values in its pages. A cache that is not paged is one page.

use std::iter;
use std::ops::Range;

use crate::backend::Pointer;
use crate::cpu::memory::bytes;

pub const KEYS: usize = 0;
pub const VALUES: usize = 1;

/// Where one sequence's rows are. Strides and offsets are in bytes.
pub struct Layout {
    /// Of the keys and of the values, which may be one.
    pub arrays: [Pointer; 2],
    /// The offset of each page. There is at least one.
    pub pages: Vec<usize>,
    /// The row that starts the first of them.
    pub first_row: usize,
    /// The logarithm of a page's rows.
    pub page_bits: u32,
    pub head_stride: usize,
    pub row_stride: usize,
    pub row_bytes: usize,
}

/// Some rows of one key head, which count from 0.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    layout: &'a Layout,
    pub arrays: [Pointer; 2],
    /// From the start of the first page.
    first: usize,
    pub count: usize,
}

impl Layout {
    /// # Safety
    /// The pages hold `rows`, which stay unchanged for as long as the result lives.
    #[inline(always)]
    pub unsafe fn context(&self, kv_head: usize, rows: Range<usize>) -> Context<'_> {
        let arrays = self.arrays.map(|array| array.at(kv_head * self.head_stride));
        Context { layout: self, arrays, first: rows.start - self.first_row, count: rows.len() }
    }
}

impl<'a> Context<'a> {
    /// That of a row in either array. Past the last page it is good only for a prefetch.
    #[inline(always)]
    pub fn offset(&self, row: usize) -> usize {
        let Layout { pages, page_bits, row_stride, .. } = self.layout;
        let page = ((self.first + row) >> page_bits).min(pages.len() - 1);
        pages[page] + ((self.first + row) & ((1 << page_bits) - 1)) * row_stride
    }

    /// Those of the rows from `first` on.
    #[inline(always)]
    pub fn offsets(&self, first: usize, offsets: &mut [usize]) {
        for run in self.runs(first..first + offsets.len(), usize::MAX) {
            let start = self.offset(run.start);
            for (index, offset) in offsets[run.start - first..run.end - first].iter_mut().enumerate() {
                *offset = start + index * self.layout.row_stride;
            }
        }
    }

    /// The `rows` of the keys or of the values, as many at a time as lie together.
    #[inline(always)]
    pub fn spans(&self, part: usize, rows: Range<usize>) -> impl Iterator<Item = &'a [u8]> {
        assert!(rows.end <= self.count);
        let (this, Layout { row_stride, row_bytes, .. }) = (*self, self.layout);
        self.runs(rows, if row_stride == row_bytes { usize::MAX } else { 1 }).map(
            #[inline(always)]
            // SAFETY: the promise that made the context.
            move |run| unsafe { bytes(this.arrays[part].at(this.offset(run.start)), run.len() * row_bytes) },
        )
    }

    /// Cuts `rows` where a page ends, and after at `most` so many.
    #[inline(always)]
    fn runs(&self, mut rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (first, size) = (self.first, 1 << self.layout.page_bits);
        iter::from_fn(
            #[inline(always)]
            move || {
                let count = rows.len().min(most).min(size - ((first + rows.start) & (size - 1)));
                rows.start += count;
                (count > 0).then(|| rows.start - count..rows.start)
            },
        )
    }
}
