//! Native and widened views must both give the weights that a format's definition gives, exactly.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::native::{Code, Groups, NativeValues, NativeZeros, Packing, ScaleType};
use super::{Channel, Format, Matrix, Order, Projection, Values, WeightReader, Zeros};
use crate::float::{Float, Floats};

const EXPERTS: usize = 2;
const GLOBAL_SCALES: [f32; EXPERTS] = [0.75, -3.0];
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Zero {
    None,
    Packed,
    /// Floats: random codes plus this.
    Float(f32),
}

/// Every value has so few bits that no product rounds.
#[derive(Debug, Clone, Copy)]
struct Case {
    code: Code,
    scale_type: ScaleType,
    along_channels: bool,
    zero: Zero,
    shuffled: bool,
    block: usize,
    channels: usize,
    depth: usize,
}

const PLAIN: Case = Case {
    code: Code::Int4,
    scale_type: ScaleType::Float(Float::F32),
    along_channels: false,
    zero: Zero::None,
    shuffled: false,
    block: 16,
    channels: 4,
    depth: 40,
};
const MXFP4: Case = Case { code: Code::E2m1, scale_type: ScaleType::E8m0, block: 32, ..PLAIN };
const NVFP4: Case = Case { code: Code::E2m1, scale_type: ScaleType::E4m3, ..PLAIN };

