//! Narrow dense layers after a norm, such as a router, which the norm's own launch runs for few rows.

use crate::backend::{Buffer, LayerInputs, abi, type_code};
use crate::error::Result;
use crate::float::Float;
use crate::ops::layer::Layer;
use crate::ops::planner::Planner;
use crate::ops::{Loader, Node, Operator, Tensor, with_width};
use crate::quant::zeroed;

/// The place of the first one's result among the outputs of the norm's task.
pub const FIRST_PLACE: usize = 6;
/// With up to this many times the results that fit the norm's own launch, a GPU's second one is faster than a GEMM.
const APART_FACTOR: usize = 64;

#[derive(Default)]
pub struct Projections {
    /// Each with its channels.
    pub layers: Vec<(Layer, usize)>,
    /// Which of the norm's outputs they read.
    pub source: usize,
    table: Option<Table>,
}

/// The weights of all layers, as the norm's launch reads them.
struct Table {
    weights: Box<dyn Buffer>,
    biases: Box<dyn Buffer>,
    float: Float,
    may_round: bool,
}

impl Projections {
    fn channels(&self) -> usize {
        self.layers.iter().map(|(_, channels)| channels).sum()
    }

    /// There is a node for each layer.
    pub fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        for ((layer, _), node) in self.layers.iter_mut().zip(nodes.chunks(1)) {
            layer.load(node, loader)?;
        }
        if (1..=loader.backend.limits().max_fused_logits).contains(&self.channels()) {
            self.table = Some(self.tabulate(nodes, loader)?);
        }
        Ok(())
    }

    fn tabulate(&self, nodes: &[Node], loader: &Loader) -> Result<Table> {
        let [_, depth] = self.layers[0].0.sizes(&nodes[0]).expect("the fusion has asked");
        let stride = depth.next_multiple_of(8);
        let (mut weights, mut biases) = (zeroed::<f32>(self.channels() * stride)?, zeroed::<f32>(self.channels())?);
        let mut rows = weights.chunks_mut(stride).zip(&mut biases);
        for ((layer, channels), node) in self.layers.iter().zip(nodes.chunks(1)) {
            layer.read_weights(node, loader.options, rows.by_ref().take(*channels))?;
        }
        let holds_all = |float: &Float| weights.iter().all(|&weight| float.round(weight) == weight);
        let float = [Float::Bf16, Float::F16].into_iter().find(holds_all).unwrap_or(Float::F32);
        let mut bytes = zeroed::<u8>(weights.len() * float.bytes())?;
        for (to, from) in bytes.chunks_mut(1024 * float.bytes()).zip(weights.chunks(1024)) {
            to.copy_from_slice(&float.encode(from.iter().copied()));
        }
        let backend = loader.backend;
        Ok(Table {
            weights: backend.constant(&bytes)?,
            biases: backend.constant(bytemuck::cast_slice(&biases))?,
            float,
            may_round: !loader.options.asks_for_f32(),
        })
    }

    /// Launches `norm`, whose sum is like `input`, and runs the layers in that launch or as GEMMs after it.
    pub fn plan(&self, planner: &mut Planner, input: &Tensor, mut norm: abi::Norm) -> Result<()> {
        let rows = norm.rows as usize;
        norm.gains.swap(0, self.source);
        norm.outputs.swap(0, self.source);
        let (mut projections, mut channels) = (norm.projections, norm.channels);
        for (index, &(_, count)) in self.layers.iter().enumerate() {
            let dims = with_width(&input.dims, count);
            projections[index] = planner.output(FIRST_PLACE + index, input.float(), &dims)?;
            channels[index] = count as i32;
        }
        let (limits, results) = (planner.limits(), rows.saturating_mul(self.channels()));
        let is_fused = results <= limits.max_fused_logits;
        let fits_apart = !limits.host_memory
            && results <= APART_FACTOR * limits.max_fused_logits
            && norm.width % 8 == 0
            && norm.outputs[0].0.is_multiple_of(16);
        match self.table.as_ref().filter(|table| is_fused || (fits_apart && table.may_round)) {
            _ if input.bytes == 0 => {}
            Some(Table { weights, biases, float, .. }) => planner.launch(abi::Norm {
                weights: weights.pointer(),
                biases: biases.pointer(),
                weight_type: type_code(*float),
                projections,
                channels,
                projects_apart: (!is_fused).into(),
                ..norm
            }),
            None => {
                planner.launch(norm);
                for ((layer, _), output) in self.layers.iter().zip(projections) {
                    layer.launch(planner, rows, LayerInputs::of(norm.outputs[0]), output);
                }
            }
        }
        Ok(())
    }
}
