//! Sequences of any lengths on one axis of tokens, and the pool that may hold their states.

use super::recurrence::SKIPS;
use crate::backend::{Pointer, abi};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::planner::Planner;
use crate::ops::shape::{expect_dims, int32};
use crate::ops::{Dims, Element, Node, Op};

/// The places of the integers, after all other inputs of a convolution or a recurrence.
pub const CUMULATIVE: usize = SKIPS + 1;
pub const STATES: usize = SKIPS + 2;

#[derive(Clone, Copy)]
pub struct Packing {
    op: Op,
    pub is_decode: bool,
}

impl Packing {
    /// And the node as `plain`, the operator that it packs, would have it. That has no packing.
    pub(super) fn split<'a>(node: &Node<'a>, plain: Op) -> Result<(Self, Node<'a>)> {
        let packing = Self { op: node.op, is_decode: node.attributes.flag("packed_decode")? };
        for &place in packing.places() {
            node.input(place)?.expect_element(Element::I32)?;
        }
        let mut node = Node { op: plain, ..node.clone() };
        packing.arrange(&mut node.inputs);
        Ok((packing, node))
    }

    /// Of the integers, in the node.
    fn places(self) -> &'static [usize] {
        match self.op {
            Op::VarlenCausalConvWithState => &[2],
            Op::GatedDeltaNet => &[3],
            _ => &[0, 1],
        }
    }

    fn has_pool(self) -> bool {
        self.op.is_own()
    }

    /// Moves the integers to their places here, and the other inputs to theirs in the plain operator.
    pub(super) fn arrange<T>(self, inputs: &mut Vec<Option<T>>) {
        let integers = Vec::from_iter(self.places().iter().map(|&place| inputs[place].take()));
        if self.op != Op::GatedDeltaNet {
            inputs.drain(self.places()[0]..self.places()[0] + integers.len());
        }
        inputs.resize_with(CUMULATIVE, || None);
        inputs.extend(integers);
    }

    /// The batch, and the launch's packing. `lead` are the axes of the tokens, and `past` is the place of the states.
    pub(super) fn describe(self, planner: &mut Planner, lead: &[usize], past: usize) -> Result<(usize, abi::Packing)> {
        let ([tokens] | [1, tokens]) = *lead else {
            return Err(Error::Invalid(format!("packed tokens: expected a batch axis of 1, found shape {lead:?}")));
        };
        let batch = match integer_dims(planner, CUMULATIVE)?[..] {
            [bounds @ (1..)] if bounds > 1 || tokens == 0 => bounds - 1,
            ref dims => {
                return Err(Error::Invalid(format!("cumulative lengths: expected shape [batch + 1], found {dims:?}")));
            }
        };
        let is_decode = tokens == batch && (self.is_decode || batch == 1);
        planner.depend_on(move |inputs| {
            inputs.optional(CUMULATIVE).map_or(Ok(()), |bounds| check_bounds(&bounds.values, tokens, is_decode))
        })?;
        let mut packing = abi::Packing {
            cumulative: planner.upload(CUMULATIVE)?,
            states: Pointer::NULL,
            slots: int32("the batch", batch)?,
            is_decode: is_decode.into(),
            is_older: 1,
        };
        if self.has_pool() {
            let slots = planner.tensor(past)?.dims.first().copied().unwrap_or(0);
            expect_dims("states", &integer_dims(planner, STATES)?, &[batch, 2])?;
            planner.depend_on(move |inputs| {
                inputs.optional(STATES).map_or(Ok(()), |states| check_states(&states.values, slots))
            })?;
            (packing.states, packing.slots) = (planner.upload(STATES)?, int32("the number of slots", slots)?);
        }
        Ok((batch, packing))
    }
}

/// Likewise, for sequences that are not packed.
pub(super) fn uniform(batch: usize) -> Result<(usize, abi::Packing)> {
    Ok((batch, abi::Packing { slots: int32("the batch", batch)?, ..abi::Packing::default() }))
}

/// The output at `place`, which may be the input at `past`.
pub(super) fn present(
    planner: &mut Planner,
    packing: Option<Packing>,
    [past, place]: [usize; 2],
    float: Float,
    dims: &[usize],
) -> Result<Pointer> {
    match packing.is_some_and(Packing::has_pool) {
        true => planner.output_in_place(place, past),
        false => planner.output_over(place, float, dims, [past]),
    }
}

fn integer_dims(planner: &mut Planner, place: usize) -> Result<Dims> {
    match planner.optional(place) {
        Some(on_device) => Ok(on_device.dims),
        None => planner.depend_on(move |inputs| Ok(Dims::from_slice(&inputs.required(place)?.dims))),
    }
}

fn check_bounds(bounds: &[i64], tokens: usize, is_decode: bool) -> Result<()> {
    let wrong =
        |expected: &str| Err(Error::Invalid(format!("cumulative lengths: expected {expected}, found {bounds:?}")));
    if bounds[0] != 0 || !bounds.is_sorted() || bounds[bounds.len() - 1] > tokens as i64 {
        return wrong(&format!("values that rise from 0 to at most {tokens}"));
    }
    if is_decode && bounds.windows(2).any(|pair| pair[1] - pair[0] > 1) {
        return wrong("at most one token a sequence, as packed_decode promises");
    }
    Ok(())
}

fn check_states(states: &[i64], slots: usize) -> Result<()> {
    if let Some(slot) = states.iter().find(|slot| !(-1..slots as i64).contains(slot)) {
        return Err(Error::Invalid(format!("input states: expected -1 or one of {slots} slots, found {slot}")));
    }
    let pairs = states.as_chunks::<2>().0;
    let mut targets = Vec::from_iter(pairs.iter().map(|&[_, target]| target).filter(|&target| target >= 0));
    targets.sort_unstable();
    let twice = targets.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
    let mut sources = pairs.iter().filter(|[source, target]| source != target).map(|&[source, _]| source);
    match twice.or_else(|| sources.find(|source| targets.binary_search(source).is_ok())) {
        Some(slot) => {
            Err(Error::Invalid(format!("input states: one sequence writes slot {slot}, and another uses it")))
        }
        None => Ok(()),
    }
}
