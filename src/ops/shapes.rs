//! `Shape`, `Reshape` and `Unsqueeze`, which launch nothing.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{axis_of, within};
use super::{Dims, Element, Integers, Node, Operator, Setup, Tensor, product};
use crate::error::{Error, Result};

pub const SHAPE: Schema = Schema { attributes: &[&["start", "end"]], ..Schema::onnx(1..=25, &["data"], check_shape) };
pub const RESHAPE: Schema =
    Schema { attributes: &[&["allowzero"]], ..Schema::onnx(5..=25, &["data", "shape"], check_reshape) };
pub const UNSQUEEZE: Schema = Schema::onnx(13..=25, &["data", "axes"], |node, _| check(node, Reshape::Unsqueeze));

pub struct Shape {
    start: i64,
    end: i64,
}

fn check_shape(node: &Node, _: Setup) -> Checked {
    node.any(0)?;
    Ok(Box::new(Shape { start: node.int("start", 0)?, end: node.int("end", i64::MAX)? }))
}

impl Operator for Shape {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let Self { start, end } = *self;
        let tensor = planner.optional(0);
        planner.compute_integers(move |inputs| {
            let dims: &[usize] = match &tensor {
                Some(tensor) => &tensor.dims,
                None => &inputs.required(0)?.dims,
            };
            let dims = &dims[within(start, end, dims.len())];
            Integers::from_fn(Element::I64, vec![dims.len()], |axis| dims[axis] as i64)
        })
    }
}

#[derive(Clone, Copy)]
pub enum Reshape {
    /// Unless it allows zero, a size of 0 stands for the input's.
    To {
        allows_zero: bool,
    },
    Unsqueeze,
}

fn check_reshape(node: &Node, _: Setup) -> Checked {
    check(node, Reshape::To { allows_zero: node.attributes.flag("allowzero")? })
}

fn check(node: &Node, reshape: Reshape) -> Checked {
    node.any(0)?;
    node.integer(1)?;
    Ok(Box::new(reshape))
}

impl Operator for Reshape {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let reshape = *self;
        let Some(tensor) = planner.optional(0) else {
            return planner.compute_integers(move |inputs| {
                let input = inputs.required(0)?;
                let dims = reshape.dims(&input.dims, inputs.required(1)?)?;
                Integers::from_fn(input.element, dims.to_vec(), |index| input.values[index])
            });
        };
        let from = tensor.dims.clone();
        let dims = planner.depend_on(move |inputs| reshape.dims(&from, inputs.required(1)?))?;
        planner.output_view(0, Tensor { dims, ..tensor }, planner.spacing(0))
    }
}

impl Reshape {
    pub(super) fn dims(self, from: &[usize], wanted: &Integers) -> Result<Dims> {
        let Self::To { allows_zero } = self else { return unsqueezed(from, &wanted.values) };
        Self::fitting_dims(from, &wanted.values, allows_zero).filter(|_| wanted.dims.len() == 1).ok_or_else(|| {
            Error::Invalid(format!("shape {} cannot be reshaped to {:?}", super::Shape::of(from), wanted.values))
        })
    }

    fn fitting_dims(from: &[usize], wanted: &[i64], allows_zero: bool) -> Option<Dims> {
        let free = wanted.iter().position(|&size| size == -1);
        let size = |(axis, &size): (usize, &i64)| match size {
            _ if Some(axis) == free => Some(1),
            0 if !allows_zero => from.get(axis).copied(),
            _ => usize::try_from(size).ok(),
        };
        let mut dims: Dims = wanted.iter().enumerate().map(size).collect::<Option<_>>()?;
        if let Some(free) = free {
            // Sizes of 0 that are copied cancel out.
            let is_kept = |&(axis, &size): &(usize, &usize)| size > 0 || allows_zero || wanted.get(axis) != Some(&0);
            let count = |dims: &[usize]| {
                dims.iter().enumerate().filter(is_kept).try_fold(1_usize, |count, (_, &size)| count.checked_mul(size))
            };
            dims[free] = count(from)?.checked_div(count(&dims)?)?;
        }
        (product("the output", &dims).ok()? == product("the input", from).ok()?).then_some(dims)
    }
}

fn unsqueezed(from: &[usize], axes: &[i64]) -> Result<Dims> {
    let mut is_new = vec![false; from.len() + axes.len()];
    for &axis in axes {
        if std::mem::replace(&mut is_new[axis_of(axis, from.len() + axes.len())?], true) {
            return Err(Error::Invalid(format!("the axes {axes:?} are not all different")));
        }
    }
    let mut old = from.iter().copied();
    Ok(is_new.into_iter().filter_map(|is_new| if is_new { Some(1) } else { old.next() }).collect())
}
