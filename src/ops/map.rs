//! `Add`, `Sub`, `Mul`, `Sigmoid` and `Cast`. On floats they share one kernel.

use super::broadcast::Broadcast;
use super::integers::IntegerOperator;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::{Element, Node, Operator, Setup};
use crate::backend::{Kernel, Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::float::Float;

pub const ADD: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Add));
pub const SUB: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Sub));
pub const MUL: Schema = Schema::onnx(7..=14, &["A", "B"], |node, _| check_binary(node, Arithmetic::Mul));
pub const SIGMOID: Schema = Schema::onnx(6..=13, &["X"], check_sigmoid);
/// The last two attributes concern only 8-bit floats.
pub const CAST: Schema =
    Schema { attributes: &[&["to", "saturate", "round_mode"]], ..Schema::onnx(6..=25, &["input"], check_cast) };

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Map {
    fn name(&self) -> &'static str {
        "map"
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
}

#[derive(PartialEq, Eq)]
pub enum Map {
    Binary(Arithmetic),
    Sigmoid,
    Cast(Float),
}

fn check_binary(node: &Node, arithmetic: Arithmetic) -> Checked {
    if node.integer(0).is_ok() {
        return Ok(Box::new(IntegerOperator::Binary(arithmetic)));
    }
    node.float(&[0, 1])?;
    Ok(Box::new(Map::Binary(arithmetic)))
}

fn check_sigmoid(node: &Node, _: Setup) -> Checked {
    node.float(&[0])?;
    Ok(Box::new(Map::Sigmoid))
}

fn check_cast(node: &Node, _: Setup) -> Checked {
    match (node.any(0)?, Element::of_onnx(node.int("to", 0)?.try_into().unwrap_or(0))) {
        (Element::Float(_), Element::Float(to)) => Ok(Box::new(Map::Cast(to))),
        (from, to) if from.is_integer() && to.is_integer() => Ok(Box::new(IntegerOperator::Cast(to))),
        (from, to) => Err(Error::Unsupported(format!("a cast from {from} to {to} is not supported"))),
    }
}

impl Operator for Map {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let left = planner.tensor(0)?;
        let right = planner.optional(1);
        let broadcast = Broadcast::of([&left.dims, &right.as_ref().unwrap_or(&left).dims])?;
        let input = left.float();
        let (function, float) = match *self {
            Self::Cast(to) => (abi::CAST, to),
            Self::Sigmoid => (abi::SIGMOID, input),
            Self::Binary(Arithmetic::Add) => (abi::ADD, input),
            Self::Binary(Arithmetic::Sub) => (abi::SUB, input),
            Self::Binary(Arithmetic::Mul) => (abi::MUL, input),
        };
        let output = planner.output(0, float, &broadcast.dims)?;
        // The kernel loops over a few axes. Each position on any others is a launch of its own.
        let axes = &broadcast.axes[broadcast.axes.len().saturating_sub(abi::MAP_RANK as usize)..];
        let each = |pick: &dyn Fn(usize) -> usize| {
            std::array::from_fn(|axis| if axis < axes.len() { pick(axis) as i64 } else { 0 })
        };
        for first in (0..broadcast.count).step_by(axes.iter().map(|axis| axis.size).product()) {
            let [from_left, from_right] = broadcast.sources(first).map(|source| source * input.bytes());
            planner.launch(abi::Map {
                left: left.address.at(from_left),
                right: right.as_ref().map_or(Pointer::NULL, |right| right.address.at(from_right)),
                output: output.at(first * float.bytes()),
                sizes: each(&|axis| axes[axis].size),
                left_strides: each(&|axis| axes[axis].strides[0]),
                right_strides: each(&|axis| axes[axis].strides[1]),
                rank: axes.len() as i32,
                function,
                input_type: type_code(input),
                output_type: type_code(float),
            });
        }
        Ok(())
    }
}
