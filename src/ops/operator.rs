//! A node from load to run: its weights are repacked once if they are constant, else whenever they change.

use std::sync::{Arc, Mutex, PoisonError};

use super::prepared::Prepared;
use super::{Call, Input, Node, Options, Shape, Target, check, omitted};
use crate::error::{Error, Result};

pub struct Operator {
    /// Without the bytes of its inputs.
    node: Node<'static>,
    options: Options,
    target: Target,
    /// The positions of the weights that may differ from one run to the next.
    variable: Vec<usize>,
    /// Set at load; the runtime may then drop its own copy of the weights.
    constant: Option<Prepared>,
    latest: Mutex<Option<Arc<Snapshot>>>,
}

/// Weights that were repacked during a run, with a copy of the variable ones to recognize them by.
struct Snapshot {
    prepared: Prepared,
    copies: Vec<(Option<Shape>, Vec<u8>)>,
}

impl Operator {
    /// Checks `node`, in which the weights that have bytes are the constant ones. Repacks nothing yet.
    pub fn new(node: &Node, options: Options, target: Target) -> Result<Self> {
        check(node, &options)?;
        let variable = node.weights().filter(|(_, input)| input.bytes.is_none()).map(|(index, _)| index).collect();
        let forget = |input: &Input| Input { element: input.element, shape: input.shape.clone(), bytes: None };
        let node = node.with_inputs(node.inputs.iter().map(|input| input.as_ref().map(forget)).collect());
        Ok(Self { node, options, target, variable, constant: None, latest: Mutex::default() })
    }

    /// Repacks the weights of `node`, the one given to [`Self::new`], if they are all constant, and logs what they are.
    pub fn prepare(&mut self, node: &Node, log: impl Fn(&str)) -> Result<()> {
        if node.weights().all(|(_, input)| input.bytes.is_some()) {
            let prepared = self.repack(node).map_err(|error| error.within(node))?;
            log(&format!("{node}: loaded {}", prepared.summary(1)));
            self.constant = Some(prepared);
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

    pub fn run(&self, call: &impl Call) -> Result<()> {
        let log = |line: &str| call.log(&format!("{}: {line}", self.node));
        let run = |prepared: &Prepared| prepared.run(self.node.op, call, call.is_verbose().then_some(&log));
        match &self.constant {
            Some(prepared) => run(prepared),
            None => omitted::is_omitted(&self.node, call).and_then(|is_omitted| match is_omitted {
                true => omitted::run(&self.node, self.target, call),
                false => run(&self.snapshot(call)?.prepared),
            }),
        }
        .map_err(|error| error.within(&self.node))
    }

    fn repack(&self, node: &Node) -> Result<Prepared> {
        Prepared::of_node(node, &self.options, self.target)
    }

    fn snapshot(&self, call: &impl Call) -> Result<Arc<Snapshot>> {
        let mut inputs = self.node.inputs.clone();
        for (index, _) in self.node.weights() {
            let missing = || Error::Invalid(format!("input {} has no value", self.node.op.inputs()[index]));
            inputs[index] = Some(call.weight(index)?.ok_or_else(missing)?);
        }
        let variable: Vec<_> = self.variable.iter().filter_map(|&index| inputs[index].clone()).collect();
        let slot = || self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        let latest = slot().clone();
        if let Some(latest) = latest.filter(|latest| latest.holds(&variable)) {
            return Ok(latest);
        }
        // The old weights go first, so that the two sets are not resident together.
        *slot() = None;
        let prepared = self.repack(&self.node.with_inputs(inputs))?;
        let snapshot = Arc::new(Snapshot { prepared, copies: variable.iter().map(copy).collect::<Result<_>>()? });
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
