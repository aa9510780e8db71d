//! Grouped-query attention. The caches are written first; then the queries that share a key head read each key once.
//!
//! Those queries are the rows of one product, token by token and within that head by head. A piece of work is a block of
//! rows over a range of keys. How a sequence is cut follows from that sequence alone, and so does its result.

mod cache;
mod context;
mod few_rows;
mod heads;
pub mod int16;
mod many_rows;
mod pages;
mod sequence;
mod softmax;

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};

use context::{Context, Layout};
use heads::Heads;
use pages::Pool;
use sequence::Sequence;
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
    context: Context<'a>,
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

/// One sequence's work.
struct Job<'a> {
    sequence: &'a Sequence,
    layout: Layout,
    method: Method,
    block_rows: usize,
    /// For each key head.
    blocks: usize,
    splits: usize,
    /// Roughly, the multiply-adds of a piece.
    cost: usize,
    /// With several splits: each piece's partial results, and for each block how many pieces have stored theirs.
    partials: (Pointer, Vec<f32>),
    finished: Vec<AtomicUsize>,
}

pub unsafe fn run(a: &abi::Attention, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let heads = Heads::new(a);
        if a.pages.table == Pointer::NULL {
            let sequences = Sequence::all(a);
            let cache = cache::update(a, &heads, &sequences, threads, variant)?;
            clear_padding(a, &sequences, (a.batch * a.tokens) as usize);
            attend(a, &heads, &sequences, cache.layouts(a), threads, variant)
        } else {
            let pool = Pool::new(a);
            pool.write(&heads, threads, variant)?;
            clear_padding(a, &pool.sequences, a.tokens as usize);
            attend(a, &heads, &pool.sequences, pool.layouts(), threads, variant)
        }
    }
}

/// Zeroes the output of those of the launch's `tokens` that are of no sequence.
unsafe fn clear_padding(a: &abi::Attention, sequences: &[Sequence], tokens: usize) {
    let token_bytes = a.heads as usize * a.value_dim as usize * float_of_code(a.type_).bytes();
    let starts = sequences.iter().map(|sequence| sequence.first_token + sequence.fresh);
    let ends = sequences.iter().map(|sequence| sequence.first_token).chain([tokens]);
    for (start, end) in [0].into_iter().chain(starts).zip(ends) {
        // SAFETY: the caller's promise.
        unsafe { bytes_mut(a.output.at(start * token_bytes), (end - start) * token_bytes) }.fill(0);
    }
}

/// Each sequence's layout holds all that its queries see.
unsafe fn attend(
    a: &abi::Attention,
    heads: &Heads,
    sequences: &[Sequence],
    layouts: Vec<Layout>,
    threads: &dyn Threads,
    variant: &Variant,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let job = |(sequence, layout)| unsafe { Job::new(a, sequence, layout, threads, variant) };
    let jobs: Vec<_> = sequences.iter().zip(layouts).map(job).collect::<Result<_>>()?;
    let Some(cheapest) = jobs.iter().map(|job| job.cost).min() else { return Ok(()) };
    // A piece spans units of the grid by its cost, and is run by the thread that gets the first of them.
    let span = |job: &Job| (job.cost + cheapest / 2) / cheapest;
    let mut starts = vec![0];
    for job in &jobs {
        starts.push(starts[starts.len() - 1] + a.kv_heads as usize * job.blocks * job.splits * span(job));
    }
    let (units, head_dim) = (starts[jobs.len()], a.head_dim as usize);
    let block_rows = jobs.iter().fold(0, |rows, job| rows.max(job.block_rows));
    let lines =
        |job: &Job| if matches!(job.method, Method::FewRows) { few_rows::LINES } else { many_rows::lines(head_dim) };
    let kernel_lines = jobs.iter().map(lines).fold(0, usize::max);
    let buffers = || {
        Ok(Buffers {
            queries: zeroed(block_rows * head_dim)?,
            visible: Vec::with_capacity(block_rows),
            partials: zeroed(Partials::floats(block_rows, head_dim))?,
            kernel: zeroed(kernel_lines)?,
        })
    };
    schedule::run(threads, Grid::of_units(units, units.saturating_mul(cheapest)), buffers, |buffers, _, units| {
        let reached = starts.partition_point(|&start| start <= units.start) - 1
            ..starts.partition_point(|&start| start < units.end);
        with_lanes!(variant, v => for index in reached {
            let (job, start, end) = (&jobs[index], starts[index], starts[index + 1]);
            let piece_from = |unit: usize| (unit.clamp(start, end) - start).div_ceil(span(job));
            for piece in piece_from(units.start)..piece_from(units.end) {
                // SAFETY: the caller's promise, and each piece is one thread's.
                unsafe { job.run_piece(v, a, heads, piece, buffers) };
            }
        });
    })
}

