//! Fusions around attention.

use super::Pass;
use crate::ops::attention::{Attention, KEY, QUERY, VALUE};
use crate::ops::{Arithmetic, Map, Op, Unary};
use crate::program::Id;

impl Pass<'_, '_> {
    pub(super) fn attention_rules(&mut self, index: usize) {
        for place in [QUERY, KEY, VALUE] {
            self.head_norm(index, place);
        }
        self.output_gate(index);
    }

    /// `attention(norm(x))`, where the norm spans a head and may be reshaped. The `Reshape`s stay, and launch nothing.
    fn head_norm(&mut self, index: usize, place: usize) -> Option<()> {
        self.draft(index).operator::<Attention>().filter(|_| self.input(index, Attention::GAINS[place]).is_none())?;
        let maker = self.maker(self.input(index, place)?, 1)?;
        let (reader, read_place) = if self.operation(maker) == Op::Reshape { (maker, 0) } else { (index, place) };
        let norm = self.made_by(self.input(reader, read_place)?, Op::SimplifiedLayerNormalization)?;
        let (source, gain) = (self.input(norm, 0)?, self.input(norm, 1)?);
        // The norm's check has made sure that a gain of one axis is for the last.
        let size = self.stated_dims(source)?.last().copied()??;
        self.graph.values[gain].fixed_dims().filter(|dims| *dims == [size])?;
        let epsilon = self.draft(norm).nodes[0].attributes.float("epsilon", 1e-5).ok()?;
        self.draft_mut(index).parts::<Attention>()?.0.take_norm(place, size, epsilon).then_some(())?;
        self.merge(norm, index);
        self.connect(reader, read_place, source);
        self.connect(index, Attention::GAINS[place], gain);
        Some(())
    }

    /// `attention(query, ..) * sigmoid(gate)`, where the query and the gate are parts of one tensor.
    fn output_gate(&mut self, index: usize) -> Option<()> {
        let (heir, sigmoid, gate) =
            self.operands(index, Arithmetic::Mul)?.into_iter().find_map(|(output, factors)| {
                let (heir, sigmoid) = (self.maker(output, 1)?, self.maker(factors, 1)?);
                let (attention, gate) = (self.draft(heir).operator::<Attention>()?, self.input(sigmoid, 0)?);
                let is_gate = self.is_map(sigmoid, Map::Unary(Unary::Sigmoid))
                    && self.draft(heir).task.outputs[0] == Some(output)
                    && self.input(heir, Attention::GATE).is_none()
                    && attention.takes_gate();
                // Else the product might broadcast.
                let query = self.input(heir, QUERY)?;
                let rank =
                    if self.operation(heir) == Op::GroupQueryAttention { 3 } else { self.stated_dims(query)?.len() };
                let has_its_shape = self.stated_dims(gate)?.len() == rank
                    && self.stated_dims(gate)?.last() == Some(&Some(attention.output_width()))
                    && self.source_of_tokens(gate) == self.source_of_tokens(query);
                (is_gate && has_its_shape && self.makers[gate] < Some(heir)).then_some((heir, sigmoid, gate))
            })?;
        self.merge(sigmoid, heir);
        let product = self.merge(index, heir).task.outputs[0];
        self.take_over(heir, 0, product);
        self.connect(heir, Attention::GATE, gate);
        Some(())
    }

    /// The earliest tensor whose tokens are certainly those of `id`.
    fn source_of_tokens(&self, id: Id) -> Id {
        let keeps_them = |&task: &usize| match self.operation(task) {
            Op::Split => matches!(self.draft(task).nodes[0].attributes.int("axis"), Ok(Some(-1 | 2..))),
            Op::Reshape => self.regrouped(task).is_some(),
            op => op == Op::SimplifiedLayerNormalization,
        };
        self.makers[id]
            .filter(keeps_them)
            .and_then(|task| self.input(task, 0))
            .map_or(id, |id| self.source_of_tokens(id))
    }

    fn stated_dims(&self, id: Id) -> Option<&[Option<usize>]> {
        Some(&self.graph.values[id].known.shape.as_ref()?.0)
    }
}
