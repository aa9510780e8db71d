//! `Split` of floats. Each part is copied by the map kernel.

use super::Operation;
use super::stated::{Stated, axis_of, float_of};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};
use crate::ops::product;

pub struct Split {
    axis: i64,
    parts: usize,
    /// Whether, without given sizes, the last part may be shorter than the others.
    may_be_uneven: bool,
}

pub fn check(node: &Stated) -> Result<Operation> {
    node.float(&[0])?;
    let (parts, stated) = (node.node.outputs.len(), node.node.attributes.int("num_outputs")?);
    let has_sizes = node.optional(1).map(|_| node.integer(1)).transpose()?.is_some();
    if stated.is_some_and(|stated| has_sizes || stated != parts as i64) {
        return Err(Error::Invalid(format!("num_outputs must be {parts}, or be omitted if input split is given")));
    }
    Ok(Operation::Split(Split { axis: node.int("axis", 0)?, parts, may_be_uneven: stated.is_some() }))
}

impl Split {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let input = step.tensor(0)?;
        let (float, axis) = (float_of(&input), axis_of(self.axis, input.dims.len())?);
        let (outer, inner) =
            (product("the input", &input.dims[..axis])?, product("the input", &input.dims[axis + 1..])?);
        let (mut dims, mut start) = (input.dims.clone(), 0);
        for (place, size) in self.sizes(step, input.dims[axis])?.into_iter().enumerate() {
            dims[axis] = size;
            let output = step.output(place, float, &dims)?;
            if output != Pointer::NULL && input.bytes > 0 && size > 0 {
                step.launch(Kernel::Map(abi::Map {
                    left: input.address.at(start * inner * float.bytes()),
                    right: Pointer::NULL,
                    output,
                    sizes: [outer as i64, (size * inner) as i64, 0, 0, 0, 0],
                    left_strides: [(input.dims[axis] * inner) as i64, 1, 0, 0, 0, 0],
                    right_strides: [0; _],
                    rank: 2,
                    function: abi::CAST,
                    input_type: type_code(float),
                    output_type: type_code(float),
                }));
            }
            start += size;
        }
        Ok(())
    }

    fn sizes(&self, step: &Step, whole: usize) -> Result<Vec<usize>> {
        let (parts, each) = (self.parts, whole.div_ceil(self.parts) as i64);
        let given = step.integers(1).ok().filter(|given| !given.values.is_empty());
        let wanted = given.map(|given| given.values.clone()).unwrap_or_else(|| {
            let last = if self.may_be_uneven { whole as i64 - each * (parts as i64 - 1) } else { each };
            Vec::from_iter((1..=parts).map(|part| if part == parts { last } else { each }))
        });
        let sizes = Vec::from_iter(wanted.iter().map_while(|&size| usize::try_from(size).ok()));
        let sum = sizes.iter().try_fold(0_usize, |sum, &size| sum.checked_add(size));
        if wanted.len() != parts || sizes.len() != parts || sum != Some(whole) {
            return Err(Error::Invalid(format!("an axis of size {whole} cannot be split in {parts} as {wanted:?}")));
        }
        Ok(sizes)
    }
}
