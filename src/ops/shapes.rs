//! `Shape` and `Reshape`, which launch nothing.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::{Dims, Element, Integers, Node, Operator, Setup, Tensor, product};
use crate::error::{Error, Result};

pub const SHAPE: Schema = Schema { attributes: &[&["start", "end"]], ..Schema::onnx(1..=25, &["data"], check_shape) };
pub const RESHAPE: Schema =
    Schema { attributes: &[&["allowzero"]], ..Schema::onnx(5..=25, &["data", "shape"], check_reshape) };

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
            let rank = dims.len() as i64;
            let [start, end] = [start, end].map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
            let dims = &dims[start..end.max(start)];
            Integers::from_fn(Element::I64, vec![dims.len()], |axis| dims[axis] as i64)
        })
    }
}

#[derive(Clone, Copy)]
pub struct Reshape {
    /// Otherwise a size of 0 stands for the input's.
    allows_zero: bool,
}

fn check_reshape(node: &Node, _: Setup) -> Checked {
    node.any(0)?;
    node.integer(1)?;
    Ok(Box::new(Reshape { allows_zero: node.attributes.flag("allowzero")? }))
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
    fn dims(self, from: &[usize], wanted: &Integers) -> Result<Dims> {
        self.fitting_dims(from, &wanted.values).filter(|_| wanted.dims.len() == 1).ok_or_else(|| {
            Error::Invalid(format!("shape {} cannot be reshaped to {:?}", super::Shape::of(from), wanted.values))
        })
    }

    fn fitting_dims(self, from: &[usize], wanted: &[i64]) -> Option<Dims> {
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
