//! The operators whose weights a back end packs: `MatMulNBits`, `QMoE`, `MoE` and `MatMul`.

mod checked;
mod dense;
mod expert_format;
mod experts;
mod fusion;
mod matmul;
mod misread;
mod moe;
mod schemas;
mod summary;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use checked::{analyse, count_rows, expect_routing};
pub use checked::{has_unknown_value, needs_exact_f32};
pub use misread::misread;
pub(super) use schemas::{MATMUL, MATMUL_NBITS, MOE, QMOE};

use super::node::Named;
use super::planner::Planner;
use super::schema::Checked;
use super::{Dims, Element, Input, Loader, Node, Op, Operator, Options, Setup, Shape, Tensor, with_width};
use crate::backend::{self, LayerInputs, LayerSpec, Packing, Pointer, Work};
use crate::error::Result;
use crate::float::Float;
use crate::problem::Finish;
use crate::quant::{WeightReader, zeroed};

/// Its place among the inputs of `MatMulNBits`. A bias that is fused into a `MatMul` is put there too.
pub const BIAS: usize = 5;

/// Its nodes are one, or a gate and its up.
pub struct Layer {
    op: Op,
    finish: Finish,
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
        Self { op, finish: Finish::NONE, packed: None }
    }

    pub fn is_mixture(&self) -> bool {
        matches!(self.op, Op::QMoE | Op::MoE)
    }

    fn packed(&self) -> &Packed {
        self.packed.as_ref().expect("a layer is loaded before it is planned")
    }

    /// Lends `read` the weights of `nodes`.
    fn with_spec<T>(nodes: &[Node], options: &Options, read: impl FnOnce(&LayerSpec) -> Result<T>) -> Result<T> {
        match nodes {
            [gate, up] => read(&fusion::gated(gate, up, options).expect("the fusion has asked")),
            [node] if node.op == Op::MatMul => read(&matmul::spec(node, &matmul::transpose(node)?)?),
            _ => read(&analyse(&nodes[0], options)?.expect("weights that have bytes have shapes")),
        }
    }

    /// A dense layer's weights as `[channel][depth]`, and then its biases.
    pub(super) fn table(&self, nodes: &[Node], options: &Options) -> Result<Vec<f32>> {
        Self::with_spec(nodes, options, |spec| {
            let LayerSpec::Dense(problem, weights) = spec else { unreachable!("a router is dense") };
            let mut table = zeroed(problem.n * (problem.k + 1))?;
            let mut reader = WeightReader::new(weights)?;
            let (rows, biases) = table.split_at_mut(problem.n * problem.k);
            for (channel, (row, bias)) in rows.chunks_mut(problem.k).zip(biases).enumerate() {
                row.copy_from_slice(&reader.read(0, channel)[..problem.k]);
                *bias = weights.channel(0, channel).bias();
            }
            table.iter_mut().for_each(|value| *value *= self.finish.factor);
            Ok(table)
        })
    }

    pub(super) fn launch(&self, planner: &mut Planner, rows: usize, inputs: LayerInputs, output: Pointer) {
        planner.add_work(Work::Layer { layer: Arc::clone(&self.packed().layer), rows, inputs, output });
    }

    fn pack(&mut self, nodes: &[Node], spec: &LayerSpec, loader: &Loader) -> Result<()> {
        let exact_f32 = needs_exact_f32(&nodes[0], loader.options);
        let packing = Packing { finish: self.finish, exact_f32, forced: &loader.options.variants };
        let layer = loader.backend.pack(spec, packing)?;
        for node in nodes {
            let bytes = layer.weight_bytes() / nodes.len();
            (loader.log)(&format!("{node}: loaded {} bytes={bytes}", summary::summarize(spec)));
        }
        let (float, input_width, output_width, experts) = match spec {
            LayerSpec::Dense(problem, _) => (problem.float, problem.k, problem.n, 1),
            LayerSpec::Moe(problem, ..) => (problem.float, problem.hidden, problem.hidden, problem.experts),
        };
        self.packed = Some(Packed { layer, float, input_width, output_width, experts });
        Ok(())
    }
}

impl Operator for Layer {
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        Self::with_spec(nodes, loader.options, |spec| self.pack(nodes, spec, loader))
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let Packed { float, input_width, output_width, experts, .. } = *self.packed();
        let (element, names) = (Element::Float(float), self.op.inputs());
        let x = planner.tensor(0)?;
        let named = Named { name: names[0], input: &describe(&x) };
        named.expect_element(element)?;
        let rows = count_rows(named, input_width)?.expect("a tensor's shape is known");

        let mut inputs = [x.address, Pointer::NULL, Pointer::NULL];
        let routing_places = (1..names.len()).filter(|&place| !self.op.is_weight(place));
        for (input, place) in inputs[1..].iter_mut().zip(routing_places) {
            if let Some(tensor) = planner.optional(place) {
                expect_routing(Named { name: names[place], input: &describe(&tensor) }, element, Some(rows), experts)?;
                *input = tensor.address;
            }
        }
        let output = planner.output(0, float, &with_width(&x.dims, output_width))?;
        if rows > 0 {
            self.launch(planner, rows, inputs, output);
        }
        Ok(())
    }
}
