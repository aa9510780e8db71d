//! The sequences of a paged launch, and the writing of their new rows.

use std::ops::Range;

use super::MAX_HEAD_DIM;
use super::cache::{row_bytes, write_rows};
use super::context::Layout;
use super::heads::Heads;
use super::sequence::{Sequence, integers};
use crate::backend::{Pointer, Threads, abi};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;

pub struct Pool<'a> {
    a: &'a abi::Attention,
    size: usize,
    /// In bytes.
    head_stride: usize,
    row_stride: usize,
    /// Those that have tokens.
    pub sequences: Vec<Sequence>,
    /// Their rows of the table.
    tables: Vec<&'a [i32]>,
}

impl<'a> Pool<'a> {
    pub unsafe fn new(a: &'a abi::Attention) -> Self {
        let (pages, batch, row) = (&a.pages, a.batch as usize, row_bytes(a));
        let (size, width) = (pages.size as usize, pages.table_width as usize);
        let (head_stride, row_stride) =
            if pages.heads_first != 0 { (size * row, row) } else { (row, a.kv_heads as usize * row) };
        let mut pool = Self { a, size, head_stride, row_stride, sequences: Vec::new(), tables: Vec::new() };
        let arrays = [(pages.cumulative, batch + 1), (pages.past_lengths, batch), (pages.table, batch * width)];
        // SAFETY: the caller's promise.
        let [cumulative, past_lengths, table] = arrays.map(|(array, count)| unsafe { integers(array, count) });
        for (index, table) in table.chunks(width).enumerate() {
            let tokens = cumulative[index] as usize..cumulative[index + 1] as usize;
            if tokens.is_empty() {
                continue;
            }
            let mut sequence = Sequence::new(a, tokens.clone(), past_lengths[index] as usize + tokens.len());
            let unmapped = pool.seen_pages(&sequence).filter(|&page| pool.page_offset(table[page]).is_none());
            sequence.holes = unmapped.map(|page| page * size..(page + 1) * size).collect();
            pool.sequences.push(sequence);
            pool.tables.push(table);
        }
        pool
    }

    /// For each sequence.
    pub fn layouts(&self) -> Vec<Layout> {
        let layout = |(sequence, table): (&Sequence, &&[i32])| {
            let seen = self.seen_pages(sequence);
            let mut pages = Vec::from_iter(table[seen.clone()].iter().filter_map(|&page| self.page_offset(page)));
            pages.resize(pages.len().max(1), 0);
            Layout {
                arrays: [self.a.present_key, self.a.present_value],
                pages,
                first_row: seen.start * self.size,
                page_bits: self.size.ilog2(),
                head_stride: self.head_stride,
                row_stride: self.row_stride,
                row_bytes: row_bytes(self.a),
            }
        };
        self.sequences.iter().zip(&self.tables).map(layout).collect()
    }

    /// A thread takes all tokens of a head, so that of two with one slot the later always stays.
    pub unsafe fn write(&self, heads: &Heads, threads: &dyn Threads, variant: &Variant) -> Result<()> {
        let (a, kv_heads) = (self.a, self.a.kv_heads as usize);
        // SAFETY: the caller's promise.
        let slots = (a.pages.slots != Pointer::NULL).then(|| unsafe { integers(a.pages.slots, a.tokens as usize) });
        let grid = Grid::of_units(kv_heads, kv_heads * a.tokens as usize * 2 * a.head_dim as usize * ELEMENT_COST);
        schedule::run(
            threads,
            grid,
            || Ok([0.0; MAX_HEAD_DIM]),
            |head, _, kv_heads| {
                with_lanes!(variant, v => for (sequence, table) in self.sequences.iter().zip(&self.tables) {
                    for fresh in 0..sequence.fresh {
                        let (token, position) = (sequence.first_token + fresh, sequence.position(fresh));
                        let (page, row) = match slots {
                            Some(slots) => (slots[token] >> self.size.ilog2(), slots[token] as usize % self.size),
                            None => (table[position / self.size], position % self.size),
                        };
                        let Some(page) = self.page_offset(page) else { continue };
                        for kv_head in kv_heads.clone() {
                            let offset = page + row * self.row_stride + kv_head * self.head_stride;
                            let rows = [a.present_key.at(offset), a.present_value.at(offset)];
                            // SAFETY: the caller's promise; the page is in the pool, and each head is one thread's.
                            unsafe { write_rows(v, a, heads, [token, kv_head], position, rows, head) };
                        }
                    }
                });
            },
        )
    }

    /// As columns of the table.
    fn seen_pages(&self, sequence: &Sequence) -> Range<usize> {
        sequence.first_seen() / self.size..sequence.length.div_ceil(self.size)
    }

    /// `None` for an entry that is unmapped.
    #[inline(always)]
    fn page_offset(&self, page: i32) -> Option<usize> {
        let page_bytes = self.size * self.a.kv_heads as usize * row_bytes(self.a);
        (0..self.a.pages.count).contains(&page).then(|| page as usize * page_bytes)
    }
}
