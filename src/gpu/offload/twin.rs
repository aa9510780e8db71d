//! The device's routes, computed with the very bits that the host would give them.

use super::Function;
use crate::backend::type_code;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::gemm::activation_codes;
use crate::gpu::rows::Rows;
use crate::gpu::scratch::Scratch;
use crate::gpu::{Device, Kind, Pointer, Stream, abi, int};
use crate::problem::{self, Finish};
use crate::quant::Format;
use crate::quant::gpu::{ATOM, Layout};

pub struct Twin {
    problem: problem::Moe,
    /// The device's part of FC1 and of FC2.
    pub(super) weights: [abi::Weights; 2],
    pub(super) codings: [abi::Coding; 2],
    function: Function<abi::Twin>,
    scratch: Scratch,
}

impl Twin {
    /// `None` unless both layouts are quantized.
    pub fn new(
        device: &'static Device,
        problem: problem::Moe,
        layouts: &[Layout; 2],
        weights: [abi::Weights; 2],
    ) -> Result<Option<Self>> {
        let [Some(fc1), Some(fc2)] = layouts.each_ref().map(coding) else { return Ok(None) };
        // SAFETY: that is the function's structure.
        let function = unsafe { Function::named(device, "twin") }?;
        Ok(Some(Self { problem, weights, codings: [fc1, fc2], function, scratch: Scratch::default() }))
    }

    /// Fills the rows of `outputs` whose experts are on the device. The others stay as they are, unless `between` fills
    /// their activations, which it is given after FC1, and returns the channels of FC2 that it has fetched for them.
    ///
    /// # Safety
    /// The weights, the tiles with their `tokens_of_rows`, `x` and `outputs` are valid on `stream`.
    pub unsafe fn launch(
        &self,
        stream: Stream,
        (tiles, tokens_of_rows): (abi::PlacedTiles, Pointer),
        [x, outputs]: [Rows; 2],
        between: impl FnOnce(Rows) -> Result<Option<abi::Weights>>,
    ) -> Result<()> {
        let coded = |rows: usize, width: usize| rows * width.div_ceil(ATOM) * abi::TWIN_ATOM_BYTES as usize;
        let problem::Moe { inter, activation, .. } = self.problem;
        let inner_bytes = outputs.count * Kind::Cuda.stride(inter) * size_of::<f32>();
        let bytes = inner_bytes + coded(x.count, x.width).max(coded(outputs.count, inter));
        let lease = self.scratch.lease(self.function.device, stream, bytes)?;
        let inner = Rows::padded(Kind::Cuda, lease.pointer(), Float::F32, inter, outputs.count);
        let multiply =
            |index: usize, (input, gather): (Rows, Pointer), activation, output: Rows, fetched: Option<_>| {
                if self.weights[index].experts == 0 && fetched.is_none() {
                    return Ok(());
                }
                let launch = abi::Twin {
                    weights: self.weights[index],
                    fetched: fetched.unwrap_or_default(),
                    tiles,
                    input: input.pointer,
                    gather,
                    scratch: lease.pointer().at(inner_bytes),
                    output: output.pointer,
                    activation: activation_codes(activation),
                    coding: self.codings[index],
                    input_type: type_code(input.float),
                    input_rows: int(input.count),
                    input_width: int(input.width),
                    input_stride: int(input.stride),
                    is_coarse: self.problem.int8_activations.into(),
                    output_width: int(output.width),
                    output_stride: int(output.stride),
                };
                // SAFETY: the caller's promise, and the lease covers the rest.
                unsafe { self.function.launch(stream, &launch) }
            };
        multiply(0, (x, tokens_of_rows), activation, inner, None)?;
        multiply(1, (inner, Pointer::NULL), Finish::NONE.activation, outputs, between(inner)?)
    }
}

fn coding(layout: &Layout) -> Option<abi::Coding> {
    let Format::Int(format) = layout.format else { return None };
    Some(abi::Coding { bits: int(format.code.bits()), is_fp4: layout.is_fp4.into(), type_: type_code(layout.element) })
}
