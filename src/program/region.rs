//! A region from load to run.
#![allow(unsafe_code, reason = "tensors are addresses")]

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::constants::{Constants, Storage};
use super::draft::Draft;
use super::fuse::fuse;
use super::plans::{Compiled, Plans};
use super::products::{self, Product, Sources};
use super::{Call, Graph, Id};
use crate::backend::{Backend, Compiling, Context, Pointer, Transfer};
use crate::error::{Error, Result};
use crate::ops::planner::{Ends, Plan, Planner, Task, Values};
use crate::ops::{Element, Integers, Loader, Options, Setup};
use crate::quant::zeroed;

pub struct Program {
    /// One for each run that has been under way at the same time.
    idle: Mutex<Vec<State>>,
    tasks: Vec<Task>,
    /// For each task, the variables that no later one needs.
    spent: Vec<Vec<Id>>,
    arguments: Vec<Argument>,
    results: Vec<Id>,
    constants: Constants,
    replay: bool,
    keeps_memory: bool,
    forced: Vec<String>,
    backend: Arc<dyn Backend>,
}

struct Argument {
    id: Id,
    name: String,
    element: Element,
    /// Whether it is integers that the host reads.
    is_downloaded: bool,
}

struct State {
    plans: Plans,
    /// By id. What an earlier run has left is overwritten before it is read.
    integers: Vec<Option<Integers>>,
}

impl Program {
    /// `graph` is the region, with the bytes of all its constants. Runs get `arguments` and `results` in this order.
    pub fn new(
        mut graph: Graph,
        [arguments, results]: [Vec<Id>; 2],
        options: &Options,
        backend: Arc<dyn Backend>,
        log: &dyn Fn(&str),
        storage: &dyn Storage,
    ) -> Result<Self> {
        let (setup, products) = (Setup { options, limits: backend.limits() }, Product::all(&graph));
        // Products alone run as a quantized node alone does, so also on a device that cannot record them.
        let of_products = HashSet::<usize>::from_iter(products.iter().flat_map(Product::nodes));
        let replay = options.replay && of_products.len() < graph.vertices.len();
        let sources = products::rewrite(&mut graph, &products)?;
        let graph = &graph;
        let mut drafts: Vec<_> =
            (0..graph.vertices.len()).map(|index| Draft::new(graph, index, setup)).collect::<Result<_>>()?;
        if options.fusion {
            drafts = fuse(graph, drafts, &results, options, log);
        }
        let mut constants = Constants::new(graph);
        for Draft { task, .. } in &drafts {
            for id in task.values().filter(|&id| graph.values[id].is_constant) {
                constants.load(graph, id, &*backend, storage).map_err(|error| error.within(&task.label))?;
            }
        }
        load_weights(&mut drafts, &sources, &Loader { options, backend: &*backend, log }, storage)?;
        let tasks = Vec::from_iter(drafts.into_iter().map(|draft| draft.task));
        let may_stay = options.device_integers && !backend.limits().host_memory;
        let argument = |id: Id| {
            let element = graph.values[id].known.element;
            let stays = may_stay && element == Element::I32 && only_kernels_read(&tasks, id);
            Argument { id, name: graph.values[id].name.clone(), element, is_downloaded: element.is_integer() && !stays }
        };
        let arguments = arguments.into_iter().map(argument).collect();
        Ok(Self {
            idle: Mutex::default(),
            spent: last_uses(&tasks, graph),
            tasks,
            arguments,
            results,
            constants,
            replay,
            keeps_memory: options.device_integers,
            forced: options.variants.clone(),
            backend,
        })
    }

    pub fn run(&self, call: &dyn Call, context: &Context) -> Result<()> {
        let state = self.idle().pop();
        let mut state = state.unwrap_or_else(|| State {
            plans: Plans::new(self.keeps_memory),
            integers: self.constants.integers.clone(),
        });
        let done = self.run_in(&mut state, call, context).and(self.backend.fence(context));
        if matches!(done, Err(Error::OutOfMemory(_))) {
            state.plans = Plans::new(self.keeps_memory);
        }
        self.idle().push(state);
        done
    }

