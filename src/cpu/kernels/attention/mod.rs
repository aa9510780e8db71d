//! Grouped-query attention. The caches are written first; then the queries that share a key head read each key once.
//!
//! Those queries are the rows of one product, token by token and within that head by head. A piece of work is a block of
//! rows over a range of keys.

mod cache;
mod few_rows;
mod heads;
pub mod int16;
mod many_rows;
mod softmax;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use cache::{Cache, Sequence};
use heads::Heads;
use softmax::Partials;
pub use softmax::{PRECISE, exp2};

use crate::backend::{Pointer, Threads, abi, float_of_code};
use crate::cpu::convert::narrow;
use crate::cpu::isa::{LANES, Lanes, Line};
use crate::cpu::memory::{bytes, bytes_mut};
use crate::cpu::schedule::{self, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::Float;
use crate::quant::zeroed;

pub const MAX_HEAD_DIM: usize = abi::MAX_HEAD_DIM as usize;
const BLOCK_ROWS: usize = 64;
/// With fewer blocks than this, each one's keys are split among several pieces. It does not follow the number of threads,
/// so that the result does not.
const ENOUGH_PIECES: usize = 64;
const MIN_KEYS_PER_PIECE: usize = 128;

/// A block of rows over a range of keys.
pub struct Piece<'a> {
    float: Float,
    head_dim: usize,
    /// In units of log2, as the scores are; 0 for none.
    softcap: f32,
    /// `[row][head_dim]`, scaled so that their products with keys are scores.
    queries: &'a [f32],
    /// The keys that each row sees. They may reach outside the piece's.
    visible: &'a [Range<isize>],
    /// `[key][head_dim]`.
    keys: &'a [u8],
    values: &'a [u8],
}

/// One thread's buffers.
struct Buffers {
    queries: Vec<f32>,
    visible: Vec<Range<isize>>,
    partials: Vec<f32>,
    kernel: Vec<Line>,
}

/// Which kernel takes the pieces.
enum Method {
    FewRows,
    ManyRows,
    Int16(int16::Attend, int16::Quantized),
}

struct Work<'a> {
    a: &'a abi::Attention,
    heads: &'a Heads<'a>,
    sequences: &'a [Sequence],
    cache: &'a Cache,
    method: Method,
    block_rows: usize,
    /// Per sequence and key head.
    blocks: usize,
    splits: usize,
    /// With several splits: each piece's partial results, and for each block how many pieces have stored theirs.
    partials: Pointer,
    finished: Vec<AtomicUsize>,
}

pub unsafe fn run(a: &abi::Attention, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    // SAFETY: the caller's promise.
    let (heads, sequences) = unsafe { (Heads::new(a), Sequence::all(a)) };
    // SAFETY: likewise.
    let cache = unsafe { cache::update(a, &heads, &sequences, threads, variant) }?;

    let (head_dim, kv_heads) = (a.head_dim as usize, a.kv_heads as usize);
    let rows = a.tokens as usize * (a.heads / a.kv_heads) as usize;
    let (block_rows, blocks) = (rows.min(BLOCK_ROWS), rows.div_ceil(BLOCK_ROWS));
    let longest = sequences.iter().map(Sequence::seen).max().unwrap_or(0);
    let splits = 1 << (ENOUGH_PIECES / (kv_heads * blocks)).min(longest / MIN_KEYS_PER_PIECE).max(1).ilog2();
    let all_blocks = sequences.len() * kv_heads * blocks;
    let partial_floats = Partials::floats(block_rows, head_dim);
    let mut partials = zeroed::<f32>(if splits > 1 { all_blocks * splits * partial_floats } else { 0 })?;
    let finished = zeroed(if splits > 1 { all_blocks } else { 0 })?;
    let partials = Pointer::of(&raw mut partials[..]);
    let method = match variant.attend_int16 {
        Some(attend) if a.rounds_products != 0 && blocks > 1 => {
            // SAFETY: the caller's promise.
            Method::Int16(attend, unsafe { int16::Quantized::new(a, &cache, &sequences, threads, variant) }?)
        }
        _ if block_rows < LANES && head_dim.is_multiple_of(LANES) => Method::FewRows,
        _ => Method::ManyRows,
    };
    let kernel_lines = if matches!(method, Method::FewRows) { few_rows::LINES } else { many_rows::lines(head_dim) };
    let work = Work {
        a,
        heads: &heads,
        sequences: &sequences,
        cache: &cache,
        method,
        block_rows,
        blocks,
        splits,
        partials,
        finished,
    };

    let buffers = || {
        Ok(Buffers {
            queries: zeroed(block_rows * head_dim)?,
            visible: Vec::with_capacity(block_rows),
            partials: zeroed(partial_floats)?,
            kernel: zeroed(kernel_lines)?,
        })
    };
    // Reading a key takes about as long as the products with four rows.
    let cost = (all_blocks * (block_rows + 4) * 2 * head_dim).saturating_mul(longest);
    schedule::run(threads, Grid::of_units(all_blocks * splits, cost), buffers, |buffers, _, pieces| {
        with_lanes!(variant, v => for piece in pieces {
            // SAFETY: the caller's promise, and each piece is one thread's.
            unsafe { work.run_piece(v, piece, buffers) };
        });
    })
}

