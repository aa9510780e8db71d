//! `GroupQueryAttention`, and what paged attention shares with it: what a node asks for, and whether we run it.
//! See `docs/attention.md`.

mod fusion;
mod paged;
mod paged_plan;
mod plan;
mod sizes;

use paged::Paging;
pub use paged::{OWN_PAGED, PAGED};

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
    /// The leading elements of a value that reach the output.
    value_dim: usize,
    paging: Option<Paging>,
    /// The query holds the key and the value too.
    is_packed: bool,
    has_past: bool,
    /// [`MAX_POSITIONS`] for none.
    window: usize,
    window_cache: bool,
    rotates: bool,
    rotary_offset: usize,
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
    for place in [LAST_POSITIONS, TOTAL_LENGTH] {
        node.element(place, |element| element == Element::I32)?;
    }
    expect_pairs(node, &["key", "past_key"])?;
    let attention = Attention::new(node, setup)?;
    if attention.window_cache && (window(node)?.is_none() || !attention.has_past) {
        return Err(Error::Invalid("sliding_window_cache needs a local_window_size and the input past_key".into()));
    }
    Ok(Box::new(attention))
}

impl Attention {
    /// Checks what the operators have in common, though maybe at other places.
    fn new(node: &Node, setup: Setup) -> Result<Self> {
        let (attributes, has) = (&node.attributes, |place: usize| node.at(place).is_some());
        let tables =
            ["cos_cache", "sin_cache", "head_sink", "q_norm_weight", "k_norm_weight"].map(|name| place_of(node, name));
        let float = node.float(&[[QUERY, KEY, VALUE, PAST_KEY, PAST_VALUE], tables].concat())?;
        setup.expect_precision(float)?;
        expect_pairs(node, &["cos_cache", "q_norm_weight"])?;
        let (heads, kv_heads) = (attributes.size("num_heads", None)?, attributes.size("kv_num_heads", None)?);
        at_most("num_heads", heads, MAX_POSITIONS)?;
        if heads % kv_heads != 0 {
            return Err(Error::Invalid(format!("num_heads {heads} is not a multiple of kv_num_heads {kv_heads}")));
        }
        let head_dim = head_dim(node)?;
        at_most("the head size", head_dim, setup.limits.max_head_dim)?;
        let rotates = attributes.flag("do_rotary")?;
        if rotates && node.optional("cos_cache").is_none() {
            return Err(Error::Invalid("do_rotary needs the inputs cos_cache and sin_cache".into()));
        }
        let scale = number(node, "scale", 0.0, |_| true)?;
        let epsilon = |name: &str, default: f32| number(node, name, default, |epsilon| epsilon > 0.0);
        let both_epsilons = epsilon("qk_norm_epsilon", 1e-6)?;
        Ok(Self {
            float,
            heads,
            kv_heads,
            head_dim,
            value_dim: head_dim,
            paging: None,
            is_packed: !has(KEY),
            has_past: has(PAST_KEY),
            window: window(node)?.map_or(MAX_POSITIONS, |window| window.min(MAX_POSITIONS)),
            window_cache: attributes.flag("sliding_window_cache")?,
            rotates,
            rotary_offset: 0,
            interleaved: attributes.flag("rotary_interleaved")?,
            // The schema's default is -1.
            smooth: attributes.int_among("smooth_softmax", -1, &[-1, 0, 1])? == 1,
            rounds_products: setup.options.accuracy_level == Some(4),
            scale: if scale == 0.0 { (head_dim as f32).sqrt().recip() } else { scale },
            softcap: number(node, "softcap", 0.0, |softcap| softcap >= 0.0)?,
            epsilons: [epsilon("q_norm_epsilon", both_epsilons)?, epsilon("k_norm_epsilon", both_epsilons)?, 0.0],
        })
    }
}

fn place_of(node: &Node, name: &str) -> usize {
    node.op.inputs().iter().position(|&known| known == name).expect("the schema has it")
}

/// Each of the inputs `firsts` goes with the next one.
fn expect_pairs(node: &Node, firsts: &[&str]) -> Result<()> {
    for one in firsts {
        let other = node.op.inputs()[place_of(node, one) + 1];
        if node.optional(one).is_some() != node.optional(other).is_some() {
            return Err(Error::Invalid(format!("inputs {one} and {other}: expected both or neither, found one")));
        }
    }
    Ok(())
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
    *node.shape_of(place)?.0.get(axis)?
}

/// It decides whether we have a kernel, so the graph must state it.
fn head_dim(node: &Node) -> Result<usize> {
    let (heads, kv_heads) = (node.attributes.size("num_heads", None)?, node.attributes.size("kv_num_heads", None)?);
    let query_heads = heads.saturating_add(if node.at(KEY).is_some() { 0 } else { 2 * kv_heads });
    let width = node.shape_of(QUERY).and_then(|shape| *shape.0.last()?);
    if let Some(width) = width.filter(|width| *width == 0 || width % query_heads != 0) {
        return Err(Error::Invalid(format!("input query: expected {query_heads} heads, found a width of {width}")));
    }
    let size = width.map(|width| width / query_heads).or_else(|| declared_size(node, PAST_KEY, 3));
    let cache = node.op.inputs()[PAST_KEY];
    let size = size.ok_or_else(|| Error::Unsupported(format!("neither query nor {cache} states the head size")))?;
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
