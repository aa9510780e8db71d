//! `LinearAttentionGate` and `GatedRMSNorm`.

use super::{by_token, expect_f32, wrong_rank};
use crate::backend::{Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::ops::planner::Planner;
use crate::ops::schema::{Checked, Schema};
use crate::ops::shape::{expect_dims, int32};
use crate::ops::{Node, Operator, Setup, product};

pub const LINEAR_ATTENTION_GATE: Schema = Schema::microsoft(&["a", "dt_bias", "decay_scale", "b"], check_gate);
pub const GATED_NORM: Schema =
    Schema { attributes: &[&["activation", "epsilon"]], ..Schema::microsoft(&["X", "scale", "gate"], check_norm) };

struct DecayGate;

fn check_gate(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0, 1])?;
    node.float(&[0, 3])?;
    expect_f32(node, &[1, 2])?;
    if node.outputs.get(1) == Some(&true) {
        node.input(3)?;
    }
    Ok(Box::new(DecayGate))
}

impl Operator for DecayGate {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(0)?;
        let Some((&heads, lead)) = input.dims.split_last() else { return Err(wrong_rank("a", "3", &input.dims)) };
        expect_dims("dt_bias", &planner.tensor(1)?.dims, &[heads])?;
        expect_dims("decay_scale", &planner.tensor(2)?.dims, &[heads])?;
        planner.optional(3).map_or(Ok(()), |rate| expect_dims("b", &rate.dims, &input.dims))?;
        let gate = abi::DecayGate {
            decay_input: input.address,
            rate_input: planner.address(3),
            biases: planner.address(1),
            scales: planner.address(2),
            decay: planner.output(0, input.float(), &input.dims)?,
            rate: planner.output(1, input.float(), &input.dims)?,
            rows: product("the input", lead)? as i64,
            heads: int32("the number of heads", heads)?,
            type_: type_code(input.float()),
        };
        if input.bytes > 0 {
            planner.launch(gate);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
pub struct GatedNorm {
    sigmoid: bool,
    epsilon: f32,
}

fn check_norm(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0])?;
    node.float(&[0, 1, 2])?;
    let sigmoid = node.attributes.text_among("activation", "silu", &["silu", "swish", "sigmoid"])? == "sigmoid";
    Ok(Box::new(GatedNorm { sigmoid, epsilon: node.attributes.float("epsilon", 1e-5)? }))
}

impl GatedNorm {
    /// The launch that makes the first output from `input`, which has as many elements as the gate, in rows of
    /// `row_width`. Without a gain, a group is `usual_width` wide.
    pub(super) fn describe(
        self,
        planner: &mut Planner,
        input: Pointer,
        [gain, gate]: [usize; 2],
        [row_width, usual_width]: [usize; 2],
    ) -> Result<abi::GatedNorm> {
        let (like, gain_dims) = (planner.tensor(gate)?, planner.optional(gain).map(|gain| gain.dims));
        let width = match gain_dims.as_deref() {
            None => usual_width,
            Some(&[width @ (1..)])
                if like.dims.last().is_some_and(|last| last % width == 0) && row_width % width == 0 =>
            {
                width
            }
            Some(dims) => {
                let whole = &like.dims;
                return Err(Error::Invalid(format!(
                    "input scale: its shape {dims:?} does not divide rows of {whole:?}"
                )));
            }
        };
        Ok(abi::GatedNorm {
            input,
            gate: by_token(planner, gate, row_width)?,
            gain: planner.address(gain),
            output: planner.output(0, like.float(), &like.dims)?,
            rows: (product("the gate", &like.dims)? / row_width.max(1)) as i64,
            groups: int32("the number of groups", row_width / width)?,
            width: int32("the width", width)?,
            type_: type_code(like.float()),
            sigmoid: self.sigmoid.into(),
            epsilon: self.epsilon,
        })
    }
}

impl Operator for GatedNorm {
    fn reads_rows(&self, place: usize) -> bool {
        place == 2
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(0)?;
        expect_dims("gate", &planner.tensor(2)?.dims, &input.dims)?;
        planner.tensor(1)?;
        let norm = self.describe(planner, input.address, [1, 2], [input.dims.last().copied().unwrap_or(1); 2])?;
        if input.bytes > 0 {
            planner.launch(norm);
        }
        Ok(())
    }
}
