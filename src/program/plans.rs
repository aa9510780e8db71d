//! A region's plans, each compiled for the shapes and the addresses of one run.

use std::sync::Arc;

use super::Id;
use crate::backend::{Backend, Buffer, Compiling, Executable, Pointer, Spare};
use crate::error::{Error, Result};
use crate::ops::planner::{Ends, IntegerSteps, Plan};
use crate::ops::{Integers, Tensor};

/// A server has a plan for each size of batch and each width of its tables.
const MAX_PLANS: usize = 384;
/// Of those that have run only once, so that ever new shapes push no other plan out.
const MAX_UNTRIED: usize = 32;
/// More runs than this do not keep a plan longer.
const MAX_CREDIT: u64 = 64;
/// Working memory above this size goes when it is outgrown or, unless it is to stay, when runs need little of it.
const LARGE_BYTES: usize = 16 << 20;
/// Where a plan starts that is made only to learn its size.
const UNALLOCATED: Pointer = Pointer(256);

struct Memory {
    buffer: Box<dyn Buffer>,
    bytes: usize,
}

pub struct Compiled {
    pub integer_steps: IntegerSteps,
    pub executable: Box<dyn Executable>,
    pub launches: usize,
    pub published: Vec<Pointer>,
    arguments: Vec<(Id, Tensor)>,
    results: Vec<(usize, Tensor)>,
    /// Plans share it if they can, since they never run together.
    memory: Option<Arc<Memory>>,
    runs: u64,
    /// [`Plans::age`] at its last run.
    age: u64,
}

#[derive(Default)]
pub struct Plans {
    /// The latest is last.
    kept: Vec<Compiled>,
    /// The worth of the last plan that had to go. So one that is no longer run falls behind, however often it was.
    age: u64,
    /// Whether the largest working memory stays, for a caller that goes back and forth between large and small runs.
    keeps_memory: bool,
    spare: Spare,
}

impl Plans {
    pub fn new(keeps_memory: bool) -> Self {
        Self { keeps_memory, ..Self::default() }
    }

    pub fn selected(&mut self) -> &mut Compiled {
        self.kept.last_mut().expect("a plan was selected or added")
    }

    /// Selects a plan that holds for this run, if there is one. `integers` then has all of the run's.
    pub fn select(&mut self, ends: &Ends, integers: &mut [Option<Integers>]) -> Result<bool> {
        for index in (0..self.kept.len()).rev() {
            let plan = &self.kept[index];
            // The outputs come last: the runtime allocates one when it is first asked for, so its size must be right.
            if plan.arguments == ends.arguments && plan.integer_steps.rerun(integers) && plan.has_results_of(ends)? {
                let plan = self.kept.remove(index);
                if !self.keeps_memory {
                    self.drop_large_except(plan.memory.as_ref());
                }
                self.kept.push(Compiled { runs: plan.runs + 1, age: self.age, ..plan });
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Compiles and selects what `plan` makes. That is given the address of the working memory.
    pub fn add(
        &mut self,
        ends: &Ends,
        backend: &dyn Backend,
        compiling: Compiling,
        mut plan: impl FnMut(Pointer) -> Result<Plan>,
    ) -> Result<()> {
        let memories = self.kept.iter().filter_map(|plan| plan.memory.as_ref());
        let mut memory = memories.max_by_key(|memory| memory.bytes).cloned();
        let mut planned = plan(memory.as_ref().map_or(UNALLOCATED, |memory| memory.buffer.pointer()))?;
        let room = memory.as_ref().map_or(0, |memory| memory.bytes);
        if planned.bytes > room || (!self.keeps_memory && room > LARGE_BYTES && planned.bytes < room / 2) {
            drop(memory);
            self.drop_large_except(None);
            // Room to spare keeps the smaller ones that stay few, and a large one from being outgrown at once.
            let bytes = match planned.bytes {
                small @ ..=LARGE_BYTES => small.next_power_of_two(),
                large => large.saturating_add(if self.keeps_memory { large / 4 } else { 0 }),
            };
            let (buffer, bytes) = match backend.allocate(bytes) {
                Err(Error::OutOfMemory(_)) => (backend.allocate(planned.bytes)?, planned.bytes),
                buffer => (buffer?, bytes),
            };
            planned = plan(buffer.pointer())?;
            memory = Some(Arc::new(Memory { buffer, bytes }));
        }
        let launches = planned.launches.len();
        let executable = backend.compile(planned.launches, Compiling { spare: Some(&self.spare), ..compiling })?;
        self.make_room();
        self.kept.push(Compiled {
            launches,
            executable,
            integer_steps: planned.integer_steps,
            published: planned.published,
            arguments: ends.arguments.clone(),
            results: planned.results,
            memory,
            runs: 1,
            age: self.age,
        });
        Ok(())
    }

    fn make_room(&mut self) {
        let untried = || (0..self.kept.len()).filter(|&index| self.kept[index].runs == 1);
        if untried().count() >= MAX_UNTRIED {
            self.kept.remove(untried().next().expect("there are some"));
        } else if self.kept.len() >= MAX_PLANS {
            let worths = self.kept.iter().map(|plan| plan.age + plan.runs.min(MAX_CREDIT));
            let (worth, index) = worths.zip(0..).min().expect("there are some");
            self.kept.remove(index);
            self.age = worth;
        }
    }

    fn drop_large_except(&mut self, kept: Option<&Arc<Memory>>) {
        let stays =
            |memory: &Arc<Memory>| memory.bytes <= LARGE_BYTES || kept.is_some_and(|kept| Arc::ptr_eq(kept, memory));
        self.kept.retain(|plan| plan.memory.as_ref().is_none_or(stays));
    }
}

impl Compiled {
    fn has_results_of(&self, ends: &Ends) -> Result<bool> {
        for (place, tensor) in &self.results {
            if ends.call.output(*place, &tensor.dims)? != *tensor {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
