//! `GatedDeltaNet` and `LinearAttention`, which spell one recurrence in two ways, and their packed forms: what a node
//! asks for, and whether we run it.

use std::ops::Range;

use super::packing::Packing;
use super::{Convolution, GatedNorm, expect_f32};
use crate::backend::abi;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::schema::{Checked, Schema};
use crate::ops::{Node, Op, Output, Setup, Shape, at_most};

#[rustfmt::skip]
const PACKED_INPUTS: &[&str] = &[
    "cumulative", "states", "query", "key", "value", "cu_seqlens", "decay", "beta", "initial_state", "a_log", "dt_bias",
    "capture_count", "state_update_active",
];
const INPUTS: &[&str] = PACKED_INPUTS.split_at(2).1;
const PACKED_ATTENTION_INPUTS: &[&str] =
    &["cumulative", "states", "query", "key", "value", "past_state", "decay", "beta"];
const ATTRIBUTES: &[&str] = &["update_rule", "scale", "chunk_size"];
const NET_ATTRIBUTES: &[&str] =
    &["qk_l2_norm", "state_update_capacity", "gate_activation", "gate_lower_bound", "beta_activation"];
const ATTENTION_ATTRIBUTES: &[&str] = &["q_num_heads", "kv_num_heads", "state_window"];

pub const GATED_DELTA_NET: Schema =
    Schema { attributes: &[ATTRIBUTES, NET_ATTRIBUTES], ..Schema::microsoft(INPUTS, check) };
pub const LINEAR_ATTENTION: Schema = Schema {
    attributes: &[ATTRIBUTES, ATTENTION_ATTRIBUTES],
    ..Schema::microsoft(PACKED_ATTENTION_INPUTS.split_at(2).1, check)
};
pub const PACKED_DELTA_NET: Schema = Schema {
    attributes: &[ATTRIBUTES, NET_ATTRIBUTES, &["packed_decode"]],
    ..Schema::own(PACKED_INPUTS, &[Output::Shaped(2, packed_output), Output::Like(8)], check)
};
pub const PACKED_LINEAR_ATTENTION: Schema = Schema {
    attributes: &[ATTRIBUTES, ATTENTION_ATTRIBUTES, &["packed_decode"]],
    ..Schema::own(PACKED_ATTENTION_INPUTS, &[Output::Shaped(2, packed_output), Output::Like(5)], check)
};

pub const DECAY: usize = 4;
pub const RATE: usize = 5;
pub const SCALES: usize = 7;
pub const BIASES: usize = 8;
/// The inputs that fusions add.
pub const CONVOLUTION_PAST: usize = 11;
pub const GAIN: usize = 12;
pub const GATE: usize = 13;
pub const SKIPS: usize = 14;
/// And the output.
pub const CONVOLUTION_PRESENT: usize = 3;
/// What ONNX Runtime's kernel has under the root of `qk_l2_norm`. The schema does not say.
const L2_EPSILON: f32 = 1e-12;

/// Where the query, the key and the value are.
#[derive(PartialEq)]
pub enum Source {
    Separate,
    /// In the first input, in that order.
    Packed,
    /// In these columns of the first input.
    Parts([Range<usize>; 3]),
}

/// The fields that `nibble_recurrent.h` also has mean the same there.
pub struct Recurrence {
    pub source: Source,
    pub packing: Option<Packing>,
    /// `LinearAttention`'s query heads and value heads. `GatedDeltaNet` has an axis for them, and a value-major state.
    pub(super) stated_heads: Option<[usize; 2]>,
    pub(super) state_type: Float,
    pub key_size: usize,
    pub corrects: bool,
    pub decay_form: i32,
    pub rate_form: i32,
    pub epsilon: f32,
    pub key_scale: f32,
    pub scale: f32,
    /// Whether the region's launches make only those inputs that go by token.
    pub past_is_given: bool,
    /// It runs on the first input. Its node is the task's second.
    pub convolution: Option<Convolution>,
    pub norm: Option<GatedNorm>,
}

impl Recurrence {
    /// Whether it is a `LinearAttention`.
    pub fn is_key_major(&self) -> bool {
        self.stated_heads.is_some()
    }

    /// The place of the past state among the inputs.
    pub fn past(&self) -> usize {
        if self.is_key_major() { 3 } else { 6 }
    }
}

/// The value's shape. Without a value, the state has the last two axes.
fn packed_output(node: &Node) -> Option<Shape> {
    if node.at(4).is_some() {
        // The query's heads must not stand in for the value's.
        let has_heads = node.op == Op::NibblePackedLinearAttention || stated_size(node, 4, 2).is_some();
        return node.shape_of(4).filter(|_| has_heads).cloned();
    }
    let lead = node.shape_of(2)?.0.split_last()?.1.iter().copied();
    Some(Shape(lead.chain([Some(stated_size(node, 8, 3)?), stated_size(node, 8, 2)]).collect()))
}

