//! The dense layers of a whole decoder, which may be scaled, unquantized, or a gate joined to its up.

use super::backend::Backend;
use super::checked::{Checked, analyse};
use super::{Node, Options, Prepared};
use crate::error::Result;
use crate::float::Floats;
use crate::gpu::{self, Device, Finish};
use crate::problem::{self, Activation, Function, Gate};
use crate::quant::{Matrix, Projection, Values, WeightReader, zeroed};

const NO_LIMIT: f32 = f32::INFINITY;
const SWIGLU: Activation = Activation {
    function: Function::Silu { alpha: 1.0 },
    gate: Some(Gate { gate_limit: NO_LIMIT, activated_limit: NO_LIMIT, up_limit: NO_LIMIT, beta: 0.0 }),
};

pub struct Dense<'a> {
    problem: problem::Dense,
    weights: Projection<'a>,
    finish: Finish,
}

impl<'a> Dense<'a> {
    /// A `MatMulNBits` that has the bytes of all its weights.
    pub fn of_node(node: &'a Node, options: &Options) -> Result<Self> {
        let Some(Checked::Dense(problem, weights)) = analyse(node, options)? else {
            unreachable!("the caller knows the operator, and weights that have bytes have shapes")
        };
        Ok(Self { problem, weights, finish: Finish::NONE })
    }

    /// `silu(gate(x)) * up(x)`, if the two can share a GEMM.
    pub fn gated(gate: &'a Node, up: &'a Node, options: &Options) -> Option<Self> {
        let [gate, up] = [gate, up].map(|node| match analyse(node, options) {
            Ok(Some(Checked::Dense(problem, weights @ Projection::Whole(matrix)))) if weights.native().is_none() => {
                Some(((problem, weights.format()), matrix))
            }
            _ => None,
        });
        let ((form @ (problem, _), gate), (up_form, up)) = gate.zip(up)?;
        let (weights, finish) = (Projection::Pair(gate, up), Finish { activation: SWIGLU, ..Finish::NONE });
        // A gated GEMM writes rows whose stride is a multiple of 8.
        (form == up_form && problem.n.is_multiple_of(8)).then_some(Self { problem, weights, finish })
    }

    /// `x * weights + bias`, where the weights are `[depth, channels]`. They are transposed into `room`.
    pub fn unquantized(
        weights: Floats,
        channels: usize,
        bias: Option<Floats<'a>>,
        room: &'a mut Vec<u8>,
    ) -> Result<Self> {
        let (float, size) = (weights.kind, weights.kind.bytes());
        let depth = weights.bytes.len() / size / channels;
        *room = zeroed(weights.bytes.len())?;
        for (channel, column) in room.chunks_mut(depth * size).enumerate() {
            for (to, row) in column.chunks_mut(size).zip(weights.bytes.chunks(channels * size)) {
                to.copy_from_slice(&row[channel * size..][..size]);
            }
        }
        let values = Values::Float(Floats { kind: float, bytes: room });
        Ok(Self {
            problem: problem::Dense { float, n: channels, k: depth, int8_activations: false },
            weights: Projection::Whole(Matrix { experts: 1, channels, depth, values, bias }),
            finish: Finish::NONE,
        })
    }

    /// With weights and biases multiplied by `factor`.
    pub fn scaled(self, factor: f32) -> Self {
        Self { finish: Finish { factor, ..self.finish }, ..self }
    }

    pub fn prepare(&self, options: &Options, device: &'static Device) -> Result<Prepared> {
        let dense = gpu::Dense::finished(device, self.problem, &self.weights, self.finish, &options.variants)?;
        Ok(Prepared::around(&Checked::Dense(self.problem, self.weights), Backend::GpuDense(device, dense)))
    }

    /// The weights as f32 `[channel][depth]`, and then the biases.
    pub fn table(&self) -> Result<Vec<[u8; 4]>> {
        let (channels, depth) = (self.weights.channels(), self.weights.depth());
        let (mut table, mut reader) = (zeroed(channels * (depth + 1))?, WeightReader::new(&self.weights)?);
        let (rows, biases) = table.split_at_mut(channels * depth);
        let encode = |value: f32| (value * self.finish.factor).to_le_bytes();
        for (channel, (row, bias)) in rows.chunks_mut(depth).zip(biases).enumerate() {
            row.iter_mut().zip(reader.read(0, channel)).for_each(|(to, &weight)| *to = encode(weight));
            *bias = encode(self.weights.channel(0, channel).bias());
        }
        Ok(table)
    }
}
