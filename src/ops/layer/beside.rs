//! A mixture and an MLP that have nothing to do with each other, and that a back end may run in the same launches.

use std::sync::Arc;

use super::Layer;
use crate::backend::{self, LayerInputs, Work};
use crate::error::Result;
use crate::ops::planner::Planner;
use crate::ops::{Loader, Node, Operator, product, with_width};

/// Its task has the mixture's inputs and output, and then the MLP's.
pub struct Beside {
    /// The mixture and the MLP's two layers, each with its number of nodes.
    layers: [(Layer, usize); 3],
    together: Option<Arc<dyn backend::Layer>>,
}

impl Beside {
    /// Whether dense layers with these nodes are an MLP.
    pub fn is_mlp([(up, up_nodes), (down, down_nodes)]: [(&Layer, &[Node]); 2]) -> bool {
        let width = up_nodes[0].attributes.size("N", None).ok().filter(|_| !up.is_linear());
        down.sizes(&down_nodes[0]).is_some_and(|[_, depth]| Some(depth) == width)
    }

    pub fn new(layers: [(Layer, usize); 3]) -> Self {
        Self { layers, together: None }
    }

    /// The place of the MLP's input.
    pub fn second_input(&self) -> usize {
        self.layers[0].0.shared_logits() + 1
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
        let inputs = mixture.inputs(planner, &x, rows)?;
        let output = planner.output(0, x.float(), &x.dims)?;
        let second_output = planner.output(1, second.float(), &with_width(&second.dims, down.packed().output_width))?;
        let is_aligned = (x.address.0 | second.address.0).is_multiple_of(16);
        if let Some(layer) = self.together.clone().filter(|_| [rows, second_rows] == [1, 1] && is_aligned) {
            let inputs = LayerInputs { beside: (second.address, second_output), ..inputs };
            planner.add_work(Work::Layer { layer, rows, inputs, output });
            return Ok(());
        }
        let inner =
            planner.scratch(product("the MLP", &[second_rows, up.packed().output_width, second.float().bytes()])?)?;
        up.launch(planner, second_rows, LayerInputs::of(second.address), inner);
        down.launch(planner, second_rows, LayerInputs::of(inner), second_output);
        mixture.launch(planner, rows, inputs, output);
        Ok(())
    }
}
