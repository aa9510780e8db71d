//! Plans one run: each task turns the sizes and addresses of its inputs into launches. Nothing reaches the device yet.

use std::ops::Range;
use std::sync::Arc;

use super::arena::Arena;
use super::graph::Id;
use super::ops::Integers;
use super::task::Task;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::{Pointer, decoder::Kernel};
use crate::ops::{Call, Dims, Element, Tensor, product};

/// Integers are lengths and indices, which are few. On the host they can be checked, and can decide sizes.
#[derive(Clone)]
pub enum Slot {
    Device(Tensor),
    Host(Arc<Integers>),
}

/// Two runs with equal launches enqueue the same work.
#[derive(PartialEq)]
pub enum Launch {
    Kernel(Kernel),
    /// The GEMMs of a task. It reads as many `inputs` as are not null.
    Layer {
        rows: usize,
        inputs: [Pointer; 3],
        output: Pointer,
    },
}

/// What a run enqueues: the uploads, then the launches, each with the index of its task.
pub struct Plan {
    pub uploads: Vec<(Pointer, Vec<u8>)>,
    pub launches: Vec<(usize, Launch)>,
}

pub struct Planner<'a> {
    call: &'a dyn Call,
    arena: &'a mut Arena,
    /// The addresses of the region's inputs on the device.
    arguments: Vec<(Id, Range<usize>)>,
    /// By value, its place among the region's outputs.
    places: &'a [Option<usize>],
    slots: &'a mut [Option<Slot>],
    uploaded: Vec<(Id, Pointer)>,
    pub plan: Plan,
}

impl<'a> Planner<'a> {
    /// `slots` has the constants. What an earlier run has left there is overwritten before it is read.
    pub fn new(
        call: &'a dyn Call,
        arena: &'a mut Arena,
        slots: &'a mut [Option<Slot>],
        places: &'a [Option<usize>],
        tasks: usize,
    ) -> Self {
        let plan = Plan { uploads: Vec::new(), launches: Vec::with_capacity(tasks) };
        Self { call, arena, arguments: Vec::new(), places, slots, uploaded: Vec::new(), plan }
    }

    pub fn add_argument(&mut self, id: Id, slot: Slot) {
        if let Slot::Device(tensor) = &slot {
            self.arguments.push((id, tensor.span()));
        }
        self.slots[id] = Some(slot);
    }

    /// No later task needs the values in `spent`.
    pub fn add_task(&mut self, index: usize, task: &Task, spent: &[Id]) -> Result<()> {
        let mut step = Step { planner: self, index, task, scratch: Vec::new() };
        task.operation.plan(&mut step).map_err(|error| error.within(&task.label))?;
        step.scratch.into_iter().for_each(|block| self.arena.release(block));
        for &id in spent {
            if let Some(Slot::Device(tensor)) = self.slots[id].take() {
                self.arena.release(tensor.address);
            }
        }
        Ok(())
    }

    /// The runtime's tensor for `id`, if that leaves the region. Of the arguments, it may lie only on `shared`.
    fn result(&self, id: Id, element: Element, dims: &[usize], shared: Option<Id>) -> Result<Option<Tensor>> {
        let Some(place) = self.places[id] else { return Ok(None) };
        let tensor = self.call.output(place, dims)?;
        if tensor.element != element || (tensor.on_host && tensor.bytes > 0) {
            return Err(Error::Invalid(format!("output: expected {element} on the GPU, found {}", tensor.element)));
        }
        let is_allowed = |id: Id, other: &Range<usize>| Some(id) == shared && other.start == tensor.address.0;
        if self.arguments.iter().any(|(id, other)| tensor.overlaps(other) && !is_allowed(*id, other)) {
            return Err(Error::Invalid("the output shares memory with an input".into()));
        }
        Ok(Some(tensor))
    }
}

/// One task's view of the planner. Inputs and outputs go by their places in the node, and have their declared types.
pub struct Step<'s, 'a> {
    planner: &'s mut Planner<'a>,
    index: usize,
    task: &'s Task,
    scratch: Vec<Pointer>,
}

impl Step<'_, '_> {
    fn input_id(&self, place: usize) -> Option<Id> {
        self.task.inputs.get(place).copied().flatten()
    }

    fn output_id(&self, place: usize) -> Option<Id> {
        self.task.outputs.get(place).copied().flatten()
    }

    /// `None` if the input is omitted.
    pub fn slot(&self, place: usize) -> Option<&Slot> {
        self.planner.slots[self.input_id(place)?].as_ref()
    }

