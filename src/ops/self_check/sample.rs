//! The self-check's problems, with data that is the same in every process.

use std::fmt;

use crate::float::{Float, Floats};
use crate::ops::checked::Checked;
use crate::plan::xpu_variants::Form;
use crate::problem::{self, Activation, Function, Gate, Routing};
use crate::quant::{Bits, IntValues, Matrix, Order, Projection, Values, Zeros};

const EXPERTS: usize = 3;
const TOP_K: usize = 2;

pub struct Sample {
    pub float: Float,
    pub rows: usize,
    pub form: Form,
    x: Vec<u8>,
    layer: Layer,
}

enum Layer {
    Dense(Weights),
    Moe { logits: Vec<u8>, fc1: Box<Weights>, fc2: Box<Weights> },
}

impl Sample {
    /// Between them they fill the largest tile and overrun it both ways, give every sub-group that shares the depth a
    /// step, route in one launch and in two, store by blocks and by elements, and have every type that `form` serves.
    pub fn all(form: Form) -> [Self; 3] {
        let floats = match form {
            Form::F16 => [Float::F16, Float::F16, Float::F32],
            Form::Bf16 => [Float::Bf16; 3],
            _ => [Float::F16, Float::Bf16, Float::F32],
        };
        let [mut many, mut few, mut deep] = floats.map(|float| Random { float, state: 0 });
        [many.moe(form, 260, [96, 144]), few.moe(form, 3, [288, 40]), deep.dense(form, 19, [77, 2080])]
    }

    pub fn checked(&self, may_round: bool) -> Checked<'_> {
        let (float, int8_activations) = (self.float, may_round && matches!(self.form, Form::W4a8 { .. }));
        match &self.layer {
            Layer::Dense(weights) => {
                let problem = problem::Dense { float, n: weights.channels, k: weights.depth, int8_activations };
                Checked::Dense(problem, weights.view())
            }
            Layer::Moe { fc1, fc2, .. } => {
                let gate = Gate { gate_limit: 7.0, activated_limit: f32::INFINITY, up_limit: 7.0, beta: 1.0 };
                let problem = problem::Moe {
                    float,
                    experts: EXPERTS,
                    hidden: fc2.channels,
                    inter: fc2.depth,
                    top_k: TOP_K,
                    routing: Routing::Softmax { normalize: true },
                    activation: Activation { function: Function::Silu { alpha: 1.702 }, gate: Some(gate) },
                    int8_activations,
                };
                Checked::Moe(problem, fc1.view(), fc2.view())
            }
        }
    }

    pub fn inputs(&self) -> Vec<&[u8]> {
        match &self.layer {
            Layer::Dense(_) => vec![&self.x],
            Layer::Moe { logits, .. } => vec![&self.x, logits],
        }
    }

    pub fn output_width(&self) -> usize {
        match &self.layer {
            Layer::Dense(weights) => weights.channels,
            Layer::Moe { fc2, .. } => fc2.channels,
        }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = if matches!(self.layer, Layer::Dense(_)) { "a dense layer" } else { "a mixture" };
        write!(f, "{layer} with {} rows of {:?}", self.rows, self.float)
    }
}

struct Weights {
    experts: usize,
    channels: usize,
    depth: usize,
    float: Float,
    /// Bits and block.
    quantization: Option<(Bits, usize)>,
    values: Vec<u8>,
    scales: Vec<u8>,
    zeros: Option<Vec<u8>>,
    bias: Vec<u8>,
}

impl Weights {
    fn view(&self) -> Projection<'_> {
        let &Self { experts, channels, depth, .. } = self;
        let floats = |bytes| Floats { kind: self.float, bytes };
        let values = self.quantization.map_or(Values::Float(floats(&self.values)), |(bits, block)| {
            Values::Int(IntValues {
                bits,
                order: Order::Raw,
                block: Some(block),
                row_bytes: depth * bits.count() / 8,
                codes: &self.values,
                scales: floats(&self.scales),
                zeros: self.zeros.as_deref().map(Zeros::PerBlock),
            })
        });
        Projection::Whole(Matrix { experts, channels, depth, values, bias: Some(floats(&self.bias)) })
    }
}

struct Random {
    float: Float,
    state: u64,
}

impl Random {
    /// Every token picks expert 0, and one of the others.
    fn moe(&mut self, form: Form, rows: usize, [hidden, inter]: [usize; 2]) -> Sample {
        let logits = self.floats(rows * EXPERTS, |index, value| if index % EXPERTS == 0 { 1.5 } else { value });
        let fc1 = self.weights(form, EXPERTS, 2 * inter, hidden).into();
        let fc2 = self.weights(form, EXPERTS, hidden, inter).into();
        self.sample(form, rows, hidden, Layer::Moe { logits, fc1, fc2 })
    }

    fn dense(&mut self, form: Form, rows: usize, [n, k]: [usize; 2]) -> Sample {
        let weights = self.weights(form, 1, n, k);
        self.sample(form, rows, k, Layer::Dense(weights))
    }

    fn sample(&mut self, form: Form, rows: usize, width: usize, layer: Layer) -> Sample {
        Sample { float: self.float, rows, form, x: self.floats(rows * width, |_, value| value), layer }
    }

    /// Their outputs are near unit size.
    fn weights(&mut self, form: Form, experts: usize, channels: usize, depth: usize) -> Weights {
        let (quantization, has_zeros) = match form {
            Form::F16 | Form::Bf16 => (None, false),
            Form::Int4 => (Some((Bits::Four, 16)), true),
            Form::Int8 => (Some((Bits::Eight, 32)), false),
            Form::W4a8 { group, zeros } => (Some((Bits::Four, group)), zeros),
        };
        let (rows, size) = (experts * channels, 2.0 / (depth as f32).sqrt());
        let (values, scales, zeros) = match quantization {
            None => (self.floats(rows * depth, |_, value| value * size), Vec::new(), None),
            Some((bits, block)) => {
                let (groups, size) = (depth.div_ceil(block), size / f32::from(bits.midpoint()));
                let scales = self.floats(rows * groups, |_, value| (1.0 + value / 2.0) * size);
                let zeros = has_zeros.then(|| self.bytes(rows * (groups * bits.count()).div_ceil(8)));
                (self.bytes(rows * depth * bits.count() / 8), scales, zeros)
            }
        };
        let bias = self.floats(rows, |_, value| value / 2.0);
        Weights { experts, channels, depth, float: self.float, quantization, values, scales, zeros, bias }
    }

    /// The top of a linear congruential generator.
    fn next(&mut self) -> u16 {
        self.state = self.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        (self.state >> 48) as u16
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.next() as u8).collect()
    }

    /// `shape` gets each index, with a number from -1 to 1.
    fn floats(&mut self, count: usize, shape: impl Fn(usize, f32) -> f32) -> Vec<u8> {
        let float = self.float;
        float.encode((0..count).map(|index| shape(index, f32::from(self.next()) / 32768.0 - 1.0)))
    }
}