fn check(node: &Node, setup: Setup) -> Checked {
    let (plain, check_plain): (_, fn(&Node, Setup) -> _) = match node.op {
        Op::GatedDeltaNet | Op::NibblePackedDeltaNet => (Op::GatedDeltaNet, check_gated_delta_net),
        _ => (Op::LinearAttention, check_linear_attention),
    };
    let is_packed = node.op != plain || node.optional("cu_seqlens").is_some();
    if !is_packed {
        return Ok(Box::new(check_plain(node, setup)?));
    }
    let (packing, plain) = Packing::split(node, plain)?;
    let recurrence = check_plain(&plain, setup)?;
    if node.op.is_own() {
        plain.input(recurrence.past())?;
    }
    Ok(Box::new(Recurrence { packing: Some(packing), ..recurrence }))
}

fn check_gated_delta_net(node: &Node, setup: Setup) -> Result<Recurrence> {
    let (attributes, has) = (&node.attributes, |place: usize| node.at(place).is_some());
    attributes.int_among("state_update_capacity", 0, &[0])?;
    if let Some(place) = [3, 9, 10].into_iter().find(|&place| has(place)) {
        return Err(Error::Unsupported(format!("input {} is not supported", INPUTS[place])));
    }
    let is_softplus = attributes.text_among("gate_activation", "none", &["none", "softplus", "qwen"])? != "none";
    let is_sigmoid = attributes.text_among("beta_activation", "none", &["none", "sigmoid"])? == "sigmoid";
    let rank = |place: usize| Some(node.at(place)?.input.shape.as_ref()?.0.len());
    if rank(DECAY).zip(rank(0)).is_some_and(|(decay, query)| decay + usize::from(has(1)) > query) {
        return Err(decay_per_channel());
    }
    if has(1) != has(2) || !(has(1) || has(6)) {
        return Err(Error::Invalid("expected the inputs key and value, or neither and initial_state".into()));
    }
    if has(6) {
        expect_f32(node, &[6])?;
    }
    let key_size = stated_size(node, 6, 1)
        .or_else(|| [0, 1].into_iter().find_map(|at| stated_size(node, at, 1).filter(|_| has(1))));
    let mut recurrence = check_shared(node, setup, key_size)?;
    if is_softplus && has(DECAY) {
        expect_f32(node, &[SCALES, BIASES])?;
        recurrence.decay_form = abi::DECAY_LOG_SCALED;
    }
    Ok(Recurrence {
        source: if has(1) { Source::Separate } else { Source::Packed },
        rate_form: if is_sigmoid && has(RATE) { abi::RATE_SIGMOID } else { abi::RATE_GIVEN },
        epsilon: if attributes.flag("qk_l2_norm")? { L2_EPSILON } else { 0.0 },
        ..recurrence
    })
}

fn check_linear_attention(node: &Node, setup: Setup) -> Result<Recurrence> {
    let attributes = &node.attributes;
    attributes.int_among("state_window", 0, &[0])?;
    let (query_heads, heads) = (attributes.size("q_num_heads", None)?, attributes.size("kv_num_heads", None)?);
    at_most("q_num_heads", query_heads, heads)?;
    if stated_size(node, DECAY, 1).is_some_and(|width| width > heads) {
        return Err(decay_per_channel());
    }
    let key_size = stated_size(node, 3, 2).or_else(|| Some(stated_size(node, 0, 1)? / query_heads));
    let state_type = node.float(&[if node.at(3).is_some() { 3 } else { 0 }])?;
    let stated_heads = Some([query_heads, heads]);
    Ok(Recurrence { stated_heads, state_type, ..check_shared(node, setup, key_size)? })
}

fn check_shared(node: &Node, setup: Setup, key_size: Option<usize>) -> Result<Recurrence> {
    node.expect_outputs(&[0, 1])?;
    setup.expect_precision(node.float(&[0, 1, 2])?)?;
    let rule =
        node.attributes.text_among("update_rule", "gated_delta", &["linear", "gated", "delta", "gated_delta"])?;
    let corrects = rule.ends_with("delta");
    for (place, is_used) in [(DECAY, rule.starts_with("gated")), (RATE, corrects)] {
        if is_used {
            node.float(&[place, DECAY])?;
        } else if node.at(place).is_some() {
            return Err(Error::Unsupported(format!("update_rule {rule} has no use for input {}", INPUTS[place])));
        }
    }
    // It decides whether we have a kernel.
    let key_size = key_size.filter(|&size| size > 0);
    let key_size =
        key_size.ok_or_else(|| Error::Unsupported("neither the query nor the state states the key size".into()))?;
    at_most("the key size", key_size, abi::MAX_KEY_SIZE as usize)?;
    let scale = node.attributes.float("scale", 0.0)?;
    Ok(Recurrence {
        source: Source::Separate,
        packing: None,
        stated_heads: None,
        state_type: Float::F32,
        key_size,
        corrects,
        decay_form: abi::DECAY_GIVEN,
        rate_form: abi::RATE_GIVEN,
        epsilon: 0.0,
        key_scale: 1.0,
        scale: if scale == 0.0 { (key_size as f32).sqrt().recip() } else { scale },
        past_is_given: false,
        convolution: None,
        norm: None,
    })
}

/// What the graph states of an input's axis, counted from its end and from 1.
fn stated_size(node: &Node, place: usize, from_end: usize) -> Option<usize> {
    *node.at(place)?.input.shape.as_ref()?.0.iter().nth_back(from_end - 1)?
}

fn decay_per_channel() -> Error {
    Error::Unsupported("a decay for each key channel is not supported".into())
}
