//! What the attributes of a `QMoE` node say about its weights: their format, and the order of their bytes.

use super::dense::integer_code;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::attributes::mismatch;
use crate::ops::{Attributes, Element, Node, Options};
use crate::quant::Order;
use crate::quant::native::Code;

const QUANT_TYPES: &[&str] = &["int", "fp4", "nvfp4", "fp8", "wfp4afp8"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Also stands for the kinds that [`foreign_format`] declines.
    Int,
    Mxfp4,
    Nvfp4,
}

impl Kind {
    /// The type of the block scales, which FP4 fixes.
    pub const fn fp4_scales(self) -> Option<Element> {
        match self {
            Self::Int => None,
            Self::Mxfp4 => Some(Element::E8m0),
            Self::Nvfp4 => Some(Element::E4m3),
        }
    }
}

/// How the codes are declared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Shaped {
    /// `[E, N, K/pack]`.
    Raw,
    /// `[E, K, N/pack]`.
    Transposed,
    /// N equals K throughout.
    Either,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Quantization {
    pub kind: Kind,
    /// 2, 4 or 8 by the time that shapes are read.
    pub bits: usize,
    pub block: Option<usize>,
    /// `weights_prepacked`, unless it is -1.
    prepacked: Option<bool>,
    /// The user's `weights_layout`.
    option: Option<Order>,
}

impl Quantization {
    pub fn parse(attributes: &Attributes, options: &Options) -> Result<Self> {
        let prepacked = attributes.int_among("weights_prepacked", -1, &[-1, 0, 1])?;
        let (bits, name) = (projection_bits(attributes, 1)?, attributes.text_among("quant_type", "int", QUANT_TYPES)?);
        let block = match attributes.int("block_size")? {
            None | Some(0 | -1) => None,
            // FP8's tiles follow other rules, and the node must stay free for a provider that runs it.
            Some(_) if name == "fp8" => None,
            Some(_) => Some(attributes.block_size()?),
        };
        let (kind, block) = match name {
            "fp4" => (Kind::Mxfp4, Some(fp4_block(attributes, name, block, 32)?)),
            "nvfp4" => (Kind::Nvfp4, Some(fp4_block(attributes, name, block, 16)?)),
            _ => (Kind::Int, block),
        };
        Ok(Self {
            kind,
            bits,
            block,
            prepacked: (prepacked >= 0).then_some(prepacked == 1),
            option: options.weights_layout,
        })
    }

    pub fn with_block(self, block: usize) -> Self {
        Self { block: Some(block), ..self }
    }

    pub fn code(self) -> Result<Code> {
        if self.kind == Kind::Int { integer_code(self.bits) } else { Ok(Code::E2m1) }
    }

    /// The order of the codes, or `None` if they are packed along N.
    pub fn order(self, node: &Node, shaped: Shaped) -> Result<Option<Order>> {
        match self.kind {
            Kind::Int => self.integer_order(node, shaped).map(Some),
            Kind::Mxfp4 | Kind::Nvfp4 => Ok(self.is_raw_fp4(shaped)?.then_some(Order::Raw)),
        }
    }

    fn integer_order(self, node: &Node, shaped: Shaped) -> Result<Order> {
        match (self.prepacked, self.option, shaped) {
            (Some(prepacked), ..) => Ok(if prepacked { Order::Sm80 } else { Order::Raw }),
            (_, Some(order), _) => Ok(order),
            (.., Shaped::Raw) => Ok(Order::Raw),
            (.., Shaped::Transposed) => Ok(Order::Sm80),
            // CUDA exports are never f32.
            _ if node.required("input")?.floats()?.kind == Float::F32 && !node.widened => Ok(Order::Raw),
            _ => Err(ambiguous(
                "the shapes fit both raw and CUDA-prepacked weights, and the node has no weights_prepacked attribute",
            )),
        }
    }

    fn is_raw_fp4(self, shaped: Shaped) -> Result<bool> {
        match (self.prepacked, self.option) {
            (Some(true), _) if self.kind == Kind::Nvfp4 => Ok(true),
            (None | Some(true), Some(order)) => Ok(order == Order::Raw),
            (Some(true), None) if shaped != Shaped::Raw => Err(ambiguous(
                "with quant_type fp4 and weights_prepacked 1, ONNX Runtime's CPU provider reads codes packed along K \
                 (raw) and its schema says along N (cuda)",
            )),
            _ => Ok(shaped == Shaped::Raw),
        }
    }
}

fn ambiguous(reason: &str) -> Error {
    Error::Invalid(format!("input fc1_experts_weights: {reason}; set the option weights_layout=raw|cuda"))
}

/// FP4 fixes the width and the block, so a node may only repeat them.
fn fp4_block(attributes: &Attributes, quant_type: &str, given: Option<usize>, block: usize) -> Result<usize> {
    for name in ["expert_weight_bits", "fc1_expert_weight_bits", "fc2_expert_weight_bits", "fc3_expert_weight_bits"] {
        if let Some(bits) = attributes.int(name)?.filter(|&bits| bits != 4) {
            return Err(mismatch(name, format_args!("4 with quant_type {quant_type}"), bits));
        }
    }
    match given {
        Some(given) if given != block => {
            Err(mismatch("block_size", format_args!("{block} with quant_type {quant_type}"), given))
        }
        _ => Ok(block),
    }
}

fn projection_bits(attributes: &Attributes, fc: usize) -> Result<usize> {
    const WIDTHS: &[i64] = &[2, 3, 4, 8];
    let common = attributes.int_among("expert_weight_bits", 4, WIDTHS)?;
    Ok(attributes.int_among(&format!("fc{fc}_expert_weight_bits"), common, WIDTHS)? as usize)
}

/// The reason to decline a valid format whose shapes we cannot check.
pub(super) fn foreign_format(node: &Node) -> Result<Option<String>> {
    let attributes = &node.attributes;
    let kind = attributes.text_among("quant_type", "int", QUANT_TYPES)?;
    let [fc1, fc2, fc3] = [1, 2, 3].map(|fc| projection_bits(attributes, fc));
    let (fc1, fc2, fc3) = (fc1?, fc2?, fc3?);
    let fc3_applies =
        node.optional("fc3_experts_weights").is_some() || attributes.0.contains_key("fc3_expert_weight_bits");
    let given = |part: &str| node.op.inputs().iter().find(|name| name.contains(part) && node.optional(name).is_some());
    Ok(if matches!(kind, "fp8" | "wfp4afp8") {
        Some(format!("quant_type {kind} is not supported, only int, fp4 and nvfp4"))
    } else if fc1 != fc2 || (fc3_applies && fc1 != fc3) {
        let found = format!("fc1_expert_weight_bits {fc1}, fc2_expert_weight_bits {fc2}, fc3_expert_weight_bits {fc3}");
        Some(format!("mixed widths are not supported: {found}"))
    } else if let Err(reason) = integer_code(fc1) {
        Some(reason.to_string())
    } else if let Some(name) = given("_act_") {
        Some(format!("input {name} is not supported: activations are never FP8"))
    } else {
        given("_global_")
            .filter(|_| kind == "int")
            .map(|name| format!("input {name} is not supported with integer weights"))
    })
}
