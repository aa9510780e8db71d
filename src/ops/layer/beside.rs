//! A mixture and an MLP of which neither reads the other, and which a back end may run in the same launches.

use std::sync::Arc;

use super::Layer;
use crate::backend::{self, LayerInputs, MlpEnds, Work, abi};
use crate::error::Result;
use crate::ops::broadcast::strides_of;
use crate::ops::planner::Planner;
use crate::ops::{Dims, Formula, Loader, Node, Operator, Tensor, product, with_width};

/// Its task has the mixture's inputs and output, and then the MLP's. With a sum, that is its one output.
pub struct Beside {
    /// The mixture and the MLP's two layers, each with its number of nodes.
    layers: [(Layer, usize); 3],
    sum: Option<Sum>,
    together: Option<Arc<dyn backend::Layer>>,
}

/// How the MLP's output is added to the mixture's.
#[derive(Clone, Copy)]
pub enum Sum {
    Plain,
    /// By the sigmoid of some logits.
    Weighed,
}

impl Beside {
    /// Whether dense layers with these nodes are an MLP.
    pub fn is_mlp([(up, up_nodes), (down, down_nodes)]: [(&Layer, &[Node]); 2]) -> bool {
        let width = up_nodes[0].attributes.size("N", None).ok().filter(|_| !up.is_linear());
        down.sizes(&down_nodes[0]).is_some_and(|[_, depth]| Some(depth) == width)
    }

    pub fn new(layers: [(Layer, usize); 3], sum: Option<Sum>) -> Self {
        Self { layers, sum, together: None }
    }

    /// The place of the MLP's input.
    pub fn second_input(&self) -> usize {
        self.layers[0].0.shared_logits() + 1
    }

    /// Likewise, of the logits of a weighed sum.
    pub fn logits(&self) -> usize {
        self.second_input() + 1
    }
}

impl Operator for Beside {
    fn load(&mut self, mut nodes: &[Node], loader: &Loader) -> Result<()> {
        for (layer, count) in &mut self.layers {
            layer.load(nodes.split_off(..*count).expect("each layer has brought its nodes"), loader)?;
        }
        let [mixture, up, down] = self.layers.each_ref().map(|(layer, _)| Arc::clone(&layer.packed().layer));
        self.together = mixture.beside([up, down]);
        Ok(())
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let [mixture, up, down] = self.layers.each_ref().map(|(layer, _)| layer);
        let ((x, rows), (second, second_rows)) = (mixture.rows(planner, 0)?, up.rows(planner, self.second_input())?);
        let (inputs, logits) = (mixture.inputs(planner, &x, rows)?, planner.optional(self.logits()));
        let (float, second_dims) = (x.float(), with_width(&second.dims, down.packed().output_width));
        let is_aligned = (x.address.0 | second.address.0).is_multiple_of(16);
        let is_scalar = |logits: &Tensor| logits.bytes == float.bytes() && logits.dims.len() <= x.dims.len();
        let broadcasts = self.sum.is_some() && !(second_dims == x.dims && logits.iter().all(is_scalar));
        let is_lone_token = [rows, second_rows] == [1, 1] && is_aligned && !broadcasts;
        if let Some(layer) = self.together.clone().filter(|_| is_lone_token) {
            // With a sum, the task has no second output.
            let [output, second_output] = [planner.output(0, float, &x.dims)?, planner.output(1, float, &second_dims)?];
            let beside =
                MlpEnds { input: second.address, output: second_output, logit: planner.address(self.logits()) };
            planner.add_work(Work::Layer { layer, rows, inputs: LayerInputs { beside, ..inputs }, output });
            return Ok(());
        }
        let mut room = |place: usize, dims: Dims| {
            let bytes = product("the output", &[product("the output", &dims)?, float.bytes()])?;
            let address = if self.sum.is_some() { planner.scratch(bytes) } else { planner.output(place, float, &dims) };
            address.map(|address| Tensor { dims, address, bytes, ..x })
        };
        let results = [room(0, x.dims.clone())?, room(1, second_dims)?];
        let inner = planner.scratch(product("the MLP", &[second_rows, up.packed().output_width, float.bytes()])?)?;
        up.launch(planner, second_rows, LayerInputs::of(second.address), inner);
        down.launch(planner, second_rows, LayerInputs::of(inner), results[1].address);
        mixture.launch(planner, rows, inputs, results[0].address);
        let steps = match self.sum {
            None => return Ok(()),
            Some(Sum::Plain) => vec![0, 1, abi::MAP_ADD],
            Some(Sum::Weighed) => vec![1, 2, abi::MAP_SIGMOID, abi::MAP_MUL, 0, abi::MAP_ADD],
        };
        let terms = results.into_iter().chain(logits).map(|term| (term.clone(), strides_of(&term.dims)));
        Formula { steps, float }.launch(planner, &Vec::from_iter(terms))
    }
}
