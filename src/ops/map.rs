//! The element-wise operators. On floats, each is a [`Formula`].

use super::integers::IntegerOperator;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::{Element, Formula, Node, Operator, Setup};
use crate::backend::abi;
use crate::error::{Error, Result};
use crate::float::Float;

pub const ADD: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Add));
pub const SUB: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Sub));
pub const MUL: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Mul));
pub const DIV: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check(node, Map::Binary(Arithmetic::Div)));
pub const GATED_ADD: Schema = Schema::microsoft(&["X", "Y", "gate"], check_gated_add);
pub const CLIP: Schema = Schema::onnx(11..=13, &["input", "min", "max"], check_clip);
pub const NEG: Schema = Schema::onnx(6..=13, &["X"], |node, _| check(node, Map::Unary(Unary::Neg)));
pub const RECIPROCAL: Schema = Schema::onnx(6..=13, &["X"], |node, _| check(node, Map::Unary(Unary::Reciprocal)));
pub const EXP: Schema = Schema::onnx(6..=13, &["input"], |node, _| check(node, Map::Unary(Unary::Exp)));
pub const LOG: Schema = Schema::onnx(6..=13, &["input"], |node, _| check(node, Map::Unary(Unary::Log)));
pub const RELU: Schema = Schema::onnx(6..=14, &["X"], |node, _| check(node, Map::Unary(Unary::Relu)));
pub const SIGMOID: Schema = Schema::onnx(6..=13, &["X"], |node, _| check(node, Map::Unary(Unary::Sigmoid)));
pub const SOFTPLUS: Schema = Schema::onnx(1..=22, &["X"], |node, _| check(node, Map::Unary(Unary::Softplus)));
pub const TANH: Schema = Schema::onnx(6..=13, &["input"], |node, _| check(node, Map::Unary(Unary::Tanh)));
pub const GELU: Schema = Schema { attributes: &[&["approximate"]], ..Schema::onnx(20..=20, &["X"], check_gelu) };
/// The last two attributes concern only 8-bit floats.
pub const CAST: Schema =
    Schema { attributes: &[&["to", "saturate", "round_mode"]], ..Schema::onnx(6..=25, &["input"], check_cast) };

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Unary {
    Neg = abi::MAP_NEG,
    Reciprocal = abi::MAP_RECIPROCAL,
    Exp = abi::MAP_EXP,
    Log = abi::MAP_LOG,
    Relu = abi::MAP_RELU,
    Sigmoid = abi::MAP_SIGMOID,
    Softplus = abi::MAP_SOFTPLUS,
    Tanh = abi::MAP_TANH,
    GeluTanh = abi::MAP_GELU,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(i32)]
pub enum Arithmetic {
    Add = abi::MAP_ADD,
    Sub = abi::MAP_SUB,
    Mul = abi::MAP_MUL,
    Div = abi::MAP_DIV,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Map {
    Unary(Unary),
    Binary(Arithmetic),
    /// `X + Y * gate`.
    GatedAdd,
    /// With which of its two bounds.
    Clip([bool; 2]),
    Cast(Float),
}

fn check(node: &Node, map: Map) -> Checked {
    node.float(&[0, 1, 2])?;
    Ok(Box::new(map))
}

fn check_binary(node: &Node, arithmetic: Arithmetic) -> Checked {
    if node.integer(0).is_ok() {
        return Ok(Box::new(IntegerOperator::Binary(arithmetic)));
    }
    check(node, Map::Binary(arithmetic))
}

fn check_gated_add(node: &Node, _: Setup) -> Checked {
    node.input(1).and(node.input(2))?;
    check(node, Map::GatedAdd)
}

fn check_clip(node: &Node, _: Setup) -> Checked {
    check(node, Map::Clip([1, 2].map(|place| node.at(place).is_some())))
}

fn check_gelu(node: &Node, _: Setup) -> Checked {
    if node.attributes.text_among("approximate", "none", &["none", "tanh"])? == "none" {
        return Err(Error::Unsupported("only the approximation by tanh is supported".into()));
    }
    check(node, Map::Unary(Unary::GeluTanh))
}

fn check_cast(node: &Node, _: Setup) -> Checked {
    match (node.any(0)?, Element::of_onnx(node.int("to", 0)?.try_into().unwrap_or(0))) {
        (Element::Float(_), Element::Float(to)) => Ok(Box::new(Map::Cast(to))),
        (from, to) if from.is_integer() && to.is_integer() => Ok(Box::new(IntegerOperator::Cast(to))),
        (from, to) => Err(Error::Unsupported(format!("a cast from {from} to {to} is not supported"))),
    }
}

impl Map {
    /// `float` is the type of the inputs.
    pub fn formula(self, float: Float) -> Formula {
        let steps = match self {
            Self::Unary(function) => vec![0, function as i32],
            Self::Binary(arithmetic) => vec![0, 1, arithmetic as i32],
            Self::GatedAdd => vec![1, 2, abi::MAP_MUL, 0, abi::MAP_ADD],
            Self::Clip(has_bounds) => {
                let bounds = [[1, abi::MAP_AT_LEAST], [2, abi::MAP_AT_MOST]].into_iter().zip(has_bounds);
                [0].into_iter().chain(bounds.filter(|&(_, is_there)| is_there).flat_map(|(steps, _)| steps)).collect()
            }
            Self::Cast(to) => return Formula::copy(to),
        };
        Formula { steps, float }
    }
}

impl Operator for Map {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        self.formula(planner.tensor(0)?.float()).plan(planner)
    }
}
