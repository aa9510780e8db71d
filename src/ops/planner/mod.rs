//! What operators plan with. It turns their outputs into addresses, and collects their launches.
//!
//! A plan holds for as long as the float inputs keep their shapes and addresses. Integers change with every decode
//! step, so an operator reads them only through closures, which the plan keeps and runs again.

mod call;
mod in_place;
mod integers;
mod views;
mod workspace;

use std::sync::Arc;

pub use call::{Call, Ends};
pub use integers::{IntegerInputs, IntegerSteps};
use views::Spacing;
use workspace::{Block, Workspace};

use super::{Dims, Element, Integers, Operator, Tensor, product};
use crate::backend::{Kernel, Launch, Limits, Pointer, Work};
use crate::error::{Error, Result};
use crate::float::Float;

/// The index of a value in its program.
pub type Id = usize;

/// An operator with its place in a program. Inputs and outputs go by their places in the node.
pub struct Task {
    /// For errors and the log.
    pub label: Arc<str>,
    pub operator: Box<dyn Operator>,
    /// Weights, and those that are omitted, are `None`.
    pub inputs: Vec<Option<Id>>,
    pub outputs: Vec<Option<Id>>,
}

impl Task {
    pub fn values(&self) -> impl Iterator<Item = Id> {
        self.inputs.iter().chain(&self.outputs).flatten().copied()
    }
}

#[derive(Default)]
pub struct Plan {
    pub launches: Vec<Launch>,
    pub integer_steps: IntegerSteps,
    /// The runtime's outputs that the launches write, with their places.
    pub results: Vec<(usize, Tensor)>,
    /// Results that the host may read without waiting for later runs.
    pub published: Vec<Pointer>,
    /// The size of the working memory.
    pub bytes: usize,
}

/// A program's values, by their ids.
pub struct Values<'a> {
    pub tensors: Vec<Option<Tensor>>,
    pub integers: &'a mut [Option<Integers>],
}

pub struct Planner<'a> {
    ends: &'a Ends<'a>,
    values: Values<'a>,
    workspace: Workspace,
    /// The values that lie in the workspace.
    blocks: Vec<(Id, Block)>,
    /// The values whose rows lie apart.
    spacings: Vec<(Id, Spacing)>,
    /// The blocks of the current task alone.
    scratch: Vec<Block>,
    task: Option<&'a Task>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    /// `values` has the constants and the arguments. The working memory starts at `base`.
    pub fn new(ends: &'a Ends<'a>, values: Values<'a>, base: Pointer) -> Self {
        let workspace = Workspace::new(base);
        Self {
            ends,
            values,
            workspace,
            blocks: Vec::new(),
            spacings: Vec::new(),
            scratch: Vec::new(),
            task: None,
            plan: Plan::default(),
        }
    }

    /// No later task needs the values in `spent`.
    pub fn add_task(&mut self, task: &'a Task, spent: &[Id]) -> Result<()> {
        self.task = Some(task);
        let mut dense = (0..task.inputs.len()).filter(|&place| !task.operator.reads_rows(place));
        let planned = dense.try_for_each(|place| self.make_dense(place)).and_then(|()| task.operator.plan(self));
        planned.map_err(|error| error.within(&task.label))?;
        self.spacings.retain(|(id, _)| !spent.contains(id));
        let spent = self.blocks.extract_if(.., |(id, _)| spent.contains(id)).map(|(_, block)| block);
        spent.chain(self.scratch.drain(..)).for_each(|block| self.workspace.release(block));
        Ok(())
    }

    pub fn finish(self) -> Plan {
        Plan { bytes: self.workspace.bytes(), ..self.plan }
    }

    fn task(&self) -> &'a Task {
        self.task.expect("only a task's operator is given the planner")
    }

    fn input_id(&self, place: usize) -> Option<Id> {
        self.task().inputs.get(place).copied().flatten()
    }

    fn output_id(&self, place: usize) -> Option<Id> {
        self.task().outputs.get(place).copied().flatten()
    }

    /// The runtime's tensor for `id`, if that leaves the program.
    fn result(&mut self, id: Id, element: Element, dims: &[usize], shared: &[Id]) -> Result<Option<Tensor>> {
        let Some(place) = self.ends.place_of(id) else { return Ok(None) };
        let tensor = self.ends.result(place, element, dims, shared)?;
        self.plan.results.push((place, tensor.clone()));
        Ok(Some(tensor))
    }
}

