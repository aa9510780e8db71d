//! One layer's requests to the host: the device's launches, and the host's answer.

use std::mem::offset_of;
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

/// Where a request and its answer lie in pinned memory. The input comes first.
#[derive(Clone, Copy)]
pub struct Tray {
    /// The most in one request.
    pub tokens: usize,
    pub bytes: usize,
    ranks: usize,
    row_bytes: usize,
    places: usize,
    answers: usize,
}

impl Tray {
    pub fn new(problem: &problem::Moe, wanted_tokens: usize) -> Self {
        let (ranks, stride) = (problem.ranks(), Answer::widest(problem));
        let (row_bytes, answer_bytes) = (problem.hidden * problem.float.bytes(), ranks * stride * size_of::<f32>());
        let tokens = wanted_tokens.min(MAX_ANSWER_BYTES / answer_bytes).max(1);
        let places = (tokens * row_bytes).next_multiple_of(ALIGNMENT);
        let answers = (places + tokens * ranks * size_of::<i32>()).next_multiple_of(ALIGNMENT);
        Self { tokens, bytes: answers + tokens * answer_bytes, ranks, row_bytes, places, answers }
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
struct Task {
    answerer: Arc<Answerer>,
    answer: Answer,
}

impl Task {
    fn widths(&self) -> [usize; 2] {
        self.answer.widths(self.answerer.experts.problem())
    }

    fn array<T>(&self, offset: usize) -> *mut T {
        ptr::with_exposed_provenance_mut(self.answerer.memory.pointer().at(offset).0)
    }

    fn answers(&self, tokens: usize) -> *mut [f32] {
        let Tray { tokens: most, ranks, answers, .. } = self.answerer.tray;
        ptr::slice_from_raw_parts_mut(
            self.array(answers),
            tokens.min(most) * ranks * self.widths().iter().sum::<usize>(),
        )
    }
}

impl Job for Task {
    fn answer(&self, threads: &dyn Threads, tokens: usize, has_activations: &dyn Fn()) -> Result<()> {
        let Answerer { experts, routes, tray: Tray { tokens: most, ranks, row_bytes, places, .. }, .. } =
            &*self.answerer;
        if !(1..=*most).contains(&tokens) {
            return Err(Error::Runtime(format!("the GPU has sent {tokens} tokens, where 1 to {most} fit")));
        }
        // SAFETY: the arrays lie apart in the tray, which the device leaves alone until it is told that they are final.
        let (x, places, answers) = unsafe {
            let x = slice::from_raw_parts(self.array(0), tokens * row_bytes);
            (x, slice::from_raw_parts(self.array(*places), tokens * ranks), &mut *self.answers(tokens))
        };
        routes.fetch_add(places.iter().filter(|&&place| place < int(experts.count())).count(), Relaxed);
        experts.answer(threads, x, places, (self.answer, answers), &|_| has_activations())
    }

    fn spoil(&self, tokens: usize) {
        // SAFETY: as above.
        unsafe { &mut *self.answers(tokens) }.fill(f32::NAN);
    }
}

/// The device's side.
pub struct HandOver {
    answerer: Arc<Answerer>,
    /// Without a fetch and with one. Each has the number by which the device asks for it.
    tasks: [(Arc<Task>, i32); 2],
    mailbox: Pointer,
    counter: Pointer,
    ask: Function<abi::HandOver>,
    collect: Function<abi::Collect>,
}

impl HandOver {
    /// Pins `experts`, and has the host's threads answer with them. `beside_fetch` is their answer during a fetch.
    pub fn new(host: &Host, experts: Experts, tray: Tray, beside_fetch: Answer) -> Result<Self> {
        let device = host.device;
        // SAFETY: the pages are the experts' own, and the pins are dropped first.
        let pins = unsafe { [Pin::new(device, experts.memory(0))?, Pin::new(device, experts.memory(1))?] };
        let answerer =
            Arc::new(Answerer { pins, experts, tray, memory: host.tray_memory(tray.bytes)?, routes: 0.into() });
        // SAFETY: those are the functions' structures.
        let (ask, collect) = unsafe { (Function::named(device, "hand_over")?, Function::named(device, "collect")?) };
        let tasks = [Answer::OUTPUT, beside_fetch].map(|answer| {
            let task = Arc::new(Task { answerer: Arc::clone(&answerer), answer });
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
    pub unsafe fn ask(&self, stream: Stream, routes: abi::Routes, x: Rows, fetches: bool) -> Result<()> {
        let (tray, memory) = (self.answerer.tray, self.answerer.memory.pointer());
        let launch = abi::HandOver {
            routes,
            input: x.pointer,
            sent_input: memory,
            places_of_routes: memory.at(tray.places),
            mailbox: self.mailbox,
            hand_overs: self.counter,
            layer: self.tasks[usize::from(fetches)].1,
            row_bytes: int(tray.row_bytes),
        };
        // SAFETY: the caller's promise.
        unsafe { self.ask.launch(stream, &launch) }
    }

    /// Fills the rows of `inner` of the host's routes. The host may still be computing their outputs.
    ///
    /// # Safety
    /// It follows an [`Self::ask`] that fetches, with the same routes, each of which has a row.
    pub unsafe fn collect_activations(&self, stream: Stream, routes: abi::Routes, inner: Rows) -> Result<()> {
        let [width, rest] = self.tasks[1].0.widths();
        let flag = if rest > 0 { offset_of!(abi::Mailbox, is_activating) } else { offset_of!(abi::Mailbox, is_asking) };
        // SAFETY: the caller's promise.
        unsafe { self.collect(stream, routes, flag, (0, width), inner) }
    }

    /// Fills the channels of `outputs` that the host has computed. Every [`Self::ask`] ends with this.
    ///
    /// # Safety
    /// It has the routes and the `fetches` of that, and each route has a row. With a fetch, the activations came first.
    pub unsafe fn collect_outputs(
        &self,
        stream: Stream,
        routes: abi::Routes,
        outputs: Rows,
        fetches: bool,
    ) -> Result<()> {
        let task = &self.tasks[usize::from(fetches)].0;
        let [before, width] = task.widths();
        if width == 0 {
            return Ok(());
        }
        let rest = Rows { pointer: outputs.pointer.at(task.answer.skipped * size_of::<f32>()), ..outputs };
        let first = (routes.tokens * routes.top_k) as usize * before;
        // SAFETY: the caller's promise.
        unsafe { self.collect(stream, routes, offset_of!(abi::Mailbox, is_asking), (first, width), rest) }
    }

    /// Waits for the `flag` at that offset, and takes rows of `width` from the answers' value `first` on.
    unsafe fn collect(
        &self,
        stream: Stream,
        routes: abi::Routes,
        flag: usize,
        (first, width): (usize, usize),
        to: Rows,
    ) -> Result<()> {
        let launch = abi::Collect {
            routes,
            flag: self.mailbox.at(flag),
            answers: self.answerer.memory.pointer().at(self.answerer.tray.answers + first * size_of::<f32>()),
            output: to.pointer,
            width: int(width),
            stride: int(to.stride),
        };
        // SAFETY: the caller's promise.
        unsafe { self.collect.launch(stream, &launch) }
    }
}
