//! Packs random projections, then reads them back by the words of `nibble_kernels.h`.

use std::sync::Mutex;

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestRng};

use super::gpu::{Arrangement, Layout, Needs, Section};
use super::{Code, Format, IntValues, Matrix, Order, Projection, Values, Zeros};
use crate::error::Error;
use crate::float::{Float, Floats};

#[derive(Debug, Clone, Copy)]
struct Case {
    experts: usize,
    channels: usize,
    depth: usize,
    /// `None` for unquantized weights.
    code: Option<Code>,
    block: Option<usize>,
    source: Float,
    element: Float,
    zeros: bool,
    bias: bool,
    halves: bool,
    /// Of the scales, or of unquantized weights.
    magnitude: f32,
}

const PLAIN: Case = Case {
    experts: 2,
    channels: 20,
    depth: 96,
    code: Some(Code::Int4),
    block: Some(32),
    source: Float::F16,
    element: Float::F16,
    zeros: false,
    bias: true,
    halves: false,
    magnitude: 1.0,
};

fn cases() -> impl Strategy<Value = Case> {
    let sizes = (1..4usize, 1..50usize, prop_oneof![1..300usize, select(&[64, 128, 256][..])]);
    let code = select(&[None, Some(Code::Int4), Some(Code::Int8)][..]);
    let block = select(&[None, Some(16), Some(32), Some(128), Some(1 << 40)][..]);
    let types = (select(&[Float::F32, Float::F16, Float::Bf16][..]), select(&[Float::F16, Float::Bf16][..]));
    let magnitude = select(&[1e-30, 1e-3, 1.0, 6e4, 1e30, 3e38f32][..]);
    (sizes, code, block, types, any::<[bool; 3]>(), magnitude).prop_map(
        |((experts, channels, depth), code, block, (source, element), [zeros, bias, halves], magnitude)| {
            let magnitude = if source == Float::F16 { magnitude.clamp(1e-3, 6e4) } else { magnitude };
            let halves = halves && channels % 2 == 0;
            Case { experts, channels, depth, code, block, source, element, zeros, bias, halves, magnitude }
        },
    )
}

/// Random tensors for a case.
struct Tensors {
    case: Case,
    codes: Vec<u8>,
    floats: Vec<u8>,
    zeros: Vec<u8>,
    bias: Vec<u8>,
}

impl Tensors {
    fn new(case: Case, rng: &mut TestRng) -> Self {
        let elements = case.experts * case.channels * case.depth;
        let mut floats =
            |count, magnitude: f32| case.source.encode((0..count).map(|_| rng.random_range(-1.0..1.0f32) * magnitude));
        let (floats, bias) = (floats(elements, case.magnitude), floats(case.experts * case.channels, 1.0));
        let [codes, zeros] = [(); 2].map(|()| (0..elements).map(|_| rng.random()).collect());
        Self { case, codes, floats, zeros, bias }
    }

    fn projection(&self) -> Projection<'_> {
        let Case { experts, channels, depth, block, source, .. } = self.case;
        let floats = Floats { kind: source, bytes: &self.floats };
        let zeros = if block.is_some() { Zeros::PerBlock(&self.zeros) } else { Zeros::PerChannel(&self.zeros) };
        let values = self.case.code.map_or(Values::Float(floats), |code| {
            let (row_bytes, zeros) = ((depth * code.bits()).div_ceil(8), self.case.zeros.then_some(zeros));
            Values::Int(IntValues {
                code,
                order: Order::Raw,
                block,
                row_bytes,
                codes: &self.codes,
                scales: floats,
                zeros,
            })
        });
        let bias = self.case.bias.then_some(Floats { kind: source, bytes: &self.bias });
        let matrix = Matrix { experts, channels, depth, values, bias };
        if self.case.halves { Projection::Halves(matrix) } else { Projection::Whole(matrix) }
    }
}

