//! A mixture's router, which the norm before it runs.

use super::layer::Layer;
use super::planner::Planner;
use super::{Loader, Node, Operator, Tensor, with_width};
use crate::backend::{Buffer, Pointer, abi};
use crate::error::Result;

/// The place of the logits among the outputs of the norm's task.
pub const LOGITS: usize = 4;

pub struct Router {
    layer: Layer,
    experts: usize,
    /// The weights in f32, for the norm's own launch.
    table: Option<Box<dyn Buffer>>,
}

impl Router {
    pub fn new(layer: Layer, experts: usize) -> Self {
        Self { layer, experts, table: None }
    }

    pub fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        self.layer.load(nodes, loader)?;
        if self.experts <= loader.backend.limits().max_fused_logits {
            let table = self.layer.table(nodes, loader.options)?;
            self.table = Some(loader.backend.constant(bytemuck::cast_slice(&table))?);
        }
        Ok(())
    }

    /// Launches `norm`, which has `input`, and makes the logits in that launch or by a GEMM after it.
    pub fn plan(&self, planner: &mut Planner, input: &Tensor, norm: abi::Norm) -> Result<()> {
        let rows = norm.rows as usize;
        let logits = planner.output(LOGITS, input.float(), &with_width(&input.dims, self.experts))?;
        match self.table.as_ref().filter(|_| rows <= planner.limits().max_fused_logits / self.experts) {
            _ if rows == 0 => {}
            Some(table) => {
                planner.launch(abi::Norm { router: table.pointer(), logits, experts: self.experts as i32, ..norm })
            }
            None => {
                planner.launch(norm);
                self.layer.launch(planner, rows, [norm.output, Pointer::NULL, Pointer::NULL], logits);
            }
        }
        Ok(())
    }
}
