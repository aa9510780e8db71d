//! What a convolution takes in.

use super::Rules;
use crate::ops::layout::Transpose;
use crate::ops::recurrent::Convolution;
use crate::ops::recurrent::convolution::{FACTOR, GATE};
use crate::ops::{Arithmetic, Op};

impl Rules<'_, '_, '_> {
    /// A convolution with channels first, between two transposes.
    pub(super) fn transposes(&mut self, index: usize) -> Option<()> {
        let (before, after) = (self.maker(self.input(index, 0)?, 1)?, self.follower(index)?);
        for task in [before, after] {
            self.draft(task)
                .operator::<Transpose>()
                .filter(|transpose| transpose.order.as_deref() == Some(&[0, 2, 1]))?;
        }
        let (convolution, _) = self.draft_mut(index).parts::<Convolution>().filter(|(own, _)| !own.channels_last)?;
        convolution.channels_last = true;
        self.rewire(index, 0, self.input(before, 0));
        self.pass.take_over(index, 0, self.pass.output(after, 0));
        self.absorb([before, after], index);
        Some(())
    }

    /// `gate * convolution(input * factor)`, where one `Split` makes the three.
    pub(super) fn factors(&mut self, index: usize) -> Option<()> {
        let channels = self.draft(index).operator::<Convolution>().filter(|own| own.channels_last)?.channels;
        let (before, after) = (self.made_by(self.input(index, 0)?, Op::Mul)?, self.follower(index)?);
        let [(input, factor), _] = self.operands(before, Arithmetic::Mul)?;
        let (_, gate) =
            self.operands(after, Arithmetic::Mul)?.into_iter().find(|&(own, _)| self.makers[own] == Some(index))?;
        for id in [input, factor, gate] {
            let is_older = self.makers[id]? < index;
            (is_older && self.share_a_split(id, input) && self.per_token(id)? == [channels]).then_some(())?;
        }
        for (place, id) in [(0, input), (FACTOR, factor), (GATE, gate)] {
            self.rewire(index, place, Some(id));
        }
        self.pass.take_over(index, 0, self.pass.output(after, 0));
        self.absorb([before, after], index);
        Some(())
    }
}