/// A channel's weights as the file means them, and the most that its format could express.
fn source_weights(projection: &Projection, expert: usize, channel: usize) -> (Vec<f64>, f64) {
    let (channel, depth) = (projection.channel(expert, channel), projection.depth());
    let Format::Int(int) = projection.format() else {
        let mut buffer = super::FloatBuffer::new(projection).unwrap();
        let weights: Vec<_> = (0..depth).map(|k| f64::from(channel.floats(&mut buffer).get(k))).collect();
        let largest = weights.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
        return (weights, largest);
    };
    let (mut scales, mut zeros, mut buffer) = (vec![0.0; int.groups(depth)], vec![0; int.groups(depth)], Vec::new());
    channel.read_scales(&mut scales);
    channel.read_zeros(&mut zeros);
    let codes = channel.codes(&mut buffer);
    let weight = |k| {
        let group = int.block.map_or(0, |block| k / block);
        (f64::from(int.code.unpack(codes, k)) - f64::from(zeros[group])) * f64::from(scales[group])
    };
    let largest_scale = scales.iter().fold(0.0, |largest, scale| scale.abs().max(largest));
    ((0..depth).map(weight).collect(), f64::from(largest_scale) * f64::from(int.code.midpoint()) * 2.0)
}

struct Packed {
    layout: Layout,
    needs: Needs,
    bytes: Vec<u8>,
}

impl Packed {
    fn new(tensors: &Tensors, piece_bytes: usize) -> Self {
        let projection = tensors.projection();
        let layout = Layout::new(&projection, tensors.case.element, Arrangement::Fragments);
        // Whatever is not written reads as NaN.
        let bytes = Mutex::new(vec![0xff; layout.bytes()]);
        let write = |offset: usize, data: &[u8]| {
            bytes.lock().unwrap()[offset..][..data.len()].copy_from_slice(data);
            Ok(())
        };
        let needs = layout.pack_in_pieces(&projection, piece_bytes, &write).unwrap();
        Self { layout, needs, bytes: bytes.into_inner().unwrap() }
    }

    fn section(&self, section: Section) -> Option<&[u8]> {
        self.layout.offset(section).inspect(|offset| assert_eq!(offset % 16, 0)).map(|offset| &self.bytes[offset..])
    }

    fn float(&self, section: Section, kind: Float, index: usize) -> f64 {
        Floats { kind, bytes: self.section(section).unwrap() }.get(index).into()
    }

    /// `row` counts padded channels through all experts.
    fn code(&self, code: Code, row: usize, k: usize) -> u8 {
        let (strip, g, is_d) = (row / 16, row % 16 / 2, row % 2);
        let (atom, step, t, plus_8, plus_1) = (k / 64, k % 64 / 16, k % 8 / 2, k % 16 / 8, k % 2);
        let (parts, part, word, position) = match code {
            Code::Int4 => (1, 0, step, 4 * plus_1 + 2 * plus_8 + is_d),
            _ => (2, step / 2, 2 * (step % 2) + plus_8, 2 * is_d + plus_1),
        };
        let part = (strip * self.layout.depth / 64 + atom) * parts + part;
        code.unpack(&self.section(Section::Values).unwrap()[part * 512 + (4 * g + t) * 16 + word * 4..], position)
    }

    /// Before the multiplier.
    fn weight(&self, row: usize, k: usize) -> f64 {
        let Layout { format, element, depth, groups, group_shift, .. } = self.layout;
        let Format::Int(int) = format else {
            return self.float(Section::Values, element, row * depth + k);
        };
        let index = (row / 16 * groups + (k >> group_shift)) * 16 + row % 16;
        let zero = self.section(Section::Zeros).map_or(int.code.midpoint(), |zeros| zeros[index]);
        let subnormal = if element == Float::Bf16 { bf16::from_bits(1).to_f64() } else { f16::from_bits(1).to_f64() };
        let odd_nibble = if int.code == Code::Int4 && row % 2 == 1 { 16.0 } else { 1.0 };
        let unit = if self.layout.prescaled { subnormal * odd_nibble } else { 1.0 };
        (f64::from(self.code(int.code, row, k)) - f64::from(zero)) * self.float(Section::Scales, element, index) * unit
    }

    fn multiplier(&self, row: usize) -> f64 {
        if self.needs.multipliers { self.float(Section::Multipliers, Float::F32, row) } else { 1.0 }
    }

    fn bias(&self, row: usize) -> f64 {
        if self.needs.biases { self.float(Section::Biases, Float::F32, row) } else { 0.0 }
    }
}

