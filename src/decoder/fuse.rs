//! Merges a region's tasks where one launch can do the work of several.

use super::graph::{Graph, Id};
use super::ops::{Arithmetic, LOGITS, Map, Operation, Router};
use super::task::Task;
use crate::float::Floats;
use crate::ops::{Element, Options};

/// `results` leave the region, so they must still be made. `log` gets a line for each fusion.
pub fn fuse(graph: &Graph, tasks: Vec<Task>, results: &[Id], options: &Options, log: &dyn Fn(&str)) -> Vec<Task> {
    let (mut makers, mut readers) = (vec![None; graph.values.len()], vec![0; graph.values.len()]);
    for (index, task) in tasks.iter().enumerate() {
        task.outputs.iter().flatten().for_each(|&id| makers[id] = Some(index));
        task.inputs.iter().flatten().for_each(|&id| readers[id] += 1);
    }
    results.iter().for_each(|&id| readers[id] += 1);
    let tasks = tasks.into_iter().map(Some).collect();
    let mut pass = Pass { graph, options, log, results, tasks, makers, readers };
    for index in 0..pass.tasks.len() {
        pass.bias(index).or_else(|| pass.scale(index)).or_else(|| pass.gate(index)).or_else(|| pass.router(index));
        for side in 0..2 {
            pass.scale_norm(index, side);
        }
    }
    pass.tasks.into_iter().flatten().collect()
}

/// Each rule looks back from the task at `index`, and gives `None` with nothing changed if it does not apply.
struct Pass<'a> {
    graph: &'a Graph<'a>,
    options: &'a Options,
    log: &'a dyn Fn(&str),
    results: &'a [Id],
    /// `None` once merged into another.
    tasks: Vec<Option<Task>>,
    makers: Vec<Option<usize>>,
    readers: Vec<usize>,
}

