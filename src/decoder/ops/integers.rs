//! Integer tensors and their arithmetic, on the host. As in ONNX Runtime, a `ReduceSum` saturates, and
//! all else wraps around.

use super::Arithmetic;
use super::broadcast::Broadcast;
use super::stated::{Stated, axis_of};
use crate::decoder::step::Step;
use crate::error::Result;
use crate::ops::{Element, product};
use crate::quant::zeroed;

#[derive(Debug, PartialEq, Eq)]
pub struct Integers {
    /// int32 or int64.
    pub element: Element,
    pub dims: Vec<usize>,
    pub values: Vec<i64>,
}

impl Integers {
    /// `value` gets each index in order.
    pub fn from_fn(element: Element, dims: Vec<usize>, value: impl Fn(usize) -> i64) -> Result<Self> {
        let narrow = |value: i64| if element == Element::I32 { (value as i32).into() } else { value };
        let mut values = zeroed(product("the output", &dims)?)?;
        values.iter_mut().enumerate().for_each(|(index, slot)| *slot = narrow(value(index)));
        Ok(Self { element, dims, values })
    }

    pub fn decode(element: Element, dims: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        Self::from_fn(element, dims, |index| match element {
            Element::I32 => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            _ => i64::from_le_bytes(bytes.as_chunks().0[index]),
        })
    }

    /// A value that does not fit saturates.
    pub fn encode(&self, element: Element) -> Result<Vec<u8>> {
        let size = if element == Element::I32 { 4 } else { 8 };
        let mut bytes = zeroed(self.values.len() * size)?;
        for (to, &value) in bytes.chunks_mut(size).zip(&self.values) {
            to.copy_from_slice(&saturate(value.into(), element).to_le_bytes()[..size]);
        }
        Ok(bytes)
    }

    /// Where `index` points among `count` things, if it does. A negative one counts from the end.
    pub fn position(index: i64, count: usize) -> Option<usize> {
        usize::try_from(if index < 0 { index + count as i64 } else { index }).ok().filter(|&position| position < count)
    }
}

fn saturate(value: i128, element: Element) -> i64 {
    let largest = if element == Element::I32 { i32::MAX.into() } else { i64::MAX };
    value.clamp((-largest - 1).into(), largest.into()) as i64
}

pub enum Operation {
    Binary(Arithmetic),
    Cast(Element),
    Sum { keeps_dims: bool, needs_axes: bool },
}

pub fn check_sum(node: &Stated) -> Result<super::Operation> {
    node.integer(0)?;
    let keeps_dims = node.node.attributes.int_among("keepdims", 1, &[0, 1])? == 1;
    let needs_axes = node.node.attributes.flag("noop_with_empty_axes")?;
    Ok(super::Operation::Integer(Operation::Sum { keeps_dims, needs_axes }))
}

impl Operation {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let input = step.integers(0)?;
        let output = match *self {
            Self::Cast(to) => Integers::from_fn(to, input.dims.clone(), |index| input.values[index])?,
            Self::Binary(arithmetic) => binary(arithmetic, &input, &*step.integers(1)?)?,
            Self::Sum { keeps_dims, needs_axes } => {
                let axes = step.integers(1).ok();
                let axes = axes.as_ref().map_or(&[][..], |axes| &axes.values);
                let mut is_summed = vec![axes.is_empty() && !needs_axes; input.dims.len()];
                for &axis in axes {
                    is_summed[axis_of(axis, input.dims.len())?] = true;
                }
                sum(&input, &is_summed, keeps_dims)?
            }
        };
        step.output_integers(output)
    }
}

fn binary(arithmetic: Arithmetic, left: &Integers, right: &Integers) -> Result<Integers> {
    let apply = match arithmetic {
        Arithmetic::Add => i64::wrapping_add,
        Arithmetic::Sub => i64::wrapping_sub,
        Arithmetic::Mul => i64::wrapping_mul,
    };
    let broadcast = Broadcast::of([&left.dims, &right.dims])?;
    Integers::from_fn(left.element, broadcast.dims.clone(), |index| {
        let [from_left, from_right] = broadcast.sources(index);
        apply(left.values[from_left], right.values[from_right])
    })
}

fn sum(input: &Integers, is_summed: &[bool], keeps_dims: bool) -> Result<Integers> {
    let axes = || input.dims.iter().copied().zip(is_summed.iter().copied());
    let kept = Vec::from_iter(axes().map(|(size, is_summed)| if is_summed { 1 } else { size }));
    let mut totals = zeroed::<i128>(product("the output", &kept)?)?;
    let broadcast = Broadcast::of([&input.dims, &kept])?;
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
