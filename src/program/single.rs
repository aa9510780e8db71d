//! A program of one quantized node. Its weights are packed once if they are constant, else whenever they change.
//!
//! It needs no working memory, so any number of threads may run it.
#![allow(unsafe_code, reason = "tensors are addresses")]

use std::sync::{Arc, Mutex, PoisonError};

use super::plans::Plans;
use super::{Call, omitted};
use crate::backend::{Backend, Compiling, Context};
use crate::error::{Error, Result};
use crate::ops::planner::{Ends, Planner, Task, Values};
use crate::ops::{self, Input, Loader, Node, Options, Setup, Shape};

pub struct Single {
    /// Without the bytes of its inputs.
    node: Node<'static>,
    options: Options,
    /// The positions of the weights that may differ from one run to the next.
    variable: Vec<usize>,
    /// Set at load; the runtime may then drop its own copy of the weights.
    constant: Option<Loaded>,
    latest: Mutex<Option<Arc<Snapshot>>>,
    backend: Arc<dyn Backend>,
}

struct Loaded {
    task: Task,
    /// Planning takes about as long as launching a small kernel, so it would slow a graph of small nodes.
    plans: Mutex<Plans>,
}

/// Weights that were packed during a run, with a copy of the variable ones to recognize them by.
struct Snapshot {
    loaded: Loaded,
    copies: Vec<(Option<Shape>, Vec<u8>)>,
}

impl Single {
    /// Checks `node`, in which the weights that have bytes are the constant ones. Packs nothing yet.
    pub fn new(node: &Node, options: Options, backend: Arc<dyn Backend>) -> Result<Self> {
        ops::check(node, Setup { options: &options, limits: backend.limits() })?;
        let variable = node.weights().filter(|(_, input)| input.bytes.is_none()).map(|(index, _)| index).collect();
        let forget = |input: &Input| Input { element: input.element, shape: input.shape.clone(), bytes: None };
        let node = node.with_inputs(node.inputs.iter().map(|input| input.as_ref().map(forget)).collect());
        Ok(Self { node, options, variable, constant: None, latest: Mutex::default(), backend })
    }

    /// Packs the weights of `node`, the one given to [`Self::new`], if they are all constant, and logs what they are.
    pub fn prepare(&mut self, node: &Node, log: impl Fn(&str)) -> Result<()> {
        if node.weights().all(|(_, input)| input.bytes.is_some()) {
            self.constant = Some(self.load(node, &log)?);
        }
        Ok(())
    }

    /// Whether runs no longer read input `index` from the runtime.
    pub fn has_taken(&self, index: usize) -> bool {
        self.constant.is_some() && self.node.op.is_weight(index)
    }

    /// Notes that an input never changes although its bytes were not there at load, as with an outer graph's.
    pub fn mark_constant(&mut self, index: usize) {
        self.variable.retain(|&variable| variable != index);
    }

    pub fn run(&self, call: &dyn Call, context: &Context) -> Result<()> {
        if let Some(loaded) = &self.constant {
            return self.run_loaded(loaded, call, context);
        }
        if omitted::is_omitted(&self.node, call).map_err(|error| error.within(&self.node))? {
            return omitted::run(&self.node, &*self.backend, call, context).map_err(|error| error.within(&self.node));
        }
        self.run_loaded(&self.snapshot(call)?.loaded, call, context)
    }

    /// An input's id is its place, and the output's follows them.
    fn load(&self, node: &Node, log: &dyn Fn(&str)) -> Result<Loaded> {
        let mut operator = ops::check(node, Setup { options: &self.options, limits: self.backend.limits() })?;
        let loader = Loader { options: &self.options, backend: &*self.backend, log };
        operator.load(std::slice::from_ref(node), &loader).map_err(|error| error.within(node))?;
        let is_read = |place: usize| node.inputs[place].is_some() && !node.op.is_weight(place);
        let mut inputs = Vec::from_iter((0..node.inputs.len()).map(|place| is_read(place).then_some(place)));
        while inputs.pop_if(|input| input.is_none()).is_some() {}
        let task = Task { label: node.to_string().into(), operator, outputs: vec![Some(inputs.len())], inputs };
        Ok(Loaded { task, plans: Mutex::default() })
    }

    fn run_loaded(&self, Loaded { task, plans }: &Loaded, call: &dyn Call, context: &Context) -> Result<()> {
        let output = task.inputs.len();
        let mut ends = Ends { call, limits: self.backend.limits(), arguments: Vec::new(), results: &[output] };
        for &place in task.inputs.iter().flatten() {
            if let Some(tensor) = call.activation(place).map_err(|error| error.within(&task.label))? {
                ends.expect_placed(&tensor).map_err(|error| error.within(&task.label))?;
                ends.arguments.push((place, tensor));
            }
        }
        // While another run has the kept plans, this one makes its own.
        let (mut kept, mut own) = (plans.try_lock(), Plans::default());
        let plans = kept.as_deref_mut().unwrap_or(&mut own);
        if !plans.select(&ends, &mut []).map_err(|error| error.within(&task.label))? {
            plans.add(&ends, &*self.backend, Compiling::default(), |base| {
                let mut tensors = vec![None; output + 1];
                ends.arguments.iter().for_each(|(place, tensor)| tensors[*place] = Some(tensor.clone()));
                let mut planner = Planner::new(&ends, Values { tensors, integers: &mut [] }, base);
                planner.add_task(task, &[])?;
                Ok(planner.finish())
            })?;
        }
        // SAFETY: the layer has checked the sizes of its tensors, which are all the runtime's. The plan was made for them.
        unsafe { plans.selected().executable.submit(context) }.map(drop)
    }

    fn snapshot(&self, call: &dyn Call) -> Result<Arc<Snapshot>> {
        let mut inputs = self.node.inputs.clone();
        for (index, _) in self.node.weights() {
            let missing = || Error::Invalid(format!("input {} has no value", self.node.op.inputs()[index]));
            inputs[index] = Some(
                call.weight(index)
                    .and_then(|weight| weight.ok_or_else(missing))
                    .map_err(|error| error.within(&self.node))?,
            );
        }
        let variable: Vec<_> = self.variable.iter().filter_map(|&index| inputs[index].clone()).collect();
        let slot = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = slot().clone();
        if let Some(latest) = latest.filter(|latest| latest.holds(&variable)) {
            return Ok(latest);
        }
        // The old weights go first, so that the two sets are not resident together.
        *slot() = None;
        let loaded = self.load(&self.node.with_inputs(inputs), &|_| {})?;
        let copies = variable.iter().map(copy).collect::<Result<_>>().map_err(|error| error.within(&self.node))?;
        let snapshot = Arc::new(Snapshot { loaded, copies });
        *slot() = Some(Arc::clone(&snapshot));
        Ok(snapshot)
    }
}

impl Snapshot {
    fn holds(&self, inputs: &[Input]) -> bool {
        self.copies
            .iter()
            .zip(inputs)
            .all(|((shape, bytes), input)| *shape == input.shape && input.bytes == Some(bytes))
    }
}

fn copy(input: &Input) -> Result<(Option<Shape>, Vec<u8>)> {
    let (bytes, mut copy) = (input.bytes.unwrap_or_default(), Vec::new());
    copy.try_reserve_exact(bytes.len())
        .map_err(|_| Error::OutOfMemory(format!("out of memory for a copy of {} bytes of weights", bytes.len())))?;
    copy.extend_from_slice(bytes);
    Ok((input.shape.clone(), copy))
}
