//! `Gather` and `GatherBlockQuantized`.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{axis_of, expect_dims, int32};
use super::{Element, Integers, Node, Operator, Setup, at_most, product};
use crate::backend::{Kernel, abi, type_code};
use crate::error::{Error, Result};
use crate::problem::MAX_WIDTH;

pub const GATHER: Schema = Schema { attributes: &[&["axis"]], ..Schema::onnx(1..=13, &["data", "indices"], check) };
pub const QUANTIZED: Schema = Schema {
    attributes: &[&["bits", "block_size", "gather_axis", "quantize_axis"]],
    ..Schema::microsoft(&["data", "indices", "scales", "zero_points"], check_quantized)
};

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Gather {
    fn name(&self) -> &'static str {
        "gather"
    }
}

pub struct Gather {
    axis: i64,
    quantization: Option<Quantization>,
    /// Integers are gathered on the host.
    has_kernel: bool,
}

#[derive(Clone, Copy)]
struct Quantization {
    bits: usize,
    block: usize,
}

fn check(node: &Node, _: Setup) -> Checked {
    node.integer(0).map(drop).or_else(|_| node.float(&[0]).map(drop))?;
    node.integer(1)?;
    Ok(Box::new(Gather { axis: node.int("axis", 0)?, quantization: None, has_kernel: node.integer(0).is_err() }))
}

fn check_quantized(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0])?;
    for place in [0, 3].into_iter().filter(|&place| node.at(place).is_some()) {
        node.element(place, |element| element == Element::U8)?;
    }
    node.integer(1)?;
    node.float(&[2])?;
    let bits = node.attributes.int_among("bits", 4, &[2, 4, 8])? as usize;
    let block = node.int("block_size", 128)?;
    let Some(block) = usize::try_from(block).ok().filter(|block| *block >= 16 && block.is_power_of_two()) else {
        return Err(Error::Unsupported(format!("block_size {block} is not a power of two from 16 up")));
    };
    at_most("block_size", block, MAX_WIDTH)?;
    let shape = node.input(0)?.input.shape.as_ref();
    let rank = shape.ok_or_else(|| Error::Unsupported("the rank of the data is unknown".into()))?.0.len();
    let axes = [axis_of(node.int("gather_axis", 0)?, rank)?, axis_of(node.int("quantize_axis", 1)?, rank)?];
    if rank < 2 || axes != [0, rank - 1] {
        return Err(Error::Unsupported("only the first axis is gathered, and only the last one is quantized".into()));
    }
    Ok(Box::new(Gather { axis: 0, quantization: Some(Quantization { bits, block }), has_kernel: true }))
}

impl Operator for Gather {
    fn may_leave_on_device(&self, place: usize) -> bool {
        self.has_kernel && place == 1
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let Self { axis, quantization, .. } = *self;
        let Some(table) = planner.optional(0) else {
            return planner
                .compute_integers(move |inputs| gather_integers(inputs.required(0)?, inputs.required(1)?, axis));
        };
        let mut table_dims = table.dims.to_vec();
        let axis = axis_of(axis, table_dims.len())?;
        let line = quantization.map_or(Ok(0), |quantization| quantization.unpack(planner, &mut table_dims))?;
        let (before, entries, after) = (&table_dims[..axis], table_dims[axis], &table_dims[axis + 1..]);
        let on_device = planner.optional(1).map(|indices| indices.dims.to_vec());
        let index_dims = planner.depend_on(move |inputs| {
            if let Some(dims) = &on_device {
                return Ok(dims.clone());
            }
            let indices = inputs.required(1)?;
            // The quantized operator's schema answers an index out of range with zeros.
            if quantization.is_none() {
                indices.expect_within(entries)?;
            }
            Ok(indices.dims.clone())
        })?;
        let dims = [before, &index_dims, after].concat();
        let float = planner.optional(2).as_ref().unwrap_or(&table).float();
        let output = planner.output(0, float, &dims)?;
        if dims.contains(&0) {
            return Ok(());
        }
        let Quantization { bits, block } = quantization.unwrap_or(Quantization { bits: 0, block: 0 });
        let gather = abi::Gather {
            entries: int32("the size of the axis", entries)?.into(),
            table: table.address,
            scales: planner.address(2),
            zeros: planner.address(3),
            indices: planner.upload(1)?,
            output,
            outer: product("the data", before)? as i64,
            count: product("the indices", &index_dims)? as i64,
            width: product("the data", after)? as i64,
            type_: type_code(float),
            bits: bits as i32,
            line: int32("the size of the quantized axis", line)?,
            block: block as i32,
        };
        planner.launch(gather);
        Ok(())
    }
}

fn gather_integers(table: &Integers, indices: &Integers, axis: i64) -> Result<Integers> {
    let axis = axis_of(axis, table.dims.len())?;
    let (before, entries, after) = (&table.dims[..axis], table.dims[axis], &table.dims[axis + 1..]);
    indices.expect_within(entries)?;
    let width = product("the data", after)?;
    let count = indices.values.len();
    Integers::from_fn(table.element, [before, &indices.dims, after].concat(), |index| {
        let entry = Integers::position(indices.values[index / width % count], entries).unwrap_or(0);
        table.values[(index / width / count * entries + entry) * width + index % width]
    })
}

impl Quantization {
    /// Turns the last of `dims` from bytes into codes, and gives it. The scales and zero points must fit that.
    fn unpack(self, planner: &Planner, dims: &mut [usize]) -> Result<usize> {
        let (last, lead) = dims.split_last_mut().expect("the gathered axis exists");
        *last = product("the data", &[*last, 8 / self.bits])?;
        let blocks = last.div_ceil(self.block);
        expect_dims("scales", &planner.tensor(2)?.dims, &[lead, &[blocks][..]].concat())?;
        if let Some(zeros) = planner.optional(3) {
            expect_dims("zero_points", &zeros.dims, &[lead, &[(blocks * self.bits).div_ceil(8)][..]].concat())?;
        }
        Ok(*last)
    }
}
