//! What makes a recurrence's decays and rates, and what finishes its output.

use super::Rules;
use crate::backend::abi;
use crate::float::Float;
use crate::ops::recurrent::GatedNorm;
use crate::ops::recurrent::recurrence::{BIASES, DECAY, GAIN, GATE, RATE, SCALES, SKIPS};
use crate::ops::{Arithmetic, Element, Op};
use crate::program::Id;

impl Rules<'_, '_, '_> {
    /// `LinearAttentionGate` makes the decay, and any rate.
    pub(super) fn decay_gate(&mut self, index: usize) -> Option<()> {
        let gate = self.made_by(self.input(index, DECAY)?, Op::LinearAttentionGate)?;
        let rate = self.output(gate, 1);
        let is_wired = self.input(index, DECAY) == self.output(gate, 0) && self.input(index, RATE) == rate;
        let is_ours_alone = is_wired && rate.is_none_or(|rate| self.readers[rate] == 1);
        let recurrence = self.recurrence(index);
        (is_ours_alone && recurrence.is_key_major()).then_some(())?;
        recurrence.decay_form = abi::DECAY_SCALED;
        if rate.is_some() {
            recurrence.rate_form = abi::RATE_SIGMOID;
            self.rewire(index, RATE, self.input(gate, 3));
        }
        for (place, source) in [(DECAY, 0), (BIASES, 1), (SCALES, 2)] {
            self.rewire(index, place, self.input(gate, source));
        }
        self.absorb([gate], index);
        Some(())
    }

    /// The decay and the rate are widened from one type.
    pub(super) fn gate_casts(&mut self, index: usize) -> Option<()> {
        let element = |id: Id| self.graph.values[id].known.element;
        let widened = |place: usize| {
            let id = self.input(index, place).filter(|&id| element(id) == Element::Float(Float::F32))?;
            let cast = self.made_by(id, Op::Cast)?;
            Some((cast, self.input(cast, 0)?))
        };
        let ((decay_cast, decay), (rate_cast, rate)) = (widened(DECAY)?, widened(RATE)?);
        (element(decay) == element(rate)).then_some(())?;
        self.rewire(index, DECAY, Some(decay));
        self.rewire(index, RATE, Some(rate));
        self.absorb([decay_cast, rate_cast], index);
        Some(())
    }

    /// Mamba's value: `x * softplus(decay + bias)`, with the decay's own bias in the value's type.
    pub(super) fn time_step(&mut self, index: usize) -> Option<()> {
        let recurrence = self.recurrence(index);
        (!recurrence.corrects && recurrence.decay_form == abi::DECAY_LOG_SCALED).then_some(())?;
        let (decay, product) = (self.input(index, DECAY)?, self.made_by(self.input(index, 2)?, Op::Mul)?);
        let (x, tasks) = self.operands(product, Arithmetic::Mul)?.into_iter().find_map(|(x, step)| {
            let [heads, _] = self.per_token(x)?[..] else { return None };
            let reshape = self.maker(step, 1).filter(|_| self.per_token(step) == Some(vec![heads, 1]))?;
            let softplus = self.made_by(self.regrouped(reshape)?, Op::Softplus)?;
            let sum = self.maker(self.input(softplus, 0)?, 1)?;
            let (_, bias) = self.operands(sum, Arithmetic::Add)?.into_iter().find(|&(term, _)| term == decay)?;
            let bias = &self.graph.values[bias];
            let Element::Float(float) = bias.known.element else { return None };
            let own = float.encode(self.constant_floats(self.input(index, BIASES)?, &[heads])?.into_iter());
            let is_own = bias.fixed_dims()? == [heads] && bias.bytes() == own;
            (is_own && self.has_tokens_of_query(index, x)).then_some((x, [product, reshape, softplus, sum]))
        })?;
        self.recurrence(index).rate_form = abi::RATE_SOFTPLUS;
        self.rewire(index, 2, Some(x));
        self.rewire(index, RATE, Some(decay));
        self.absorb(tasks, index);
        Some(())
    }

    fn has_tokens_of_query(&self, index: usize, id: Id) -> bool {
        self.input(index, 0).is_some_and(|query| self.share_a_split(query, id))
    }

    /// Mamba's `output + value * constant`, with a constant for each head.
    pub(super) fn skip(&mut self, index: usize) -> Option<()> {
        (!self.recurrence(index).corrects).then_some(())?;
        let (value, sum) = (self.input(index, 2)?, self.follower(index)?);
        let [heads, _] = self.per_token(value)?[..] else { return None };
        let (product, skips) = self.operands(sum, Arithmetic::Add)?.into_iter().find_map(|(_, term)| {
            let product = self.made_by(term, Op::Mul)?;
            let (_, skips) = self.operands(product, Arithmetic::Mul)?.into_iter().find(|&(x, _)| x == value)?;
            self.constant_floats(skips, &[heads, 1]).map(|_| (product, skips))
        })?;
        self.rewire(index, SKIPS, Some(skips));
        self.pass.take_over(index, 0, self.pass.output(sum, 0));
        self.absorb([product, sum], index);
        Some(())
    }

    /// The task that reads the output, the tensor that it gets, and any `Reshape` on the way.
    fn finisher(&self, index: usize) -> Option<(usize, Id, Option<usize>)> {
        let next = self.follower(index).filter(|_| self.states_are_unread(index))?;
        match self.regrouped(next) {
            Some(_) => Some((self.follower(next)?, self.output(next, 0)?, Some(next))),
            None => Some((next, self.output(index, 0)?, None)),
        }
    }

    /// `GatedRMSNorm` of the output. Gives the recurrence's new place.
    pub(super) fn gated_norm(&mut self, index: usize) -> Option<usize> {
        let (last, output, reshape) = self.finisher(index)?;
        let norm = *self.draft(last).operator::<GatedNorm>().filter(|_| self.input(last, 0) == Some(output))?;
        self.recurrence(index).norm = Some(norm);
        self.rewire(index, GAIN, self.input(last, 1));
        self.rewire(index, GATE, self.input(last, 2));
        self.absorb(reshape, index);
        Some(self.finish_at(index, last))
    }

    /// Likewise for `output * (gate * sigmoid(gate))`.
    pub(super) fn silu_gate(&mut self, index: usize) -> Option<usize> {
        let (last, output, reshape) = self.finisher(index)?;
        let (_, silu) = self.operands(last, Arithmetic::Mul)?.into_iter().find(|&(own, _)| own == output)?;
        let product = self.maker(silu, 1)?;
        let (gate, sigmoid) = self.operands(product, Arithmetic::Mul)?.into_iter().find_map(|(gate, sigmoids)| {
            Some((gate, self.made_by(sigmoids, Op::Sigmoid).filter(|&sigmoid| self.input(sigmoid, 0) == Some(gate))?))
        })?;
        (self.share_a_split(gate, self.input(index, DECAY)?) && self.per_token(gate)? == self.per_token(output)?)
            .then_some(())?;
        self.recurrence(index).norm = Some(GatedNorm::default());
        self.rewire(index, GATE, Some(gate));
        self.absorb([product, sigmoid].into_iter().chain(reshape), index);
        Some(self.finish_at(index, last))
    }

    /// Takes in the task at `last`, and moves there: the gate may be made only just before it.
    fn finish_at(&mut self, index: usize, last: usize) -> usize {
        self.pass.take_over(index, 0, self.pass.output(last, 0));
        self.absorb([last], index);
        self.drafts.swap(index, last);
        self.draft(last).task.outputs.clone().into_iter().flatten().for_each(|id| self.makers[id] = Some(last));
        last
    }
}
