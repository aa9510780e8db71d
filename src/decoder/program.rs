//! A region from load to run.
#![allow(unsafe_code, reason = "tensors are addresses on a device")]

use std::sync::{Mutex, PoisonError};

use super::arena::Arena;
use super::fuse::fuse;
use super::graph::{Graph, Id};
use super::ops::{Integers, Operation};
use super::replay::Replays;
use super::step::{Launch, Plan, Planner, Slot};
use super::task::Task;
use crate::error::{Error, Result};
use crate::gpu::{Allocation, Context, Device, Pointer, Stream};
use crate::ops::{Call, Element, MISPLACED, Options, Tensor};
use crate::quant::zeroed;

pub struct Program {
    device: &'static Device,
    tasks: Vec<Task>,
    /// For each task, the variables that no later one needs.
    spent: Vec<Vec<Id>>,
    arguments: Vec<Argument>,
    /// By value, its place among the results.
    places: Vec<Option<usize>>,
    /// Runs take turns, as they would on the device's one stream.
    state: Mutex<State>,
    _uploaded: Vec<Allocation>,
}

struct Argument {
    id: Id,
    name: String,
    element: Element,
}

struct State {
    /// By value. The constants stay here, except for weights that a layer has repacked.
    slots: Vec<Option<Slot>>,
    arena: Arena,
    replays: Option<Replays>,
}

impl Program {
    /// `graph` is the region, with the bytes of all its constants. Runs get `arguments` and `results` in this order.
    pub fn new(
        graph: &Graph,
        [arguments, results]: [Vec<Id>; 2],
        options: &Options,
        device: &'static Device,
        log: &dyn Fn(&str),
    ) -> Result<Self> {
        let mut tasks = (0..graph.nodes.len()).map(|index| Task::new(graph, index, options)).collect::<Result<_>>()?;
        if options.fusion {
            tasks = fuse(graph, tasks, &results, options, log);
        }
        let (mut constants, mut uploaded) = (vec![None; graph.values.len()], Vec::new());
        for task in &mut tasks {
            task.prepare(graph, options, device, log)?;
            for id in task.values() {
                if graph.values[id].is_constant && constants[id].is_none() {
                    let slot = load_constant(graph, id, device, &mut uploaded);
                    constants[id] = Some(slot.map_err(|error| error.within(&task.label))?);
                }
            }
        }
        let mut places = vec![None; graph.values.len()];
        results.iter().enumerate().for_each(|(place, &id)| places[id] = Some(place));
        let argument =
            |id: Id| Argument { id, name: graph.values[id].name.clone(), element: graph.values[id].known.element };
        Ok(Self {
            device,
            spent: last_uses(&tasks, graph),
            tasks,
            arguments: arguments.into_iter().map(argument).collect(),
            places,
            state: Mutex::new(State {
                slots: constants,
                arena: Arena::new(device),
                replays: options.replay.then(Replays::default),
            }),
            _uploaded: uploaded,
        })
    }

    pub fn run(&self, call: &dyn Call) -> Result<()> {
        let (stream, own_stream) = (call.stream()?, self.device.stream()?);
        let arguments = self.arguments(call, stream)?;
        let State { slots, arena, replays } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let replays = replays.as_mut().filter(|_| stream == own_stream);
        let mut done =
            self.plan(call, arena, slots, arguments).and_then(|plan| self.execute(call, stream, plan, replays));
        if stream != own_stream {
            // Only the order of our own stream makes it safe to use the pool's blocks again.
            // SAFETY: the promise of `Call`.
            done = done.and(unsafe { self.device.synchronize(stream) });
        }
        if done.is_ok() {
            arena.end_run()
        } else {
            arena.clear()
        }
        done
    }

