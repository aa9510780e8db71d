//! What a mixture can do for the nodes around it: route by sigmoids, and run a shared MLP as more experts.

use super::fusion::{FACTORS, gated};
use super::{Layer, analyse};
use crate::backend::LayerSpec;
use crate::ops::{Node, Op, Options};
use crate::problem::{self, Activation, MAX_TOP_K, Routing, Shared};
use crate::quant::{Projection, Slicing};

/// The weights of a mixture and a shared MLP.
pub(super) struct Parts<'a> {
    problem: problem::Moe,
    routed: [Projection<'a>; 2],
    shared: [Projection<'a>; 2],
}

impl<'a> Parts<'a> {
    /// The nodes are the mixture, one or two for the MLP's first layer, and its second. `None` unless they fit.
    pub fn of(nodes: &[&'a Node], weight: f32, options: &Options) -> Option<Self> {
        let spec = |node: &'a Node| node.op.is_quantized().then(|| analyse(node, options).ok()?)?;
        let specs = match *nodes {
            [mixture, up, down] => [spec(mixture)?, spec(up)?, spec(down)?],
            [mixture, gate, up, down] => [spec(mixture)?, gated(gate, up, options)?, spec(down)?],
            _ => return None,
        };
        let [LayerSpec::Moe(moe, fc1, fc2), LayerSpec::Dense(first, up), LayerSpec::Dense(second, down)] = specs else {
            return None;
        };
        let experts = first.n / moe.inter;
        let has_sizes =
            [first.k, first.n, second.k, second.n] == [moe.hidden, experts * moe.inter, first.n, moe.hidden];
        let is_as_precise = !moe.int8_activations || (first.int8_activations && second.int8_activations);
        let is_alike = |routed: &Projection, shared: &Projection| {
            routed.format() == shared.format() && routed.native().or(shared.native()).is_none()
        };
        if !(has_sizes && is_as_precise && is_alike(&fc1, &up) && is_alike(&fc2, &down)) {
            return None;
        }
        let problem = problem::Moe { shared: Shared { experts, weight }, ..moe };
        let shared = [up, down.sliced_in_depth(experts)?];
        (problem.ranks() <= MAX_TOP_K).then_some(Self { problem, routed: [fc1, fc2], shared })
    }

    pub fn spec(&self) -> LayerSpec<'_> {
        let join = |index: usize, slicing| Projection::Joined(&self.routed[index], &self.shared[index], slicing);
        LayerSpec::Moe(self.problem, join(0, Slicing::Stacked), join(1, Slicing::Alternating))
    }

    fn activation(&self) -> Activation {
        self.problem.activation
    }
}

impl Layer {
    /// The place among the task's inputs of the biases of sigmoid routing.
    pub(super) fn score_biases(&self) -> usize {
        self.op.inputs().len()
    }

    /// Likewise, of the logits that weigh the shared experts.
    pub fn shared_logits(&self) -> usize {
        self.score_biases() + 1
    }

    /// If the mixture now chooses `top_k` of `experts` by their sigmoids itself, the place for their biases.
    pub fn take_sigmoid_routing(
        &mut self,
        node: &Node,
        [experts, top_k]: [usize; 2],
        options: &Options,
    ) -> Option<usize> {
        let Ok(Some(LayerSpec::Moe(moe, ..))) = self.is_mixture().then(|| analyse(node, options))? else { return None };
        self.is_sigmoid =
            [moe.experts, moe.top_k] == [experts, top_k] && matches!(moe.routing, Routing::Softmax { .. });
        self.is_sigmoid.then(|| self.score_biases())
    }

    /// The layer that does the work of a mixture and of an MLP's two layers, each of which comes with its nodes.
    pub fn sharing(parts: [(&Self, &[Node]); 3], options: &Options) -> Option<Self> {
        let [(mixture, _), (up, _), (down, _)] = parts;
        // The mixture's factor goes to all of its experts.
        let weight = down.finish.factor / mixture.finish.factor;
        let are_plain = mixture.shared_weight.is_none() && up.finish.factor == 1.0 && down.is_linear();
        if !(are_plain && up.op == Op::MatMulNBits && FACTORS.contains(&weight.abs())) {
            return None;
        }
        let nodes = Vec::from_iter(parts.iter().flat_map(|(_, nodes)| *nodes));
        let fits = Parts::of(&nodes, weight, options)?.activation() == up.finish.activation;
        fits.then_some(Self { shared_weight: Some(weight), packed: None, ..*mixture })
    }
}
