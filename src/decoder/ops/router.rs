//! A mixture's router, which the norm before it runs.

use super::layer::Layer;
use super::stated::float_of;
use crate::decoder::graph::Graph;
use crate::decoder::step::Step;
use crate::error::Result;
use crate::gpu::decoder as abi;
use crate::gpu::{Allocation, Device};
use crate::ops::{Options, Tensor, with_width};

/// The place of the logits among the outputs of the norm's task.
pub const LOGITS: usize = 4;

pub struct Router {
    pub label: String,
    pub layer: Layer,
    experts: usize,
    /// For the norm's own launch, which gives each logit a block. That pays while each block has a multiprocessor.
    table: Option<Allocation>,
}

impl Router {
    pub fn new(label: String, layer: Layer, experts: usize) -> Self {
        Self { label, layer, experts, table: None }
    }

    /// As [`Layer::prepare`].
    pub fn prepare(&mut self, graph: &Graph, options: &Options, device: &'static Device) -> Result<Vec<String>> {
        if self.experts <= device.machine().multiprocessors {
            let table = self.layer.with_dense(graph, options, |dense| dense.table())?;
            let memory = Allocation::new(device, size_of_val(&table[..]))?;
            memory.upload(0, table.as_flattened())?;
            self.table = Some(memory);
        }
        self.layer.prepare(graph, options, device)
    }

    /// Launches `norm`, which has `input`, and makes the logits in that launch or by a GEMM after it.
    pub fn plan(&self, step: &mut Step, input: &Tensor, norm: abi::Norm) -> Result<()> {
        let (rows, normalized) = (norm.rows as usize, norm.output);
        let dims = with_width(&input.dims, self.experts);
        let logits = step.output(LOGITS, float_of(input), &dims)?;
        match self.table.as_ref().filter(|_| rows <= step.multiprocessors() / self.experts) {
            _ if rows == 0 => {}
            Some(table) => {
                let experts = self.experts as i32;
                step.launch(abi::Kernel::Norm(abi::Norm { router: table.pointer(), logits, experts, ..norm }));
            }
            None => {
                step.launch(abi::Kernel::Norm(norm));
                step.launch_layer(rows, [normalized], logits);
            }
        }
        Ok(())
    }
}
