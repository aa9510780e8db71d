//! Fusions into a mixture of experts.

use std::any::Any;

use super::Pass;
use crate::ops::group_router::GroupRouter;
use crate::ops::layer::{Beside, Layer, Sum};
use crate::ops::planner::Task;
use crate::ops::{Arithmetic, Map, Node, Norm, Unary};
use crate::program::Id;
use crate::program::draft::Draft;

impl Pass<'_, '_> {
    /// `mixture(_, group_router(logits, constant))`.
    pub(super) fn sigmoid_routing(&mut self, index: usize) -> Option<()> {
        self.draft(index).operator::<Layer>()?;
        let maker = self.maker(self.input(index, 1)?, 1)?;
        let (choice, options) = (self.draft(maker).operator::<GroupRouter>()?.plain_choice()?, self.options);
        let logits = self.input(maker, 0)?;
        let biases = self.input(maker, 1).filter(|&biases| self.graph.values[biases].is_constant)?;
        let (layer, node) = self.draft_mut(index).parts::<Layer>()?;
        let place = layer.take_sigmoid_routing(node, choice, options)?;
        self.merge(maker, index);
        self.connect(index, 1, logits);
        self.connect(index, place, biases);
        Some(())
    }

    /// `mixture(x) + down(up(x))`, where the second may be weighed by a sigmoid.
    pub(super) fn shared_experts(&mut self, index: usize) -> Option<()> {
        if !self.is_map(index, Map::GatedAdd) {
            let mut operands = self.operands(index, Arithmetic::Add)?.into_iter();
            return operands.find_map(|(routed, shared)| self.share(index, routed, shared).map(drop));
        }
        let sigmoid = self.sigmoid_gate(index)?;
        let logits = self.input(sigmoid, 0)?;
        // That gives a logit for each token.
        let gemm = self.draft(self.makers[logits]?);
        gemm.operator::<Layer>()?.sizes(&gemm.nodes[0]).filter(|&[channels, _]| channels == 1)?;
        let routed = self.input(index, 0)?;
        if gemm.task.inputs[0] != self.input(self.makers[routed]?, 0) {
            return None;
        }
        let place = self.share(index, routed, self.input(index, 1)?)?;
        self.merge(sigmoid, index);
        self.connect(index, place, logits);
        Some(())
    }

    /// The `Sigmoid` whose only reader is the task, as the gate of a `GatedAdd`.
    fn sigmoid_gate(&self, index: usize) -> Option<usize> {
        let gate = self.maker(self.input(index, 2)?, 1)?;
        (self.is_map(index, Map::GatedAdd) && self.is_map(gate, Map::Unary(Unary::Sigmoid))).then_some(gate)
    }

    /// The mixture takes the place of the task at `sum`. Gives the place for the shared experts' logits.
    fn share(&mut self, sum: usize, routed: Id, shared: Id) -> Option<usize> {
        let (mixture, down) = (self.maker(routed, 1)?, self.maker(shared, 1)?);
        let up = self.maker(self.input(down, 0)?, 1)?;
        if self.input(mixture, 0) != self.input(up, 0) {
            return None;
        }
        let layer = Layer::sharing([self.layer(mixture)?, self.layer(up)?, self.layer(down)?], self.options)?;
        let place = layer.shared_logits();
        self.draft_mut(mixture).task.operator = Box::new(layer);
        for part in [up, down] {
            let nodes = self.merge(part, mixture).nodes;
            self.draft_mut(mixture).nodes.extend(nodes);
        }
        self.drafts.swap(mixture, sum);
        self.hand_over(mixture, sum);
        Some(place)
    }

    /// A norm or a map that alone reads a mixture's output and an MLP's, so that neither depends on the other. If it adds
    /// the two, they take its place.
    pub(super) fn mlp_beside(&mut self, index: usize) -> Option<()> {
        let draft = self.drafts[index]
            .as_ref()
            .filter(|it| it.operator::<Norm>().is_some() || it.operator::<Map>().is_some())?;
        let makers = Vec::from_iter(draft.task.inputs.iter().filter_map(|&id| self.maker(id?, 1)));
        let mixture = *makers.iter().find(|&&task| self.layer(task).is_some_and(|(layer, _)| layer.is_mixture()))?;
        let element = |task: usize| Some(self.graph.values[self.input(task, 0)?].known.element);
        let (up, down) = makers.iter().find_map(|&down| {
            let up = self.maker(self.input(down, 0)?, 1)?;
            (element(up) == element(mixture) && Beside::is_mlp([self.layer(up)?, self.layer(down)?]))
                .then_some((up, down))
        })?;
        let sigmoid = self.sigmoid_gate(index).filter(|_| makers[..2] == [mixture, down]);
        let is_plain_sum = self.is_map(index, Map::Binary(Arithmetic::Add));
        let sum = if sigmoid.is_some() { Some(Sum::Weighed) } else { is_plain_sum.then_some(Sum::Plain) };
        let (x, heir) = (self.input(up, 0)?, if sum.is_some() { index } else { mixture.max(down) });
        let logits = sigmoid.and_then(|sigmoid| self.merge(sigmoid, mixture).task.inputs[0]);
        let summed = sum.map(|_| self.merge(index, mixture).task.outputs);
        let (up, down) = (self.merge(up, mixture), self.merge(down, mixture));
        let first = self.drafts[mixture].take()?;
        let (label, inputs) = (first.task.label.clone(), first.task.inputs.clone());
        let outputs = summed.unwrap_or_else(|| vec![first.task.outputs[0], down.task.outputs[0]]);
        let mut nodes = Vec::new();
        let layers = [first, up, down].map(|draft| {
            nodes.extend_from_slice(&draft.nodes);
            (*(draft.task.operator as Box<dyn Any>).downcast().expect("it was matched above"), draft.nodes.len())
        });
        let beside = Beside::new(layers, sum);
        let places = [beside.second_input(), beside.logits()];
        outputs.iter().flatten().for_each(|&id| self.makers[id] = Some(heir));
        self.drafts[heir] = Some(Draft { task: Task { label, operator: Box::new(beside), inputs, outputs }, nodes });
        places.into_iter().zip([x].into_iter().chain(logits)).for_each(|(place, id)| self.connect(heir, place, id));
        Some(())
    }

    fn layer(&self, index: usize) -> Option<(&Layer, &[Node<'_>])> {
        Some((self.draft(index).operator()?, &self.draft(index).nodes))
    }
}