    /// Reading the integers back is the one wait for earlier work.
    fn arguments(&self, call: &dyn Call, stream: Stream) -> Result<Vec<Slot>> {
        let tensors = self.arguments.iter().enumerate().map(|(place, Argument { name, element, .. })| {
            match call.activation(place)? {
                Some(tensor) if tensor.on_host && tensor.bytes > 0 => Err(Error::Runtime(MISPLACED.into())),
                Some(tensor) if tensor.element == *element => Ok(tensor),
                _ => Err(Error::Invalid(format!("input {name}: expected a tensor of {element}"))),
            }
        });
        let tensors: Vec<Tensor> = tensors.collect::<Result<_>>()?;
        let room = |tensor: &Tensor| zeroed(if tensor.element.is_integer() { tensor.bytes } else { 0 });
        let mut copies: Vec<Vec<u8>> = tensors.iter().map(room).collect::<Result<_>>()?;
        let downloads = tensors.iter().zip(&mut copies);
        let downloads =
            downloads.map(|(from, to)| (Pointer(to.as_mut_ptr().expose_provenance()), from.address, to.len()));
        // SAFETY: the promise of `Call`, and each copy has its tensor's size.
        unsafe { self.device.copy_and_wait(stream, downloads) }?;
        let slot = |(tensor, bytes): (Tensor, Vec<u8>)| match tensor.element.is_integer() {
            true => Ok(Slot::Host(Integers::decode(tensor.element, tensor.dims.to_vec(), &bytes)?.into())),
            false => Ok(Slot::Device(tensor)),
        };
        tensors.into_iter().zip(copies).map(slot).collect()
    }

    fn plan(
        &self,
        call: &dyn Call,
        arena: &mut Arena,
        slots: &mut [Option<Slot>],
        arguments: Vec<Slot>,
    ) -> Result<Plan> {
        let mut planner = Planner::new(call, arena, slots, &self.places, self.tasks.len());
        self.arguments.iter().zip(arguments).for_each(|(argument, slot)| planner.add_argument(argument.id, slot));
        for (index, (task, spent)) in self.tasks.iter().zip(&self.spent).enumerate() {
            planner.add_task(index, task, spent)?;
        }
        Ok(planner.plan)
    }

    fn execute(&self, call: &dyn Call, stream: Stream, plan: Plan, replays: Option<&mut Replays>) -> Result<()> {
        let Plan { uploads, launches } = plan;
        let (count, is_verbose) = (launches.len(), call.is_verbose());
        let enqueue = |launches: &Vec<(usize, Launch)>, stream: Stream| {
            launches.iter().try_for_each(|(task, launch)| {
                let Task { label, operation, .. } = &self.tasks[*task];
                let log = |line: &str| call.log(&format!("{label}: {line}"));
                let context = Context { stream, log: is_verbose.then_some(&log) };
                // SAFETY: the tasks have checked the sizes of their tensors, which the runtime or the arena holds.
                unsafe { self.launch(&context, operation, launch) }.map_err(|error| error.within(label))
            })
        };
        let uploads = uploads.iter().map(|(to, from)| (*to, Pointer(from.as_ptr().expose_provenance()), from.len()));
        // SAFETY: as above. The layers and constants live as long as the replays.
        let how = unsafe {
            self.device.copy_and_wait(stream, uploads)?;
            match replays {
                Some(replays) => replays.run(self.device, launches, enqueue)?,
                None => enqueue(&launches, stream).map(|()| "direct")?,
            }
        };
        if is_verbose {
            call.log(&format!("region of {} tasks: launches={count} {how}", self.tasks.len()));
        }
        Ok(())
    }

    unsafe fn launch(&self, context: &Context, operation: &Operation, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match launch {
                Launch::Kernel(kernel) => kernel.enqueue(self.device, context.stream),
                &Launch::Layer { rows, ref inputs, output } => {
                    let layer = operation.layer().expect("only a task with a layer plans its launch");
                    let count = inputs.iter().take_while(|&&input| input != Pointer::NULL).count();
                    layer.prepared().enqueue(context, rows, &inputs[..count], output)
                }
            }
        }
    }
}

fn load_constant(graph: &Graph, id: Id, device: &'static Device, uploaded: &mut Vec<Allocation>) -> Result<Slot> {
    let value = &graph.values[id];
    let (element, bytes, dims) =
        (value.known.element, value.bytes(), value.fixed_dims().expect("a constant has sizes"));
    if element.is_integer() {
        return Ok(Slot::Host(Integers::decode(element, dims, bytes)?.into()));
    }
    let memory = Allocation::new(device, bytes.len().max(1))?;
    memory.upload(0, bytes)?;
    let tensor = Tensor { element, dims: dims.into(), address: memory.pointer(), bytes: bytes.len(), on_host: false };
    uploaded.push(memory);
    Ok(Slot::Device(tensor))
}

fn last_uses(tasks: &[Task], graph: &Graph) -> Vec<Vec<Id>> {
    let mut is_needed = Vec::from_iter(graph.values.iter().map(|value| value.is_constant));
    let last_uses = |task: &Task| task.values().filter(|&id| !std::mem::replace(&mut is_needed[id], true)).collect();
    let mut spent = Vec::from_iter(tasks.iter().rev().map(last_uses));
    spent.reverse();
    spent
}
