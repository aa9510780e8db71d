//! `Add`, `Sub`, `Mul`, `Sigmoid` and `Cast`. On floats they share one kernel.

use super::broadcast::Broadcast;
use super::stated::{Stated, float_of};
use super::{Operation, integers};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, MAP_RANK, type_code};
use crate::ops::Element;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
}

pub enum Map {
    Binary(Arithmetic),
    Sigmoid,
    Cast(Float),
}

pub fn check_binary(node: &Stated, arithmetic: Arithmetic) -> Result<Operation> {
    if node.integer(0).is_ok() {
        return Ok(Operation::Integer(integers::Operation::Binary(arithmetic)));
    }
    node.float(&[0, 1])?;
    Ok(Operation::Map(Map::Binary(arithmetic)))
}

pub fn check_sigmoid(node: &Stated) -> Result<Operation> {
    node.float(&[0]).map(|_| Operation::Map(Map::Sigmoid))
}

pub fn check_cast(node: &Stated) -> Result<Operation> {
    match (node.any(0)?, Element::of_onnx(node.int("to", 0)?.try_into().unwrap_or(0))) {
        (Element::Float(_), Element::Float(to)) => Ok(Operation::Map(Map::Cast(to))),
        (from, to) if from.is_integer() && to.is_integer() => Ok(Operation::Integer(integers::Operation::Cast(to))),
        (from, to) => Err(Error::Unsupported(format!("a cast from {from} to {to} is not supported"))),
    }
}

impl Map {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let (left, right) = (step.tensor(0)?, step.optional(1));
        let broadcast = Broadcast::of([&left.dims, &right.as_ref().unwrap_or(&left).dims])?;
        let input = float_of(&left);
        let (function, float) = match *self {
            Self::Cast(to) => (abi::CAST, to),
            Self::Sigmoid => (abi::SIGMOID, input),
            Self::Binary(Arithmetic::Add) => (abi::ADD, input),
            Self::Binary(Arithmetic::Sub) => (abi::SUB, input),
            Self::Binary(Arithmetic::Mul) => (abi::MUL, input),
        };
        let output = step.output(0, float, &broadcast.dims)?;
        // The kernel loops over a few axes. Each position on any others is a launch of its own.
        let axes = &broadcast.axes[broadcast.axes.len().saturating_sub(MAP_RANK)..];
        let each = |pick: &dyn Fn(usize) -> usize| {
            std::array::from_fn(|axis| if axis < axes.len() { pick(axis) as i64 } else { 0 })
        };
        for first in (0..broadcast.count).step_by(axes.iter().map(|axis| axis.size).product()) {
            let [from_left, from_right] = broadcast.sources(first).map(|source| source * input.bytes());
            step.launch(Kernel::Map(abi::Map {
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
            }));
        }
        Ok(())
    }
}
