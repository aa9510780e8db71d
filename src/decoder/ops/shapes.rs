//! `Shape` and `Reshape`, which launch nothing.

use super::stated::Stated;
use super::{Integers, Operation};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::ops::{self, Dims, Element, Tensor, product};

pub struct Shape {
    start: i64,
    end: i64,
}

pub fn check_shape(node: &Stated) -> Result<Operation> {
    node.any(0)?;
    Ok(Operation::Shape(Shape { start: node.int("start", 0)?, end: node.int("end", i64::MAX)? }))
}

impl Shape {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let dims = step.dims(0)?;
        let rank = dims.len() as i64;
        let [start, end] = [self.start, self.end].map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
        let dims = &dims[start..end.max(start)];
        step.output_integers(Integers::from_fn(Element::I64, vec![dims.len()], |axis| dims[axis] as i64)?)
    }
}

pub struct Reshape {
    /// Otherwise a size of 0 stands for the input's.
    allows_zero: bool,
}

pub fn check_reshape(node: &Stated) -> Result<Operation> {
    node.any(0)?;
    node.integer(1)?;
    Ok(Operation::Reshape(Reshape { allows_zero: node.node.attributes.flag("allowzero")? }))
}

impl Reshape {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let (from, wanted) = (step.dims(0)?, step.integers(1)?);
        let dims = self.dims(from, &wanted.values).filter(|_| wanted.dims.len() == 1).ok_or_else(|| {
            Error::Invalid(format!("shape {} cannot be reshaped to {:?}", ops::Shape::of(from), wanted.values))
        })?;
        if let Some(tensor) = step.optional(0) {
            return step.output_view(Tensor { dims, ..tensor });
        }
        let input = step.integers(0)?;
        step.output_integers(Integers::from_fn(input.element, dims.to_vec(), |index| input.values[index])?)
    }

    fn dims(&self, from: &[usize], wanted: &[i64]) -> Option<Dims> {
        let free = wanted.iter().position(|&size| size == -1);
        let size = |(axis, &size): (usize, &i64)| match size {
            _ if Some(axis) == free => Some(1),
            0 if !self.allows_zero => from.get(axis).copied(),
            _ => usize::try_from(size).ok(),
        };
        let mut dims: Dims = wanted.iter().enumerate().map(size).collect::<Option<_>>()?;
        if let Some(free) = free {
            // Sizes of 0 that are copied cancel out.
            let is_kept =
                |&(axis, &size): &(usize, &usize)| size > 0 || self.allows_zero || wanted.get(axis) != Some(&0);
            let count = |dims: &[usize]| {
                dims.iter().enumerate().filter(is_kept).try_fold(1_usize, |count, (_, &size)| count.checked_mul(size))
            };
            dims[free] = count(from)?.checked_div(count(&dims)?)?;
        }
        (product("the output", &dims).ok()? == product("the input", from).ok()?).then_some(dims)
    }
}
