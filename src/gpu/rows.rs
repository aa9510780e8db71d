//! Activations on the device, and their staging into the form that a GEMM reads.

use super::{Device, Kind, Pointer, Stream, abi, int};
use crate::backend::type_code;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::plan::scratch::{Staged, int8_stride};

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
    Half(Float),
    Int8,
}

/// Rows of a kernel's precision that it can read.
#[derive(Clone, Copy)]
pub struct GemmInput {
    pub values: Pointer,
    pub row_scales: Pointer,
    pub stride: usize,
}

/// A block of scratch, and the place in it for staged rows.
type Room = (Pointer, Staged);

impl Rows {
    /// Some rows of a graph's tensor.
    pub fn of_tensor(tensor: Pointer, float: Float, width: usize, rows: &std::ops::Range<usize>) -> Self {
        Self { pointer: tensor.at(rows.start * width * float.bytes()), float, count: rows.len(), width, stride: width }
    }

    /// An array in scratch.
    pub fn padded(kind: Kind, pointer: Pointer, float: Float, width: usize, count: usize) -> Self {
        Self { pointer, float, count, width, stride: kind.stride(width) }
    }

    /// These very rows, if a GEMM can read them where they are.
    pub fn in_place(&self, kind: Kind, precision: Precision) -> Option<GemmInput> {
        let input = GemmInput { values: self.pointer, row_scales: Pointer::NULL, stride: self.stride };
        (kind.can_read(self.pointer.0, self.stride) && precision == Precision::Half(self.float)).then_some(input)
    }

    /// These rows if a GEMM can read them, else a copy that is enqueued to `to`.
    ///
    /// # Safety
    /// The rows, `to` and `stream` are valid on `device`.
    pub unsafe fn for_gemm(
        &self,
        device: &Device,
        stream: Stream,
        to: Room,
        precision: Precision,
    ) -> Result<GemmInput> {
        match self.in_place(device.kind(), precision) {
            Some(input) => Ok(input),
            // SAFETY: the caller's promise.
            None => unsafe { self.stage(device, stream, to, precision, (Pointer::NULL, self.count)) },
        }
    }

    /// Enqueues a copy of the `count` rows that `gather` lists, or with a null list of the first `count`.
    ///
    /// # Safety
    /// As [`Self::for_gemm`], and the list too.
    pub unsafe fn stage(
        &self,
        device: &Device,
        stream: Stream,
        (scratch, staged): Room,
        precision: Precision,
        (gather, count): (Pointer, usize),
    ) -> Result<GemmInput> {
        let quantize = precision == Precision::Int8;
        let stride = if quantize { int8_stride(self.width) } else { device.kind().stride(self.width) };
        let is_scaled = precision != Precision::Half(self.float);
        let row_scales = if is_scaled { scratch.at(staged.row_scales) } else { Pointer::NULL };
        let copy = GemmInput { values: scratch.at(staged.values), row_scales, stride };
        let stage = abi::Stage {
            input: self.pointer,
            output: copy.values,
            row_scales,
            input_type: type_code(self.float),
            rows: int(count),
            width: int(self.width),
            input_stride: int(self.stride),
            output_stride: int(stride),
            quantize: quantize.into(),
            gather,
        };
        // SAFETY: the caller's promise.
        device.library.check(unsafe { (device.library.stage)(device.queue(stream), &stage) })?;
        Ok(copy)
    }
}
