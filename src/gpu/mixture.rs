//! What all runs of a `QMoE` or `MoE` on a GPU have in common: its GEMMs, its scratch and how it routes.

use std::ops::Range;

use super::gemm::{Gemms, Source};
use super::rows::Rows;
use super::scratch::Scratch;
use super::{Device, Pointer, abi, int};
use crate::backend::{LayerInputs, type_code};
use crate::error::{Error, Result};
use crate::gpu::plan::scratch::MoeLayout;
use crate::problem::{self, Finish, Routing};
use crate::quant::Projection;

pub struct Mixture {
    pub device: &'static Device,
    pub problem: problem::Moe,
    pub gemms: Gemms<2>,
    /// The most tokens that go through together.
    pub chunk_tokens: usize,
    pub scratch: Scratch,
}

impl Mixture {
    /// The output is multiplied by `factor`.
    pub fn sources<'a>(
        problem: &problem::Moe,
        [fc1, fc2]: [&'a Projection; 2],
        factor: f32,
        host_experts: usize,
    ) -> [Source<'a>; 2] {
        let source = |label, projection, finish| Source { label, projection, finish, host_experts };
        [
            source("fc1", fc1, Finish { activation: problem.activation, ..Finish::NONE }),
            source("fc2", fc2, Finish { factor, ..Finish::NONE }),
        ]
    }

    pub fn new(
        device: &'static Device,
        problem: problem::Moe,
        sources: [Source; 2],
        forced: &[String],
    ) -> Result<Self> {
        Ok(Self {
            device,
            problem,
            gemms: Gemms::new(device, problem.float, problem.int8_activations, sources, problem.ranks(), forced)?,
            chunk_tokens: MoeLayout::chunk_tokens(device.kind(), &problem),
            scratch: Scratch::default(),
        })
    }

    pub fn expect_inputs(&self, tokens: usize, inputs: &LayerInputs) -> Result<()> {
        if tokens > 0 && matches!(self.problem.routing, Routing::Given { .. }) && inputs.given_weights == Pointer::NULL
        {
            return Err(Error::Invalid("router_weights is missing".into()));
        }
        Ok(())
    }

    pub fn choice(&self, inputs: &LayerInputs, tokens: &Range<usize>) -> abi::Choice {
        let problem::Moe { float, experts, routing, shared, .. } = self.problem;
        let rows = |tensor, width| match tensor {
            Pointer::NULL => tensor,
            _ => Rows::of_tensor(tensor, float, width, tokens).pointer,
        };
        let (mode, normalize) = match routing {
            Routing::Softmax { normalize } => (abi::ROUTE_SOFTMAX, normalize),
            Routing::Given { normalize } => (abi::ROUTE_GIVEN, normalize),
            Routing::SparseMixer => (abi::ROUTE_SPARSE_MIXER, false),
            Routing::Sigmoid => (abi::ROUTE_SIGMOID, true),
        };
        abi::Choice {
            logits: rows(inputs.logits, experts),
            given_weights: rows(inputs.given_weights, experts),
            score_biases: inputs.score_biases,
            shared_logits: rows(inputs.shared_logits, 1),
            type_: type_code(float),
            tokens: int(tokens.len()),
            experts: int(experts),
            top_k: int(self.problem.ranks()),
            mode,
            normalize: normalize.into(),
            shared: int(shared.experts),
            shared_weight: shared.weight,
        }
    }
}