impl Work<'_> {
    #[inline(always)]
    unsafe fn run_piece<V: Lanes>(&self, v: V, index: usize, buffers: &mut Buffers) {
        let a = self.a;
        let (head_dim, group) = (a.head_dim as usize, (a.heads / a.kv_heads) as usize);
        let (block, split) = (index / self.splits, index % self.splits);
        let (batch, kv_head) = (block / self.blocks / a.kv_heads as usize, block / self.blocks % a.kv_heads as usize);
        let sequence = &self.sequences[batch];
        let first_row = block % self.blocks * self.block_rows;
        let all_rows = first_row..(first_row + self.block_rows).min(a.tokens as usize * group);
        // The others are padding.
        let rows = first_row..all_rows.end.min(sequence.fresh * group).max(first_row);
        let place = |row: usize| (row / group, kv_head * group + row % group);

        let mut partials = Partials::new(&mut buffers.partials, self.block_rows, head_dim);
        if !rows.is_empty() {
            let seen = sequence.seen_by(rows.start / group).start..sequence.seen_by((rows.end - 1) / group).end;
            let bound = |split: usize| match seen.start + seen.len() * split / self.splits {
                end if end == seen.end => end,
                // Quantized keys are read in whole strips.
                inner => inner - (inner - sequence.first_seen) % many_rows::STRIP,
            };
            let keys = bound(split)..bound(split + 1);
            let skipped = keys.start - sequence.first_seen;
            buffers.visible.clear();
            for (row, query) in rows.clone().zip(buffers.queries.chunks_mut(head_dim)) {
                let (token, head) = place(row);
                let Range { start, end } = sequence.seen_by(token);
                buffers.visible.push(start as isize - keys.start as isize..end as isize - keys.start as isize);
                // SAFETY: the caller's promise.
                unsafe { self.heads.query(v, [batch, token, head], end - 1, query) };
            }
            // SAFETY: the cache holds every position that a query sees.
            let [keys, values] = unsafe { self.cache.rows(a, batch, kv_head, keys) };
            let piece = Piece {
                float: float_of_code(a.type_),
                head_dim,
                softcap: a.softcap * std::f32::consts::LOG2_E,
                queries: &buffers.queries[..rows.len() * head_dim],
                visible: &buffers.visible,
                keys,
                values,
            };
            let scratch = &mut buffers.kernel;
            match &self.method {
                Method::FewRows => few_rows::attend(v, &piece, scratch, &mut partials),
                Method::ManyRows => many_rows::attend(v, &piece, scratch, &mut partials),
                Method::Int16(attend, quantized) => {
                    attend(&piece, &quantized.codes(block / self.blocks, skipped), scratch, &mut partials)
                }
            }
        }
        // SAFETY: the caller's promise.
        if self.splits > 1 && !unsafe { self.merge(block, split, &mut buffers.partials) } {
            return;
        }

        let float = float_of_code(a.type_);
        let mut partials = Partials::of(&mut buffers.partials, self.block_rows, head_dim);
        for row in all_rows {
            let (token, head) = place(row);
            let index = (batch * a.tokens as usize + token) * a.heads as usize + head;
            // SAFETY: the caller's promise, and only the block's last piece gets here.
            let output = unsafe { bytes_mut(a.output.at(index * head_dim * float.bytes()), head_dim * float.bytes()) };
            if !rows.contains(&row) {
                output.fill(0);
                continue;
            }
            let result = partials.finish(row - first_row, self.heads.sink(head));
            // SAFETY: the caller's promise.
            unsafe { self.heads.gate(v, [batch, token, head], result) };
            narrow(v, float, result, output);
        }
    }

    /// Stores a piece's results. If they are its block's last, it replaces them with those of all, merged in order.
    #[inline(always)]
    unsafe fn merge(&self, block: usize, split: usize, own: &mut [f32]) -> bool {
        let size = size_of_val(own);
        let slot = |split: usize| self.partials.at((block * self.splits + split) * size);
        // SAFETY: the slot is this piece's alone.
        unsafe { bytes_mut(slot(split), size) }.copy_from_slice(bytemuck::cast_slice(own));
        if self.finished[block].fetch_add(1, AcqRel) + 1 < self.splits {
            return false;
        }
        let mut merged = Partials::new(own, self.block_rows, self.a.head_dim as usize);
        for split in 0..self.splits {
            // SAFETY: every piece of the block has finished with its slot.
            merged.add(bytemuck::cast_slice(unsafe { bytes(slot(split), size) }));
        }
        true
    }
}
