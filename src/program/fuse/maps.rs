//! Joins element-wise tasks into formulas.

use super::Pass;
use crate::backend::abi;
use crate::ops::{Element, Formula, Map};
use crate::program::Id;

impl Pass<'_, '_> {
    pub(super) fn map_rules(&mut self, index: usize) {
        while (0..self.draft(index).task.inputs.len()).any(|place| self.inline(index, place).is_some()) {}
    }

    fn formula(&self, index: usize) -> Option<Formula> {
        let draft = self.draft(index);
        draft.operator::<Formula>().cloned().or_else(|| {
            let map = draft.operator::<Map>()?;
            let Element::Float(float) = self.graph.values[self.input(index, 0)?].known.element else { return None };
            Some(map.formula(float))
        })
    }

    /// Takes in the formula that makes the input at `place`, if no other task reads that.
    fn inline(&mut self, index: usize, place: usize) -> Option<()> {
        let (outer, id) = (self.formula(index)?, self.input(index, place)?);
        let own_reads = self.draft(index).task.inputs.iter().filter(|&&input| input == Some(id)).count();
        let maker = self.maker(id, own_reads)?;
        let inner = self.formula(maker)?;
        let mut inputs = Vec::<Option<Id>>::new();
        let mut renumbered = |task: usize, step: i32| {
            let Some(place) = Formula::place(step) else { return step };
            let input = self.input(task, place);
            inputs.iter().position(|&known| known == input).unwrap_or_else(|| {
                inputs.push(input);
                inputs.len() - 1
            }) as i32
        };
        let mut steps = Vec::new();
        for &step in &outer.steps {
            match Formula::place(step).filter(|&place| self.input(index, place) == Some(id)) {
                Some(_) => steps.extend(inner.steps.iter().map(|&step| renumbered(maker, step))),
                None => steps.push(renumbered(index, step)),
            }
        }
        let joined = Formula { steps, ..outer };
        if inputs.len() > abi::MAP_INPUTS as usize || !joined.fits_kernel() {
            return None;
        }
        inputs.iter().flatten().for_each(|&id| self.readers[id] += 1);
        let task = &mut self.draft_mut(index).task;
        task.operator = Box::new(joined);
        let old_inputs = [std::mem::replace(&mut task.inputs, inputs), self.merge(maker, index).task.inputs];
        old_inputs.iter().flatten().flatten().for_each(|&id| self.readers[id] -= 1);
        Some(())
    }
}