    fn idle(&self) -> MutexGuard<'_, Vec<State>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run_in(&self, State { plans, integers }: &mut State, call: &dyn Call, context: &Context) -> Result<()> {
        let ends = self.read_arguments(call, context, integers)?;
        let is_planned = plans.select(&ends, integers)?;
        if !is_planned {
            let compiling = Compiling { replay: self.replay, forced: &self.forced, spare: None };
            let mut add = |plans: &mut Plans| {
                plans.add(&ends, &*self.backend, compiling, |base| self.plan(&ends, integers, base))
            };
            match add(plans) {
                // Nothing has run yet, and the other plans may hold what this one lacks.
                Err(Error::OutOfMemory(_)) => {
                    *plans = Plans::new(self.keeps_memory);
                    add(plans)
                }
                added => added,
            }?;
        }
        let Compiled { integer_steps, executable, launches, published, .. } = plans.selected();
        let uploads = integer_steps.uploads(integers, &ends)?;
        let transfers = Vec::from_iter(uploads.iter().map(|(to, from)| Transfer {
            to: *to,
            from: Pointer::of(&from[..]),
            bytes: from.len(),
        }));
        // SAFETY: the operators have checked the sizes of their tensors, which the runtime, the constants or the plan's
        // working memory hold. The plan was made for these very tensors.
        let how = unsafe {
            self.backend.transfer(context, &transfers)?;
            executable.submit(context)?
        };
        published.iter().try_for_each(|&address| self.backend.publish(context, address))?;
        if let Some(log) = context.log {
            let plan = if is_planned { "kept" } else { "new" };
            log(&format!("region of {} tasks: plan={plan} launches={launches} {how}", self.tasks.len()));
        }
        Ok(())
    }

    /// Brings the integer arguments to the host, which is the one wait for earlier work.
    fn read_arguments<'a>(
        &'a self,
        call: &'a dyn Call,
        context: &Context,
        integers: &mut [Option<Integers>],
    ) -> Result<Ends<'a>> {
        let mut ends = Ends { call, limits: self.backend.limits(), arguments: Vec::new(), results: &self.results };
        let mut downloads = Vec::new();
        for (place, Argument { id, name, element, is_downloaded }) in self.arguments.iter().enumerate() {
            let tensor = call.activation(place)?.filter(|tensor| tensor.element == *element);
            let tensor =
                tensor.ok_or_else(|| Error::Invalid(format!("input {name}: expected a tensor of {element}")))?;
            ends.expect_placed(&tensor)?;
            if *is_downloaded {
                downloads.push((*id, zeroed::<u8>(tensor.bytes)?, tensor));
            } else {
                ends.arguments.push((*id, tensor));
            }
        }
        let transfers = downloads.iter_mut().map(|(_, copy, from)| Transfer {
            to: Pointer::of(&raw mut copy[..]),
            from: from.address,
            bytes: from.bytes,
        });
        // SAFETY: the promise of `Call`, and each copy has its tensor's size.
        unsafe { self.backend.transfer(context, &Vec::from_iter(transfers)) }?;
        for (id, copy, tensor) in downloads {
            integers[id] = Some(Integers::decode(tensor.element, tensor.dims.to_vec(), &copy)?);
        }
        Ok(ends)
    }

    fn plan(&self, ends: &Ends, integers: &mut [Option<Integers>], base: Pointer) -> Result<Plan> {
        let mut tensors = self.constants.tensors.clone();
        ends.arguments.iter().for_each(|(id, tensor)| tensors[*id] = Some(tensor.clone()));
        let mut planner = Planner::new(ends, Values { tensors, integers }, base);
        for (task, spent) in self.tasks.iter().zip(&self.spent) {
            planner.add_task(task, spent)?;
        }
        Ok(planner.finish())
    }
}

/// A layer's weights are in memory twice while they are packed, so the largest go first.
fn load_weights(drafts: &mut [Draft], sources: &Sources, loader: &Loader, storage: &dyn Storage) -> Result<()> {
    let mut order = Vec::from_iter(drafts);
    order.sort_by_cached_key(|draft| Reverse(draft.weights(sources).map(<[u8]>::len).sum::<usize>()));
    for draft in order {
        draft.load(sources, loader).map_err(|error| error.within(&draft.task.label))?;
        draft.weights(sources).for_each(|bytes| storage.evict(bytes));
    }
    Ok(())
}

fn only_kernels_read(tasks: &[Task], id: Id) -> bool {
    tasks.iter().all(|task| {
        let mut inputs = task.inputs.iter().enumerate();
        inputs.all(|(place, &input)| input != Some(id) || task.operator.may_leave_on_device(place))
    })
}

fn last_uses(tasks: &[Task], graph: &Graph) -> Vec<Vec<Id>> {
    let mut is_needed = Vec::from_iter(graph.values.iter().map(|value| value.is_constant));
    let last_uses = |task: &Task| task.values().filter(|&id| !std::mem::replace(&mut is_needed[id], true)).collect();
    let mut spent = Vec::from_iter(tasks.iter().rev().map(last_uses));
    spent.reverse();
    spent
}
