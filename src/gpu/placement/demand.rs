//! What a session would hold on a GPU, counted from shapes alone.

use crate::backend::LayerSpec;
use crate::float::Float;
use crate::gpu::Kind;
use crate::gpu::plan::scratch::{DenseLayout, MoeLayout};
use crate::problem;
use crate::program::Holding;
use crate::quant::gpu::{Arrangement, Layout};
use crate::quant::{Format, Projection};

/// Covers the alignment of a layer's arrays, wherever its experts are cut.
const LAYER_SLACK: usize = 2560;
const ALIGNMENT: usize = 256;
/// Scratch is measured at so many tokens, where its padding no longer counts.
const SAMPLE_TOKENS: usize = 1024;

#[derive(Debug, Clone, Default)]
pub struct Demand {
    /// What is loaded with the session and must be on the GPU.
    pub(super) dense: usize,
    /// What is allocated apart from that: the runtime's copies, and weights that come with a run.
    pub(super) loose: usize,
    pub(super) tables: usize,
    /// Those that may be split.
    pub(super) mixtures: Vec<Mixture>,
    pub(super) scratch_per_token: usize,
    /// For each dense layer, the bytes of a token's input and of its output.
    rows: Vec<[usize; 2]>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Mixture {
    pub problem: problem::Moe,
    pub format: Format,
    /// One expert's FC1 and FC2.
    pub parts: [usize; 2],
}

impl Mixture {
    pub fn expert_bytes(&self) -> usize {
        self.parts[0] + self.parts[1]
    }

    pub fn bytes(&self) -> usize {
        self.problem.experts * self.expert_bytes()
    }
}

impl Demand {
    pub fn add(&mut self, kind: Kind, holding: Holding) {
        match holding {
            Holding::Constant(bytes) => self.dense += bytes.next_multiple_of(ALIGNMENT),
            Holding::Table(bytes) => self.tables += bytes.next_multiple_of(ALIGNMENT),
            Holding::Copy(bytes) => self.loose += bytes + bytes / 8,
            Holding::Layer { spec, is_constant } => {
                let bytes = self.add_layer(kind, spec, is_constant) + LAYER_SLACK;
                *if is_constant { &mut self.dense } else { &mut self.loose } += bytes;
            }
        }
    }

    /// Gives the bytes that are not in [`Self::mixtures`].
    fn add_layer(&mut self, kind: Kind, spec: &LayerSpec, is_constant: bool) -> usize {
        let (scratch, bytes) = match spec {
            LayerSpec::Dense(problem, weights) => {
                self.rows.push([problem.k, problem.n].map(|width| width * problem.float.bytes()));
                // A bias may be fused into it.
                let bytes = layout(kind, problem.float, weights).bytes() + 4 * problem.n;
                (DenseLayout::new(kind, problem, SAMPLE_TOKENS).bytes, bytes)
            }
            LayerSpec::Moe(problem, fc1, fc2) => {
                let parts = [fc1, fc2].map(|part| layout(kind, problem.float, part).bytes().div_ceil(problem.experts));
                let mixture = Mixture { problem: *problem, format: fc1.format(), parts };
                self.mixtures.extend(is_constant.then_some(mixture));
                // A shared expert may be fused into it.
                let problem = problem::Moe { top_k: problem.top_k + 1, ..*problem };
                (MoeLayout::new(kind, &problem, SAMPLE_TOKENS).bytes, if is_constant { 0 } else { mixture.bytes() })
            }
        };
        self.scratch_per_token = self.scratch_per_token.max(scratch.div_ceil(SAMPLE_TOKENS));
        bytes
    }

    pub(super) fn expert_bytes(&self) -> usize {
        self.mixtures.iter().map(Mixture::bytes).sum()
    }

    /// An estimate of a token's tensors that are live together in a decoder, with the slack of their block. The last
    /// dense layer is taken to be the head, whose rows the caller counts.
    pub(super) fn tensors_per_token(&self) -> usize {
        let hidden = self.mixtures.iter().map(|Mixture { problem, .. }| problem.hidden * problem.float.bytes());
        let hidden = hidden.chain(self.rows.last().map(|[input, _]| *input)).max().unwrap_or(0);
        let widest = self.rows.iter().rev().skip(1).flatten().copied().max().unwrap_or(0);
        4 * hidden + 3 * widest
    }
}

fn layout(kind: Kind, float: Float, weights: &Projection) -> Layout {
    let arrangement = if kind == Kind::Cuda { Arrangement::Fragments } else { Arrangement::Lines { gated: false } };
    Layout::of_shapes(weights, kind.element(float, weights.format()), arrangement)
}
