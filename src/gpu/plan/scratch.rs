//! Where the intermediate arrays of a GPU run lie, and how many tokens go through at a time.

use std::ops::Range;

use super::Kind;
use crate::problem::{Dense, Moe};

/// The most scratch that one chunk takes, unless a single token needs more. A stream keeps its outgrown blocks, which
/// are smaller powers of two, so all of them together stay under twice this.
pub const CHUNK_BYTES: usize = 512 << 20;
/// The most rows that one launch takes.
pub const MAX_ROWS: usize = 1 << 20;
/// The most routes that one launch sorts.
pub const MAX_ROUTES: usize = 1 << 16;
/// The activations that share a scale when they are quantized.
const INT8_GROUP: usize = crate::backend::abi::INT8_GROUP as usize;
pub const SMALLEST_BLOCK: usize = 256 << 10;
const ALIGNMENT: usize = 256;
/// The size of a `NibbleTile`.
const TILE_BYTES: usize = 16;

/// Elements per row of activations that were quantized to int8.
pub const fn int8_stride(width: usize) -> usize {
    width.next_multiple_of(INT8_GROUP)
}

/// The size of the block to allocate for `bytes` of scratch. Blocks that are `outgrown` stay, so the next is at least
/// twice the largest of them.
pub fn block_bytes(bytes: usize, outgrown: Option<usize>) -> usize {
    match outgrown.map(|outgrown| bytes.max(2 * outgrown)) {
        None => bytes.max(SMALLEST_BLOCK),
        Some(grown) if grown <= CHUNK_BYTES / 2 => grown,
        Some(_) => bytes.max(CHUNK_BYTES),
    }
}

/// Enough tiles for any way in which `routes` may fall on the experts.
pub fn tile_slots(routes: usize, tile_rows: usize, experts: usize) -> usize {
    routes.min(routes / tile_rows + experts)
}

/// Cuts `0..total` into the fewest ranges of at most `most`, evenly, so that the last is not a poor fit for the GPU.
pub fn chunks(total: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let size = total.div_ceil(total.div_ceil(most).max(1)).max(1);
    (0..total).step_by(size).map(move |first| first..total.min(first + size))
}

/// The largest count up to `limit` whose scratch fits a chunk, and at least 1.
fn max_that_fit(limit: usize, bytes: impl Fn(usize) -> usize) -> usize {
    let (mut fits, mut too_many) = (1, limit + 1);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if bytes(middle) <= CHUNK_BYTES { fits = middle } else { too_many = middle }
    }
    fits
}

/// Hands out consecutive aligned offsets.
#[derive(Default)]
struct Cursor(usize);

impl Cursor {
    fn take(&mut self, bytes: usize) -> usize {
        let offset = self.0;
        self.0 += bytes.next_multiple_of(ALIGNMENT);
        offset
    }

    /// With `int8`, there is room for either form, since the kernel is chosen later.
    fn take_staged(&mut self, kind: Kind, rows: usize, width: usize, int8: bool) -> Staged {
        let (codes, scales) = if int8 { (int8_stride(width), width.div_ceil(INT8_GROUP)) } else { (0, 1) };
        Staged { values: self.take(rows * codes.max(kind.stride(width) * 2)), row_scales: self.take(rows * scales * 4) }
    }
}

/// The offsets of rows that were copied into the form that a GEMM reads.
#[derive(Debug, Clone, Copy)]
pub struct Staged {
    pub values: usize,
    pub row_scales: usize,
}

/// Needed only where the input has to be staged.
#[derive(Debug, Clone, Copy)]
pub struct DenseLayout {
    pub input: Staged,
    pub bytes: usize,
}

impl DenseLayout {
    pub fn new(kind: Kind, problem: &Dense, rows: usize) -> Self {
        let mut cursor = Cursor::default();
        Self { input: cursor.take_staged(kind, rows, problem.k, problem.int8_activations), bytes: cursor.0 }
    }

    pub fn chunk_rows(kind: Kind, problem: &Dense) -> usize {
        max_that_fit(MAX_ROWS, |rows| Self::new(kind, problem, rows).bytes)
    }
}

/// Offsets; those of the routing arrays are named as in `NibbleRoute`.
#[derive(Debug, Clone, Copy)]
pub struct MoeLayout {
    pub input: Staged,
    pub weights: usize,
    pub experts_of_routes: usize,
    pub rows_of_routes: usize,
    pub tokens_of_rows: usize,
    pub tiles: usize,
    /// FC1's output, in the graph's type.
    pub inner: usize,
    /// Empty unless activations may be converted or quantized.
    pub staged_inner: Staged,
    /// FC2's output, in f32.
    pub outputs: usize,
    pub bytes: usize,
}

impl MoeLayout {
    pub fn new(kind: Kind, problem: &Moe, tokens: usize) -> Self {
        let (routes, int8) = (tokens * problem.ranks(), problem.int8_activations);
        let restaged = if kind.may_convert(problem.float) || int8 { routes } else { 0 };
        let mut cursor = Cursor::default();
        Self {
            input: cursor.take_staged(kind, if kind.stages_routes() { routes } else { tokens }, problem.hidden, int8),
            weights: cursor.take(routes * 4),
            experts_of_routes: cursor.take(routes * 4),
            rows_of_routes: cursor.take(routes * 4),
            tokens_of_rows: cursor.take(routes * 4),
            tiles: cursor.take(routes * TILE_BYTES),
            inner: cursor.take(routes * kind.stride(problem.inter) * problem.float.bytes()),
            staged_inner: cursor.take_staged(kind, restaged, problem.inter, int8),
            outputs: cursor.take(routes * kind.stride(problem.hidden) * 4),
            bytes: cursor.0,
        }
    }

