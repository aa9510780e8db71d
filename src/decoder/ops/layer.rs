//! The operators whose weights are repacked for the GEMMs: the quantized ones, and `MatMul`.

use super::Operation;
use super::stated::Stated;
use crate::decoder::graph::{Graph, Id};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::gpu::{Device, Pointer};
use crate::ops::{self, Element, Op, Options, Prepared, Target, at_most, joined};
use crate::problem::MAX_WIDTH;

/// Its place among the inputs of `MatMulNBits`.
const BIAS: usize = 5;

pub struct Layer {
    /// A `MatMul` has the activations of `MatMulNBits`.
    op: Op,
    own: Part,
    /// The GEMM whose outputs are multiplied by the SiLU of this one's.
    up: Option<Part>,
    prepared: Option<Box<Prepared>>,
}

/// A node, with the bias that followed it.
#[derive(Clone, Copy)]
struct Part {
    node: usize,
    bias: Option<Id>,
}

pub fn check_quantized(graph: &Graph, index: usize, options: &Options) -> Result<Operation> {
    let stated = &graph.nodes[index];
    let node = graph.quantized(stated).expect("the caller knows the operator");
    let is_variable = |(place, _)| stated.input(place).is_some_and(|id| !graph.values[id].is_constant);
    if stated.version != Op::OPSET || node.weights().any(is_variable) {
        return Err(Error::Unsupported("it runs alone".into()));
    }
    ops::check_alone(&node, options)?;
    Ok(Layer::operation(node.op, index))
}

pub fn check_unquantized(node: &Stated) -> Result<Operation> {
    node.float(&[0, 1])?;
    let Some(&[k @ (1..), n @ (1..)]) = node.input(1)?.fixed_dims().as_deref() else {
        return Err(Error::Unsupported("input B is not a constant matrix".into()));
    };
    at_most("a size of input B", k.max(n), MAX_WIDTH)?;
    Ok(Layer::operation(Op::MatMulNBits, node.index))
}

impl Part {
    /// `None` for a `MatMul`.
    fn quantized<'a>(self, graph: &Graph<'a>) -> Option<ops::Node<'a>> {
        let mut node = graph.quantized(&graph.nodes[self.node])?;
        if let Some(bias) = self.bias {
            node.inputs.resize(node.inputs.len().max(BIAS + 1), None);
            node.inputs[BIAS] = Some(graph.values[bias].known.clone());
        }
        Some(node)
    }
}

impl Layer {
    fn operation(op: Op, node: usize) -> Operation {
        Operation::Layer(Self { op, own: Part { node, bias: None }, up: None, prepared: None })
    }

    pub fn reads(&self, place: usize) -> bool {
        !self.op.is_weight(place)
    }

    /// Whether the layer now adds `bias` itself.
    pub fn take_bias(&mut self, graph: &Graph, bias: Id) -> bool {
        let node = &graph.nodes[self.own.node];
        let weights = node.input(1).and_then(|id| graph.values[id].fixed_dims()).unwrap_or_default();
        let channels = if node.quantized_op().is_some() { weights.first() } else { weights.last() };
        let has_room = self.op == Op::MatMulNBits && self.up.is_none() && self.own.bias.or(node.input(BIAS)).is_none();
        let fits = has_room && graph.values[bias].fixed_dims() == channels.map(|&channels| vec![channels]);
        if fits {
            self.own.bias = Some(bias);
        }
        fits
    }

    /// The layer that gates `up` with this one, if their weights can share a GEMM.
    pub fn gating(&self, up: &Self, graph: &Graph, options: &Options) -> Option<Self> {
        let fits = self.up.or(up.up).is_none()
            && joined::can_gate(&self.own.quantized(graph)?, &up.own.quantized(graph)?, options);
        fits.then_some(Self { op: self.op, own: self.own, up: Some(up.own), prepared: None })
    }

    /// Repacks the weights, and says what they are.
    pub fn prepare(&mut self, graph: &Graph, options: &Options, device: &'static Device) -> Result<&str> {
        let floats = |id: Id| match graph.values[id].known.element {
            Element::Float(kind) => Floats { kind, bytes: graph.values[id].bytes() },
            _ => unreachable!("the type was checked at load"),
        };
        let prepared = match (self.own.quantized(graph), self.up.and_then(|up| up.quantized(graph))) {
            (Some(gate), Some(up)) => joined::gated(&gate, &up, options, device),
            (Some(node), None) => Prepared::of_node(&node, options, Target::Gpu(device)),
            (None, _) => {
                let weights = graph.nodes[self.own.node].input(1).expect("the weights were checked at load");
                let channels = graph.values[weights].fixed_dims().expect("likewise")[1];
                joined::unquantized(floats(weights), channels, self.own.bias.map(floats), options, device)
            }
        };
        Ok(&self.prepared.insert(prepared?.into()).summary)
    }

    pub fn prepared(&self) -> &Prepared {
        self.prepared.as_ref().expect("a layer is prepared at load")
    }

    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let activations = self.prepared().activations(self.op, |place| Ok(step.optional(place)))?;
        let (float, dims) = self.prepared().output_for(&activations);
        let (output, mut inputs) = (step.output(0, float, &dims)?, [Pointer::NULL; 3]);
        inputs.iter_mut().zip(activations.tensors()).for_each(|(input, tensor)| *input = tensor.address);
        if activations.rows > 0 {
            step.launch_layer(activations.rows, inputs, output);
        }
        Ok(())
    }
}
