//! `Gather` and `GatherBlockQuantized`.

use super::stated::{Stated, axis_of, expect_dims, float_of, int32};
use super::{Integers, Operation};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};
use crate::ops::{Element, Tensor, at_most, product};
use crate::problem::MAX_WIDTH;

pub struct Gather {
    axis: i64,
    quantization: Option<Quantization>,
}

#[derive(Clone, Copy)]
struct Quantization {
    bits: usize,
    block: usize,
}

pub fn check(node: &Stated) -> Result<Operation> {
    node.integer(0).map(drop).or_else(|_| node.float(&[0]).map(drop))?;
    node.integer(1)?;
    Ok(Operation::Gather(Gather { axis: node.int("axis", 0)?, quantization: None }))
}

pub fn check_quantized(node: &Stated) -> Result<Operation> {
    node.expect_only(4, &[0])?;
    for place in [0, 3].into_iter().filter(|&place| node.optional(place).is_some()) {
        node.element(place, |element| (element == Element::U8).then_some(()))?;
    }
    node.integer(1)?;
    node.float(&[2])?;
    let (bits, block) = (node.node.attributes.int_among("bits", 4, &[2, 4, 8])? as usize, node.int("block_size", 128)?);
    let Some(block) = usize::try_from(block).ok().filter(|block| *block >= 16 && block.is_power_of_two()) else {
        return Err(Error::Unsupported(format!("block_size {block} is not a power of two from 16 up")));
    };
    at_most("block_size", block, MAX_WIDTH)?;
    let rank = node.input(0)?.rank().ok_or_else(|| Error::Unsupported("the rank of the data is unknown".into()))?;
    let axes = [axis_of(node.int("gather_axis", 0)?, rank)?, axis_of(node.int("quantize_axis", 1)?, rank)?];
    if rank < 2 || axes != [0, rank - 1] {
        return Err(Error::Unsupported("only the first axis is gathered, and only the last one is quantized".into()));
    }
    Ok(Operation::Gather(Gather { axis: 0, quantization: Some(Quantization { bits, block }) }))
}

impl Gather {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let (indices, mut table_dims) = (step.integers(1)?, step.dims(0)?.to_vec());
        let axis = axis_of(self.axis, table_dims.len())?;
        let line = self.quantization.map_or(Ok(0), |quantization| quantization.unpack(step, &mut table_dims))?;
        let (before, entries, after) = (&table_dims[..axis], table_dims[axis], &table_dims[axis + 1..]);
        // The quantized operator's schema answers such an index with zeros.
        let outside = indices.values.iter().find(|&&index| Integers::position(index, entries).is_none());
        if let (Some(index), None) = (outside, self.quantization) {
            return Err(Error::Invalid(format!("index {index} is out of range for an axis of size {entries}")));
        }
        let (dims, count) = ([before, &indices.dims, after].concat(), indices.values.len());
        let (outer, width) = (product("the data", before)?, product("the data", after)?);
        if let Ok(table) = step.integers(0) {
            let entry = |index: usize| Integers::position(indices.values[index / width % count], entries).unwrap_or(0);
            let source = |index: usize| (index / width / count * entries + entry(index)) * width + index % width;
            return step.output_integers(Integers::from_fn(table.element, dims, |index| table.values[source(index)])?);
        }
        let (table, scales) = (step.tensor(0)?, step.optional(2));
        let float = float_of(scales.as_ref().unwrap_or(&table));
        let output = step.output(0, float, &dims)?;
        if dims.contains(&0) {
            return Ok(());
        }
        let address = |tensor: Option<Tensor>| tensor.map_or(Pointer::NULL, |tensor| tensor.address);
        let Quantization { bits, block } = self.quantization.unwrap_or(Quantization { bits: 0, block: 0 });
        let gather = abi::Gather {
            entries: int32("the size of the axis", entries)?.into(),
            table: table.address,
            scales: address(scales),
            zeros: address(step.optional(3)),
            indices: step.on_device(1)?,
            output,
            outer: outer as i64,
            count: count as i64,
            width: width as i64,
            graph_type: type_code(float),
            bits: bits as i32,
            line: int32("the size of the quantized axis", line)?,
            block: block as i32,
        };
        step.launch(Kernel::Gather(gather));
        Ok(())
    }
}

impl Quantization {
    /// Turns the last of `dims` from bytes into codes, and gives it. The scales and zero points must fit that.
    fn unpack(self, step: &Step, dims: &mut [usize]) -> Result<usize> {
        let (last, lead) = dims.split_last_mut().expect("the gathered axis exists");
        *last = product("the data", &[*last, 8 / self.bits])?;
        let blocks = last.div_ceil(self.block);
        expect_dims("scales", &step.tensor(2)?.dims, &[lead, &[blocks][..]].concat())?;
        if let Some(zeros) = step.optional(3) {
            expect_dims("zero_points", &zeros.dims, &[lead, &[(blocks * self.bits).div_ceil(8)][..]].concat())?;
        }
        Ok(*last)
    }
}
