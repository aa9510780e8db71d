//! Fusions into norms: other norms before and beside them, and narrow layers after them.

use std::any::Any;

use super::Pass;
use crate::ops::layer::Layer;
use crate::ops::{Norm, Op};
use crate::program::draft::Draft;

/// A layer is narrow if its depth is at least so many times its channels. A norm reads quantized weights widened, so
/// those must be fewer to pay.
pub const fn narrowness(op: Op) -> usize {
    if matches!(op, Op::MatMul) { 16 } else { 64 }
}

impl Pass<'_, '_> {
    /// These come after the layers have taken their biases and factors.
    pub(super) fn norm_rules(&mut self, index: usize) {
        for side in 0..2 {
            self.inner_norm(index, side);
        }
        self.twin_norm(index).or_else(|| self.router(index)).or_else(|| self.narrow_layer(index));
        self.mlp_beside(index);
    }

    /// The norm at `index`, if it is of the last axis and has that size in the graph.
    fn row_norm(&self, index: usize) -> Option<(&Norm, usize)> {
        let norm = self.draft(index).operator::<Norm>()?;
        let [width] = self.graph.values[self.input(index, norm.gain())?].fixed_dims()?[..] else { return None };
        Some((norm, width))
    }

    /// `norm(x)`, as another's input or skip.
    fn inner_norm(&mut self, index: usize, side: usize) -> Option<()> {
        let (outer, _) = self.row_norm(index)?;
        let normalized = self.input(index, side)?;
        let maker = self.maker(normalized, 1)?;
        let (inner, _) = self.row_norm(maker)?;
        let [outers, inners] = [index, maker].map(|task| &self.draft(task).task);
        let is_alone = inners.outputs.iter().flatten().eq([&normalized]) && inners.outputs[0].is_some();
        if !is_alone || self.input(maker, Norm::BIAS).is_some() {
            return None;
        }
        let first = outers.inputs.len().max(Norm::BIAS + 1);
        let terms = outer.terms_with(side, inner, first)?;
        let inputs = self.merge(maker, index).task.inputs;
        let draft = self.draft_mut(index);
        draft.parts::<Norm>()?.0.terms = terms;
        draft.task.inputs[side] = None;
        draft.task.inputs.resize(first, None);
        draft.task.inputs.extend(inputs);
        Some(())
    }

    /// `norm(sum)`, where another norm makes `sum`.
    fn twin_norm(&mut self, index: usize) -> Option<()> {
        let (twin, _) = self.row_norm(index)?;
        let (epsilon, sum) = (twin.plain_epsilon()?, self.input(index, 0)?);
        let gain = self.input(index, twin.gain()).filter(|&gain| self.graph.values[gain].is_constant)?;
        let output = self.draft(index).task.outputs[0]?;
        let heir = self.makers[sum].filter(|&heir| self.output(heir, Norm::SUM) == Some(sum))?;
        self.row_norm(heir)?;
        let draft = self.draft_mut(heir);
        let gain_place = draft.task.inputs.len().max(Norm::BIAS + 1);
        let place = draft.parts::<Norm>()?.0.add_output(gain_place, epsilon)?;
        draft.task.inputs.resize(gain_place, None);
        draft.task.inputs.push(Some(gain));
        self.merge(index, heir);
        self.take_over(heir, place, Some(output));
        Some(())
    }

    /// `mixture(_, gemm(norm(x)))`, where the logits may be reshaped, or routed by groups.
    fn router(&mut self, index: usize) -> Option<()> {
        self.draft(index).operator::<Layer>().filter(|layer| layer.is_mixture())?;
        let mut gemm = self.makers[self.input(index, 1)?]?;
        while matches!(self.operation(gemm), Op::Reshape | Op::MoEGroupRouter) {
            gemm = self.makers[self.input(gemm, 0)?]?;
        }
        self.project(gemm)
    }

    fn narrow_layer(&mut self, index: usize) -> Option<()> {
        let draft = self.draft(index);
        let [channels, depth] = draft.operator::<Layer>()?.sizes(&draft.nodes[0])?;
        (channels * narrowness(draft.nodes[0].op) <= depth).then(|| self.project(index))?
    }

    /// `gemm(norm(x))`.
    fn project(&mut self, gemm: usize) -> Option<()> {
        let [channels, depth] = self.draft(gemm).operator::<Layer>()?.sizes(&self.draft(gemm).nodes[0])?;
        let (x, output) = (self.input(gemm, 0)?, self.output(gemm, 0)?);
        let heir = self.makers[x]?;
        let (norm, width) = self.row_norm(heir)?;
        let source = Norm::OUTPUTS.iter().position(|&place| self.output(heir, place) == Some(x))?;
        if width != depth || !norm.may_project(source) {
            return None;
        }
        let Draft { task, nodes } = self.merge(gemm, heir);
        let layer = (task.operator as Box<dyn Any>).downcast().expect("it was matched above");
        let draft = self.draft_mut(heir);
        let place = draft.parts::<Norm>()?.0.add_projection(source, *layer, channels);
        draft.nodes.extend(nodes);
        self.take_over(heir, place, Some(output));
        Some(())
    }
}