/// For the current task's operator.
impl Planner<'_> {
    pub(super) fn limits(&self) -> Limits {
        self.ends.limits
    }

    /// `None` if the input is omitted, or is of integers that are on the host.
    pub(super) fn optional(&self, place: usize) -> Option<Tensor> {
        self.values.tensors[self.input_id(place)?].clone()
    }

    pub(super) fn tensor(&self, place: usize) -> Result<Tensor> {
        self.optional(place).ok_or_else(|| missing(place))
    }

    /// Null for an input that is omitted or empty.
    pub(super) fn address(&self, place: usize) -> Pointer {
        self.optional(place).filter(|tensor| tensor.bytes > 0).map_or(Pointer::NULL, |tensor| tensor.address)
    }

    /// Memory for this task's launches alone, aligned to 256 bytes.
    pub(super) fn scratch(&mut self, bytes: usize) -> Result<Pointer> {
        let block = self.workspace.take(bytes)?;
        self.scratch.push(block);
        Ok(block.address)
    }

    /// Room for an output, aligned to its element; null if the output is omitted.
    pub(super) fn output(&mut self, place: usize, float: Float, dims: &[usize]) -> Result<Pointer> {
        self.output_over(place, float, dims, None)
    }

    /// Likewise, but the caller of the session may have given it the very address of the input at any of `shared`.
    pub(super) fn output_over(
        &mut self,
        place: usize,
        float: Float,
        dims: &[usize],
        shared: impl IntoIterator<Item = usize>,
    ) -> Result<Pointer> {
        self.place_output(place, (Element::Float(float), float.bytes()), dims, shared)
    }

    /// Likewise, for uint8.
    pub(super) fn byte_output(&mut self, place: usize, dims: &[usize], shared: Option<usize>) -> Result<Pointer> {
        self.place_output(place, (Element::U8, 1), dims, shared)
    }

    /// Room for int64 that only kernels read.
    pub(super) fn index_output(&mut self, place: usize, dims: &[usize]) -> Result<Pointer> {
        self.place_output(place, (Element::I64, size_of::<i64>()), dims, None)
    }

    /// Lets the host read the output at `address` as soon as this run has ended.
    pub(super) fn publish(&mut self, address: Pointer) {
        self.plan.published.push(address);
    }

    fn place_output(
        &mut self,
        place: usize,
        (element, element_bytes): (Element, usize),
        dims: &[usize],
        shared: impl IntoIterator<Item = usize>,
    ) -> Result<Pointer> {
        let Some(id) = self.output_id(place) else { return Ok(Pointer::NULL) };
        let shared = Vec::from_iter(shared.into_iter().filter_map(|place| self.input_id(place)));
        let bytes = product("the output", &[product("the output", dims)?, element_bytes])?;
        let tensor = match self.result(id, element, dims, &shared)? {
            Some(tensor) => tensor,
            None => {
                let block = self.workspace.take(bytes)?;
                self.blocks.push((id, block));
                Tensor {
                    element,
                    dims: Dims::from_slice(dims),
                    address: block.address,
                    bytes,
                    on_host: self.limits().host_memory,
                }
            }
        };
        Ok(self.values.tensors[id].insert(tensor).address)
    }

    pub(super) fn launch(&mut self, kernel: impl Kernel) {
        self.add_work(Work::Kernel(Box::new(kernel)));
    }

    pub(super) fn add_work(&mut self, work: Work) {
        self.plan.launches.push(Launch { label: Arc::clone(&self.task().label), work });
    }
}

fn missing(place: usize) -> Error {
    Error::Invalid(format!("input {place} is missing"))
}
