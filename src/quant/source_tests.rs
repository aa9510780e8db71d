//! Views must read back what a file's layout holds, with each layout written here from its definition.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::{Code, IntValues, Matrix, Order, Projection, Values, Zeros};
use crate::float::{Float, Floats};

/// Distinct for nearby arguments, so that any two elements that trade places are noticed.
fn pattern(seed: usize, row: usize, column: usize, code: Code) -> u8 {
    ((seed + row * 1009 + column).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - code.bits())) as u8
}

fn pack(code: Code, codes: &[u8]) -> Vec<u8> {
    let byte = |codes: &[u8]| codes.iter().enumerate().map(|(at, value)| value << (at * code.bits())).sum();
    codes.chunks(8 / code.bits()).map(byte).collect()
}

/// The row and the k of the code at `position`.
fn locate(order: Order, code: Code, depth: usize, position: usize) -> (usize, usize) {
    let interleaved = match order {
        Order::Raw => return (position / depth, position % depth),
        Order::Sm80 => 16 / code.bits(),
        Order::Sm90 => 1,
    };
    let (run, j) = (position / 64, position % 64);
    let within = match code {
        Code::Int4 => 32 * (j / 32) + 8 * (j % 4) + 2 * (j % 32 / 8) + j % 8 / 4,
        _ => 16 * (j / 16) + 8 * (j % 2) + 2 * (j % 16 / 4) + j % 4 / 2,
    };
    let (tile, runs) = (run / interleaved, depth / 64);
    (tile / runs * interleaved + run % interleaved, tile % runs * 64 + within)
}

#[derive(Debug, Clone, Copy)]
struct Sizes {
    code: Code,
    order: Order,
    block: Option<usize>,
    experts: usize,
    channels: usize,
    depth: usize,
}

/// One weight input. A scale or a bias is its own index plus `seed`.
struct Stored {
    sizes: Sizes,
    codes: Vec<u8>,
    counting: Vec<u8>,
    zeros: Vec<u8>,
}

impl Sizes {
    fn groups(self) -> usize {
        self.block.map_or(1, |block| self.depth.div_ceil(block))
    }

    fn store(self, seed: usize) -> Stored {
        let Self { code, order, experts, channels, depth, .. } = self;
        let stored = |position| {
            let (row, k) = locate(order, code, depth, position);
            pattern(seed, row, k, code)
        };
        let zero = |row, group| pattern(seed + 1, row, group, code);
        let zero_rows: Vec<Vec<_>> = match self.block {
            Some(_) => (0..experts * channels).map(|row| (0..self.groups()).map(|g| zero(row, g)).collect()).collect(),
            None => (0..experts).map(|e| (0..channels).map(|n| zero(e * channels + n, 0)).collect()).collect(),
        };
        Stored {
            sizes: self,
            codes: pack(code, &(0..experts * channels * depth).map(stored).collect::<Vec<_>>()),
            counting: (0..experts * channels * self.groups()).flat_map(|i| ((seed + i) as f32).to_le_bytes()).collect(),
            zeros: zero_rows.iter().flat_map(|row| pack(code, row)).collect(),
        }
    }
}

impl Stored {
    fn matrix(&self) -> Matrix<'_> {
        let Sizes { code, order, block, experts, channels, depth } = self.sizes;
        let scales = Floats { kind: Float::F32, bytes: &self.counting };
        let zeros = Some(if block.is_some() { Zeros::PerBlock(&self.zeros) } else { Zeros::PerChannel(&self.zeros) });
        let row_bytes = depth * code.bits() / 8;
        let values = Values::Int(IntValues { code, order, block, row_bytes, codes: &self.codes, scales, zeros });
        Matrix { experts, channels, depth, values, bias: Some(scales) }
    }
}

fn sizes() -> impl Strategy<Value = Sizes> {
    let format = (select(&[Code::Int4, Code::Int8][..]), select(&[Order::Raw, Order::Sm80, Order::Sm90][..]));
    let block = select(&[None, Some(16), Some(32), Some(128)][..]);
    (format, block, 1..4_usize, 1..6_usize, 1..5_usize).prop_map(|((code, order), block, experts, rows, columns)| {
        let (row_granule, column_granule) = order.granule(code);
        Sizes { code, order, block, experts, channels: rows * row_granule, depth: columns * column_granule.max(22) }
    })
}

/// `origin` gives the seed of the matrix that a channel must come from, and its row there.
fn assert_reads(projection: &Projection, sizes: Sizes, origin: impl Fn(usize) -> (usize, usize)) {
    let (code, groups, mut buffer) = (sizes.code, sizes.groups(), Vec::new());
    let (mut scales, mut zeros) = (vec![0.0; groups], vec![0; groups]);
    for (expert, index) in (0..sizes.experts).flat_map(|e| (0..projection.channels()).map(move |n| (e, n))) {
        let (channel, (seed, row)) = (projection.channel(expert, index), origin(index));
        let row = expert * sizes.channels + row;
        let codes = channel.codes(&mut buffer);
        assert!((0..sizes.depth).all(|k| code.unpack(codes, k) == pattern(seed, row, k, code)), "codes of row {row}");
        channel.read_scales(&mut scales);
        channel.read_zeros(&mut zeros);
        assert_eq!(scales, (0..groups).map(|g| (seed + row * groups + g) as f32).collect::<Vec<_>>());
        assert_eq!(zeros, (0..groups).map(|g| pattern(seed + 1, row, g, code)).collect::<Vec<_>>());
        assert_eq!(channel.bias(), (seed + row) as f32);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_order_reads_as_raw(sizes in sizes(), seed in 0..1000_usize) {
        assert_reads(&Projection::Whole(sizes.store(seed).matrix()), sizes, |channel| (seed, channel));
    }

    #[test]
    fn halves_read_as_alternating(half in sizes()) {
        let sizes = Sizes { channels: 2 * half.channels, ..half };
        let origin = |channel| (0, channel / 2 + if channel % 2 == 0 { 0 } else { half.channels });
        assert_reads(&Projection::Halves(sizes.store(0).matrix()), sizes, origin);
    }

    #[test]
    fn pairs_read_as_alternating(sizes in sizes()) {
        let (gate, up) = (sizes.store(0), sizes.store(500));
        assert_reads(&Projection::Pair(gate.matrix(), up.matrix()), sizes, |channel| (channel % 2 * 500, channel / 2));
    }
}
