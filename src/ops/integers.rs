//! The arithmetic of integer tensors, on the host. As in ONNX Runtime, a `ReduceSum` saturates, and all else wraps
//! around.

use super::broadcast::Broadcast;
use super::layout::joined_dims;
use super::planner::{IntegerInputs, Planner};
use super::schema::{Checked, Schema};
use super::shape::{axis_of, within};
use super::tensor::saturate;
use super::{Arithmetic, Element, Integers, Node, Operator, Setup, product};
use crate::error::{Error, Result};
use crate::quant::zeroed;

pub const SLICE: Schema = Schema::onnx(10..=13, &["data", "starts", "ends", "axes"], check_slice);

#[derive(Clone, Copy)]
pub enum IntegerOperator {
    Binary(Arithmetic),
    Cast(Element),
    Sum { keeps_dims: bool, needs_axes: bool },
    Concat { axis: i64, parts: usize },
    Slice,
}

/// Only a list, such as a shape.
fn check_slice(node: &Node, _: Setup) -> Checked {
    node.integer(0)?;
    if node.input(0)?.input.shape.as_ref().is_none_or(|shape| shape.0.len() != 1) {
        return Err(Error::Unsupported("the data is not known to have one axis".into()));
    }
    Ok(Box::new(IntegerOperator::Slice))
}

impl Operator for IntegerOperator {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let operator = *self;
        planner.compute_integers(move |inputs| operator.compute(inputs))
    }
}

impl IntegerOperator {
    fn compute(self, inputs: IntegerInputs) -> Result<Integers> {
        let input = inputs.required(0)?;
        match self {
            Self::Cast(to) => Integers::from_fn(to, input.dims.clone(), |index| input.values[index]),
            Self::Binary(arithmetic) => binary(arithmetic, input, inputs.required(1)?),
            Self::Concat { axis, parts } => {
                let parts: Vec<_> = (0..parts).map(|place| inputs.required(place)).collect::<Result<_>>()?;
                concat(axis_of(axis, input.dims.len())?, &parts)
            }
            Self::Slice => {
                let (&[start], &[end]) = (&inputs.required(1)?.values[..], &inputs.required(2)?.values[..]) else {
                    return Err(Error::Invalid("a list has one start and one end".into()));
                };
                inputs
                    .optional(3)
                    .iter()
                    .flat_map(|axes| &axes.values)
                    .try_for_each(|&axis| axis_of(axis, 1).map(drop))?;
                let part = &input.values[within(start, end, input.values.len())];
                Integers::from_fn(input.element, vec![part.len()], |index| part[index])
            }
            Self::Sum { keeps_dims, needs_axes } => {
                let axes = inputs.optional(1).map_or(&[][..], |axes| &axes.values);
                let mut is_summed = vec![axes.is_empty() && !needs_axes; input.dims.len()];
                for &axis in axes {
                    is_summed[axis_of(axis, input.dims.len())?] = true;
                }
                sum(input, &is_summed, keeps_dims)
            }
        }
    }
}

fn binary(arithmetic: Arithmetic, left: &Integers, right: &Integers) -> Result<Integers> {
    let apply = match arithmetic {
        Arithmetic::Add => i64::wrapping_add,
        Arithmetic::Sub => i64::wrapping_sub,
        Arithmetic::Mul => i64::wrapping_mul,
        Arithmetic::Div => unreachable!("it is declined at load"),
    };
    let broadcast = Broadcast::of(&[&left.dims, &right.dims])?;
    Integers::from_fn(left.element, broadcast.dims.clone(), |index| {
        let [from_left, from_right, ..] = broadcast.sources(index);
        apply(left.values[from_left], right.values[from_right])
    })
}

fn concat(axis: usize, parts: &[&Integers]) -> Result<Integers> {
    let dims = joined_dims(axis, parts.iter().map(|part| &part.dims[..]))?;
    let rows = if dims.contains(&0) { 0 } else { product("the output", &dims[..axis])? };
    let row_of = |row: usize| {
        parts.iter().flat_map(move |part| {
            let width = part.values.len() / rows;
            &part.values[row * width..][..width]
        })
    };
    Ok(Integers { element: parts[0].element, dims, values: (0..rows).flat_map(row_of).copied().collect() })
}

fn sum(input: &Integers, is_summed: &[bool], keeps_dims: bool) -> Result<Integers> {
    let axes = || input.dims.iter().copied().zip(is_summed.iter().copied());
    let kept = Vec::from_iter(axes().map(|(size, is_summed)| if is_summed { 1 } else { size }));
    let mut totals = zeroed::<i128>(product("the output", &kept)?)?;
    let broadcast = Broadcast::of(&[&input.dims, &kept])?;
    // An attention mask is long, and its rows each go to one total.
    let run = broadcast.axes.last().filter(|axis| axis.strides[1] == 0).map_or(1, |axis| axis.size);
    for (index, values) in input.values.chunks(run).enumerate() {
        let total = &mut totals[broadcast.sources(index * run)[1]];
        *total += values.iter().map(|&value| i128::from(value)).sum::<i128>();
    }
    let dims =
        if keeps_dims { kept } else { axes().filter(|(_, is_summed)| !is_summed).map(|(size, _)| size).collect() };
    Integers::from_fn(input.element, dims, |index| saturate(totals[index], input.element))
}
