//! Fusions into dense layers, and of factors into norms.

use super::Pass;
use crate::ops::layer::Layer;
use crate::ops::{Arithmetic, Map, Norm, Unary};
use crate::problem::Function;
use crate::program::Id;

impl Pass<'_, '_> {
    pub(super) fn layer_rules(&mut self, index: usize) {
        let rules =
            [Self::bias, Self::scale, Self::gate, Self::square_relu, Self::sigmoid_routing, Self::shared_experts];
        rules.into_iter().find_map(|rule| rule(self, index));
        for side in 0..2 {
            self.scale_norm(index, side);
        }
    }

    /// `gemm(x) + constant`.
    fn bias(&mut self, index: usize) -> Option<()> {
        let graph = self.graph;
        let heir = self.operands(index, Arithmetic::Add)?.into_iter().find_map(|(product, bias)| {
            let maker = self.maker(product, 1)?;
            let bias = &graph.values[bias];
            let (layer, node) = self.draft_mut(maker).parts::<Layer>()?;
            (bias.is_constant && layer.take_bias(node, &bias.known)).then_some(maker)
        })?;
        self.hand_over(index, heir);
        Some(())
    }

    /// `gemm(x) * constant`.
    fn scale(&mut self, index: usize) -> Option<()> {
        let (product, factor) = self.scaling(index)?;
        let heir = self.maker(product, 1)?;
        let (layer, node) = self.draft_mut(heir).parts::<Layer>()?;
        layer.take_scale(node, factor).then(|| self.hand_over(index, heir))
    }

    /// `x * constant`, as a norm's input or skip.
    fn scale_norm(&mut self, index: usize, side: usize) -> Option<()> {
        self.drafts[index].as_ref()?.operator::<Norm>()?;
        let maker = self.maker(self.input(index, side)?, 1)?;
        let (source, factor) = self.scaling(maker)?;
        let draft = self.draft_mut(index);
        draft.parts::<Norm>()?.0.take_scale(side, factor)?;
        draft.task.inputs[side] = Some(source);
        self.merge(maker, index);
        Some(())
    }

    /// `relu(gemm(x))`, times itself.
    fn square_relu(&mut self, index: usize) -> Option<()> {
        let [(left, right), _] = self.operands(index, Arithmetic::Mul)?;
        let relu = self.maker(left, 2).filter(|&relu| left == right && self.is_map(relu, Map::Unary(Unary::Relu)))?;
        let heir = self.maker(self.input(relu, 0)?, 1)?;
        let (layer, node) = self.draft_mut(heir).parts::<Layer>()?;
        layer.take_function(node, Function::Relu2).then_some(())?;
        self.merge(relu, heir);
        self.hand_over(index, heir);
        Some(())
    }

    /// `f(gate(x)) * up(x)`.
    fn gate(&mut self, index: usize) -> Option<()> {
        // A gated GEMM stores by vectors, and the caller's tensor may be off their alignment.
        self.draft(index).task.outputs[0].filter(|id| !self.results.contains(id))?;
        let mut operands = self.operands(index, Arithmetic::Mul)?.into_iter();
        let ((function, gate, maps), up) =
            operands.find_map(|(f, up)| Some((self.silu(f).or_else(|| self.gelu(f))?, self.maker(up, 1)?)))?;
        if self.input(gate, 0) != self.input(up, 0) {
            return None;
        }
        let (gates, ups) = (self.draft(gate), self.draft(up));
        let nodes = [&gates.nodes[0], &ups.nodes[0]];
        let gated = gates.operator::<Layer>()?.gating(function, ups.operator()?, nodes, self.options)?;
        self.draft_mut(gate).task.operator = Box::new(gated);
        let up_nodes = self.merge(up, gate).nodes;
        self.draft_mut(gate).nodes.extend(up_nodes);
        for map in maps {
            self.merge(map, gate);
        }
        self.hand_over(index, gate);
        Some(())
    }

    /// If `id` is `g * sigmoid(g)`, that function, the task that makes `g`, and those between the two.
    fn silu(&self, id: Id) -> Option<(Function, usize, Vec<usize>)> {
        let product = self.maker(id, 1)?;
        self.operands(product, Arithmetic::Mul)?.into_iter().find_map(|(gates, sigmoids)| {
            let gate = self.maker(gates, 2)?;
            let sigmoid = self.maker(sigmoids, 1)?;
            (self.is_map(sigmoid, Map::Unary(Unary::Sigmoid)) && self.input(sigmoid, 0) == Some(gates))
                .then(|| (Function::Silu { alpha: 1.0 }, gate, vec![sigmoid, product]))
        })
    }

    /// Likewise.
    fn gelu(&self, id: Id) -> Option<(Function, usize, Vec<usize>)> {
        let gelu = self.maker(id, 1).filter(|&gelu| self.is_map(gelu, Map::Unary(Unary::GeluTanh)))?;
        Some((Function::Gelu, self.maker(self.input(gelu, 0)?, 1)?, vec![gelu]))
    }
}
