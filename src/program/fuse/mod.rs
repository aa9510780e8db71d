//! Merges a region's tasks where one launch can do the work of several.

mod attention;
mod layers;
mod maps;
mod mixtures;
mod norms;
mod recurrent;

pub use norms::narrowness;

use super::draft::Draft;
use super::{Graph, Id};
use crate::float::Floats;
use crate::ops::{Arithmetic, Element, Map, Op, Options};

/// There is a draft for each node. `results` leave the region, so they must still be made. `log` gets a line for each fusion.
pub fn fuse<'a>(
    graph: &Graph<'a>,
    drafts: Vec<Draft<'a>>,
    results: &[Id],
    options: &Options,
    log: &dyn Fn(&str),
) -> Vec<Draft<'a>> {
    let mut readers = vec![0; graph.values.len()];
    for Draft { task, .. } in &drafts {
        task.inputs.iter().flatten().for_each(|&id| readers[id] += 1);
    }
    results.iter().for_each(|&id| readers[id] += 1);
    let drafts = drafts.into_iter().map(Some).collect();
    let mut pass = Pass { graph, options, log, results, drafts, makers: graph.makers(), readers };
    for rules in [Pass::attention_rules, Pass::recurrent_rules, Pass::layer_rules, Pass::norm_rules, Pass::map_rules] {
        for index in 0..pass.drafts.len() {
            if pass.drafts[index].is_some() {
                rules(&mut pass, index);
            }
        }
    }
    pass.drafts.into_iter().flatten().collect()
}

/// Each rule looks back from the task at `index`, and gives `None` with nothing changed if it does not apply.
struct Pass<'p, 'a> {
    graph: &'p Graph<'a>,
    options: &'p Options,
    log: &'p dyn Fn(&str),
    results: &'p [Id],
    /// `None` once merged into another.
    drafts: Vec<Option<Draft<'a>>>,
    makers: Vec<Option<usize>>,
    readers: Vec<usize>,
}

impl<'a> Pass<'_, 'a> {
    fn draft(&self, index: usize) -> &Draft<'a> {
        self.drafts[index].as_ref().expect("a merged task makes nothing that is read")
    }

    fn draft_mut(&mut self, index: usize) -> &mut Draft<'a> {
        self.drafts[index].as_mut().expect("a merged task makes nothing that is read")
    }

    fn input(&self, index: usize, place: usize) -> Option<Id> {
        *self.draft(index).task.inputs.get(place)?
    }

    /// The task that makes `id`, if that is read just `readers` times.
    fn maker(&self, id: Id, readers: usize) -> Option<usize> {
        self.makers[id].filter(|_| self.readers[id] == readers)
    }

    fn output(&self, index: usize, place: usize) -> Option<Id> {
        *self.draft(index).task.outputs.get(place)?
    }

    fn operation(&self, index: usize) -> Op {
        self.draft(index).nodes[0].op
    }

    /// The `op` that makes `id`, which has one reader.
    fn made_by(&self, id: Id, op: Op) -> Option<usize> {
        self.maker(id, 1).filter(|&maker| self.operation(maker) == op)
    }

    /// The tensor that the task reshapes, if it keeps the batch and the tokens.
    fn regrouped(&self, index: usize) -> Option<Id> {
        let node = &self.draft(index).nodes[0];
        let shape = &self.graph.values[self.input(index, 1).filter(|_| node.op == Op::Reshape)?];
        let is_int64 = shape.is_constant && shape.known.element == Element::I64;
        let copies_both = is_int64 && shape.bytes().starts_with(&[0; 16]) && !node.attributes.flag("allowzero").ok()?;
        self.input(index, 0).filter(|_| copies_both)
    }

    /// Gives the task at `index` an input that a merged one has read.
    fn connect(&mut self, index: usize, place: usize, id: Id) {
        let inputs = &mut self.draft_mut(index).task.inputs;
        inputs.resize(inputs.len().max(place + 1), None);
        inputs[place] = Some(id);
    }

    /// Makes `id` the task's output at `place`.
    fn take_over(&mut self, index: usize, place: usize, id: Option<Id>) {
        let outputs = &mut self.draft_mut(index).task.outputs;
        outputs.resize(outputs.len().max(place + 1), None);
        outputs[place] = id;
        id.into_iter().for_each(|id| self.makers[id] = Some(index));
    }

    fn is_map(&self, index: usize, map: Map) -> bool {
        self.draft(index).operator() == Some(&map)
    }

    /// Both orders of the inputs, if the task is `arithmetic` on floats.
    fn operands(&self, index: usize, arithmetic: Arithmetic) -> Option<[(Id, Id); 2]> {
        let (left, right) = (self.input(index, 0)?, self.input(index, 1)?);
        self.is_map(index, Map::Binary(arithmetic)).then_some([(left, right), (right, left)])
    }

    /// Removes the task at `index`, whose work `heir` now does.
    fn merge(&mut self, index: usize, heir: usize) -> Draft<'a> {
        let draft = self.drafts[index].take().expect("a task is merged once");
        (self.log)(&format!("fused {} into {}", draft.task.label, self.draft(heir).task.label));
        draft
    }

    /// Likewise, and `heir` makes its output.
    fn hand_over(&mut self, index: usize, heir: usize) {
        let outputs = self.merge(index, heir).task.outputs;
        outputs.iter().flatten().for_each(|&id| self.makers[id] = Some(heir));
        self.draft_mut(heir).task.outputs = outputs;
    }

    /// The tensor and the factor, if the task multiplies by a constant scalar.
    fn scaling(&self, index: usize) -> Option<(Id, f32)> {
        self.operands(index, Arithmetic::Mul)?.into_iter().find_map(|(source, factor)| {
            let factor = &self.graph.values[factor];
            let Element::Float(kind) = factor.known.element else { return None };
            let is_scalar = matches!(factor.fixed_dims()?[..], [] | [1]);
            is_scalar.then(|| (source, Floats { kind, bytes: factor.bytes() }.get(0)))
        })
    }
}
