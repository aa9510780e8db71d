//! A stand-in for the runtime: it gives a node values, loads it and runs it, all on this thread.

use std::sync::{Arc, Mutex};

use half::{bf16, f16};
use onnxruntime_ep_nibble::backend::{Context, Pointer, Stream};
use onnxruntime_ep_nibble::cpu::Cpu;
use onnxruntime_ep_nibble::error::{Error, Result};
use onnxruntime_ep_nibble::float::Float;
use onnxruntime_ep_nibble::ops::{Attribute, Element, Input, Node, Options, Tensor};
use onnxruntime_ep_nibble::program::{Call, Single};

use crate::damage::dims;
use crate::seeds::Dice;

/// The largest tensor that is given values.
const MAX_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Model {
    pub node: Node<'static>,
    /// By input.
    values: Vec<Vec<u8>>,
    /// The graph declares no shapes, and the weights arrive with the run.
    fed: bool,
}

impl Model {
    /// With values that keep every sum finite. `None` if a tensor is too large.
    pub fn new(dice: &mut Dice, node: &Node<'static>) -> Option<Self> {
        let inputs = || node.inputs.iter().zip(node.op.inputs());
        let sizes =
            inputs().map(|(input, _)| input.as_ref().map_or(Some(0), |input| size(input.element, &dims(input))));
        let sizes: Vec<_> = sizes.collect::<Option<_>>()?;
        let values = inputs().zip(sizes).map(|((input, name), bytes)| match input {
            Some(input) => ordinary_values(dice, node, name, input.element, bytes),
            None => Vec::new(),
        });
        Some(Self { node: node.clone(), values: values.collect(), fed: dice.one_in(4) })
    }

    /// Gives one input any bits at all.
    pub fn scramble(&mut self, dice: &mut Dice) {
        let index = dice.within(0..self.values.len());
        self.values[index] = dice.bytes(self.values[index].len());
    }

    /// Loads the node and runs it once. The output starts out as NaN.
    pub fn run(&self, variant: &str) -> Result<Vec<u8>> {
        let declared = |index| match self.input(index)? {
            input if self.fed => Some(Input { shape: None, bytes: None, ..input }),
            input if self.node.op.is_weight(index) => Some(input),
            input => Some(Input { bytes: None, ..input }),
        };
        let node = self.node.with_inputs((0..self.values.len()).map(declared).collect());
        let options = Options::parse(&[("variant".into(), variant.into())], &[""])?;
        let mut operator = Single::new(&node, options, Arc::new(Cpu))?;
        operator.prepare(&node, |_| {})?;
        let run = Run { model: self, output: Mutex::default() };
        operator.run(&run, &Context::on(Stream(0)))?;
        Ok(run.output.into_inner().unwrap())
    }

    /// The type of the activations, and so of the output.
    pub fn element(&self) -> Element {
        self.node.inputs[0].as_ref().expect("a node that runs has activations").element
    }

    fn input(&self, index: usize) -> Option<Input<'_>> {
        Some(Input { bytes: Some(&self.values[index]), ..self.node.inputs[index].clone()? })
    }
}

fn size(element: Element, dims: &[usize]) -> Option<usize> {
    let bytes = match element {
        Element::Float(float) => float.bytes(),
        Element::U8 | Element::E8m0 | Element::E4m3 => 1,
        Element::I32 => 4,
        Element::I64 | Element::Other(_) => 8,
        Element::U2 | Element::I2 | Element::U4 | Element::I4 | Element::I8 => unreachable!("no layer reads these"),
    };
    Some(dims.iter().fold(bytes, |bytes, &dim| bytes.saturating_mul(dim))).filter(|&bytes| bytes <= MAX_BYTES)
}

fn ordinary_values(dice: &mut Dice, node: &Node, name: &str, element: Element, bytes: usize) -> Vec<u8> {
    let mut values = dice.bytes(bytes);
    match element {
        Element::Float(float) => {
            let (middle, spread) = match name {
                "router_weights" | "zero_points" => (1.5, 1.0),
                _ if name.contains("scale") => (0.0, 1e-3),
                _ if name.contains("weights") => (0.0, 0.05),
                _ => (0.0, 1.0),
            };
            let whole = name == "zero_points" && dice.one_in(2);
            for stored in values.chunks_exact_mut(float.bytes()) {
                let value = middle + spread * dice.float();
                store(float, if whole { value.round() } else { value }, stored);
            }
        }
        Element::E8m0 => values.iter_mut().for_each(|byte| *byte = 127 + *byte % 4),
        Element::E4m3 => values.iter_mut().for_each(|byte| *byte &= 0xcf),
        Element::I32 => {
            let groups = match ["K", "block_size"].map(|name| node.attributes.0.get(name)) {
                [Some(&Attribute::Int(k @ 1..)), Some(&Attribute::Int(block @ 1..))] => (k - 1) / block + 1,
                _ => 1,
            };
            values.as_chunks_mut().0.fill_with(|| (dice.within(0..groups as usize) as u32).to_le_bytes());
        }
        _ => {}
    }
    values
}

fn store(float: Float, value: f32, out: &mut [u8]) {
    match float {
        Float::F32 => out.copy_from_slice(&value.to_le_bytes()),
        Float::F16 => out.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
        Float::Bf16 => out.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
    }
}

struct Run<'a> {
    model: &'a Model,
    output: Mutex<Vec<u8>>,
}

// SAFETY: the model's values and the output have the sizes of their shapes, and outlive the run.
unsafe impl Call for Run<'_> {
    fn activation(&self, index: usize) -> Result<Option<Tensor>> {
        let values = &self.model.values[index];
        let (address, bytes) = (Pointer(values.as_ptr() as usize), values.len());
        let tensor =
            |input: Input| Tensor { element: input.element, dims: dims(&input).into(), address, bytes, on_host: true };
        Ok(self.model.input(index).map(tensor))
    }

    fn weight(&self, index: usize) -> Result<Option<Input<'_>>> {
        Ok(self.model.input(index))
    }

    fn output(&self, _index: usize, dims: &[usize]) -> Result<Tensor> {
        let (element, mut output) = (self.model.element(), self.output.lock().unwrap());
        let bytes = size(element, dims).filter(|&bytes| output.try_reserve_exact(bytes).is_ok());
        let bytes = bytes.ok_or_else(|| Error::OutOfMemory("the runtime has no memory for the output".into()))?;
        output.resize(bytes, 0xff);
        Ok(Tensor { element, dims: dims.into(), address: Pointer(output.as_mut_ptr() as usize), bytes, on_host: true })
    }
}