impl Pass<'_> {
    fn task(&self, index: usize) -> &Task {
        self.tasks[index].as_ref().expect("a merged task makes nothing that is read")
    }

    fn task_mut(&mut self, index: usize) -> &mut Task {
        self.tasks[index].as_mut().expect("a merged task makes nothing that is read")
    }

    /// The task that makes `id`, if that is read just `readers` times.
    fn maker(&self, id: Id, readers: usize) -> Option<usize> {
        self.makers[id].filter(|_| self.readers[id] == readers)
    }

    /// Both orders of the inputs, if the task is `arithmetic` on floats.
    fn operands(&self, index: usize, arithmetic: Arithmetic) -> Option<[(Id, Id); 2]> {
        match (&self.task(index).operation, &self.task(index).inputs[..]) {
            (Operation::Map(Map::Binary(found)), &[Some(a), Some(b)]) if *found == arithmetic => Some([(a, b), (b, a)]),
            _ => None,
        }
    }

    /// Removes the task at `index`, whose work `heir` now does.
    fn merge(&mut self, index: usize, heir: usize) -> Task {
        let task = self.tasks[index].take().expect("a task is merged once");
        (self.log)(&format!("fused {} into {}", task.label, self.task(heir).label));
        task
    }

    /// Likewise, and `heir` makes its output.
    fn hand_over(&mut self, index: usize, heir: usize) {
        let outputs = self.merge(index, heir).outputs;
        outputs.iter().flatten().for_each(|&id| self.makers[id] = Some(heir));
        self.task_mut(heir).outputs = outputs;
    }

    /// `gemm(x) + constant`.
    fn bias(&mut self, index: usize) -> Option<()> {
        let graph = self.graph;
        let heir = self.operands(index, Arithmetic::Add)?.into_iter().find_map(|(product, bias)| {
            let maker = self.maker(product, 1)?;
            let Operation::Layer(layer) = &mut self.task_mut(maker).operation else { return None };
            layer.take_bias(graph, bias).then_some(maker)
        })?;
        self.hand_over(index, heir);
        Some(())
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

    /// `gemm(x) * constant`.
    fn scale(&mut self, index: usize) -> Option<()> {
        let (graph, (product, factor)) = (self.graph, self.scaling(index)?);
        let heir = self.maker(product, 1)?;
        let Operation::Layer(layer) = &mut self.task_mut(heir).operation else { return None };
        layer.take_scale(graph, factor).then(|| self.hand_over(index, heir))
    }

    /// `x * constant`, as a norm's input or skip.
    fn scale_norm(&mut self, index: usize, side: usize) -> Option<()> {
        let task = self.tasks[index].as_ref().filter(|task| matches!(task.operation, Operation::Norm(_)))?;
        let maker = self.maker((*task.inputs.get(side)?)?, 1)?;
        let (source, factor) = self.scaling(maker)?;
        let task = self.task_mut(index);
        let Operation::Norm(norm) = &mut task.operation else { return None };
        norm.take_scale(side, factor)?;
        task.inputs[side] = Some(source);
        self.merge(maker, index);
        Some(())
    }

    /// `mixture(_, gemm(norm(x)))`, where the logits may be reshaped.
    fn router(&mut self, index: usize) -> Option<()> {
        let Task { operation: Operation::Layer(mixture), inputs, .. } = self.task(index) else { return None };
        let mut gemm = self.makers[(*inputs.get(1).filter(|_| mixture.is_mixture())?)?]?;
        if let Task { operation: Operation::Reshape(_), inputs, .. } = self.task(gemm) {
            gemm = self.makers[inputs[0]?]?;
        }
        let Task { operation: Operation::Layer(layer), inputs, .. } = self.task(gemm) else { return None };
        let (x, [experts, depth]) = (inputs[0]?, layer.sizes(self.graph)?);
        let heir = self.makers[x]?;
        let Task { operation: Operation::Norm(norm), inputs, outputs, .. } = self.task(heir) else { return None };
        let has_depth = self.graph.values[inputs[norm.gain()]?].fixed_dims()? == [depth];
        (has_depth && outputs[0] == Some(x) && norm.router.is_none()).then(|| self.join_router(gemm, heir, experts))
    }

    fn join_router(&mut self, gemm: usize, heir: usize, experts: usize) {
        let Task { label, operation, outputs: logits, .. } = self.merge(gemm, heir);
        logits.iter().flatten().for_each(|&id| self.makers[id] = Some(heir));
        let task = self.task_mut(heir);
        let (Operation::Norm(norm), Operation::Layer(layer)) = (&mut task.operation, operation) else {
            unreachable!("the caller has matched both")
        };
        norm.router = Some(Router::new(label, layer, experts).into());
        task.outputs.resize(LOGITS, None);
        task.outputs.extend(logits);
    }

    /// `g * sigmoid(g) * up(x)`, where `g = gate(x)`.
    fn gate(&mut self, index: usize) -> Option<()> {
        // A gated GEMM stores by vectors, and the caller's tensor may be off their alignment.
        self.task(index).outputs[0].filter(|id| !self.results.contains(id))?;
        let ([gate, sigmoid, silu], up) = self
            .operands(index, Arithmetic::Mul)?
            .into_iter()
            .find_map(|(silu, up)| Some((self.silu(silu)?, self.maker(up, 1)?)))?;
        let (Operation::Layer(gates), Operation::Layer(ups)) = (&self.task(gate).operation, &self.task(up).operation)
        else {
            return None;
        };
        let has_same_input = self.task(gate).inputs[0] == self.task(up).inputs[0];
        let gated = gates.gating(ups, self.graph, self.options).filter(|_| has_same_input)?;
        self.task_mut(gate).operation = Operation::Layer(gated);
        for part in [up, sigmoid, silu] {
            self.merge(part, gate);
        }
        self.hand_over(index, gate);
        Some(())
    }

    /// If `id` is `g * sigmoid(g)`, the tasks that make `g`, the sigmoid and the product.
    fn silu(&self, id: Id) -> Option<[usize; 3]> {
        let product = self.maker(id, 1)?;
        self.operands(product, Arithmetic::Mul)?.into_iter().find_map(|(gates, sigmoids)| {
            let (gate, sigmoid) = (self.maker(gates, 2)?, self.maker(sigmoids, 1)?);
            let Task { operation, inputs, .. } = self.task(sigmoid);
            (matches!(operation, Operation::Map(Map::Sigmoid)) && inputs[0] == Some(gates))
                .then_some([gate, sigmoid, product])
        })
    }
}