impl<'a> Job<'a> {
    unsafe fn new(
        a: &abi::Attention,
        sequence: &'a Sequence,
        layout: Layout,
        threads: &dyn Threads,
        variant: &Variant,
    ) -> Result<Self> {
        let (head_dim, kv_heads, seen) = (a.head_dim as usize, a.kv_heads as usize, sequence.seen());
        let rows = sequence.fresh * (a.heads / a.kv_heads) as usize;
        let (block_rows, blocks) = (rows.min(BLOCK_ROWS), rows.div_ceil(BLOCK_ROWS));
        let splits = 1 << (ENOUGH_PIECES / (kv_heads * blocks)).min(seen.len() / MIN_KEYS_PER_PIECE).max(1).ilog2();
        // Reading a key takes about as long as the products with four rows, and preparing a row as those with 16 keys.
        let cost = (block_rows + 4) * 2 * head_dim * (seen.len() / splits + 16);
        let method = match variant.attend_int16 {
            Some(attend) if a.rounds_products != 0 && blocks > 1 => {
                // SAFETY: the caller's promise.
                Method::Int16(attend, unsafe { int16::Quantized::new(a, &layout, seen, threads, variant) }?)
            }
            _ if block_rows < LANES && head_dim.is_multiple_of(LANES) => Method::FewRows,
            _ => Method::ManyRows,
        };
        let split_blocks = if splits > 1 { kv_heads * blocks } else { 0 };
        let mut partials = zeroed::<f32>(split_blocks * splits * Partials::floats(block_rows, head_dim))?;
        let (partials, finished) = ((Pointer::of(&raw mut partials[..]), partials), zeroed(split_blocks)?);
        Ok(Self { sequence, layout, method, block_rows, blocks, splits, cost, partials, finished })
    }

    #[inline(always)]
    unsafe fn run_piece<V: Lanes>(&self, v: V, a: &abi::Attention, heads: &Heads, index: usize, buffers: &mut Buffers) {
        let (sequence, float) = (self.sequence, float_of_code(a.type_));
        let (head_dim, group) = (a.head_dim as usize, (a.heads / a.kv_heads) as usize);
        let (block, split) = (index / self.splits, index % self.splits);
        let (kv_head, first_row) = (block / self.blocks, block % self.blocks * self.block_rows);
        let rows = first_row..(first_row + self.block_rows).min(sequence.fresh * group);
        let place = |row: usize| [sequence.first_token + row / group, kv_head * group + row % group];

        let (first_seen, seen) =
            (sequence.seen().start, sequence.seen_by(rows.start / group..rows.end.div_ceil(group)));
        let bound = |split: usize| match seen.start + seen.len() * split / self.splits {
            end if end == seen.end => end,
            // Quantized keys are read in whole strips.
            inner => inner - (inner - first_seen) % many_rows::STRIP,
        };
        let keys = bound(split)..bound(split + 1);
        buffers.visible.clear();
        for (row, query) in rows.clone().zip(buffers.queries.chunks_mut(head_dim)) {
            let Range { start, end } = sequence.seen_by(row / group..row / group + 1);
            buffers.visible.push(start as isize - keys.start as isize..end as isize - keys.start as isize);
            // SAFETY: the caller's promise.
            unsafe { heads.query(v, place(row), sequence.position(row / group), query) };
        }
        let piece = Piece {
            float,
            head_dim,
            softcap: a.softcap * std::f32::consts::LOG2_E,
            queries: &buffers.queries[..rows.len() * head_dim],
            visible: &buffers.visible,
            // SAFETY: the layout holds every row that a query sees.
            context: unsafe { self.layout.context(kv_head, keys.clone()) },
        };
        let (floats, scratch) =
            (&mut buffers.partials[..Partials::floats(self.block_rows, head_dim)], &mut buffers.kernel);
        let mut partials = Partials::new(floats, self.block_rows, head_dim);
        match &self.method {
            Method::FewRows => few_rows::attend(v, &piece, scratch, &mut partials),
            Method::ManyRows => many_rows::attend(v, &piece, scratch, &mut partials),
            Method::Int16(attend, quantized) => {
                attend(&piece, &quantized.codes(kv_head, keys.start - first_seen), scratch, &mut partials)
            }
        }
        // SAFETY: the caller's promise.
        if self.splits > 1 && !unsafe { self.merge(block, split, floats, head_dim) } {
            return;
        }

        let mut partials = Partials::of(floats, self.block_rows, head_dim);
        let head_bytes = a.value_dim as usize * float.bytes();
        for (row, visible) in rows.zip(&buffers.visible) {
            let [token, head] = place(row);
            // SAFETY: the caller's promise, and only the block's last piece gets here.
            let output = unsafe { bytes_mut(a.output.at((token * a.heads as usize + head) * head_bytes), head_bytes) };
            if visible.is_empty() {
                output.fill(0);
                continue;
            }
            let result = partials.finish(row - first_row, heads.sink(head));
            // SAFETY: the caller's promise.
            unsafe { heads.gate(v, [token, head], result) };
            narrow(v, float, result, output);
        }
    }

    /// Stores a piece's results. If they are its block's last, it replaces them with those of all, merged in order.
    #[inline(always)]
    unsafe fn merge(&self, block: usize, split: usize, own: &mut [f32], head_dim: usize) -> bool {
        let size = size_of_val(own);
        let slot = |split: usize| self.partials.0.at((block * self.splits + split) * size);
        // SAFETY: the slot is this piece's alone.
        unsafe { bytes_mut(slot(split), size) }.copy_from_slice(bytemuck::cast_slice(own));
        if self.finished[block].fetch_add(1, AcqRel) + 1 < self.splits {
            return false;
        }
        let mut merged = Partials::new(own, self.block_rows, head_dim);
        for split in 0..self.splits {
            // SAFETY: every piece of the block has finished with its slot.
            merged.add(bytemuck::cast_slice(unsafe { bytes(slot(split), size) }));
        }
        true
    }
}
