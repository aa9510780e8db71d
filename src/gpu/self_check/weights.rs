//! A sample's weights and floats, which are the same in every process.

use crate::float::{Float, Floats};
use crate::quant::native::{Code, NativeValues, NativeZeros, Packing, ScaleType};
use crate::quant::{IntValues, Matrix, Order, Projection, Values, Zeros};

#[derive(Debug, Clone, Copy)]
pub enum Storage {
    Floats,
    Int { code: Code, block: usize, has_zeros: bool },
    Fp4 { scale_type: ScaleType, block: usize },
}

pub struct Weights {
    experts: usize,
    pub channels: usize,
    pub depth: usize,
    float: Float,
    storage: Storage,
    values: Vec<u8>,
    scales: Vec<u8>,
    /// The zero points of integers, or the global scales of FP4.
    extras: Vec<u8>,
    bias: Vec<u8>,
}

impl Weights {
    /// Their outputs are near unit size.
    pub fn new(random: &mut Random, storage: Storage, [experts, channels, depth]: [usize; 3]) -> Self {
        let (rows, size) = (experts * channels, 2.0 / (depth as f32).sqrt());
        let (values, scales, extras) = match storage {
            Storage::Floats => (random.floats(rows * depth, |_, value| value * size), Vec::new(), Vec::new()),
            Storage::Int { code, block, has_zeros } => {
                let (groups, size) = (depth.div_ceil(block), size / f32::from(code.midpoint()));
                let scales = random.floats(rows * groups, |_, value| (1.0 + value / 2.0) * size);
                let zeros = random.bytes(if has_zeros { rows * (groups * code.bits()).div_ceil(8) } else { 0 });
                (random.bytes(rows * depth * code.bits() / 8), scales, zeros)
            }
            Storage::Fp4 { scale_type, block } => {
                // Scales from 1/4 to under 4.
                let (first, count) = if scale_type == ScaleType::E8m0 { (125, 4) } else { (40, 32) };
                let scales = random.bytes(rows * depth / block).into_iter().map(|byte| first + byte % count).collect();
                let global_scales = random.floats(experts, |_, value| (1.0 + value / 2.0) * size / 8.0);
                (random.bytes(rows * depth / 2), scales, global_scales)
            }
        };
        let bias = random.floats(rows, |_, value| value / 2.0);
        Self { experts, channels, depth, float: random.float, storage, values, scales, extras, bias }
    }

    pub fn view(&self) -> Projection<'_> {
        let &Self { experts, channels, depth, .. } = self;
        let floats = |bytes| Floats { kind: self.float, bytes };
        let values = match self.storage {
            Storage::Floats => Values::Float(floats(&self.values)),
            Storage::Int { code, block, has_zeros } => Values::Int(IntValues {
                code,
                order: Order::Raw,
                block: Some(block),
                row_bytes: depth * code.bits() / 8,
                codes: &self.values,
                scales: floats(&self.scales),
                zeros: has_zeros.then_some(Zeros::PerBlock(&self.extras)),
            }),
            Storage::Fp4 { scale_type, block } => Values::quantized(NativeValues {
                code: Code::E2m1,
                packing: Packing::AlongDepth { order: Order::Raw, row_bytes: depth / 2 },
                block: Some(block),
                codes: &self.values,
                scale_type,
                scales: &self.scales,
                global_scales: Some(floats(&self.extras)),
                zeros: NativeZeros::None,
                groups: None,
            }),
        };
        Projection::Whole(Matrix { experts, channels, depth, values, bias: Some(floats(&self.bias)) })
    }
}

pub struct Random {
    float: Float,
    state: u64,
}

impl Random {
    pub fn new(float: Float) -> Self {
        Self { float, state: 0 }
    }

    /// The top of a linear congruential generator.
    fn next(&mut self) -> u16 {
        self.state = self.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        (self.state >> 48) as u16
    }

    /// From -1 to 1.
    pub fn number(&mut self) -> f32 {
        f32::from(self.next()) / 32768.0 - 1.0
    }

    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.next() as u8).collect()
    }

    /// `shape` gets each index, with a [`Self::number`].
    pub fn floats(&mut self, count: usize, shape: impl Fn(usize, f32) -> f32) -> Vec<u8> {
        let float = self.float;
        float.encode((0..count).map(|index| shape(index, self.number())))
    }
}
