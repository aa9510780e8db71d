//! Fusions around convolutions and recurrences. Each rule's tensors go by token: they have a batch and tokens, or one
//! axis of packed tokens, and further axes whose sizes the graph states.

mod convolution;
mod gates;
mod sources;

use std::ops::{Deref, DerefMut, Range};

use super::Pass;
use crate::float::Floats;
use crate::ops::recurrent::recurrence::{BIASES, CONVOLUTION_PAST, GAIN, SCALES, SKIPS, Source};
use crate::ops::recurrent::{Convolution, Recurrence};
use crate::ops::{Element, Op};
use crate::program::Id;

impl Pass<'_, '_> {
    /// These also look ahead from the task, and may move it there.
    pub(super) fn recurrent_rules(&mut self, index: usize) {
        let draft = self.draft(index);
        let lead = |is_packed: bool, row_axes: usize| {
            let shape = self.input(index, 0).and_then(|id| self.graph.values[id].known.shape.as_ref());
            if is_packed && shape.is_some_and(|shape| shape.0.len() == 1 + row_axes) { 1 } else { 2 }
        };
        if let Some(convolution) = draft.operator::<Convolution>() {
            let mut rules = Rules { lead: lead(convolution.packing.is_some(), 1), pass: self };
            rules.transposes(index);
            rules.factors(index);
        } else if let Some(recurrence) = draft.operator::<Recurrence>().filter(|own| own.norm.is_none()) {
            let has_heads = recurrence.source == Source::Separate && !recurrence.is_key_major();
            Rules { lead: lead(recurrence.packing.is_some(), 1 + usize::from(has_heads)), pass: self }.around(index);
        }
    }
}

/// The pass, at a task whose tensors have `lead` axes before those of a token.
struct Rules<'r, 'p, 'a> {
    pass: &'r mut Pass<'p, 'a>,
    lead: usize,
}

impl<'p, 'a> Deref for Rules<'_, 'p, 'a> {
    type Target = Pass<'p, 'a>;

    fn deref(&self) -> &Self::Target {
        self.pass
    }
}

impl DerefMut for Rules<'_, '_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.pass
    }
}

impl Rules<'_, '_, '_> {
    fn around(&mut self, index: usize) {
        self.decay_gate(index).or_else(|| self.gate_casts(index));
        self.time_step(index);
        self.skip(index);
        self.packed_convolution(index).or_else(|| self.split_convolution(index));
        let index = self.gated_norm(index).or_else(|| self.silu_gate(index)).unwrap_or(index);
        let places = [self.recurrence(index).past(), CONVOLUTION_PAST, SCALES, BIASES, GAIN, SKIPS];
        let is_given = |place: usize| self.input(index, place).is_none_or(|id| self.makers[id].is_none());
        self.recurrence(index).past_is_given = places.into_iter().all(is_given);
    }

    fn recurrence(&mut self, index: usize) -> &mut Recurrence {
        self.draft_mut(index).parts().expect("the caller has matched the recurrence").0
    }

    /// The task that reads the first output, if nothing else does.
    fn follower(&self, index: usize) -> Option<usize> {
        let id = self.output(index, 0).filter(|&id| self.readers[id] == 1)?;
        let reads =
            |later: &usize| self.drafts[*later].as_ref().is_some_and(|draft| draft.task.inputs.contains(&Some(id)));
        (index + 1..self.drafts.len()).find(reads)
    }

    /// Whether it could run later, as far as its states go.
    fn states_are_unread(&self, index: usize) -> bool {
        let mut states = self.draft(index).task.outputs.iter().skip(1).flatten();
        states.all(|id| self.readers[*id] == usize::from(self.results.contains(id)))
    }

    /// The tensor that the task reshapes, if it keeps the leading axes.
    fn regrouped(&self, index: usize) -> Option<Id> {
        let node = &self.draft(index).nodes[0];
        let shape = &self.graph.values[self.input(index, 1).filter(|_| node.op == Op::Reshape)?];
        let is_int64 = shape.is_constant && shape.known.element == Element::I64;
        let copies = is_int64 && shape.bytes().starts_with(&[0; 16][..8 * self.lead]);
        self.input(index, 0).filter(|_| copies && node.attributes.flag("allowzero") == Ok(false))
    }

    /// The sizes of one token's part of a tensor.
    fn per_token(&self, id: Id) -> Option<Vec<usize>> {
        self.graph.values[id].known.shape.as_ref()?.0.get(self.lead..)?.iter().copied().collect()
    }

    /// If `id` is a part of each token's channels, maybe regrouped: the `Split`, and which channels.
    fn channels_of(&self, id: Id) -> Option<(usize, Range<usize>)> {
        let maker = self.makers[id]?;
        if let Some(source) = self.regrouped(maker) {
            return self.channels_of(source);
        }
        let (node, outputs) = (&self.draft(maker).nodes[0], &self.draft(maker).task.outputs);
        if node.op != Op::Split || ![-1, self.lead as i64].contains(&node.attributes.int("axis").ok()??) {
            return None;
        }
        let width = |id: Option<Id>| Some(<[usize; 1]>::try_from(self.per_token(id?)?).ok()?[0]);
        let start =
            outputs.iter().take_while(|&&part| part != Some(id)).map(|&part| width(part)).sum::<Option<usize>>()?;
        Some((maker, start..start + width(Some(id))?))
    }

    /// Then neither broadcasts over the other's tokens.
    fn share_a_split(&self, one: Id, other: Id) -> bool {
        self.channels_of(one).zip(self.channels_of(other)).is_some_and(|(one, other)| one.0 == other.0)
    }

    /// The values of a constant that has these sizes.
    fn constant_floats(&self, id: Id, dims: &[usize]) -> Option<Vec<f32>> {
        let value = &self.graph.values[id];
        let Element::Float(kind) = value.known.element else { return None };
        let floats = Floats { kind, bytes: value.bytes() };
        (value.fixed_dims()? == dims).then(|| (0..dims.iter().product()).map(|index| floats.get(index)).collect())
    }

    fn rewire(&mut self, index: usize, place: usize, id: Option<Id>) {
        let inputs = &mut self.draft_mut(index).task.inputs;
        inputs.resize(inputs.len().max(place + 1), None);
        std::mem::replace(&mut inputs[place], id).into_iter().for_each(|old| self.readers[old] -= 1);
        id.into_iter().for_each(|new| self.readers[new] += 1);
    }

    /// Removes `tasks`, whose inputs lose a reader.
    fn absorb(&mut self, tasks: impl IntoIterator<Item = usize>, heir: usize) {
        for task in tasks {
            self.merge(task, heir).task.inputs.iter().flatten().for_each(|&id| self.readers[id] -= 1);
        }
    }
}