fn noise(salt: usize, row: usize, column: usize, bits: usize) -> u8 {
    ((salt * 7919 + row * 1009 + column + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as u8
}

/// `rows` of `length` fields, each row padded to a byte.
fn pack(bits: usize, rows: usize, length: usize, field: impl Fn(usize, usize) -> u8) -> Vec<u8> {
    let row_bytes = (length * bits).div_ceil(8);
    let mut bytes = vec![0; rows * row_bytes];
    for (row, at) in (0..rows).flat_map(|row| (0..length).map(move |at| (row, at))) {
        bytes[row * row_bytes + at * bits / 8] |= field(row, at) << (at * bits % 8);
    }
    bytes
}

impl Case {
    fn groups(self) -> usize {
        self.depth.div_ceil(self.block)
    }

    fn group(self, k: usize) -> usize {
        if self.shuffled { (k + 1) % self.groups() } else { k / self.block }
    }

    fn code(self, row: usize, k: usize) -> u8 {
        noise(0, row, k, self.code.bits())
    }

    fn zero(self, row: usize, group: usize) -> f32 {
        let random = f32::from(noise(1, row, group, self.code.bits()));
        match self.zero {
            Zero::None if self.code == Code::E2m1 => 0.0,
            Zero::None => 2f32.powi(self.code.bits() as i32 - 1),
            Zero::Packed => random,
            Zero::Float(offset) => random + offset,
        }
    }

    /// A scale, and its bytes.
    fn scale(self, row: usize, group: usize) -> (f32, Vec<u8>) {
        let step = noise(2, row, group, 3);
        let eighths = -1.0 - f32::from(step) / 8.0;
        match self.scale_type {
            ScaleType::E8m0 => (2f32.powi(i32::from(step) - 7), vec![120 + step]),
            ScaleType::E4m3 => (eighths, vec![0xb8 + step]),
            ScaleType::Float(_) => (eighths, eighths.to_le_bytes().into()),
        }
    }

    fn weight(self, row: usize, k: usize) -> f32 {
        let (code, group) = (self.code(row, k), self.group(k));
        let value = match self.code {
            Code::E2m1 => {
                let sign = if code < 8 { 1.0 } else { -1.0 };
                sign * E2M1[usize::from(code % 8)] * GLOBAL_SCALES[row / self.channels]
            }
            _ => f32::from(code) - self.zero(row, group),
        };
        value * self.scale(row, group).0
    }

    fn with_projection<T>(self, read: impl FnOnce(&Projection) -> T) -> T {
        let Self { code, scale_type, block, channels, depth, .. } = self;
        let (rows, groups, bits) = (EXPERTS * channels, self.groups(), code.bits());
        let (packing, codes) = if self.along_channels {
            let code = |line: usize, channel| self.code(line / depth * channels + channel, line % depth);
            (Packing::AlongChannels, pack(bits, EXPERTS * depth, channels, code))
        } else {
            let packing = Packing::AlongDepth { order: Order::Raw, row_bytes: (depth * bits).div_ceil(8) };
            (packing, pack(bits, rows, depth, |row, k| self.code(row, k)))
        };
        let cells = || (0..rows * groups).map(|cell| (cell / groups, cell % groups));
        let scales = Vec::from_iter(cells().flat_map(|(row, group)| self.scale(row, group).1));
        let float_zeros = Vec::from_iter(cells().flat_map(|(row, group)| self.zero(row, group).to_le_bytes()));
        let packed_zeros = pack(bits, rows, groups, |row, group| noise(1, row, group, bits));
        let g_idx = Vec::from_iter((0..depth).map(|k| (self.group(k) as u32).to_le_bytes()));
        let global_scales = GLOBAL_SCALES.map(f32::to_le_bytes);
        let values = Values::quantized(NativeValues {
            code,
            packing,
            block: Some(block),
            codes: &codes,
            scale_type,
            scales: &scales,
            global_scales: (code == Code::E2m1)
                .then_some(Floats { kind: Float::F32, bytes: global_scales.as_flattened() }),
            zeros: match self.zero {
                Zero::None => NativeZeros::None,
                Zero::Packed => NativeZeros::Packed(Zeros::PerBlock(&packed_zeros)),
                Zero::Float(_) => NativeZeros::Float(Floats { kind: Float::F32, bytes: &float_zeros }),
            },
            groups: (code != Code::E2m1).then_some(Groups(&g_idx)),
        });
        read(&Projection::Whole(Matrix { experts: EXPERTS, channels, depth, values, bias: None }))
    }

    fn assert_weights(self, read: impl Fn(&Projection, Channel) -> Option<Vec<f32>>) {
        self.with_projection(|projection| {
            for row in 0..EXPERTS * self.channels {
                if let Some(found) = read(projection, projection.channel(row / self.channels, row % self.channels)) {
                    assert_eq!(found, Vec::from_iter((0..self.depth).map(|k| self.weight(row, k))), "row {row}");
                }
            }
        });
    }
}

fn cases() -> impl Strategy<Value = Case> {
    let zeros = select(&[Zero::None, Zero::Packed, Zero::Float(0.0), Zero::Float(0.25), Zero::Float(-3.0)][..]);
    let integers = (select(&[Code::Int2, Code::Int4, Code::Int8][..]), zeros, any::<bool>(), select(&[16, 64][..]))
        .prop_map(|(code, zero, shuffled, block)| Case { code, zero, shuffled, block, ..PLAIN });
    let floats =
        (select(&[MXFP4, NVFP4][..]), any::<bool>()).prop_map(|(case, along_channels)| Case { along_channels, ..case });
    (prop_oneof![integers, floats], 1..4_usize, 1..150_usize).prop_map(|(case, pairs, depth)| Case {
        channels: 2 * pairs,
        depth,
        ..case
    })
}

fn widened_weights(projection: &Projection, channel: Channel) -> Vec<f32> {
    if let Format::Int(int) = projection.format() {
        let mut zeros = vec![0; int.groups(projection.depth())];
        channel.read_zeros(&mut zeros);
        assert!(int.has_zeros || zeros.iter().all(|&zero| zero == int.code.midpoint()));
    }
    WeightReader::new(projection).unwrap().read(channel.expert, channel.index).to_vec()
}

fn native_weights(projection: &Projection, channel: Channel) -> Option<Vec<f32>> {
    let (format, channel, depth) = (projection.native()?, channel.native(), projection.depth());
    let (mut buffer, mut scales) = (Vec::new(), vec![0.0; format.groups(depth)]);
    channel.read_scales(&mut scales);
    assert_eq!(format.shuffled, projection.groups().is_some());
    let groups: Vec<_> = match projection.groups() {
        Some(groups) => groups.iter().collect(),
        None => (0..depth).map(|k| k / format.block.unwrap()).collect(),
    };
    let codes = channel.codes(&mut buffer);
    let weight = |(k, &group): (usize, &usize)| {
        (format.code.value(format.code.unpack(codes, k)) - channel.zero(group)) * scales[group] * channel.global_scale()
    };
    Some(groups.iter().enumerate().map(weight).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn widening_loses_nothing(case in cases()) {
        case.assert_weights(|projection, channel| Some(widened_weights(projection, channel)));
    }

    #[test]
    fn native_views_follow_the_definition(case in cases()) {
        case.assert_weights(native_weights);
    }
}

#[test]
fn each_format_is_widened_no_further_than_it_must_be() {
    let table = [
        (PLAIN, false, Some(Code::Int4)),
        (Case { code: Code::Int8, zero: Zero::Packed, ..PLAIN }, false, Some(Code::Int8)),
        (Case { code: Code::Int2, ..PLAIN }, true, Some(Code::Int4)),
        (Case { code: Code::Int2, zero: Zero::Float(-3.0), ..PLAIN }, true, Some(Code::Int4)),
        (Case { zero: Zero::Float(0.0), ..PLAIN }, true, Some(Code::Int4)),
        (Case { zero: Zero::Float(16.0), ..PLAIN }, true, None),
        (Case { zero: Zero::Float(0.25), ..PLAIN }, true, None),
        (Case { zero: Zero::Float(f32::NAN), ..PLAIN }, true, None),
        (Case { shuffled: true, ..PLAIN }, true, None),
        (MXFP4, true, Some(Code::Int8)),
        (NVFP4, true, Some(Code::Int8)),
    ];
    for (case, has_native, bits) in table {
        let found = case.with_projection(|projection| match projection.format() {
            Format::Int(int) => (projection.native().is_some(), Some(int.code)),
            Format::Float(_) => (projection.native().is_some(), None),
        });
        assert_eq!(found, (has_native, bits), "{case:?}");
    }
}

#[test]
fn every_8_bit_scale_decodes() {
    let decode = |kind: ScaleType, byte| {
        let mut scale = [0.0];
        kind.decode(&[byte], &mut scale);
        Some(f64::from(scale[0])).filter(|scale| !scale.is_nan())
    };
    for byte in 0..=u8::MAX {
        assert_eq!(decode(ScaleType::E8m0, byte), (byte < 255).then(|| 2f64.powi(i32::from(byte) - 127)));
        let (sign, exponent, eighths) =
            (if byte < 128 { 1.0 } else { -1.0 }, byte >> 3 & 15, f64::from(byte & 7) / 8.0);
        let size = if exponent == 0 { eighths / 64.0 } else { (1.0 + eighths) * 2f64.powi(i32::from(exponent) - 7) };
        assert_eq!(decode(ScaleType::E4m3, byte), (size <= 448.0).then_some(sign * size));
    }
}
