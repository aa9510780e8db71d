//! NumPy's broadcasting of a few shapes.

use crate::backend::abi;
use crate::error::{Error, Result};
use crate::ops::{Dims, Shape, product};

const INPUTS: usize = abi::MAP_INPUTS as usize;

/// One loop over the output, with each input's stride in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    pub size: usize,
    pub strides: [usize; INPUTS],
}

pub struct Broadcast {
    pub dims: Vec<usize>,
    pub count: usize,
    /// As few as can be, outermost first; at least one unless the output is empty.
    pub axes: Vec<Axis>,
}

/// Those of a dense tensor.
pub fn strides_of(dims: &[usize]) -> Dims {
    (1..=dims.len()).map(|next| dims[next..].iter().fold(1_usize, |span, &size| span.saturating_mul(size))).collect()
}

impl Broadcast {
    /// Of dense inputs.
    pub fn of(inputs: &[&[usize]]) -> Result<Self> {
        Self::strided(&Vec::from_iter(inputs.iter().map(|&dims| (dims, strides_of(dims)))))
    }

    /// Each input has its sizes and its strides.
    pub fn strided(inputs: &[(&[usize], Dims)]) -> Result<Self> {
        let rank = inputs.iter().map(|(dims, _)| dims.len()).max().unwrap_or(0);
        // An input's size and stride, where it does not repeat.
        let own = |input: usize, axis: usize| {
            let (dims, strides) = inputs.get(input)?;
            let axis = (axis + dims.len()).checked_sub(rank)?;
            (dims[axis] != 1).then(|| (dims[axis], strides[axis]))
        };
        let dims = (0..rank).map(|axis| {
            let mut sizes = (0..inputs.len()).filter_map(|input| Some(own(input, axis)?.0));
            let size = sizes.next().unwrap_or(1);
            sizes.all(|other| other == size).then_some(size).ok_or_else(|| {
                let shapes = Vec::from_iter(inputs.iter().map(|(dims, _)| Shape::of(dims).to_string()));
                Error::Invalid(format!("shapes {} do not broadcast", shapes.join(" and ")))
            })
        });
        let dims: Vec<_> = dims.collect::<Result<_>>()?;
        let count = product("the output", &dims)?;
        let mut axes = Vec::<Axis>::new();
        for axis in (0..rank).rev().filter(|&axis| count > 0 && dims[axis] > 1) {
            let strides = std::array::from_fn(|input| own(input, axis).map_or(0, |(_, stride)| stride));
            match axes.last_mut() {
                Some(inner) if strides == inner.strides.map(|stride| stride * inner.size) => inner.size *= dims[axis],
                _ => axes.push(Axis { size: dims[axis], strides }),
            }
        }
        if count == 1 {
            axes.push(Axis { size: 1, strides: [1; INPUTS] });
        }
        axes.reverse();
        Ok(Self { dims, count, axes })
    }

    /// Where each input has its element for the output's at `index`.
    pub fn sources(&self, mut index: usize) -> [usize; INPUTS] {
        self.axes.iter().rev().fold([0; INPUTS], |sources, axis| {
            let position = index % axis.size;
            index /= axis.size;
            std::array::from_fn(|input| sources[input] + position * axis.strides[input])
        })
    }
}
