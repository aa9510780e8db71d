//! Activations on the device, and their staging into the form that a GEMM reads.

use super::{Device, Pointer, Stream, abi, int};
use crate::error::Result;
use crate::float::Float;
use crate::plan::scratch::{Staged, int8_stride, stride};

/// A row-major matrix.
#[derive(Clone, Copy)]
pub struct Rows {
    pub pointer: Pointer,
    pub float: Float,
    pub count: usize,
    pub width: usize,
    /// In elements. What lies between `width` and this meets only weights of zero.
    pub stride: usize,
}

/// The elements that a kernel reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Half,
    Int8,
}

/// Rows of a kernel's precision that are aligned to 16 bytes.
#[derive(Clone, Copy)]
pub struct GemmInput {
    pub values: Pointer,
    pub row_scales: Pointer,
    pub stride: usize,
}

impl Rows {
    /// Some rows of a graph's tensor.
    pub fn of_tensor(tensor: Pointer, float: Float, width: usize, rows: &std::ops::Range<usize>) -> Self {
        Self { pointer: tensor.at(rows.start * width * float.bytes()), float, count: rows.len(), width, stride: width }
    }

    /// An array in scratch.
    pub fn padded(pointer: Pointer, float: Float, width: usize, count: usize) -> Self {
        Self { pointer, float, count, width, stride: stride(width) }
    }

    /// These very rows, if a GEMM can read them where they are.
    pub fn in_place(&self, precision: Precision) -> Option<GemmInput> {
        let aligned = self.stride.is_multiple_of(8) && self.pointer.0.is_multiple_of(16);
        let input = GemmInput { values: self.pointer, row_scales: Pointer::NULL, stride: self.stride };
        (aligned && precision == Precision::Half && self.float != Float::F32).then_some(input)
    }

    /// These rows if a GEMM can read them, else a copy that is enqueued to `staged` within `scratch`.
    ///
    /// # Safety
    /// The rows, `staged` and `stream` are valid on `device`.
    pub unsafe fn for_gemm(
        &self,
        device: &Device,
        stream: Stream,
        scratch: Pointer,
        staged: Staged,
        precision: Precision,
    ) -> Result<GemmInput> {
        if let Some(input) = self.in_place(precision) {
            return Ok(input);
        }
        let quantize = precision == Precision::Int8;
        let stride = if quantize { int8_stride(self.width) } else { stride(self.width) };
        let row_scales =
            if quantize || self.float == Float::F32 { scratch.at(staged.row_scales) } else { Pointer::NULL };
        let copy = GemmInput { values: scratch.at(staged.values), row_scales, stride };
        let stage = abi::Stage {
            input: self.pointer,
            output: copy.values,
            row_scales,
            input_type: abi::type_code(self.float),
            rows: int(self.count),
            width: int(self.width),
            input_stride: int(self.stride),
            output_stride: int(stride),
            quantize: quantize.into(),
        };
        // SAFETY: the caller's promise.
        device.library.check(unsafe { (device.library.stage)(device.queue(stream), &stage) })?;
        Ok(copy)
    }
}
