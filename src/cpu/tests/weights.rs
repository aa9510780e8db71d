//! Seeded random weights as a file stores them, beside the values that they stand for.

use proptest::prelude::*;
use proptest::test_runner::TestRng;

use crate::float::{Float, Floats};
use crate::quant::{Code, Format, IntFormat, IntValues, Matrix, Order, Values, Zeros};

pub fn any_float() -> impl Strategy<Value = Float> {
    prop::sample::select(&[Float::F32, Float::F16, Float::Bf16])
}

pub fn any_format() -> impl Strategy<Value = Format> {
    let block = prop::sample::select(&[None, Some(16), Some(32), Some(64), Some(128), Some(512)]);
    let int = (prop::sample::select(&[Code::Int4, Code::Int8]), block, any_float(), any::<bool>())
        .prop_map(|(code, block, scale_type, has_zeros)| IntFormat { code, block, scale_type, has_zeros });
    prop_oneof![5 => int.prop_map(Format::Int), 1 => any_float().prop_map(Format::Float)]
}

/// Floats in their stored form.
#[derive(Clone)]
pub struct Array {
    pub kind: Float,
    pub bytes: Vec<u8>,
}

impl Array {
    pub fn new(kind: Float, values: impl IntoIterator<Item = f32>) -> Self {
        Self { kind, bytes: kind.encode(values.into_iter()) }
    }

    /// Uniform within `reach` of `mean`.
    pub fn random(rng: &mut TestRng, kind: Float, count: usize, mean: f32, reach: f32) -> Self {
        Self::new(kind, (0..count).map(|_| mean + rng.random_range(-reach..reach)))
    }

    pub fn view(&self) -> Floats<'_> {
        Floats { kind: self.kind, bytes: &self.bytes }
    }

    pub fn values(&self) -> Vec<f64> {
        (0..self.bytes.len() / self.kind.bytes()).map(|index| self.view().get(index).into()).collect()
    }
}

pub struct Weights {
    pub format: Format,
    /// Experts, channels and depth.
    pub sizes: [usize; 3],
    pub codes: Vec<u8>,
    pub zeros: Vec<u8>,
    /// The scales, or the unquantized weights.
    pub floats: Array,
    pub bias: Option<Array>,
}

impl Weights {
    pub fn random(rng: &mut TestRng, format: Format, sizes: [usize; 3], bias: bool) -> Self {
        let (rows, depth) = (sizes[0] * sizes[1], sizes[2]);
        let reach = 2.0 / (depth as f32).sqrt();
        let (codes, zeros, floats) = match format {
            Format::Float(kind) => (Vec::new(), Vec::new(), Array::random(rng, kind, rows * depth, 0.0, reach)),
            Format::Int(int) => {
                let groups = int.groups(depth);
                let mut packed = |count: usize| {
                    Vec::from_iter((0..rows * (count * int.code.bits()).div_ceil(8)).map(|_| rng.random()))
                };
                let (codes, zeros) = (packed(groups * int.block.unwrap_or(depth)), packed(groups));
                let reach = reach / f32::from(int.code.midpoint());
                (codes, zeros, Array::random(rng, int.scale_type, rows * groups, 0.0, reach))
            }
        };
        Self { format, sizes, codes, zeros, floats, bias: bias.then(|| Array::random(rng, Float::F32, rows, 0.0, 1.0)) }
    }

    pub fn matrix(&self) -> Matrix<'_> {
        let [experts, channels, depth] = self.sizes;
        let values = match self.format {
            Format::Float(_) => Values::Float(self.floats.view()),
            Format::Int(int) => Values::Int(IntValues {
                code: int.code,
                order: Order::Raw,
                block: int.block,
                row_bytes: self.codes.len() / (experts * channels),
                codes: &self.codes,
                scales: self.floats.view(),
                zeros: int.has_zeros.then_some(Zeros::PerBlock(&self.zeros)),
            }),
        };
        Matrix { experts, channels, depth, values, bias: self.bias.as_ref().map(Array::view) }
    }

    /// Element `k` of `row`, which counts channels across experts.
    pub fn weight(&self, row: usize, k: usize) -> f64 {
        let (rows, depth) = (self.sizes[0] * self.sizes[1], self.sizes[2]);
        let Format::Int(int) = self.format else { return self.floats.view().get(row * depth + k).into() };
        let group = k / int.block.unwrap_or(depth);
        let element = |packed: &[u8], index| int.code.unpack(&packed[packed.len() / rows * row..], index);
        let zero = if int.has_zeros { element(&self.zeros, group) } else { int.code.midpoint() };
        let scale = self.floats.view().get(row * int.groups(depth) + group);
        (f64::from(element(&self.codes, k)) - f64::from(zero)) * f64::from(scale)
    }

    /// One expert applied to one row.
    pub fn apply(&self, expert: usize, x: &[f64]) -> Vec<f64> {
        let channel = |row: usize| {
            let bias = self.bias.as_ref().map_or(0.0, |bias| bias.view().get(row));
            x.iter().enumerate().map(|(k, x)| x * self.weight(row, k)).sum::<f64>() + f64::from(bias)
        };
        (expert * self.sizes[1]..(expert + 1) * self.sizes[1]).map(channel).collect()
    }
}
