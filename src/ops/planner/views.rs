//! Tensors that lie in another's memory. A part of each row is a view too, so that a `Split` costs no launch.

use std::ops::Range;

use super::Planner;
use crate::backend::{Pointer, Transfer, Work, abi};
use crate::error::Result;
use crate::ops::broadcast::strides_of;
use crate::ops::{Dims, Tensor, product};

/// A tensor's elements lie in runs of `width`, which start `stride` apart.
#[derive(Clone, Copy)]
pub struct Spacing {
    width: usize,
    stride: usize,
}

/// For the current task's operator.
impl Planner<'_> {
    /// `None` if the input is dense.
    pub(in crate::ops) fn spacing(&self, place: usize) -> Option<Spacing> {
        let id = self.input_id(place)?;
        self.spacings.iter().find(|(spaced, _)| *spaced == id).map(|&(_, spacing)| spacing)
    }

    /// An input as rows of `width` floats: the address of the first, and the elements from one's start to the next's.
    /// The address is null for an input that is omitted or empty.
    pub(in crate::ops) fn rows(&mut self, place: usize, width: usize) -> Result<(Pointer, usize)> {
        if self.spacing(place).is_some_and(|spacing| spacing.width != width) {
            self.make_dense(place)?;
        }
        Ok((self.address(place), self.spacing(place).map_or(width, |spacing| spacing.stride)))
    }

    /// An input, with the stride of each axis.
    pub(in crate::ops) fn strided(&mut self, place: usize) -> Result<(Tensor, Dims)> {
        let mut strides = strides_of(&self.tensor(place)?.dims);
        match self.spacing(place) {
            Some(Spacing { width, stride }) if strides.contains(&width) => {
                strides.iter_mut().filter(|span| **span >= width).for_each(|span| *span = *span / width * stride);
            }
            _ => self.make_dense(place)?,
        }
        Ok((self.tensor(place)?, strides))
    }

    /// Makes the output at `place` a `range` of the first input's `axis`.
    pub(in crate::ops) fn output_part(&mut self, place: usize, axis: usize, range: Range<usize>) -> Result<()> {
        let Tensor { mut dims, .. } = self.tensor(0)?;
        let inner = product("the input", &dims[axis + 1..])?;
        let (_, stride) = self.rows(0, product("the input", &dims[axis..])?)?;
        dims[axis] = range.len();
        let (whole, width, count) = (self.tensor(0)?, range.len() * inner, product("the output", &dims)?);
        let size = whole.float().bytes();
        let address = if count == 0 { whole.address } else { whole.address.at(range.start * inner * size) };
        let spacing = (count > width && stride != width).then_some(Spacing { width, stride });
        self.output_view(place, Tensor { dims, address, bytes: count * size, ..whole }, spacing)
    }

    /// Makes the output at `place` `tensor`, which lies in the first input's memory.
    pub(in crate::ops) fn output_view(&mut self, place: usize, tensor: Tensor, spacing: Option<Spacing>) -> Result<()> {
        let Some(id) = self.output_id(place) else { return Ok(()) };
        if let Some(result) = self.result(id, tensor.element, &tensor.dims, &[])?.filter(|_| tensor.bytes > 0) {
            self.copy_dense(&tensor, spacing, result.address);
        }
        if let Some(&(_, block)) = self.blocks.iter().find(|(source, _)| Some(*source) == self.input_id(0)) {
            self.workspace.hold(block);
            self.blocks.push((id, block));
        }
        self.spacings.extend(spacing.map(|spacing| (id, spacing)));
        self.values.tensors[id] = Some(tensor);
        Ok(())
    }

    /// If an input's rows lie apart, this task and all later ones get a dense copy.
    pub(super) fn make_dense(&mut self, place: usize) -> Result<()> {
        let (Some(id), Some(spacing)) = (self.input_id(place), self.spacing(place)) else { return Ok(()) };
        let tensor = self.tensor(place)?;
        let block = self.workspace.take(tensor.bytes)?;
        self.copy_dense(&tensor, Some(spacing), block.address);
        self.scratch.extend(self.blocks.extract_if(.., |(holder, _)| *holder == id).map(|(_, block)| block));
        self.blocks.push((id, block));
        self.spacings.retain(|(spaced, _)| *spaced != id);
        self.values.tensors[id] = Some(Tensor { address: block.address, ..tensor });
        Ok(())
    }

    fn copy_dense(&mut self, tensor: &Tensor, spacing: Option<Spacing>, to: Pointer) {
        let Some(Spacing { width, stride }) = spacing else {
            return self.add_work(Work::Copy(Transfer { to, from: tensor.address, bytes: tensor.bytes }));
        };
        let rows = tensor.bytes / tensor.float().bytes() / width;
        self.launch(abi::Map::copy(tensor.float(), [rows, width], (tensor.address, stride), (to, width)));
    }
}