    pub fn chunk_tokens(kind: Kind, problem: &Moe) -> usize {
        max_that_fit(MAX_ROUTES / problem.ranks(), |tokens| Self::new(kind, problem, tokens).bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::float::Float;
    use crate::problem::{Activation, Function, MAX_TOP_K, MAX_WIDTH, Routing, Shared};

    fn moe(float: Float, hidden: usize, inter: usize, top_k: usize) -> Moe {
        let activation = Activation { function: Function::Relu, gate: None };
        let routing = Routing::Softmax { normalize: true };
        Moe {
            float,
            experts: 64,
            hidden,
            inter,
            top_k,
            routing,
            activation,
            int8_activations: false,
            shared: Shared::NONE,
        }
    }

    fn kinds() -> impl Strategy<Value = Kind> {
        prop::sample::select(&[Kind::Cuda, Kind::Xpu][..])
    }

    fn moes() -> impl Strategy<Value = Moe> {
        let float = prop::sample::select(&[Float::F32, Float::F16, Float::Bf16][..]);
        let width = || prop_oneof![1..100usize, 1..40_000usize];
        (float, width(), width(), 1..=MAX_TOP_K, any::<bool>()).prop_map(
            |(float, hidden, inter, k, int8_activations)| Moe { int8_activations, ..moe(float, hidden, inter, k) },
        )
    }

    #[test]
    fn the_blocks_of_a_growing_run_stay_under_a_gibibyte() {
        for first in (1..CHUNK_BYTES).step_by(9_999_999) {
            let next = |&size: &usize| (size < CHUNK_BYTES).then(|| block_bytes(size + 1, Some(size)));
            assert!(std::iter::successors(Some(block_bytes(first, None)), next).sum::<usize>() < 1 << 30, "{first}");
        }
    }

    #[test]
    fn a_token_too_large_for_a_chunk_goes_alone() {
        let (kind, problem) = (Kind::Cuda, moe(Float::F32, MAX_WIDTH, MAX_WIDTH, MAX_TOP_K));
        assert_eq!(MoeLayout::chunk_tokens(kind, &problem), 1);
        let bytes = MoeLayout::new(kind, &problem, 1).bytes;
        assert_eq!(block_bytes(bytes, Some(CHUNK_BYTES)), bytes);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn chunks_cover_every_token_once(total in 0..5000usize, most in 1..700usize) {
            prop_assert!(chunks(total, most).flatten().eq(0..total));
            prop_assert!(chunks(total, most).all(|chunk| (1..=most).contains(&chunk.len())));
            prop_assert_eq!(chunks(total, most).count(), total.div_ceil(most));
        }

        #[test]
        fn a_moe_chunk_is_the_largest_within_the_limits(kind in kinds(), problem in moes()) {
            let bytes = |tokens| MoeLayout::new(kind, &problem, tokens).bytes;
            let fits = |tokens| bytes(tokens) <= CHUNK_BYTES && tokens * problem.top_k <= MAX_ROUTES;
            let tokens = MoeLayout::chunk_tokens(kind, &problem);
            prop_assert!(fits(tokens) && !fits(tokens + 1));
        }

        #[test]
        fn a_dense_chunk_is_the_largest_within_the_limits(
            kind in kinds(), k in prop_oneof![1..300usize, 1..=MAX_WIDTH], int8: bool
        ) {
            let problem = Dense { float: Float::F32, n: 1, k, int8_activations: int8 };
            let fits = |rows| DenseLayout::new(kind, &problem, rows).bytes <= CHUNK_BYTES && rows <= MAX_ROWS;
            let rows = DenseLayout::chunk_rows(kind, &problem);
            prop_assert!(fits(rows) && !fits(rows + 1));
        }

        #[test]
        fn moe_arrays_are_aligned_and_apart(kind in kinds(), problem in moes(), tokens in 1..500usize, quantize: bool) {
            let (at, routes) = (MoeLayout::new(kind, &problem, tokens), tokens * problem.top_k);
            let quantize = quantize && problem.int8_activations;
            let restaged = if kind.may_convert(problem.float) || quantize { routes } else { 0 };
            let staged = if kind.stages_routes() { routes } else { tokens };
            let values = |width| if quantize { int8_stride(width) } else { kind.stride(width) * 2 };
            let scales = |width| if quantize { int8_stride(width) / INT8_GROUP * 4 } else { 4 };
            let mut arrays = [
                (at.input.values, staged * values(problem.hidden)),
                (at.input.row_scales, staged * scales(problem.hidden)),
                (at.weights, routes * 4),
                (at.experts_of_routes, routes * 4),
                (at.rows_of_routes, routes * 4),
                (at.tokens_of_rows, routes * 4),
                (at.tiles, tile_slots(routes, 1, problem.experts) * TILE_BYTES),
                (at.inner, routes * kind.stride(problem.inter) * problem.float.bytes()),
                (at.staged_inner.values, restaged * values(problem.inter)),
                (at.staged_inner.row_scales, restaged * scales(problem.inter)),
                (at.outputs, routes * kind.stride(problem.hidden) * 4),
                (at.bytes, 0),
            ];
            arrays.sort_unstable();
            prop_assert!(arrays.windows(2).all(|pair| pair[0].0 % 64 == 0 && pair[0].0 + pair[0].1 <= pair[1].0));
            prop_assert_eq!(arrays.last(), Some(&(at.bytes, 0)));
        }

        #[test]
        fn any_routing_fits_the_tile_slots(counts in prop::collection::vec(0..300usize, 1..20), rows in 1..130usize) {
            let tiles: usize = counts.iter().map(|count| count.div_ceil(rows)).sum();
            prop_assert!(tiles <= tile_slots(counts.iter().sum(), rows, counts.len()));
        }
    }
}
