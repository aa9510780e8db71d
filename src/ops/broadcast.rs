//! NumPy's broadcasting of two shapes.

use crate::error::{Error, Result};
use crate::ops::{Shape, product};

/// One loop over the output, with each input's stride in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub strides: [usize; 2],
}

pub struct Broadcast {
    pub dims: Vec<usize>,
    pub count: usize,
    /// As few as can be, outermost first; at least one unless the output is empty.
    pub axes: Vec<Axis>,
}

impl Broadcast {
    pub fn of(inputs: [&[usize]; 2]) -> Result<Self> {
        let rank = inputs[0].len().max(inputs[1].len());
        let sizes = |axis: usize| inputs.map(|dims| (axis + dims.len()).checked_sub(rank).map_or(1, |own| dims[own]));
        let dims = (0..rank).map(|axis| match sizes(axis) {
            [1, size] | [size, 1] => Ok(size),
            [left, right] if left == right => Ok(left),
            _ => Err(Error::Invalid(format!(
                "shapes {} and {} do not broadcast",
                Shape::of(inputs[0]),
                Shape::of(inputs[1])
            ))),
        });
        let dims: Vec<_> = dims.collect::<Result<_>>()?;
        let count = product("the output", &dims)?;
        let (mut axes, mut spans) = (Vec::<Axis>::new(), [1; 2]);
        for axis in (0..rank).rev().filter(|&axis| count > 0 && dims[axis] > 1) {
            let strides = [0, 1].map(|side| if sizes(axis)[side] == 1 { 0 } else { spans[side] });
            spans = [0, 1].map(|side| spans[side] * sizes(axis)[side]);
            match axes.last_mut() {
                Some(inner) if strides == inner.strides.map(|stride| stride * inner.size) => inner.size *= dims[axis],
                _ => axes.push(Axis { size: dims[axis], strides }),
            }
        }
        if count == 1 {
            axes.push(Axis { size: 1, strides: [1; 2] });
        }
        axes.reverse();
        Ok(Self { dims, count, axes })
    }

    /// Where each input has its element for the output's at `index`.
    pub fn sources(&self, mut index: usize) -> [usize; 2] {
        self.axes.iter().rev().fold([0; 2], |sources, axis| {
            let position = index % axis.size;
            index /= axis.size;
            [0, 1].map(|side| sources[side] + position * axis.strides[side])
        })
    }
}