fn check_round_trip(tensors: &Tensors, piece_bytes: usize) {
    let (case, projection, packed) = (tensors.case, tensors.projection(), Packed::new(tensors, piece_bytes));
    let Layout { channels, depth, .. } = packed.layout;
    let (limit, rounding) = match case.element {
        Float::Bf16 => (bf16::MAX.to_f64(), 2f64.powi(-8)),
        _ => (f16::MAX.to_f64(), 2f64.powi(-11)),
    };
    for row in 0..case.experts * channels {
        let (expert, channel) = (row / channels, row % channels);
        let is_real = channel < case.channels;
        let (weights, largest) = if is_real { source_weights(&projection, expert, channel) } else { (vec![], 0.0) };
        let bias = if is_real { projection.channel(expert, channel).bias() } else { 0.0 };
        assert_eq!(packed.bias(row), f64::from(bias));
        let multiplier = packed.multiplier(row);
        assert_eq!(multiplier.log2().fract(), 0.0, "{multiplier} is no power of two");
        let is_exact = case.source == case.element && (multiplier == 1.0 || packed.layout.prescaled);
        for k in 0..depth {
            let (stored, expected) = (packed.weight(row, k), weights.get(k).copied().unwrap_or(0.0));
            let allowed = if is_exact || expected == 0.0 { 0.0 } else { expected.abs() * rounding + largest * 1e-9 };
            assert!(stored.abs() <= limit, "row {row}, k {k}: {stored} overflows");
            assert!((stored * multiplier - expected).abs() <= allowed, "row {row}, k {k}: {stored} for {expected}");
        }
    }
}

fn tensors(case: Case) -> Tensors {
    Tensors::new(case, &mut TestRng::deterministic_rng(Default::default()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_layout_decodes_to_the_source(case in cases(), piece_bytes in 1..20_000usize) {
        check_round_trip(&tensors(case), piece_bytes);
    }
}

#[test]
fn optional_arrays_are_needed_only_where_they_change_the_result() {
    let needs = |tensors: &Tensors| Packed::new(tensors, 1).needs;
    let plain_scales = Case { zeros: true, ..PLAIN };
    let mut plain = tensors(plain_scales);
    assert_eq!(needs(&plain), Needs { multipliers: false, biases: true });
    plain.bias.fill(0);
    assert_eq!(needs(&plain), Needs::default());
    assert!(needs(&tensors(Case { magnitude: 6e4, ..plain_scales })).multipliers);
    assert!(needs(&tensors(Case { source: Float::F32, ..plain_scales })).multipliers);
}

#[test]
fn scales_are_prescaled_only_where_every_channel_keeps_a_narrow_range() {
    let prescaled = |case, last_scale: f32| {
        let mut tensors = tensors(case);
        let count = case.experts * case.channels * case.depth.div_ceil(case.block.unwrap());
        tensors.floats = case.source.encode((1..=count).map(|i| if i == count { last_scale } else { -0.5 }));
        check_round_trip(&tensors, 1);
        Packed::new(&tensors, 1).layout.prescaled
    };
    for (source, element) in [(Float::F16, Float::F16), (Float::F32, Float::F16), (Float::Bf16, Float::Bf16)] {
        let case = Case { source, element, ..PLAIN };
        assert!([0.0, 0.002, 0.999_99, 120.0].into_iter().all(|scale| prescaled(case, scale)));
        assert!(![0.001, 200.0].into_iter().any(|scale| prescaled(case, scale)));
        assert!(!prescaled(Case { zeros: true, ..case }, 1.0) && !prescaled(Case { block: Some(16), ..case }, 1.0));
    }
}

#[test]
fn a_scale_that_is_not_finite_spoils_only_its_own_group() {
    let clean = tensors(Case { source: Float::F32, ..PLAIN });
    let mut spoiled = tensors(clean.case);
    spoiled.floats[..4].copy_from_slice(&f32::INFINITY.to_le_bytes());
    let (packed, (expected, _)) = (Packed::new(&spoiled, 1), source_weights(&clean.projection(), 0, 0));
    assert!((0..32).all(|k| !packed.weight(0, k).is_finite()));
    assert!((32..96).all(|k| (packed.weight(0, k) * packed.multiplier(0) - expected[k]).abs() < 0.01));
}

#[test]
fn a_failed_upload_is_reported() {
    let (tensors, error) = (tensors(PLAIN), Error::Runtime("the bus is gone".into()));
    let layout = Layout::new(&tensors.projection(), Float::F16, Arrangement::Fragments);
    assert_eq!(layout.pack_in_pieces(&tensors.projection(), 1, &|_, _| Err(error.clone())), Err(error));
}
