//! One layer's requests to the host: the device's launches, and the host's answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{ptr, slice};

use super::worker::Job;
use super::{Function, Host};
use crate::backend::{Buffer, Threads, abi};
use crate::cpu::{Answer, Experts};
use crate::error::{Error, Result};
use crate::gpu::pinned::{Pin, Pinned};
use crate::gpu::rows::Rows;
use crate::gpu::{Pointer, Stream, int};
use crate::problem;

/// More answers than this go in several requests, unless they are one token's.
const MAX_ANSWER_BYTES: usize = 32 << 20;
const ALIGNMENT: usize = 256;
const ANSWERS: [Answer; 2] = [Answer::Activation, Answer::Output];

/// Where a request and its answer lie in pinned memory. The input comes first.
#[derive(Clone, Copy)]
pub struct Tray {
    /// The most in one request.
    pub tokens: usize,
    pub bytes: usize,
    ranks: usize,
    row_bytes: usize,
    /// Of an activation, and of an output.
    strides: [usize; 2],
    places: usize,
    answers: usize,
}

impl Tray {
    pub fn new(problem: &problem::Moe, wanted_tokens: usize) -> Self {
        let (ranks, strides) = (problem.ranks(), ANSWERS.map(|answer| answer.stride(problem)));
        let stride = strides[0].max(strides[1]);
        let (row_bytes, answer_bytes) = (problem.hidden * problem.float.bytes(), ranks * stride * size_of::<f32>());
        let tokens = wanted_tokens.min(MAX_ANSWER_BYTES / answer_bytes).max(1);
        let places = (tokens * row_bytes).next_multiple_of(ALIGNMENT);
        let answers = (places + tokens * ranks * size_of::<i32>()).next_multiple_of(ALIGNMENT);
        Self { tokens, bytes: answers + tokens * answer_bytes, ranks, row_bytes, strides, places, answers }
    }
}

/// The host's side.
struct Answerer {
    pins: [Pin; 2],
    experts: Experts,
    tray: Tray,
    memory: Arc<Pinned>,
    /// How many it has computed.
    routes: AtomicUsize,
}

/// A request for one kind of answer.
struct Task(Arc<Answerer>, Answer);

impl Task {
    fn array<T>(&self, offset: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0.memory.pointer().at(offset).0)
    }

    fn answers(&self, tokens: usize) -> *mut [f32] {
        let Tray { tokens: most, ranks, strides, answers, .. } = self.0.tray;
        ptr::slice_from_raw_parts_mut(self.array(answers), tokens.min(most) * ranks * strides[self.1 as usize])
    }
}

impl Job for Task {
    fn answer(&self, threads: &dyn Threads, tokens: usize) -> Result<()> {
        let Answerer { experts, routes, tray: Tray { tokens: most, ranks, row_bytes, places, .. }, .. } = &*self.0;
        if !(1..=*most).contains(&tokens) {
            return Err(Error::Runtime(format!("the GPU has sent {tokens} tokens, where 1 to {most} fit")));
        }
        // SAFETY: the arrays lie apart in the tray, which the device leaves alone until it has the answer.
        let (x, places, answers) = unsafe {
            let x = slice::from_raw_parts(self.array(0), tokens * row_bytes);
            (x, slice::from_raw_parts(self.array(*places), tokens * ranks), &mut *self.answers(tokens))
        };
        routes.fetch_add(places.iter().filter(|&&place| place < int(experts.count())).count(), Relaxed);
        experts.run(threads, x, places, (self.1, answers))
    }

    fn spoil(&self, tokens: usize) {
        // SAFETY: as above.
        unsafe { &mut *self.answers(tokens) }.fill(f32::NAN);
    }
}

/// The device's side.
pub struct HandOver {
    answerer: Arc<Answerer>,
    /// For each kind of answer, with the number by which the device asks for it.
    tasks: [(Arc<Task>, i32); 2],
    mailbox: Pointer,
    counter: Pointer,
    ask: Function<abi::HandOver>,
    collect: Function<abi::Collect>,
}

impl HandOver {
    /// Pins `experts`, and has the host's threads answer with them.
    pub fn new(host: &Host, experts: Experts, tray: Tray) -> Result<Self> {
        let device = host.device;
        // SAFETY: the pages are the experts' own, and the pins are dropped first.
        let pins = unsafe { [Pin::new(device, experts.memory(0))?, Pin::new(device, experts.memory(1))?] };
        let answerer =
            Arc::new(Answerer { pins, experts, tray, memory: host.tray_memory(tray.bytes)?, routes: 0.into() });
        // SAFETY: those are the functions' structures.
        let (ask, collect) = unsafe { (Function::named(device, "hand_over")?, Function::named(device, "collect")?) };
        let tasks = ANSWERS.map(|answer| {
            let task = Arc::new(Task(Arc::clone(&answerer), answer));
            let number = host.worker.enrol(Arc::downgrade(&task) as _);
            (task, number)
        });
        Ok(Self { answerer, tasks, mailbox: host.worker.mailbox(), counter: host.counter(), ask, collect })
    }

    /// The most in one request.
    pub fn max_tokens(&self) -> usize {
        self.answerer.tray.tokens
    }

    /// How many the host has computed so far.
    pub fn routes(&self) -> usize {
        self.answerer.routes.load(Relaxed)
    }

    /// Where the host's weights of FC1, whose number is 0, or of FC2 begin.
    pub fn weights(&self, index: usize) -> Pointer {
        self.answerer.pins[index].pointer
    }

    /// # Safety
    /// The routes and `x` are valid on `stream`, with at most [`Self::max_tokens`]. The worker expects this hand-over.
    pub unsafe fn ask(&self, stream: Stream, routes: abi::Routes, x: Rows, answer: Answer) -> Result<()> {
        let (tray, memory) = (self.answerer.tray, self.answerer.memory.pointer());
        let launch = abi::HandOver {
            routes,
            input: x.pointer,
            sent_input: memory,
            places_of_routes: memory.at(tray.places),
            mailbox: self.mailbox,
            hand_overs: self.counter,
            layer: self.tasks[answer as usize].1,
            row_bytes: int(tray.row_bytes),
        };
        // SAFETY: the caller's promise.
        unsafe { self.ask.launch(stream, &launch) }
    }

    /// # Safety
    /// It follows [`Self::ask`] with the same routes, and `outputs` has a row of that answer for each.
    pub unsafe fn collect(&self, stream: Stream, routes: abi::Routes, outputs: Rows) -> Result<()> {
        let answers = self.answerer.memory.pointer().at(self.answerer.tray.answers);
        let (output, stride) = (outputs.pointer, int(outputs.stride));
        // SAFETY: the caller's promise.
        unsafe { self.collect.launch(stream, &abi::Collect { routes, mailbox: self.mailbox, answers, output, stride }) }
    }
}
