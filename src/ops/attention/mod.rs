//! `GroupQueryAttention`: what a node asks for, and whether we run it. See `docs/attention.md`.

mod fusion;
mod plan;
mod sizes;

use super::schema::{Checked, Schema};
use super::{Element, Node, Setup, at_most};
use crate::backend::abi;
use crate::error::{Error, Result};
use crate::float::Float;

pub const SCHEMA: Schema = Schema { attributes: &[ATTRIBUTES], ..Schema::microsoft(&INPUTS, check) };

const MAX_POSITIONS: usize = abi::MAX_POSITIONS as usize;
pub const QUERY: usize = 0;
pub const KEY: usize = 1;
pub const VALUE: usize = 2;
const PAST_KEY: usize = 3;
const PAST_VALUE: usize = 4;
const LAST_POSITIONS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const COSINES: usize = 7;
const SINES: usize = 8;
const SINKS: usize = 11;
const QUERY_GAIN: usize = 14;
const KEY_GAIN: usize = 15;
/// Only a fusion gives these two.
const VALUE_GAIN: usize = INPUTS.len();
const GATE: usize = VALUE_GAIN + 1;
const UNSUPPORTED_INPUTS: [usize; 5] = [9, 10, 12, 13, 16];

#[rustfmt::skip]
const INPUTS: [&str; 17] = [
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length", "cos_cache", "sin_cache",
    "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight",
    "query_seqlens",
];

#[rustfmt::skip]
const ATTRIBUTES: &[&str] = &[
    "num_heads", "kv_num_heads", "scale", "softcap", "smooth_softmax", "causal", "local_window_size",
    "sliding_window_cache", "do_rotary", "rotary_interleaved", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon",
    "qk_output", "k_quant_type", "v_quant_type", "kv_cache_bit_width",
];

#[derive(Clone, Copy)]
pub struct Attention {
    float: Float,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    /// The query holds the key and the value too.
    is_packed: bool,
    has_past: bool,
    /// [`MAX_POSITIONS`] for none.
    window: usize,
    window_cache: bool,
    rotates: bool,
    interleaved: bool,
    smooth: bool,
    rounds_products: bool,
    scale: f32,
    softcap: f32,
    /// Of the query's norm, the key's and the value's.
    epsilons: [f32; 3],
}

fn check(node: &Node, setup: Setup) -> Checked {
    decline_other_features(node)?;
    let (attributes, has) = (&node.attributes, |place: usize| node.at(place).is_some());
    let float = node.float(&[QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE, COSINES, SINES, SINKS, QUERY_GAIN, KEY_GAIN])?;
    setup.expect_precision(float)?;
    for place in [LAST_POSITIONS, TOTAL_LENGTH] {
        node.element(place, |element| element == Element::I32)?;
    }
    for first in [KEY, PAST_KEY, COSINES, QUERY_GAIN] {
        if has(first) != has(first + 1) {
            let (one, other) = (INPUTS[first], INPUTS[first + 1]);
            return Err(Error::Invalid(format!("inputs {one} and {other}: expected both or neither, found one")));
        }
    }
    let (heads, kv_heads) = (attributes.size("num_heads", None)?, attributes.size("kv_num_heads", None)?);
    at_most("num_heads", heads, MAX_POSITIONS)?;
    if heads % kv_heads != 0 {
        return Err(Error::Invalid(format!("num_heads {heads} is not a multiple of kv_num_heads {kv_heads}")));
    }
    let head_dim = head_dim(node, if has(KEY) { heads } else { heads + 2 * kv_heads })?;
    at_most("the head size", head_dim, setup.limits.max_head_dim)?;
    let (rotates, window_cache) = (attributes.flag("do_rotary")?, attributes.flag("sliding_window_cache")?);
    if rotates && !has(COSINES) {
        return Err(Error::Invalid("do_rotary needs the inputs cos_cache and sin_cache".into()));
    }
    let window = window(node)?;
    if window_cache && !(window.is_some() && has(PAST_KEY)) {
        return Err(Error::Invalid("sliding_window_cache needs a local_window_size and the input past_key".into()));
    }
    let scale = number(node, "scale", 0.0, |_| true)?;
    let epsilon = |name: &str, default: f32| number(node, name, default, |epsilon| epsilon > 0.0);
    let both_epsilons = epsilon("qk_norm_epsilon", 1e-6)?;
    Ok(Box::new(Attention {
        float,
        heads,
        kv_heads,
        head_dim,
        is_packed: !has(KEY),
        has_past: has(PAST_KEY),
        window: window.map_or(MAX_POSITIONS, |window| window.min(MAX_POSITIONS)),
        window_cache,
        rotates,
        interleaved: attributes.flag("rotary_interleaved")?,
        // The schema's default is -1.
        smooth: attributes.int_among("smooth_softmax", -1, &[-1, 0, 1])? == 1,
        rounds_products: setup.options.accuracy_level == Some(4),
        scale: if scale == 0.0 { (head_dim as f32).sqrt().recip() } else { scale },
        softcap: number(node, "softcap", 0.0, |softcap| softcap >= 0.0)?,
        epsilons: [epsilon("q_norm_epsilon", both_epsilons)?, epsilon("k_norm_epsilon", both_epsilons)?, 0.0],
    }))
}

