//! What makes a recurrence's queries, keys and values: a convolution, and maybe a `Split` with norms after it.

use std::any::Any;
use std::ops::Range;

use super::Rules;
use crate::ops::Op;
use crate::ops::recurrent::convolution::{FACTOR, PAST};
use crate::ops::recurrent::packing::{CUMULATIVE, STATES};
use crate::ops::recurrent::recurrence::{CONVOLUTION_PAST, CONVOLUTION_PRESENT, Source};
use crate::ops::recurrent::{Convolution, Recurrence};
use crate::program::Id;
use crate::program::draft::Draft;

/// `LpNormalization` has no epsilon, and leaves a head of zeros as it is.
const NO_EPSILON: f32 = 1e-30;

/// How a part of a `Split` gets to a recurrence: each head is divided by `sqrt(sum of squares + epsilon)`, unless
/// `epsilon` is 0, and is multiplied by `factor`.
#[derive(Default)]
struct Path {
    tasks: Vec<usize>,
    split: usize,
    channels: Range<usize>,
    epsilon: f32,
    factor: f32,
}

impl Rules<'_, '_, '_> {
    pub(super) fn packed_convolution(&mut self, index: usize) -> Option<()> {
        (self.recurrence(index).source == Source::Packed).then_some(())?;
        let convolution = self.convolution_making(self.input(index, 0)?, index)?;
        self.join_convolution(convolution, index);
        Some(())
    }

    pub(super) fn split_convolution(&mut self, index: usize) -> Option<()> {
        let recurrence = self.recurrence(index);
        let (past, key_size, own_epsilon) = (recurrence.past(), recurrence.key_size, recurrence.epsilon);
        let axes = if recurrence.is_key_major() { 1 } else { 2 };
        let path = |place: usize| {
            self.path(
                self.input(index, place).filter(|&id| self.per_token(id).is_some_and(|dims| dims.len() == axes))?,
                key_size,
            )
        };
        let (query, key, value) = (path(0)?, path(1)?, path(2)?);
        let (split, epsilon) = (query.split, query.epsilon);
        let takes_whole = key.split == split && value.split == split && self.draft(split).task.outputs.len() == 3;
        let has_factors = query.factor != 1.0 || key.factor != 1.0;
        let suits_norms = key.epsilon == epsilon && if epsilon > 0.0 { own_epsilon == 0.0 } else { !has_factors };
        (takes_whole && suits_norms && value.epsilon == 0.0 && value.factor == 1.0).then_some(())?;
        self.input(index, past)?;
        let convolution = self.convolution_making(self.input(split, 0)?, index)?;
        let channels = query.channels.len() + key.channels.len() + value.channels.len();
        self.draft(convolution).operator::<Convolution>().filter(|own| own.channels == channels)?;

        let recurrence = self.recurrence(index);
        recurrence.source = Source::Parts([query.channels, key.channels, value.channels]);
        recurrence.epsilon += epsilon;
        recurrence.scale *= query.factor;
        recurrence.key_scale = key.factor;
        self.rewire(index, 1, None);
        self.rewire(index, 2, None);
        self.absorb([query.tasks, key.tasks, value.tasks, vec![split]].concat(), index);
        self.join_convolution(convolution, index);
        Some(())
    }

    fn path(&self, mut id: Id, key_size: usize) -> Option<Path> {
        let mut path = Path { factor: 1.0, ..Path::default() };
        loop {
            let task = self.maker(id, 1)?;
            let is_normalizing = path.epsilon == 0.0 && self.per_token(id)?.last() == Some(&key_size);
            id = match self.operation(task) {
                Op::Split => return self.channels_of(id).map(|(split, channels)| Path { split, channels, ..path }),
                Op::Reshape => self.regrouped(task)?,
                Op::Mul if path.epsilon == 0.0 => {
                    let (source, factor) = self.scaling(task)?;
                    path.factor *= factor;
                    source
                }
                Op::LpNormalization if is_normalizing => {
                    path.epsilon = NO_EPSILON;
                    self.input(task, 0)?
                }
                Op::SimplifiedLayerNormalization if is_normalizing => {
                    let gains = self.constant_floats(self.input(task, 1)?, &[key_size])?;
                    let epsilon = self.draft(task).nodes[0].attributes.float("epsilon", 1e-5).ok()?;
                    (epsilon > 0.0 && gains.iter().all(|&gain| gain == gains[0])).then_some(())?;
                    path.epsilon = epsilon * key_size as f32;
                    path.factor *= gains[0] * (key_size as f32).sqrt();
                    self.input(task, 0)?
                }
                _ => return None,
            };
            path.tasks.push(task);
        }
    }

    /// If it could run as a part of `heir`, which alone reads `id`.
    fn convolution_making(&self, id: Id, heir: usize) -> Option<usize> {
        let maker = self.maker(id, 1).filter(|&maker| self.output(maker, 0) == Some(id))?;
        let own = self.draft(maker).operator::<Convolution>().filter(|own| own.channels_last)?.packing;
        let packings = [own, self.draft(heir).operator::<Recurrence>()?.packing].map(|own| Some(own?.is_decode));
        let shares = |place: usize| self.input(maker, place) == self.input(heir, place);
        (packings[0] == packings[1] && shares(CUMULATIVE) && shares(STATES)).then_some(())?;
        (self.input(maker, FACTOR).is_none() && self.states_are_unread(maker)).then_some(maker)
    }

    fn join_convolution(&mut self, convolution: usize, heir: usize) {
        self.rewire(heir, 0, self.input(convolution, 0));
        self.rewire(heir, CONVOLUTION_PAST, self.input(convolution, PAST));
        self.pass.take_over(heir, CONVOLUTION_PRESENT, self.pass.output(convolution, 1));
        let Draft { task, nodes } = self.merge(convolution, heir);
        task.inputs.iter().flatten().for_each(|&id| self.readers[id] -= 1);
        let operator = (task.operator as Box<dyn Any>).downcast().expect("the caller has matched the convolution");
        self.recurrence(heir).convolution = Some(*operator);
        self.draft_mut(heir).nodes.extend(nodes);
    }
}
