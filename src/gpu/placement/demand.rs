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
pub(super) const LAYER_SLACK: usize = 2560;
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
    /// Of all layers, in their order.
    pub(super) dense_problems: Vec<(Kind, problem::Dense)>,
    pub(super) moe_problems: Vec<(Kind, problem::Moe)>,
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

    pub fn larger_part(&self) -> usize {
        self.parts[0].max(self.parts[1])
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
        match spec {
            LayerSpec::Dense(problem, weights) => {
                self.dense_problems.push((kind, *problem));
                // A bias may be fused into it.
                layout(kind, problem.float, weights).bytes() + 4 * problem.n
            }
            LayerSpec::Moe(problem, fc1, fc2) => {
                self.moe_problems.push((kind, *problem));
                let parts = [fc1, fc2].map(|part| layout(kind, problem.float, part).bytes().div_ceil(problem.experts));
                let mixture = Mixture { problem: *problem, format: fc1.format(), parts };
                self.mixtures.extend(is_constant.then_some(mixture));
                if is_constant { 0 } else { mixture.bytes() }
            }
        }
    }

    pub(super) fn scratch_per_token(&self) -> usize {
        let dense = self.dense_problems.iter().map(|(kind, dense)| DenseLayout::new(*kind, dense, SAMPLE_TOKENS).bytes);
        let mixtures = self.moe_problems.iter().map(|&(kind, moe)| {
            let with_shared = problem::Moe { top_k: moe.top_k + self.shared_experts(&moe), ..moe };
            MoeLayout::new(kind, &with_shared, SAMPLE_TOKENS).bytes
        });
        dense.chain(mixtures).max().unwrap_or(0).div_ceil(SAMPLE_TOKENS)
    }

    /// How many may be fused into a mixture, by the narrowest dense layer that could be their second.
    fn shared_experts(&self, moe: &problem::Moe) -> usize {
        let seconds = self.dense_problems.iter().filter(|(_, dense)| dense.n == moe.hidden);
        let counts = seconds.filter(|(_, dense)| dense.k % moe.inter == 0).map(|(_, dense)| dense.k / moe.inter);
        counts.min().unwrap_or(0).min(moe.top_k)
    }

    pub(super) fn expert_bytes(&self) -> usize {
        self.mixtures.iter().map(Mixture::bytes).sum()
    }

    /// An estimate of a token's tensors that are live together in a decoder, with the slack of their block. The last
    /// dense layer is taken to be the head, whose rows the caller counts.
    pub(super) fn tensors_per_token(&self) -> usize {
        let mut dense =
            self.dense_problems.iter().map(|(_, dense)| [dense.k, dense.n].map(|it| it * dense.float.bytes()));
        let hidden = self.moe_problems.iter().map(|(_, moe)| moe.hidden * moe.float.bytes());
        let hidden = hidden.chain(dense.next_back().map(|[input, _]| input)).max().unwrap_or(0);
        let widest = dense.flatten().max().unwrap_or(0);
        4 * hidden + 3 * widest
    }
}

fn layout(kind: Kind, float: Float, weights: &Projection) -> Layout {
    let arrangement = if kind == Kind::Cuda { Arrangement::Fragments } else { Arrangement::Lines { gated: false } };
    Layout::of_shapes(weights, kind.element(float, weights.format()), arrangement)
}
