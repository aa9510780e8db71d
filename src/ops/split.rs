//! `Split` of floats. Each part is a view of the input.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::axis_of;
use super::{Integers, Node, Operator, Setup};
use crate::error::{Error, Result};

pub const SCHEMA: Schema =
    Schema { attributes: &[&["axis", "num_outputs"]], ..Schema::onnx(13..=18, &["input", "split"], check) };

#[derive(Clone, Copy)]
pub struct Split {
    axis: i64,
    parts: usize,
    /// Whether, without given sizes, the last part may be shorter than the others.
    may_be_uneven: bool,
}

fn check(node: &Node, _: Setup) -> Checked {
    node.float(&[0])?;
    let (parts, stated) = (node.outputs.len(), node.attributes.int("num_outputs")?);
    let has_sizes = node.at(1).map(|_| node.integer(1)).transpose()?.is_some();
    if stated.is_some_and(|stated| has_sizes || stated != parts as i64) {
        return Err(Error::Invalid(format!("num_outputs must be {parts}, or be omitted if input split is given")));
    }
    Ok(Box::new(Split { axis: node.int("axis", 0)?, parts, may_be_uneven: stated.is_some() }))
}

impl Operator for Split {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let dims = planner.tensor(0)?.dims;
        let axis = axis_of(self.axis, dims.len())?;
        let (split, whole) = (*self, dims[axis]);
        let sizes = planner.depend_on(move |inputs| split.sizes(inputs.optional(1), whole))?;
        let mut start = 0;
        for (place, size) in sizes.into_iter().enumerate() {
            planner.output_part(place, axis, start..start + size)?;
            start += size;
        }
        Ok(())
    }
}

impl Split {
    fn sizes(self, given: Option<&Integers>, whole: usize) -> Result<Vec<usize>> {
        let (parts, each) = (self.parts, whole.div_ceil(self.parts) as i64);
        let given = given.filter(|given| !given.values.is_empty());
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
