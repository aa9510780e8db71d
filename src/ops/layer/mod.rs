//! The operators whose weights a back end packs: `MatMulNBits`, `QMoE`, `MoE` and `MatMul`.

mod beside;
mod checked;
mod codes;
mod dense;
mod dequantized;
mod expert_format;
mod experts;
mod fusion;
mod matmul;
mod misread;
mod mixture_fusion;
mod moe;
mod schemas;
mod summary;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use beside::{Beside, Sum};
use checked::{analyse, count_rows, expect_routing};
pub use checked::{has_unknown_value, needs_exact_f32};
pub use dequantized::Dequantized;
pub(super) use dequantized::{DEQUANTIZE, GEMM};
pub use misread::misread;
use mixture_fusion::Parts;
pub(super) use schemas::{MATMUL, MATMUL_NBITS, MOE, QMOE};

use super::node::Named;
use super::planner::Planner;
use super::schema::Checked;
use super::{Dims, Element, Input, Loader, Node, Op, Operator, Options, Setup, Shape, Tensor, product, with_width};
use crate::backend::{self, LayerInputs, LayerSpec, Packing, Pointer, Work};
use crate::error::Result;
use crate::float::Float;
use crate::problem::{Finish, Routing};
use crate::quant::WeightReader;

/// Its place among the inputs of `MatMulNBits`. A bias that is fused into a `MatMul` is put there too.
pub const BIAS: usize = 5;

/// Its nodes are one, or a gate and its up, or a mixture and those of a shared MLP.
pub struct Layer {
    op: Op,
    finish: Finish,
    /// Whether a mixture's routing is [`Routing::Sigmoid`], whatever its node says.
    is_sigmoid: bool,
    shared_weight: Option<f32>,
    packed: Option<Packed>,
}

struct Packed {
    layer: Arc<dyn backend::Layer>,
    float: Float,
    input_width: usize,
    output_width: usize,
    experts: usize,
}

fn check_quantized(node: &Node, setup: Setup) -> Checked {
    analyse(node, setup.options)?;
    Ok(Box::new(Layer::new(node.op)))
}

/// The problem and the formats of a layer whose weights may have no bytes yet. `None` if it is malformed, or if their
/// shapes are unknown.
pub fn outline<'a>(node: &'a Node, options: &Options) -> Option<LayerSpec<'a>> {
    if node.op == Op::MatMul { matmul::spec(node, &[]).ok() } else { analyse(node, options).ok()? }
}

/// The sizes of the output of `node`, a `MatMulNBits` whose activations are `x`.
pub fn dense_output_dims(node: &Node, x: &Tensor) -> Result<Dims> {
    count_rows(Named { name: "A", input: &describe(x) }, node.attributes.size("K", None)?)?;
    Ok(with_width(&x.dims, node.attributes.size("N", None)?))
}

/// Checks a `MatMulNBits`'s bias that is given in a run.
pub fn expect_bias(bias: &Input, element: Element, channels: usize) -> Result<()> {
    let bias = Named { name: "bias", input: bias };
    bias.expect_element(element)?;
    bias.expect_shape(&[&[channels]]).map(drop)
}

fn describe(tensor: &Tensor) -> Input<'static> {
    Input { element: tensor.element, shape: Some(Shape::of(&tensor.dims)), bytes: None }
}

impl Layer {
    fn new(op: Op) -> Self {
        Self { op, finish: Finish::NONE, is_sigmoid: false, shared_weight: None, packed: None }
    }

    pub fn is_mixture(&self) -> bool {
        matches!(self.op, Op::QMoE | Op::MoE)
    }

    fn packed(&self) -> &Packed {
        self.packed.as_ref().expect("a layer is loaded before it is planned")
    }

    /// Lends `read` the weights of `nodes`.
    fn with_spec<T>(&self, nodes: &[Node], options: &Options, read: impl FnOnce(&LayerSpec) -> Result<T>) -> Result<T> {
        let read = |mut spec: LayerSpec| {
            if let (LayerSpec::Moe(problem, ..), true) = (&mut spec, self.is_sigmoid) {
                problem.routing = Routing::Sigmoid;
            }
            read(&spec)
        };
        match (nodes, self.shared_weight) {
            (_, Some(weight)) => {
                read(Parts::of(&Vec::from_iter(nodes), weight, options).expect("the fusion has asked").spec())
            }
            ([gate, up], _) => read(fusion::gated(gate, up, options).expect("the fusion has asked")),
            ([node], _) if node.op == Op::MatMul => read(matmul::spec(node, &matmul::transpose(node)?)?),
            _ => read(analyse(&nodes[0], options)?.expect("weights that have bytes have shapes")),
        }
    }

