//! The operators that take a tensor's last axis as a whole. Routers that are spelled out in ONNX use most of them.

use super::integers;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{expect_dims, int32};
use super::{Dims, Element, Integers, Node, Operator, Setup, Tensor, at_most, product, with_width};
use crate::backend::{Kernel, Pointer, abi, type_code};
use crate::error::{Error, Result};

pub const SOFTMAX: Schema = Schema { attributes: &[&["axis"]], ..Schema::onnx(13..=13, &["input"], check_softmax) };
pub const LP_NORM: Schema = Schema { attributes: &[&["axis", "p"]], ..Schema::onnx(1..=22, &["input"], check_lp_norm) };
pub const REDUCE_SUM: Schema = Schema {
    attributes: &[&["keepdims", "noop_with_empty_axes"]],
    ..Schema::onnx(13..=13, &["data", "axes"], check_sum)
};
pub const TOP_K: Schema =
    Schema { attributes: &[&["axis", "largest", "sorted"]], ..Schema::onnx(10..=24, &["X", "K"], check_top) };
pub const GATHER_ELEMENTS: Schema = Schema {
    attributes: &[&["axis"]],
    ..Schema::onnx(11..=13, &["data", "indices"], |node, _| check_picking(node, Rowwise::Gather))
};
pub const SCATTER_ELEMENTS: Schema = Schema {
    attributes: &[&["axis", "reduction"]],
    ..Schema::onnx(11..=18, &["data", "indices", "updates"], |node, _| check_picking(node, Rowwise::Scatter))
};

/// The kernel compares each element with this many others at most, which suits a router and not a vocabulary.
const MAX_COMPARED: usize = 1024;

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Rowwise {
    fn name(&self) -> &'static str {
        "rowwise"
    }
}

#[derive(Clone, Copy)]
enum Rowwise {
    Softmax,
    Unit,
    Sum { keeps_dims: bool },
    Top,
    Gather,
    Scatter,
}

/// What the graph declares of an input's sizes.
fn declared(node: &Node, place: usize) -> Result<Dims<Option<usize>>> {
    Ok(node.input(place)?.input.shape.clone().map(|shape| shape.0).unwrap_or_default())
}

fn expect_last_axis(node: &Node, axis: i64) -> Result<()> {
    node.float(&[0])?;
    let rank = declared(node, 0)?.len() as i64;
    if axis != -1 && axis != rank - 1 {
        return Err(Error::Unsupported(format!("axis {axis} is not known to be the last")));
    }
    Ok(())
}

fn expect_short_rows(node: &Node, place: usize) -> Result<()> {
    let width = declared(node, place)?.last().copied().flatten();
    let width = width.ok_or_else(|| Error::Unsupported("the size of the axis is unknown".into()))?;
    at_most("the size of the axis", width, MAX_COMPARED)
}

fn check_softmax(node: &Node, _: Setup) -> Checked {
    expect_last_axis(node, node.int("axis", -1)?)?;
    Ok(Box::new(Rowwise::Softmax))
}

fn check_lp_norm(node: &Node, _: Setup) -> Checked {
    expect_last_axis(node, node.int("axis", -1)?)?;
    node.attributes.int_among("p", 2, &[2])?;
    Ok(Box::new(Rowwise::Unit))
}

fn check_sum(node: &Node, _: Setup) -> Checked {
    let keeps_dims = node.attributes.int_among("keepdims", 1, &[0, 1])? == 1;
    if node.integer(0).is_ok() {
        let needs_axes = node.attributes.flag("noop_with_empty_axes")?;
        return Ok(Box::new(integers::IntegerOperator::Sum { keeps_dims, needs_axes }));
    }
    let axis = node.at(1).and_then(|axes| axes.bytes().try_into().ok()).map(i64::from_le_bytes);
    expect_last_axis(node, axis.ok_or_else(|| Error::Unsupported("the axes are not one constant".into()))?)?;
    Ok(Box::new(Rowwise::Sum { keeps_dims }))
}

