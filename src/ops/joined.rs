//! The dense layers that only a whole decoder has: a gate joined to its up, and unquantized weights.

use super::backend::{Backend, Target};
use super::checked::{Checked, analyse};
use super::{Node, Options, Prepared};
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::gpu::{self, Device};
use crate::problem::{self, Activation, Function, Gate};
use crate::quant::{Matrix, Projection, Values};

const NO_LIMIT: f32 = f32::INFINITY;
const SWIGLU: Activation = Activation {
    function: Function::Silu { alpha: 1.0 },
    gate: Some(Gate { gate_limit: NO_LIMIT, activated_limit: NO_LIMIT, up_limit: NO_LIMIT, beta: 0.0 }),
};

fn pair<'a>(gate: &'a Node, up: &'a Node, options: &Options) -> Option<(problem::Dense, Projection<'a>)> {
    let [gate, up] = [gate, up].map(|node| match analyse(node, options) {
        Ok(Some(Checked::Dense(problem, weights @ Projection::Whole(matrix)))) if weights.native().is_none() => {
            Some(((problem, weights.format()), matrix))
        }
        _ => None,
    });
    let ((form, gate), (up_form, up)) = gate.zip(up)?;
    // A gated GEMM writes rows whose stride is a multiple of 8.
    (form == up_form && form.0.n.is_multiple_of(8)).then_some((form.0, Projection::Pair(gate, up)))
}

/// Whether [`gated`] takes these two nodes.
pub fn can_gate(gate: &Node, up: &Node, options: &Options) -> bool {
    pair(gate, up, options).is_some()
}

/// `silu(gate(x)) * up(x)`.
pub fn gated(gate: &Node, up: &Node, options: &Options, device: &'static Device) -> Result<Prepared> {
    let (problem, weights) = pair(gate, up, options).expect("the caller has asked");
    let dense = gpu::Dense::activated(device, problem, &weights, SWIGLU, &options.variants)?;
    Ok(Prepared::around(&Checked::Dense(problem, weights), Backend::GpuDense(device, dense)))
}

/// `x * weights + bias`, where the weights are `[depth, channels]`.
pub fn unquantized(
    weights: Floats,
    channels: usize,
    bias: Option<Floats>,
    options: &Options,
    device: &'static Device,
) -> Result<Prepared> {
    let (float, size, mut transposed) = (weights.kind, weights.kind.bytes(), Vec::new());
    let depth = weights.bytes.len() / size / channels;
    transposed.try_reserve_exact(weights.bytes.len()).map_err(|_| {
        Error::OutOfMemory(format!("out of memory for a copy of {} bytes of weights", weights.bytes.len()))
    })?;
    for channel in 0..channels {
        weights
            .bytes
            .chunks(channels * size)
            .for_each(|row| transposed.extend_from_slice(&row[channel * size..][..size]));
    }
    let values = Values::Float(Floats { kind: float, bytes: &transposed });
    let problem = problem::Dense { float, n: channels, k: depth, int8_activations: false };
    let checked = Checked::Dense(problem, Projection::Whole(Matrix { experts: 1, channels, depth, values, bias }));
    Prepared::new(&checked, Target::Gpu(device), &options.variants)
}
