//! `PagedAttention`, and `NibblePagedAttention`, which adds to it: what a node asks for, and whether we run it.

use super::{Attention, COSINES, KEY, PAST_KEY, PAST_VALUE, QUERY, QUERY_GAIN, VALUE, expect_pairs, head_dim};
use crate::error::{Error, Result};
use crate::ops::planner::Id;
use crate::ops::schema::{Checked, Schema};
use crate::ops::{Element, Node, Output, Setup, Shape};

pub const PAGED: Schema = Schema { attributes: &[ATTRIBUTES], ..Schema::microsoft(&INPUTS, check) };
pub const OWN_PAGED: Schema = Schema {
    attributes: &[ATTRIBUTES, &["smooth_softmax", "heads_first", "packed_decode"]],
    ..Schema::own(
        &INPUTS,
        &[Output::Shaped(QUERY, output_shape), Output::Like(PAST_KEY), Output::Like(PAST_VALUE)],
        check,
    )
};

#[rustfmt::skip]
const INPUTS: [&str; 17] = [
    "query", "key", "value", "key_cache", "value_cache", "cumulative_sequence_length", "past_seqlens", "block_table",
    "cos_cache", "sin_cache", "slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight", "k_scale", "v_scale",
    "attention_metadata",
];

#[rustfmt::skip]
const ATTRIBUTES: &[&str] = &[
    "num_heads", "kv_num_heads", "scale", "softcap", "is_causal", "local_window_size", "do_rotary", "rotary_interleaved",
    "rotary_offset", "qk_norm_epsilon", "k_quant_type", "v_quant_type", "k_cache_dtype", "v_cache_dtype",
    "kv_cache_layout", "v_head_size",
];

/// The task's places for the inputs that `GroupQueryAttention` lacks. The others have that operator's.
pub const CUMULATIVE: usize = 5;
pub const PAST_LENGTHS: usize = 6;
pub const TABLE: usize = COSINES + 2;
pub const SLOTS: usize = 10;

#[derive(Clone, Copy)]
pub struct Paging {
    /// There is one cache, and a value is the start of its key.
    pub is_latent: bool,
    pub heads_first: bool,
    pub packed_decode: bool,
}

/// Moves a task's inputs to their places. The metadata only sizes launches, which ours do not need.
pub fn arrange(inputs: &mut Vec<Option<Id>>) {
    inputs.resize(INPUTS.len() - 1, None);
    inputs[COSINES..=TABLE].rotate_left(1);
    inputs[QUERY_GAIN - 2..].rotate_left(2);
}

fn check(node: &Node, setup: Setup) -> Checked {
    decline_other_features(node)?;
    let (attributes, has) = (&node.attributes, |place: usize| node.at(place).is_some());
    for name in ["key_cache", "cumulative_sequence_length", "past_seqlens", "block_table"] {
        node.required(name)?;
    }
    for name in ["cumulative_sequence_length", "past_seqlens", "block_table", "slot_mapping", "attention_metadata"] {
        node.optional(name).map_or(Ok(()), |input| input.expect_element(Element::I32))?;
    }
    let is_latent = attributes.text_among("kv_cache_layout", "SEPARATE", &["SEPARATE", "LATENT"])? == "LATENT";
    if !is_latent {
        expect_pairs(node, &["key", "key_cache"])?;
    }
    let mut attention = Attention::new(node, setup)?;
    for name in ["k_cache_dtype", "v_cache_dtype"] {
        attributes.text_among(name, "", &["", &Element::Float(attention.float).to_string()])?;
    }
    let has_value = has(VALUE) || has(PAST_VALUE) || node.outputs.get(2) == Some(&true);
    if is_latent && (has_value || !has(KEY) || attention.kv_heads != 1) {
        let expected = "a key of one head, and no value, value_cache or value_cache_out";
        return Err(Error::Invalid(format!("kv_cache_layout LATENT: expected {expected}")));
    }
    let head_dim = attention.head_dim;
    attention.rotary_offset = channels(node, "rotary_offset", head_dim)?;
    match channels(node, "v_head_size", head_dim)? {
        size if size == 0 || size == head_dim => {}
        _ if !is_latent => return Err(Error::Invalid("v_head_size needs the kv_cache_layout LATENT".into())),
        _ if attributes.float("scale", 0.0)? == 0.0 => {
            return Err(Error::Invalid("a v_head_size below the head size needs the attribute scale".into()));
        }
        size => attention.value_dim = size,
    }
    let (heads_first, packed_decode) = (attributes.flag("heads_first")?, attributes.flag("packed_decode")?);
    Ok(Box::new(Attention { paging: Some(Paging { is_latent, heads_first, packed_decode }), ..attention }))
}

fn decline_other_features(node: &Node) -> Result<()> {
    node.attributes.int_among("is_causal", 1, &[1])?;
    node.attributes.text_among("k_quant_type", "NONE", &["NONE"])?;
    node.attributes.text_among("v_quant_type", "NONE", &["NONE"])?;
    if let Some(name) = ["k_scale", "v_scale"].into_iter().find(|name| node.optional(name).is_some()) {
        return Err(Error::Unsupported(format!("input {name} is not supported")));
    }
    if node.outputs.first() != Some(&true) {
        return Err(Error::Invalid("output 0 is missing".into()));
    }
    node.expect_outputs(&[0, 1, 2])
}

/// An attribute that counts channels of a head.
fn channels(node: &Node, name: &str, head_dim: usize) -> Result<usize> {
    let count = node.int(name, 0)?;
    let fitting = usize::try_from(count).ok().filter(|&count| count <= head_dim && count % 8 == 0);
    let expected = format!("a multiple of 8, up to the head size {head_dim}");
    fitting.ok_or_else(|| Error::Invalid(format!("attribute {name}: expected {expected}, found {count}")))
}

fn output_shape(node: &Node) -> Option<Shape> {
    let size = |name: &str| node.attributes.size(name, None).ok();
    let value_dim = size("v_head_size").or_else(|| head_dim(node).ok());
    let mut shape = node.shape_of(QUERY)?.clone();
    *shape.0.last_mut()? = value_dim.and_then(|value_dim| value_dim.checked_mul(size("num_heads")?));
    Some(shape)
}
