//! What the operators' checks share.

use super::Integers;
use crate::decoder::graph::{Graph, Node, Value};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::{Element, Shape, Tensor};

/// A node in its graph.
pub struct Stated<'a> {
    pub graph: &'a Graph<'a>,
    pub index: usize,
    pub node: &'a Node,
}

impl Stated<'_> {
    pub fn optional(&self, place: usize) -> Option<&Value<'_>> {
        self.node.input(place).map(|id| &self.graph.values[id])
    }

    pub fn input(&self, place: usize) -> Result<&Value<'_>> {
        self.optional(place).ok_or_else(|| Error::Invalid(format!("input {place} is missing")))
    }

    /// The input's type, if `accept` takes it.
    pub fn element<T>(&self, place: usize, accept: impl Fn(Element) -> Option<T>) -> Result<T> {
        let Value { name, known, .. } = self.input(place)?;
        accept(known.element).ok_or_else(|| Error::Unsupported(format!("input {name} is {}", known.element)))
    }

    /// The one float type of those inputs at `places` that are present, of which the first must be.
    pub fn float(&self, places: &[usize]) -> Result<Float> {
        let float =
            self.element(places[0], |element| if let Element::Float(float) = element { Some(float) } else { None })?;
        for &place in places.iter().filter(|&&place| self.optional(place).is_some()) {
            self.element(place, |element| (element == Element::Float(float)).then_some(()))?;
        }
        Ok(float)
    }

    pub fn integer(&self, place: usize) -> Result<Element> {
        self.element(place, |element| element.is_integer().then_some(element))
    }

    /// Any type that a region can hold.
    pub fn any(&self, place: usize) -> Result<Element> {
        self.element(place, |element| {
            (element.is_integer() || matches!(element, Element::Float(_) | Element::U8)).then_some(element)
        })
    }

    /// Declines a node that has an input from `count` on, or an output whose place is not in `outputs`.
    pub fn expect_only(&self, count: usize, outputs: &[usize]) -> Result<()> {
        let is_extra = |place: &usize| self.node.outputs[*place].is_some() && !outputs.contains(place);
        let input = (count..self.node.inputs.len()).find(|&place| self.optional(place).is_some());
        match (input, (0..self.node.outputs.len()).find(is_extra)) {
            (Some(place), _) => Err(Error::Unsupported(format!("input {place} is unknown"))),
            (_, Some(place)) => Err(Error::Unsupported(format!("output {place} is not supported"))),
            _ => Ok(()),
        }
    }

    pub fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.node.attributes.int(name)?.unwrap_or(default))
    }
}

/// An axis, which counts from the end if it is negative.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    Integers::position(axis, rank).ok_or_else(|| Error::Invalid(format!("axis {axis} is not within rank {rank}")))
}

pub fn float_of(tensor: &Tensor) -> Float {
    let Element::Float(float) = tensor.element else { unreachable!("the type was checked at load") };
    float
}

pub fn expect_dims(name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Invalid(format!("input {name}: expected shape {}, found {}", Shape::of(expected), Shape::of(found))))
}

/// A size for a kernel that takes it in 32 bits.
pub fn int32(what: &str, size: usize) -> Result<i32> {
    i32::try_from(size).map_err(|_| Error::Unsupported(format!("{what} is {size}, above the limit of {}", i32::MAX)))
}
