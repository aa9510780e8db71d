//! `CausalConvWithState` over one axis, and its packed forms.

use super::packing::{self, CUMULATIVE, Packing};
use super::{by_token, wrong_rank};
use crate::backend::{Buffer, Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::ops::planner::{Id, Planner};
use crate::ops::schema::{Checked, Schema};
use crate::ops::shape::{expect_dims, int32};
use crate::ops::{Dims, Loader, Node, Op, Operator, Output, Setup, at_most, product};
use crate::quant::zeroed;

#[rustfmt::skip]
const ATTRIBUTES: &[&str] = &[
    "activation", "channels_last", "dilation", "ndim", "state_channels_last", "state_length", "state_window",
    "input_channel_offset", "input_channels", "state_update_capacity",
];

pub const CONVOLUTION: Schema = Schema {
    activations: Some(&[0, PAST]),
    attributes: &[ATTRIBUTES],
    ..Schema::microsoft(&["input", "weight", "bias", "past_state"], |node, _| Ok(Box::new(check(node)?)))
};
pub const VARLEN_CONVOLUTION: Schema = Schema {
    activations: Some(&[0, 2, 4]),
    attributes: &[&["activation", "dilation", "state_update_capacity", "group_size", "delta_offset"]],
    ..Schema::microsoft(&["input", "weight", "cumulative_sequence_length", "bias", "initial_state"], check_packed)
};
pub const PACKED_CONVOLUTION: Schema = Schema {
    activations: Some(&[0, 1, 2, 2 + PAST]),
    attributes: &[ATTRIBUTES, &["packed_decode"]],
    ..Schema::own(
        &["cumulative", "states", "input", "weight", "bias", "past_state"],
        &[Output::Shaped(2, |node| node.shape_of(2).cloned()), Output::Like(2 + PAST)],
        check_packed,
    )
};

pub const PAST: usize = 3;
/// What fusions add: tensors of the input's shape that multiply the input and the output.
pub const FACTOR: usize = 4;
pub const GATE: usize = 5;
const MAX_TAPS: usize = abi::MAX_TAPS as usize;

pub struct Convolution {
    pub channels: usize,
    pub channels_last: bool,
    pub packing: Option<Packing>,
    state_channels_last: bool,
    taps: usize,
    silu: bool,
    table: Option<Box<dyn Buffer>>,
}

fn check(node: &Node) -> Result<Convolution> {
    let attributes = &node.attributes;
    node.expect_outputs(&[0, 1])?;
    node.float(&[0, 1, 2, PAST])?;
    for (name, usual) in [("ndim", 1), ("dilation", 1), ("state_channels_last", -1)] {
        attributes.int_among(name, usual, &[usual])?;
    }
    for name in ["state_length", "state_window", "state_update_capacity", "input_channel_offset", "input_channels"] {
        attributes.int_among(name, 0, &[0])?;
    }
    let weight = node.input(1)?;
    let dims = weight.dims().unwrap_or_default();
    let [channels @ (1..), 1, taps @ (1..)] = dims[..] else {
        return Err(weight.mismatch("shape [channels, 1, taps]", format_args!("{dims:?}")));
    };
    node.at(2).map(|bias| bias.expect_shape(&[&[channels]])).transpose()?;
    at_most("the number of taps", taps, MAX_TAPS)?;
    at_most("the number of channels", channels, 1 << 24)?;
    let channels_last = attributes.flag("channels_last")?;
    let silu = attributes.text_among("activation", "none", &["none", "silu", "swish"])? != "none";
    Ok(Convolution {
        channels,
        channels_last,
        packing: None,
        state_channels_last: channels_last,
        taps,
        silu,
        table: None,
    })
}

fn check_packed(node: &Node, _: Setup) -> Checked {
    let is_varlen = node.op == Op::VarlenCausalConvWithState;
    let (packing, node) = Packing::split(node, Op::CausalConvWithState)?;
    let plain = check(&node)?;
    node.input(PAST)?;
    for (name, usual) in [("group_size", 1), ("delta_offset", 0)] {
        node.attributes.int_among(name, usual, &[usual])?;
    }
    let has_one_axis = is_varlen || node.shape_of(0).is_some_and(|shape| shape.0.len() == 2);
    Ok(Box::new(Convolution { packing: Some(packing), channels_last: plain.channels_last || has_one_axis, ..plain }))
}

impl Convolution {
    /// The launch on the first input, but for its output. The state has these places among inputs and outputs.
    pub(super) fn describe(&self, planner: &mut Planner, past: usize, present: usize) -> Result<abi::Convolution> {
        let input = planner.tensor(0)?;
        let (batch, tokens, channels) = match input.dims[..] {
            [tokens, _] if self.packing.is_some() => (1, tokens, &input.dims[1..]),
            [batch, tokens, ref channels @ ..] if self.channels_last && !channels.is_empty() => {
                (batch, tokens, channels)
            }
            [batch, _, tokens] => (batch, tokens, &input.dims[1..2]),
            _ => return Err(wrong_rank("input", "3", &input.dims)),
        };
        if product("the input", channels)? != self.channels {
            return Err(Error::Invalid(format!("input: expected {} channels, found {channels:?}", self.channels)));
        }
        let (batch, packing) = match self.packing {
            Some(packing) => packing.describe(planner, &[batch, tokens], past)?,
            None => packing::uniform(batch)?,
        };
        let state = Dims::from_vec(match self.state_channels_last {
            true => [&[packing.slots as usize, self.taps - 1], channels].concat(),
            false => vec![packing.slots as usize, self.channels, self.taps - 1],
        });
        planner.optional(past).map_or(Ok(()), |past| expect_dims("past_state", &past.dims, &state))?;
        let present = packing::present(planner, self.packing, [past, present], input.float(), &state)?;
        Ok(abi::Convolution {
            packing,
            input: by_token(planner, 0, self.channels)?,
            table: self.table.as_ref().expect("an operator is loaded before it plans").pointer(),
            past: planner.address(past),
            present: if self.taps > 1 { present } else { Pointer::NULL },
            type_: type_code(input.float()),
            batch: batch as i32,
            tokens: int32("the number of tokens", tokens)?,
            channels: self.channels as i32,
            taps: self.taps as i32,
            channels_last: (self.channels_last || tokens == 1 || input.dims.len() == 2).into(),
            state_channels_last: self.state_channels_last.into(),
            silu: self.silu.into(),
            ..abi::Convolution::default()
        })
    }
}

impl Operator for Convolution {
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        let (weights, channels) = (nodes[0].required("weight")?.floats()?, self.channels);
        let mut table = zeroed::<f32>((MAX_TAPS + 1) * channels)?;
        let (taps, biases) = table[(MAX_TAPS - self.taps) * channels..].split_at_mut(self.taps * channels);
        for (index, weight) in taps.iter_mut().enumerate() {
            *weight = weights.get(index % channels * self.taps + index / channels);
        }
        if let Some(bias) = nodes[0].optional("bias") {
            bias.floats()?.read(0, biases);
        }
        self.table = Some(loader.backend.constant(bytemuck::cast_slice(&table))?);
        Ok(())
    }

    fn arrange(&self, inputs: &mut Vec<Option<Id>>) {
        self.packing.iter().for_each(|packing| packing.arrange(inputs));
    }

    fn may_leave_on_device(&self, place: usize) -> bool {
        place >= CUMULATIVE
    }

    fn reads_rows(&self, place: usize) -> bool {
        self.channels_last && place != PAST
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (input, mut convolution) = (planner.tensor(0)?, self.describe(planner, PAST, 1)?);
        convolution.factor = by_token(planner, FACTOR, self.channels)?;
        convolution.gate = by_token(planner, GATE, self.channels)?;
        convolution.output = planner.output(0, input.float(), &input.dims)?;
        if convolution.batch > 0 {
            planner.launch(convolution);
        }
        Ok(())
    }
}