fn decline_other_features(node: &Node) -> Result<()> {
    let attributes = &node.attributes;
    attributes.int_among("causal", 1, &[1])?;
    attributes.int_among("qk_output", 0, &[0])?;
    attributes.int_among("kv_cache_bit_width", 0, &[0])?;
    attributes.text_among("k_quant_type", "NONE", &["NONE"])?;
    attributes.text_among("v_quant_type", "NONE", &["NONE"])?;
    if let Some(place) = UNSUPPORTED_INPUTS.into_iter().find(|&place| node.at(place).is_some()) {
        return Err(Error::Unsupported(format!("input {} is not supported", INPUTS[place])));
    }
    if declared_size(node, KEY, 1) == Some(0) {
        return Err(Error::Unsupported(
            "a key without tokens, which reads another node's cache, is not supported".into(),
        ));
    }
    node.expect_outputs(&[0, 1, 2])
}

fn declared_size(node: &Node, place: usize, axis: usize) -> Option<usize> {
    *node.at(place)?.input.shape.as_ref()?.0.get(axis)?
}

/// It decides whether we have a kernel, so the graph must state it.
fn head_dim(node: &Node, query_heads: usize) -> Result<usize> {
    let width = declared_size(node, QUERY, 2);
    if let Some(width) = width.filter(|width| *width == 0 || width % query_heads != 0) {
        return Err(Error::Invalid(format!("input query: expected {query_heads} heads, found a width of {width}")));
    }
    let size = width.map(|width| width / query_heads).or_else(|| declared_size(node, PAST_KEY, 3));
    let size = size.ok_or_else(|| Error::Unsupported("neither query nor past_key states the head size".into()))?;
    if size == 0 || size % 8 != 0 {
        return Err(Error::Unsupported(format!("the head size {size} is not a multiple of 8")));
    }
    Ok(size)
}

fn window(node: &Node) -> Result<Option<usize>> {
    match node.int("local_window_size", -1)? {
        -1 => Ok(None),
        window @ 1.. => Ok(Some(window as usize)),
        window => Err(Error::Unsupported(format!("attribute local_window_size: {window} is neither -1 nor positive"))),
    }
}

fn number(node: &Node, name: &str, default: f32, accept: impl Fn(f32) -> bool) -> Result<f32> {
    let value = node.attributes.float(name, default)?;
    if !(value.is_finite() && accept(value)) {
        return Err(Error::Unsupported(format!("attribute {name}: {value} is out of range")));
    }
    Ok(value)
}
