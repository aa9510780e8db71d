//! Fusions around layers and norms.

use std::any::Any;

use super::Pass;
use crate::ops::layer::Layer;
use crate::ops::{Arithmetic, LOGITS, Map, Norm, Op, Router, Unary};
use crate::program::Id;
use crate::program::draft::Draft;

impl Pass<'_, '_> {
    pub(super) fn layer_rules(&mut self, index: usize) {
        self.bias(index).or_else(|| self.scale(index)).or_else(|| self.gate(index)).or_else(|| self.router(index));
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

    /// `mixture(_, gemm(norm(x)))`, where the logits may be reshaped.
    fn router(&mut self, index: usize) -> Option<()> {
        self.draft(index).operator::<Layer>().filter(|layer| layer.is_mixture())?;
        let mut gemm = self.makers[self.input(index, 1)?]?;
        if self.draft(gemm).nodes[0].op == Op::Reshape {
            gemm = self.makers[self.input(gemm, 0)?]?;
        }
        let [experts, depth] = self.draft(gemm).operator::<Layer>()?.sizes(&self.draft(gemm).nodes[0])?;
        let x = self.input(gemm, 0)?;
        let heir = self.makers[x]?;
        let norm = self.draft(heir).operator::<Norm>()?;
        let has_depth = self.graph.values[self.input(heir, norm.gain())?].fixed_dims()? == [depth];
        let is_normalized = self.draft(heir).task.outputs[0] == Some(x);
        (has_depth && is_normalized && norm.router.is_none()).then(|| self.join_router(gemm, heir, experts))
    }

    fn join_router(&mut self, gemm: usize, heir: usize, experts: usize) {
        let Draft { task, nodes } = self.merge(gemm, heir);
        task.outputs.iter().flatten().for_each(|&id| self.makers[id] = Some(heir));
        let layer = (task.operator as Box<dyn Any>).downcast().expect("the caller has matched the layer");
        let draft = self.draft_mut(heir);
        let (norm, _) = draft.parts::<Norm>().expect("the caller has matched the norm");
        norm.router = Some(Router::new(*layer, experts).into());
        draft.nodes.extend(nodes);
        draft.task.outputs.resize(LOGITS, None);
        draft.task.outputs.extend(task.outputs);
    }

    /// `g * sigmoid(g) * up(x)`, where `g = gate(x)`.
    fn gate(&mut self, index: usize) -> Option<()> {
        // A gated GEMM stores by vectors, and the caller's tensor may be off their alignment.
        self.draft(index).task.outputs[0].filter(|id| !self.results.contains(id))?;
        let mut operands = self.operands(index, Arithmetic::Mul)?.into_iter();
        let ([gate, sigmoid, silu], up) =
            operands.find_map(|(silu, up)| Some((self.silu(silu)?, self.maker(up, 1)?)))?;
        if self.input(gate, 0) != self.input(up, 0) {
            return None;
        }
        let (gates, ups) = (self.draft(gate), self.draft(up));
        let nodes = [&gates.nodes[0], &ups.nodes[0]];
        let gated = gates.operator::<Layer>()?.gating(ups.operator()?, nodes, self.options)?;
        self.draft_mut(gate).task.operator = Box::new(gated);
        let up_nodes = self.merge(up, gate).nodes;
        self.draft_mut(gate).nodes.extend(up_nodes);
        self.merge(sigmoid, gate);
        self.merge(silu, gate);
        self.hand_over(index, gate);
        Some(())
    }

    /// If `id` is `g * sigmoid(g)`, the tasks that make `g`, the sigmoid and the product.
    fn silu(&self, id: Id) -> Option<[usize; 3]> {
        let product = self.maker(id, 1)?;
        self.operands(product, Arithmetic::Mul)?.into_iter().find_map(|(gates, sigmoids)| {
            let gate = self.maker(gates, 2)?;
            let sigmoid = self.maker(sigmoids, 1)?;
            (self.is_map(sigmoid, Map::Unary(Unary::Sigmoid)) && self.input(sigmoid, 0) == Some(gates))
                .then_some([gate, sigmoid, product])
        })
    }
}
