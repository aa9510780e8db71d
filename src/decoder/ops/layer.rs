//! The operators whose weights are repacked for the GEMMs: the quantized ones, and `MatMul`.

use super::Operation;
use super::stated::Stated;
use crate::decoder::graph::{Graph, Id};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::float::Floats;
use crate::gpu::Device;
use crate::ops::joined::Dense;
use crate::ops::{self, Element, Op, Options, Prepared, Target, at_most};
use crate::problem::MAX_WIDTH;

/// Its place among the inputs of `MatMulNBits`.
const BIAS: usize = 5;
/// Others could carry a channel's multiplier out of f32's range.
const FACTORS: std::ops::RangeInclusive<f32> = 1e-6..=1e6;

pub struct Layer {
    /// A `MatMul` has the activations of `MatMulNBits`.
    op: Op,
    own: Part,
    /// The GEMM whose outputs are multiplied by the SiLU of this one's.
    up: Option<Part>,
    /// A constant that multiplies the output, bias and all.
    factor: f32,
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
    if stated.version != Op::OPSET || node.weights().any(is_variable) || ops::needs_cpu(&node, options) {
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
        Operation::Layer(Self { op, own: Part { node, bias: None }, up: None, factor: 1.0, prepared: None })
    }

    pub fn reads(&self, place: usize) -> bool {
        !self.op.is_weight(place)
    }

    pub fn is_mixture(&self) -> bool {
        self.op != Op::MatMulNBits
    }

    /// The channels and the depth of a dense layer without a gate.
    pub fn sizes(&self, graph: &Graph) -> Option<[usize; 2]> {
        let node = Some(&graph.nodes[self.own.node]).filter(|_| !self.is_mixture() && self.up.is_none())?;
        if node.quantized_op().is_some() {
            return Some([node.attributes.size("N", None).ok()?, node.attributes.size("K", None).ok()?]);
        }
        let dims = graph.values[node.input(1)?].fixed_dims()?;
        Some([dims[1], dims[0]])
    }

    /// Whether the layer now adds `bias` itself.
    pub fn take_bias(&mut self, graph: &Graph, bias: Id) -> bool {
        let has_room = self.factor == 1.0 && self.own.bias.or(graph.nodes[self.own.node].input(BIAS)).is_none();
        let fits = has_room && self.sizes(graph).is_some_and(|[n, _]| graph.values[bias].fixed_dims() == Some(vec![n]));
        if fits {
            self.own.bias = Some(bias);
        }
        fits
    }

    /// Whether the layer now multiplies by `factor` itself.
    pub fn take_scale(&mut self, graph: &Graph, factor: f32) -> bool {
        let fits = self.sizes(graph).is_some() && FACTORS.contains(&(self.factor * factor).abs());
        if fits {
            self.factor *= factor;
        }
        fits
    }

    /// The layer that gates `up` with this one, if their weights can share a GEMM.
    pub fn gating(&self, up: &Self, graph: &Graph, options: &Options) -> Option<Self> {
        let fits = [self, up].iter().all(|layer| layer.up.is_none() && layer.factor == 1.0)
            && Dense::gated(&self.own.quantized(graph)?, &up.own.quantized(graph)?, options).is_some();
        fits.then_some(Self { op: self.op, own: self.own, up: Some(up.own), factor: 1.0, prepared: None })
    }

    /// Lends `read` the weights of a layer that is no mixture.
    pub fn with_dense<T>(&self, graph: &Graph, options: &Options, read: impl FnOnce(Dense) -> Result<T>) -> Result<T> {
        let floats = |id: Id| match graph.values[id].known.element {
            Element::Float(kind) => Floats { kind, bytes: graph.values[id].bytes() },
            _ => unreachable!("the type was checked at load"),
        };
        let (own, up, mut room) = (self.own.quantized(graph), self.up.and_then(|up| up.quantized(graph)), Vec::new());
        let dense = match (&own, &up) {
            (Some(gate), Some(up)) => Dense::gated(gate, up, options).expect("the fusion has asked"),
            (Some(node), None) => Dense::of_node(node, options)?,
            (None, _) => {
                let weights = graph.nodes[self.own.node].input(1).expect("the weights were checked at load");
                let [channels, _] = self.sizes(graph).expect("likewise");
                Dense::unquantized(floats(weights), channels, self.own.bias.map(floats), &mut room)?
            }
        };
        read(dense.scaled(self.factor))
    }

    /// Repacks the weights, and gives a line for the log on those of each node.
    pub fn prepare(&mut self, graph: &Graph, options: &Options, device: &'static Device) -> Result<Vec<String>> {
        let prepared = match self.own.quantized(graph).filter(|_| self.is_mixture()) {
            Some(node) => Prepared::of_node(&node, options, Target::Gpu(device)),
            None => self.with_dense(graph, options, |dense| dense.prepare(options, device)),
        };
        let nodes = Vec::from_iter([self.own].into_iter().chain(self.up).map(|part| &graph.nodes[part.node]));
        let summary = self.prepared.insert(prepared?.into()).summary(nodes.len());
        Ok(nodes.iter().map(|node| format!("{node}: loaded {summary}")).collect())
    }

    pub fn prepared(&self) -> &Prepared {
        self.prepared.as_ref().expect("a layer is prepared at load")
    }

    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let activations = self.prepared().activations(self.op, |place| Ok(step.optional(place)))?;
        let (float, dims) = self.prepared().output_for(&activations);
        let (output, inputs) = (step.output(0, float, &dims)?, activations.tensors().map(|tensor| tensor.address));
        if activations.rows > 0 {
            step.launch_layer(activations.rows, inputs, output);
        }
        Ok(())
    }
}