    /// An input that is not of integers; `None` if it is omitted.
    pub fn optional(&self, place: usize) -> Option<Tensor> {
        if let Some(Slot::Device(tensor)) = self.slot(place) { Some(tensor.clone()) } else { None }
    }

    pub fn tensor(&self, place: usize) -> Result<Tensor> {
        self.optional(place).ok_or_else(|| missing(place))
    }

    pub fn integers(&self, place: usize) -> Result<Arc<Integers>> {
        if let Some(Slot::Host(integers)) = self.slot(place) { Ok(Arc::clone(integers)) } else { Err(missing(place)) }
    }

    /// Of any input.
    pub fn dims(&self, place: usize) -> Result<&[usize]> {
        Ok(match self.slot(place).ok_or_else(|| missing(place))? {
            Slot::Device(tensor) => &tensor.dims,
            Slot::Host(integers) => &integers.dims,
        })
    }

    /// An integer input as int32 on the device. A value that does not fit saturates.
    pub fn on_device(&mut self, place: usize) -> Result<Pointer> {
        let id = self.input_id(place).ok_or_else(|| missing(place))?;
        if let Some(&(_, pointer)) = self.planner.uploaded.iter().find(|&&(uploaded, _)| uploaded == id) {
            return Ok(pointer);
        }
        let bytes = self.integers(place)?.encode(Element::I32)?;
        let pointer = self.planner.arena.take(bytes.len(), true)?;
        self.planner.plan.uploads.push((pointer, bytes));
        self.planner.uploaded.push((id, pointer));
        Ok(pointer)
    }

    pub fn multiprocessors(&self) -> usize {
        self.planner.arena.device.machine().multiprocessors
    }

    /// Memory for this task's launches alone, aligned to 256 bytes.
    pub fn scratch(&mut self, bytes: usize) -> Result<Pointer> {
        let block = self.planner.arena.take(bytes, false)?;
        self.scratch.push(block);
        Ok(block)
    }

    /// Room for an output, aligned to its element; null if the output is omitted.
    pub fn output(&mut self, place: usize, float: Float, dims: &[usize]) -> Result<Pointer> {
        self.output_over(place, float, dims, None)
    }

    /// Likewise, but the caller of the session may have given it the very address of the input at `shared`.
    pub fn output_over(
        &mut self,
        place: usize,
        float: Float,
        dims: &[usize],
        shared: Option<usize>,
    ) -> Result<Pointer> {
        let Some(id) = self.output_id(place) else { return Ok(Pointer::NULL) };
        let (element, shared) = (Element::Float(float), shared.and_then(|place| self.input_id(place)));
        let bytes = product("the output", &[product("the output", dims)?, float.bytes()])?;
        let tensor = match self.planner.result(id, element, dims, shared)? {
            Some(tensor) => tensor,
            None => {
                let address = self.planner.arena.take(bytes, false)?;
                Tensor { element, dims: Dims::from_slice(dims), address, bytes, on_host: false }
            }
        };
        let address = tensor.address;
        self.planner.slots[id] = Some(Slot::Device(tensor));
        Ok(address)
    }

    /// Makes the first output `tensor`, which lies in an input's memory.
    pub fn output_view(&mut self, tensor: Tensor) -> Result<()> {
        let Some(id) = self.output_id(0) else { return Ok(()) };
        if let Some(result) = self.planner.result(id, tensor.element, &tensor.dims, None)?.filter(|_| tensor.bytes > 0)
        {
            self.launch(Kernel::Copy { to: result.address, from: tensor.address, bytes: tensor.bytes });
        }
        self.planner.arena.hold(tensor.address);
        self.planner.slots[id] = Some(Slot::Device(tensor));
        Ok(())
    }

    pub fn output_integers(&mut self, integers: Integers) -> Result<()> {
        let Some(id) = self.output_id(0) else { return Ok(()) };
        if let Some(result) = self.planner.result(id, integers.element, &integers.dims, None)? {
            self.planner.plan.uploads.push((result.address, integers.encode(integers.element)?));
        }
        self.planner.slots[id] = Some(Slot::Host(integers.into()));
        Ok(())
    }

    pub fn launch(&mut self, kernel: Kernel) {
        self.planner.plan.launches.push((self.index, Launch::Kernel(kernel)));
    }

    pub fn launch_layer(&mut self, rows: usize, given: impl IntoIterator<Item = Pointer>, output: Pointer) {
        let mut inputs = [Pointer::NULL; 3];
        inputs.iter_mut().zip(given).for_each(|(input, given)| *input = given);
        self.planner.plan.launches.push((self.index, Launch::Layer { rows, inputs, output }));
    }
}

fn missing(place: usize) -> Error {
    Error::Invalid(format!("input {place} is missing"))
}