    /// Writes each channel of a dense layer to the start of a row, and its bias beside it.
    pub(super) fn read_weights<'a>(
        &self,
        nodes: &[Node],
        options: &Options,
        rows: impl Iterator<Item = (&'a mut [f32], &'a mut f32)>,
    ) -> Result<()> {
        self.with_spec(nodes, options, |spec| {
            let LayerSpec::Dense(_, weights) = spec else { unreachable!("the fusion has asked") };
            let mut reader = WeightReader::new(weights)?;
            for (channel, (row, bias)) in rows.enumerate() {
                row.iter_mut().zip(reader.read(0, channel)).for_each(|(to, weight)| *to = weight * self.finish.factor);
                *bias = weights.channel(0, channel).bias() * self.finish.factor;
            }
            Ok(())
        })
    }

    pub(super) fn launch(&self, planner: &mut Planner, rows: usize, inputs: LayerInputs, output: Pointer) {
        if rows > 0 {
            planner.add_work(Work::Layer { layer: Arc::clone(&self.packed().layer), rows, inputs, output });
        }
    }

    /// Checks the activations, which are the task's input at `place`, and counts their rows.
    fn rows(&self, planner: &Planner, place: usize) -> Result<(Tensor, usize)> {
        let x = planner.tensor(place)?;
        let named = Named { name: self.op.inputs()[0], input: &describe(&x) };
        named.expect_element(Element::Float(self.packed().float))?;
        let rows = count_rows(named, self.packed().input_width)?.expect("a tensor's shape is known");
        Ok((x, rows))
    }

    /// Checks a mixture's other inputs.
    fn inputs(&self, planner: &Planner, x: &Tensor, rows: usize) -> Result<LayerInputs> {
        let names = self.op.inputs();
        let mut inputs = LayerInputs {
            score_biases: planner.address(self.score_biases()),
            shared_logits: planner.address(self.shared_logits()),
            ..LayerInputs::of(x.address)
        };
        let routing_places = (1..names.len()).filter(|&place| !self.op.is_weight(place));
        for (input, place) in [&mut inputs.logits, &mut inputs.given_weights].into_iter().zip(routing_places) {
            let Some(mut tensor) = planner.optional(place) else { continue };
            // As the group router would have.
            if let (true, Some((&width, lead))) = (self.is_sigmoid, tensor.dims.split_last()) {
                tensor.dims = Dims::from_slice(&[product("the logits", lead)?, width]);
            }
            let named = Named { name: names[place], input: &describe(&tensor) };
            expect_routing(named, x.element, Some(rows), self.packed().experts)?;
            *input = tensor.address;
        }
        Ok(inputs)
    }

    fn pack(&self, nodes: &[Node], spec: &LayerSpec, loader: &Loader) -> Result<Packed> {
        let exact_f32 = needs_exact_f32(&nodes[0], loader.options);
        let packing = Packing { finish: self.finish, exact_f32, forced: &loader.options.variants };
        let layer = loader.backend.pack(spec, packing)?;
        let stored =
            |node: &Node| node.weights().map(|(_, weight)| weight.bytes.map_or(0, <[u8]>::len) as f64).sum::<f64>();
        for node in nodes {
            let bytes = (layer.weight_bytes() as f64 * (stored(node) / nodes.iter().map(stored).sum::<f64>())) as usize;
            let own = if nodes.len() > 1 { analyse(node, loader.options)? } else { None };
            (loader.log)(&format!("{node}: loaded {} bytes={bytes}", summary::summarize(own.as_ref().unwrap_or(spec))));
        }
        let (float, input_width, output_width, experts) = match spec {
            LayerSpec::Dense(problem, _) => (problem.float, problem.k, problem.n, 1),
            LayerSpec::Moe(problem, ..) => (problem.float, problem.hidden, problem.hidden, problem.experts),
        };
        Ok(Packed { layer, float, input_width, output_width, experts })
    }
}

impl Operator for Layer {
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        self.packed = Some(self.with_spec(nodes, loader.options, |spec| self.pack(nodes, spec, loader))?);
        Ok(())
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (x, rows) = self.rows(planner, 0)?;
        let inputs = self.inputs(planner, &x, rows)?;
        let output = planner.output(0, x.float(), &with_width(&x.dims, self.packed().output_width))?;
        self.launch(planner, rows, inputs, output);
        Ok(())
    }
}
