//! A pool of the plugin's own, for work that a GPU asks for while the runtime's threads are elsewhere.
#![allow(unsafe_code, reason = "workers borrow the caller's closure")]

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fs, mem};

use super::Threads;
use super::isa::StandardFloats;
use super::schedule::CORES;
use crate::error::{Error, Result, contain};

const FEW_PROCESSORS: usize = 6;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Its threads sleep between runs, and compute in the standard floating-point mode. A panic in a task is an error.
pub struct Crew {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Callers take turns.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    offered: Condvar,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    /// How many runs have begun.
    round: u64,
    /// With its number of indices, while workers may still join in.
    task: Option<(Task<'static>, usize)>,
    /// Workers that are in the task.
    busy: usize,
    failure: Option<Error>,
    is_closed: bool,
}

impl Crew {
    /// Whoever calls [`Threads::run`] is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let mut crew = Self { shared: Arc::default(), workers: Vec::new(), turn: Mutex::default() };
        for index in 1..threads {
            let shared = crew.shared.clone();
            let worker = thread::Builder::new().name("nibble-host".into()).spawn(move || shared.serve(index));
            let refusal = |error| Error::Runtime(format!("cannot start thread {} of {threads}: {error}", index + 1));
            crew.workers.push(worker.map_err(refusal)?);
        }
        Ok(crew)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self, index: usize) {
        let (mut state, mut seen) = (self.lock(), 0);
        loop {
            let is_idle = |state: &mut State| state.round == seen && !state.is_closed;
            state = self.offered.wait_while(state, is_idle).unwrap_or_else(PoisonError::into_inner);
            if state.is_closed {
                return;
            }
            seen = state.round;
            let Some((task, _)) = state.task.filter(|&(_, tasks)| index < tasks) else { continue };
            state.busy += 1;
            drop(state);
            let outcome = call(task, index);
            state = self.lock();
            state.failure = state.failure.take().or(outcome.err());
            state.busy -= 1;
            if state.busy == 0 {
                self.finished.notify_one();
            }
        }
    }
}

fn call(task: Task, index: usize) -> Result<()> {
    let _mode = StandardFloats::enter();
    contain(|| task(index))
}

impl Threads for Crew {
    fn run(&self, tasks: usize, task: Task) -> Result<()> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let mut state = self.shared.lock();
        // SAFETY: before this returns, the task is withdrawn and no worker is in it. Nothing in between unwinds.
        state.task = Some((unsafe { mem::transmute::<Task, Task<'static>>(task) }, tasks));
        state.round += 1;
        drop(state);
        self.shared.offered.notify_all();
        let outcome = call(task, 0);
        let mut state = self.shared.lock();
        state.task = None;
        state = self.shared.finished.wait_while(state, |state| state.busy > 0).unwrap_or_else(PoisonError::into_inner);
        outcome.and(state.failure.take().map_or(Ok(()), Err))
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.offered.notify_all();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

/// One for each physical core that this process may use, within its quota. A core's second thread adds no bandwidth.
pub fn default_threads() -> usize {
    let siblings = |processor| {
        let path = format!("/sys/devices/system/cpu/cpu{processor}/topology/thread_siblings_list");
        fs::read_to_string(path).unwrap_or_else(|_| format!("{processor}"))
    };
    match BTreeSet::from_iter(allowed_processors().into_iter().map(siblings)).len() {
        0 => threads_for(*CORES, *CORES),
        cores => threads_for(cores, *CORES),
    }
}

/// The thread that queues the GPU's next step needs one of the `processors` for a millisecond or two. If it takes a
/// worker's, all the others wait for that worker. That costs more than going without it, unless there are few.
pub(super) fn threads_for(cores: usize, processors: usize) -> usize {
    cores.min(processors - usize::from(processors > FEW_PROCESSORS))
}

/// None where the system does not say.
fn allowed_processors() -> Vec<usize> {
    #[cfg(target_os = "linux")]
    // SAFETY: zeros are an empty set, the call is given its size, and the indices lie within it.
    unsafe {
        let mut set = mem::zeroed();
        if libc::sched_getaffinity(0, size_of_val(&set), &raw mut set) == 0 {
            return (0..libc::CPU_SETSIZE as usize).filter(|&processor| libc::CPU_ISSET(processor, &set)).collect();
        }
    }
    Vec::new()
}
