//! Keeps the memory busy between two rounds of a team's work: a thread that waits prefetches what it will read next.

use std::cell::Cell;

use super::Threads;
use super::isa::{Level, prefetch};
use super::round::Round;
use crate::error::Result;
use crate::quant::cpu::{LINE, Panel};

/// The most bytes of values that a thread fetches ahead.
const MOST_BYTES: usize = 512 << 10;
/// The bytes of values between two looks at whatever the thread waits for.
const STEP: usize = 8 * LINE;

/// Addresses, which need not stay valid.
#[derive(Clone, Copy)]
struct Wanted {
    values: usize,
    scales: usize,
    /// The bytes of scales that go with a step.
    scale_step: usize,
    steps: usize,
}

thread_local! {
    static WANTED: Cell<Wanted> = const { Cell::new(Wanted { values: 0, scales: 0, scale_step: 0, steps: 0 }) };
}

/// The `threads`, for the work that comes before the `next` round.
pub struct Ahead<'a> {
    pub threads: &'a dyn Threads,
    pub next: &'a Round<'a>,
}

impl Ahead<'_> {
    fn wanted(&self, member: usize, awake: usize) -> Option<Wanted> {
        let (job, units) = self.next.grid.opening(member, awake)?;
        let panels = self.next.panels(job, &units);
        let Panel { values, scales, .. } = self.next.weights.panel(panels.start);
        Some(Wanted {
            values: values.as_ptr().addr(),
            scales: scales.as_ptr().addr(),
            scale_step: STEP * scales.len() / values.len(),
            steps: MOST_BYTES.min(panels.len() * values.len()) / STEP,
        })
    }
}

impl Threads for Ahead<'_> {
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        let Some(awake) = self.awake() else { return self.threads.run(tasks, task) };
        self.threads.run(tasks.max(awake), &|member| {
            if member < tasks {
                task(member);
            }
            if let Some(wanted) = self.wanted(member, awake) {
                WANTED.set(wanted);
            }
        })
    }

    fn awake(&self) -> Option<usize> {
        self.threads.awake()
    }
}

/// Says whether this thread had anything left to fetch.
pub fn prefetch_some() -> bool {
    let Wanted { values, scales, scale_step, steps } = WANTED.get();
    if steps == 0 {
        return false;
    }
    let lines = (values..values + STEP).step_by(LINE).chain((scales..scales + scale_step).step_by(LINE));
    lines.for_each(|address| prefetch(std::ptr::without_provenance(address), Level::Second));
    WANTED.set(Wanted { values: values + STEP, scales: scales + scale_step, scale_step, steps: steps - 1 });
    true
}

/// For when the thread has stopped waiting, and so reads the rest itself.
pub fn forget() {
    WANTED.set(Wanted { steps: 0, ..WANTED.get() });
}
