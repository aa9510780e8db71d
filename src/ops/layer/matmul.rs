//! `MatMul` by a constant matrix.

use super::{BIAS, Layer};
use crate::backend::LayerSpec;
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::ops::schema::Checked;
use crate::ops::{Node, Setup, at_most};
use crate::problem::{self, MAX_WIDTH};
use crate::quant::{Matrix, Projection, Values, zeroed};

pub(super) fn check(node: &Node, setup: Setup) -> Checked {
    setup.expect_precision(node.float(&[0, 1])?)?;
    let [channels, depth] = sizes(node)?;
    at_most("a size of input B", channels.max(depth), MAX_WIDTH)?;
    Ok(Box::new(Layer::new(node.op)))
}

/// The channels and the depth.
pub(super) fn sizes(node: &Node) -> Result<[usize; 2]> {
    match node.input(1)?.dims().as_deref() {
        Some(&[depth @ (1..), channels @ (1..)]) => Ok([channels, depth]),
        _ => Err(Error::Unsupported("input B is not a constant matrix".into())),
    }
}

/// The weights as `[channel][depth]`.
pub(super) fn transpose(node: &Node) -> Result<Vec<u8>> {
    let [channels, depth] = sizes(node)?;
    let weights = node.input(1)?.floats()?;
    let size = weights.kind.bytes();
    let mut transposed = zeroed(weights.bytes.len())?;
    for (channel, column) in transposed.chunks_mut(depth * size).enumerate() {
        for (to, row) in column.chunks_mut(size).zip(weights.bytes.chunks(channels * size)) {
            to.copy_from_slice(&row[channel * size..][..size]);
        }
    }
    Ok(transposed)
}

pub(super) fn spec<'a>(node: &'a Node, transposed: &'a [u8]) -> Result<LayerSpec<'a>> {
    let [channels, depth] = sizes(node)?;
    let float = node.float(&[1])?;
    let values = Values::Float(Floats { kind: float, bytes: transposed });
    let bias = node.inputs.get(BIAS).and_then(|bias| Some(Floats { kind: float, bytes: bias.as_ref()?.bytes? }));
    let problem = problem::Dense { float, n: channels, k: depth, int8_activations: false };
    Ok(LayerSpec::Dense(problem, Projection::Whole(Matrix { experts: 1, channels, depth, values, bias })))
}
