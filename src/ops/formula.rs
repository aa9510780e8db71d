//! An element-wise expression of a few inputs, which is one launch of the map kernel.

use super::broadcast::Broadcast;
use super::planner::Planner;
use super::{Dims, Operator, Tensor};
use crate::backend::{Kernel, Pointer, abi, type_code};
use crate::error::Result;
use crate::float::Float;

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Map {
    fn name(&self) -> &'static str {
        "map"
    }
}

fn padded<T: Default, const N: usize>(values: impl IntoIterator<Item = T>) -> [T; N] {
    let mut values = values.into_iter();
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

impl abi::MapInput {
    pub fn new(array: Pointer, float: Float, strides: impl IntoIterator<Item = usize>) -> Self {
        Self { array, strides: padded(strides.into_iter().map(|stride| stride as i64)), type_: type_code(float) }
    }
}

impl abi::Map {
    /// With a dense output, and no inputs yet.
    pub fn new(steps: &[i32], sizes: &[usize], (output, float): (Pointer, Float)) -> Self {
        Self {
            inputs: Default::default(),
            output,
            sizes: padded(sizes.iter().map(|&size| size as i64)),
            output_stride: sizes[sizes.len() - 1] as i64,
            steps: padded(steps.iter().copied()),
            step_count: steps.len() as i32,
            rank: sizes.len() as i32,
            output_type: type_code(float),
        }
    }

    /// Each end has its address, and the distance of its rows.
    pub fn copy(float: Float, sizes: [usize; 2], from: (Pointer, usize), to: (Pointer, usize)) -> Self {
        let mut map = Self { output_stride: to.1 as i64, ..Self::new(&[0], &sizes, (to.0, float)) };
        map.inputs[0] = abi::MapInput::new(from.0, float, [from.1, 1]);
        map
    }
}

#[derive(Clone)]
pub struct Formula {
    /// As the header has them, but an input's number is its place in the task.
    pub steps: Vec<i32>,
    /// Of the output.
    pub float: Float,
}

impl Formula {
    pub(super) fn copy(float: Float) -> Self {
        Self { steps: vec![0], float }
    }

    /// The place that a step pushes, if it is an input's.
    pub fn place(step: i32) -> Option<usize> {
        (step < abi::MAP_INPUTS).then_some(step as usize)
    }

    pub fn fits_kernel(&self) -> bool {
        let mut depths = self.steps.iter().scan(0, |depth, &step| {
            *depth += i32::from(step < abi::MAP_INPUTS) - i32::from(step >= abi::MAP_ADD);
            Some(*depth)
        });
        self.steps.len() <= abi::MAP_STEPS as usize && depths.all(|depth| depth <= abi::MAP_DEPTH)
    }

    /// Makes the first output from `inputs`, each with its strides, which the steps name by their order.
    pub(super) fn launch(&self, planner: &mut Planner, inputs: &[(Tensor, Dims)]) -> Result<()> {
        let shapes = Vec::from_iter(inputs.iter().map(|(tensor, strides)| (&tensor.dims[..], strides.clone())));
        let broadcast = Broadcast::strided(&shapes)?;
        let output = planner.output(0, self.float, &broadcast.dims)?;
        // The kernel loops over a few axes. Each position on any others is a launch of its own.
        let axes = &broadcast.axes[broadcast.axes.len().saturating_sub(abi::MAP_RANK as usize)..];
        let sizes = Vec::from_iter(axes.iter().map(|axis| axis.size));
        for first in (0..broadcast.count).step_by(sizes.iter().product()) {
            let mut map = abi::Map::new(&self.steps, &sizes, (output.at(first * self.float.bytes()), self.float));
            for (index, ((tensor, _), source)) in inputs.iter().zip(broadcast.sources(first)).enumerate() {
                let (float, strides) = (tensor.float(), axes.iter().map(|axis| axis.strides[index]));
                map.inputs[index] = abi::MapInput::new(tensor.address.at(source * float.bytes()), float, strides);
            }
            planner.launch(map);
        }
        Ok(())
    }
}

impl Operator for Formula {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let places = Vec::from_iter((0..abi::MAP_INPUTS).filter(|place| self.steps.contains(place)));
        let inputs: Vec<_> = places.iter().map(|&place| planner.strided(place as usize)).collect::<Result<_>>()?;
        let renumbered = |&step: &i32| places.binary_search(&step).map_or(step, |index| index as i32);
        Self { steps: self.steps.iter().map(renumbered).collect(), float: self.float }.launch(planner, &inputs)
    }
}
