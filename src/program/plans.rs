//! A region's recent plans, each compiled for the shapes and the addresses of one run.

use std::sync::Arc;

use super::Id;
use crate::backend::{Backend, Buffer, Compiling, Executable, Pointer};
use crate::error::Result;
use crate::ops::planner::{Ends, IntegerSteps, Plan};
use crate::ops::{Integers, Tensor};

/// The runtime's own allocations may take turns at a few addresses, and a session may have several callers.
const MAX_PLANS: usize = 8;
/// Working memory above this size is kept only while runs need a good part of it.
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
}

/// The latest is last.
#[derive(Default)]
pub struct Plans(Vec<Compiled>);

impl Plans {
    pub fn selected(&mut self) -> &mut Compiled {
        self.0.last_mut().expect("a plan was selected or added")
    }

    /// Selects a plan that holds for this run, if there is one. `integers` then has all of the run's.
    pub fn select(&mut self, ends: &Ends, integers: &mut [Option<Integers>]) -> Result<bool> {
        for index in (0..self.0.len()).rev() {
            let plan = &self.0[index];
            // The outputs come last: the runtime allocates one when it is first asked for, so its size must be right.
            if plan.arguments == ends.arguments && plan.integer_steps.rerun(integers) && plan.has_results_of(ends)? {
                let plan = self.0.remove(index);
                self.drop_large_except(plan.memory.as_ref());
                self.0.push(plan);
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
        let mut memory = self.0.iter().filter_map(|plan| plan.memory.clone()).max_by_key(|memory| memory.bytes);
        let mut planned = plan(memory.as_ref().map_or(UNALLOCATED, |memory| memory.buffer.pointer()))?;
        let room = memory.as_ref().map_or(0, |memory| memory.bytes);
        if planned.bytes > room || (room > LARGE_BYTES && planned.bytes < room / 2) {
            drop(memory);
            self.drop_large_except(None);
            let buffer = backend.allocate(planned.bytes)?;
            planned = plan(buffer.pointer())?;
            memory = Some(Arc::new(Memory { buffer, bytes: planned.bytes }));
        }
        if self.0.len() == MAX_PLANS {
            self.0.remove(0);
        }
        self.0.push(Compiled {
            launches: planned.launches.len(),
            executable: backend.compile(planned.launches, compiling)?,
            integer_steps: planned.integer_steps,
            published: planned.published,
            arguments: ends.arguments.clone(),
            results: planned.results,
            memory,
        });
        Ok(())
    }

    fn drop_large_except(&mut self, kept: Option<&Arc<Memory>>) {
        let stays =
            |memory: &Arc<Memory>| memory.bytes <= LARGE_BYTES || kept.is_some_and(|kept| Arc::ptr_eq(kept, memory));
        self.0.retain(|plan| plan.memory.as_ref().is_none_or(stays));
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
