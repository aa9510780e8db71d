//! A node as a model states it, before any check.

use std::fmt;

use super::{Attributes, Shape};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    MatMulNBits,
    QMoE,
    MoE,
}

impl Op {
    pub const ALL: [Self; 3] = [Self::MatMulNBits, Self::QMoE, Self::MoE];
    pub const DOMAIN: &str = "com.microsoft";
    /// The domain's only one.
    pub const OPSET: i32 = 1;

    pub const fn name(self) -> &'static str {
        match self {
            Self::MatMulNBits => "MatMulNBits",
            Self::QMoE => "QMoE",
            Self::MoE => "MoE",
        }
    }

    /// The inputs' names in the schema, in order.
    pub const fn inputs(self) -> &'static [&'static str] {
        match self {
            Self::MatMulNBits => &["A", "B", "scales", "zero_points", "g_idx", "bias"],
            Self::QMoE => &[
                "input",
                "router_probs",
                "fc1_experts_weights",
                "fc1_scales",
                "fc1_experts_bias",
                "fc2_experts_weights",
                "fc2_scales",
                "fc2_experts_bias",
                "fc3_experts_weights",
                "fc3_scales",
                "fc3_experts_bias",
                "fc1_zero_points",
                "fc2_zero_points",
                "fc3_zero_points",
                "router_weights",
                "fc1_global_scale",
                "fc2_global_scale",
                "fc1_act_scale",
                "fc2_act_scale",
                "fc1_act_block_scale",
                "fc2_act_block_scale",
            ],
            Self::MoE => &[
                "input",
                "router_probs",
                "fc1_experts_weights",
                "fc1_experts_bias",
                "fc2_experts_weights",
                "fc2_experts_bias",
                "fc3_experts_weights",
                "fc3_experts_bias",
            ],
        }
    }

    /// The positions of the inputs that have a row per token: the activations, then any logits and router weights.
    pub const fn activations(self) -> &'static [usize] {
        match self {
            Self::MatMulNBits => &[0],
            Self::QMoE => &[0, 1, 14],
            Self::MoE => &[0, 1],
        }
    }

    /// Whether an input is read on the host and repacked, rather than read by a kernel.
    pub fn is_weight(self, index: usize) -> bool {
        !self.activations().contains(&index)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(Float),
    U8,
    I32,
    I64,
    E8m0,
    E4m3,
    /// Any other type, by its number in ONNX.
    Other(u32),
}

impl Element {
    /// By its number in ONNX's files.
    pub const fn of_onnx(number: u32) -> Self {
        match number {
            1 => Self::Float(Float::F32),
            2 => Self::U8,
            6 => Self::I32,
            7 => Self::I64,
            10 => Self::Float(Float::F16),
            16 => Self::Float(Float::Bf16),
            17 => Self::E4m3,
            _ => Self::Other(number),
        }
    }

    /// Whether it is a type of lengths and indices.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(Float::F32) => f.write_str("float32"),
            Self::Float(Float::F16) => f.write_str("float16"),
            Self::Float(Float::Bf16) => f.write_str("bfloat16"),
            Self::U8 => f.write_str("uint8"),
            Self::I32 => f.write_str("int32"),
            Self::I64 => f.write_str("int64"),
            Self::E8m0 => f.write_str("float8e8m0"),
            Self::E4m3 => f.write_str("float8e4m3fn"),
            Self::Other(number) => write!(f, "ONNX type {number}"),
        }
    }
}

/// What is known about an input: at load, maybe not even its rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Input<'a> {
    pub element: Element,
    pub shape: Option<Shape>,
    pub bytes: Option<&'a [u8]>,
}

#[derive(Debug, Clone)]
pub struct Node<'a> {
    pub op: Op,
    pub name: String,
    /// Identifies a node that has no name.
    pub output: String,
    pub attributes: Attributes,
    /// `None` is an omitted input.
    pub inputs: Vec<Option<Input<'a>>>,
    /// The file has this node in f16, and the runtime has cast it to f32.
    pub widened: bool,
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{} node with output '{}'", self.op.name(), self.output),
            name => write!(f, "{} node '{name}'", self.op.name()),
        }
    }
}

impl Node<'_> {
    /// The same node with other inputs.
    pub fn with_inputs<'b>(&self, inputs: Vec<Option<Input<'b>>>) -> Node<'b> {
        let Self { op, widened, .. } = *self;
        let (name, output, attributes) = (self.name.clone(), self.output.clone(), self.attributes.clone());
        Node { op, name, output, attributes, inputs, widened }
    }

    /// The weight inputs that are present, with their positions.
    pub fn weights(&self) -> impl Iterator<Item = (usize, &Input<'_>)> {
        let present = self.inputs.iter().enumerate().filter_map(|(index, input)| Some((index, input.as_ref()?)));
        present.filter(|&(index, _)| self.op.is_weight(index))
    }

    /// `None` if the input is omitted, or if this operator has none of that name.
    pub(super) fn optional(&self, name: &str) -> Option<Named<'_>> {
        let index = self.op.inputs().iter().position(|&known| known == name)?;
        Some(Named { name: self.op.inputs()[index], input: self.inputs.get(index)?.as_ref()? })
    }

    pub(super) fn required(&self, name: &str) -> Result<Named<'_>> {
        self.optional(name).ok_or_else(|| Error::Invalid(format!("input {name} is missing")))
    }
}

/// An input with the name that errors call it by.
#[derive(Debug, Clone, Copy)]
pub(super) struct Named<'a> {
    pub name: &'static str,
    pub input: &'a Input<'a>,
}

impl<'a> Named<'a> {
    pub fn mismatch(self, expected: impl fmt::Display, found: impl fmt::Display) -> Error {
        Error::Invalid(format!("input {}: expected {expected}, found {found}", self.name))
    }

    pub fn dims(self) -> Option<Vec<usize>> {
        self.input.shape.as_ref()?.known()
    }

    /// Empty until the values are known; only a node whose weights all are is ever prepared.
    pub fn bytes(self) -> &'a [u8] {
        self.input.bytes.unwrap_or_default()
    }

    pub fn floats(self) -> Result<Floats<'a>> {
        match self.input.element {
            Element::Float(kind) => Ok(Floats { kind, bytes: self.bytes() }),
            other => Err(self.mismatch("float32, float16 or bfloat16", other)),
        }
    }

    pub fn expect_element(self, element: Element) -> Result<()> {
        if self.input.element != element {
            return Err(self.mismatch(element, self.input.element));
        }
        Ok(())
    }

    /// The position of the first of `choices` that the input's shape can be.
    pub fn expect_shape(self, choices: &[&[usize]]) -> Result<usize> {
        let Some(found) = &self.input.shape else { return Ok(0) };
        let choices: Vec<_> = choices.iter().map(|dims| Shape::of(dims)).collect();
        choices.iter().position(|choice| choice.agrees_with(found)).ok_or_else(|| {
            let choices: Vec<_> = choices.iter().map(Shape::to_string).collect();
            self.mismatch(format_args!("shape {}", choices.join(" or ")), found)
        })
    }
}
