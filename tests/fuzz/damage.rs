//! The ways in which a file can get a node wrong.

use onnxruntime_ep_nibble::ops::{Attribute, Attributes, Element, Input, Node, Op, Shape};

use crate::nodes::FLOATS;
use crate::seeds::Dice;

const WORDS: &[&str] = &["", "int", "fp4", "nvfp4", "fp8", "swiglu", "geglu", "relu", "mish"];
const NUMBERS: &[f32] = &[0.0, -1.0, 1.702, f32::MAX, f32::INFINITY, f32::NAN];

/// Changes one thing, which may happen to leave the node valid.
pub fn damage(dice: &mut Dice, node: &mut Node) {
    let present = Vec::from_iter((0..node.inputs.len()).filter(|&index| node.inputs[index].is_some()));
    let (chosen, other) = (dice.pick(&present), dice.within(0..node.inputs.len()));
    match dice.within(0..12) {
        0..4 => damage_attribute(dice, &mut node.attributes),
        4 => node.inputs[chosen] = None,
        5 => node.inputs[other] = node.inputs[chosen].clone(),
        6 => node.inputs.swap(chosen, other),
        7 => resize_everywhere(dice, node, chosen),
        _ => damage_input(dice, node.inputs[chosen].as_mut().expect("it is present")),
    }
}

fn wild(dice: &mut Dice, usual: usize) -> usize {
    let size = match dice.within(0..4) {
        0 => dice.within(0..10),
        1 => dice.pick(&[usual.saturating_sub(1), usual + 1, usual / 2, usual * 2]),
        2 => 1 << dice.within(4..64),
        // Equal to the usual size in a narrower integer.
        _ => usual + (1 << dice.pick(&[16, 32, 58, 61, 62])),
    };
    size.min(i64::MAX as usize)
}

fn damage_attribute(dice: &mut Dice, attributes: &mut Attributes) {
    let names = match dice.one_in(3) {
        true => Vec::from_iter(Op::QUANTIZED.into_iter().flat_map(Op::attributes).map(String::from)),
        false => Vec::from_iter(attributes.0.keys().cloned()),
    };
    let name = dice.pick(&names);
    let value = match (attributes.0.remove(&name), dice.within(0..8)) {
        (_, 0) => return,
        (_, 1) => Attribute::Float(dice.pick(NUMBERS)),
        (_, 2) => dice.pick(&[Attribute::Other, Attribute::Int(-1), Attribute::Int(i64::MIN)]),
        (Some(Attribute::Text(_)), _) | (_, 3) => Attribute::Text(dice.pick(WORDS).into()),
        (Some(Attribute::Int(usual @ 0..)), _) => Attribute::Int(wild(dice, usual as usize) as i64),
        _ => Attribute::Int(dice.within(0..9) as i64),
    };
    attributes.0.insert(name, value);
}

fn damage_input(dice: &mut Dice, input: &mut Input) {
    let mut dims = dims(input);
    let axis = dice.within(0..dims.len().max(1));
    match dice.within(0..8) {
        0 => input.element = dice.pick(&FLOATS),
        1 => input.element = dice.pick(&[Element::U8, Element::I32, Element::E8m0, Element::E4m3, Element::I64]),
        2 => dims.insert(axis, wild(dice, 1)),
        _ if dims.is_empty() => {}
        3 => drop(dims.remove(axis)),
        4 => dims[axis..].reverse(),
        _ => dims[axis] = wild(dice, dims[axis]),
    }
    input.shape = Some(Shape::of(&dims));
}

/// Gives one size another value wherever it stands, which gets past the checks that inputs agree with each other.
fn resize_everywhere(dice: &mut Dice, node: &mut Node, chosen: usize) {
    let sizes = dims(node.inputs[chosen].as_ref().expect("it is present"));
    let old = if sizes.is_empty() { 1 } else { dice.pick(&sizes) };
    let new = wild(dice, old);
    let shapes = node.inputs.iter_mut().flatten().filter_map(|input| input.shape.as_mut());
    shapes.flat_map(|shape| &mut shape.0).filter(|dim| **dim == Some(old)).for_each(|dim| *dim = Some(new));
    let attributes = node.attributes.0.values_mut().filter(|value| **value == Attribute::Int(old as i64));
    attributes.for_each(|value| *value = Attribute::Int(new as i64));
}

pub fn dims(input: &Input) -> Vec<usize> {
    input.shape.as_ref().and_then(Shape::known).expect("the generators give every size")
}
