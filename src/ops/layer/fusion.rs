//! What a dense layer can do for the nodes after it: add a bias, multiply by a constant, activate, or gate another layer.

use std::ops::RangeInclusive;

use super::{BIAS, Layer, analyse, matmul};
use crate::backend::LayerSpec;
use crate::ops::{Input, Node, Op, Options, Shape};
use crate::problem::{Activation, Finish, Function, Gate};
use crate::quant::Projection;

/// Others could carry a channel's multiplier out of f32's range.
pub(super) const FACTORS: RangeInclusive<f32> = 1e-6..=1e6;

impl Layer {
    pub(super) fn is_linear(&self) -> bool {
        self.finish.activation == Finish::NONE.activation
    }

    /// The channels and the depth of a dense layer without an activation.
    pub fn sizes(&self, node: &Node) -> Option<[usize; 2]> {
        match self.op {
            _ if !self.is_linear() => None,
            Op::MatMulNBits => Some([node.attributes.size("N", None).ok()?, node.attributes.size("K", None).ok()?]),
            Op::MatMul => matmul::sizes(node).ok(),
            _ => None,
        }
    }

    /// Whether the layer now adds the constant `bias` itself.
    pub fn take_bias<'a>(&self, node: &mut Node<'a>, bias: &Input<'a>) -> bool {
        let has_room = self.finish == Finish::NONE && node.inputs.get(BIAS).is_none_or(Option::is_none);
        let fits = has_room && self.sizes(node).is_some_and(|[channels, _]| bias.shape == Some(Shape::of(&[channels])));
        if fits {
            node.inputs.resize(BIAS + 1, None);
            node.inputs[BIAS] = Some(bias.clone());
        }
        fits
    }

    /// Whether the layer now multiplies by `factor` itself.
    pub fn take_scale(&mut self, node: &Node, factor: f32) -> bool {
        let fits =
            (self.is_mixture() || self.sizes(node).is_some()) && FACTORS.contains(&(self.finish.factor * factor).abs());
        if fits {
            self.finish.factor *= factor;
        }
        fits
    }

    /// Whether the layer now applies `function` itself.
    pub fn take_function(&mut self, node: &Node, function: Function) -> bool {
        let fits = self.sizes(node).is_some();
        if fits {
            self.finish.activation.function = function;
        }
        fits
    }

    /// The layer that gates `up` with `function` of this one, if their `nodes` can share a GEMM.
    pub fn gating(&self, function: Function, up: &Self, nodes: [&Node; 2], options: &Options) -> Option<Self> {
        let are_plain = [self, up].iter().all(|layer| layer.op == Op::MatMulNBits && layer.finish == Finish::NONE);
        let fits = are_plain && gated(nodes[0], nodes[1], options).is_some();
        let activation = Activation { function, gate: Some(Gate::PLAIN) };
        fits.then_some(Self { finish: Finish { activation, ..Finish::NONE }, ..Self::new(self.op) })
    }
}

/// The weights of `f(gate(x)) * up(x)`, if the two can share a GEMM.
pub(super) fn gated<'a>(gate: &'a Node, up: &'a Node, options: &Options) -> Option<LayerSpec<'a>> {
    let [gate, up] = [gate, up].map(|node| match analyse(node, options) {
        Ok(Some(LayerSpec::Dense(problem, weights @ Projection::Whole(matrix)))) if weights.native().is_none() => {
            Some((problem, weights.format(), matrix))
        }
        _ => None,
    });
    let (problem, format, gate) = gate?;
    let (up_problem, up_format, up) = up?;
    // A gated GEMM writes rows whose stride is a multiple of 8.
    let fits = problem == up_problem && format == up_format && problem.n.is_multiple_of(8);
    fits.then_some(LayerSpec::Dense(problem, Projection::Pair(gate, up)))
}