fn check_top(node: &Node, _: Setup) -> Checked {
    expect_last_axis(node, node.int("axis", -1)?)?;
    expect_short_rows(node, 0)?;
    node.attributes.int_among("largest", 1, &[1])?;
    Ok(Box::new(Rowwise::Top))
}

fn check_picking(node: &Node, operator: Rowwise) -> Checked {
    node.float(&[0, 2])?;
    node.integer(1)?;
    node.attributes.text_among("reduction", "none", &["none"])?;
    if declared(node, 1)?.len() != 2 || ![1, -1].contains(&node.int("axis", 0)?) {
        return Err(Error::Unsupported("only the last of two axes is supported".into()));
    }
    expect_short_rows(node, 1)?;
    Ok(Box::new(operator))
}

impl Operator for Rowwise {
    fn reads_rows(&self, place: usize) -> bool {
        place == 0
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(0)?;
        let (&width, lead) = input.dims.split_last().ok_or_else(|| Error::Invalid("the input has no axis".into()))?;
        let (address, stride) = planner.rows(0, width)?;
        let mut launch = abi::Rowwise {
            input: address,
            input_stride: stride as i64,
            rows: product("the input", lead)? as i64,
            width: int32("the size of the axis", width)?,
            type_: type_code(input.float()),
            ..Default::default()
        };
        let (function, dims) = match *self {
            Self::Softmax => (abi::ROW_SOFTMAX, input.dims.clone()),
            Self::Unit => (abi::ROW_UNIT, input.dims.clone()),
            Self::Sum { keeps_dims: true } => (abi::ROW_SUM, with_width(&input.dims, 1)),
            Self::Sum { keeps_dims: false } => (abi::ROW_SUM, lead.into()),
            Self::Top => {
                let count = planner.depend_on(move |inputs| count_of(inputs.required(1)?, width))?;
                let dims = with_width(&input.dims, count);
                (launch.count, launch.positions) = (count as i32, planner.index_output(1, &dims)?);
                (abi::ROW_TOP, dims)
            }
            Self::Gather => {
                let dims = take_indices(planner, &input, &mut launch)?;
                launch.rows = launch.index_rows;
                (abi::ROW_GATHER, dims)
            }
            Self::Scatter => {
                expect_dims("updates", &planner.tensor(2)?.dims, &take_indices(planner, &input, &mut launch)?)?;
                launch.updates = planner.address(2);
                (abi::ROW_SCATTER, input.dims.clone())
            }
        };
        let output = planner.output(0, input.float(), &dims)?;
        if !dims.contains(&0) {
            planner.launch(abi::Rowwise { function, output, ..launch });
        }
        Ok(())
    }
}

fn count_of(given: &Integers, width: usize) -> Result<usize> {
    let count = <[i64; 1]>::try_from(&given.values[..]).ok().and_then(|[count]| usize::try_from(count).ok());
    let count = count.filter(|&count| count <= width);
    count.ok_or_else(|| Error::Invalid(format!("input K: expected one count up to {width}, found {:?}", given.values)))
}

/// Gives their sizes. Those that a `TopK` has made are in the back end's memory, and all others on the host.
fn take_indices(planner: &mut Planner, data: &Tensor, launch: &mut abi::Rowwise) -> Result<Dims> {
    let (made, width) = (planner.optional(1), launch.width as usize);
    launch.index_step = if made.as_ref().is_some_and(|made| made.element == Element::I64) { 2 } else { 1 };
    let dims = planner.depend_on(move |inputs| {
        let Some(made) = &made else {
            let indices = inputs.required(1)?;
            return indices.expect_within(width).map(|()| Dims::from_slice(&indices.dims));
        };
        Ok(made.dims.clone())
    })?;
    let (&[rows, count], &[data_rows, _]) = (&dims[..], &data.dims[..]) else {
        return Err(Error::Invalid("the data and the indices must have two axes".into()));
    };
    if rows > data_rows {
        return Err(Error::Invalid(format!("the indices have {rows} rows, and the data has {data_rows}")));
    }
    (launch.index_rows, launch.count) = (rows as i64, int32("the number of indices", count)?);
    launch.indices = if rows * count == 0 { Pointer::NULL } else { planner.upload(1)? };
    Ok(dims)
}
