//! Hands work out to a pool of unknown size. No result depends on how the work is cut.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use bytemuck::Zeroable;

use super::Threads;
use crate::error::Result;
use crate::quant::cpu::{collected, zeroed};

/// Converting or copying a value takes about as long as this many multiply-adds.
pub const ELEMENT_COST: usize = 4;
/// The multiply-adds that make it worth waking one more thread.
const COST_PER_WAKING: usize = 1 << 16;
/// Those that make it worth using one more that is awake.
const COST_PER_SHARING: usize = 1 << 14;
/// The least number of tasks offered, since the pool may be wider than the caller's affinity mask.
const MIN_TASKS: usize = 32;
/// With this many pieces each, threads wait little for the last one.
const PIECES_PER_CORE: usize = 8;

pub static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

/// `jobs` times `units` independent units of work.
#[derive(Debug, Clone, Copy)]
pub struct Grid {
    pub jobs: usize,
    pub units: usize,
    /// A piece is a multiple of this many units, unless it ends its job.
    pub grain: usize,
    /// The most units in one piece, a multiple of the grain.
    pub widest: usize,
    /// Roughly the whole grid's multiply-adds.
    pub cost: usize,
}

/// The units of a grid that one thread starts with, counted over all jobs. No other lane shares its cache lines.
#[derive(Zeroable)]
#[repr(align(128))]
struct Lane {
    next: AtomicUsize,
    end: usize,
}

impl Grid {
    /// One job, whose pieces may be of any size.
    pub fn of_units(units: usize, cost: usize) -> Self {
        Self { jobs: 1, units, grain: 1, widest: units.max(1), cost }
    }

    /// How many threads it is worth, and in how many lanes they start.
    fn tasks_and_lanes(&self, awake: Option<usize>) -> (usize, usize) {
        let tasks = match awake {
            Some(count) => count.min(self.cost / COST_PER_SHARING),
            None => pool_tasks().min(self.cost / COST_PER_WAKING),
        };
        let tasks = tasks.min(self.jobs * self.units).max(1);
        (tasks, tasks.min(awake.unwrap_or(*CORES)))
    }

    /// Where one of `count` lanes begins. They are of about the same size, and begin at whole grains of their jobs.
    fn start(&self, lane: usize, count: usize) -> usize {
        let job_grains = self.units.div_ceil(self.grain);
        let grain = self.jobs * job_grains * lane / count;
        grain / job_grains * self.units + grain % job_grains * self.grain
    }

    fn lanes(&self, count: usize) -> Result<Vec<Lane>> {
        let mut lanes = zeroed(count)?;
        for (index, lane) in lanes.iter_mut().enumerate() {
            *lane = Lane { next: self.start(index, count).into(), end: self.start(index + 1, count) };
        }
        Ok(lanes)
    }

    /// The job with which one of a team's `awake` members begins, and its lane's units in that job.
    pub fn opening(&self, member: usize, awake: usize) -> Option<(usize, Range<usize>)> {
        let lanes = self.tasks_and_lanes(Some(awake)).1;
        let [start, end] = [member, member + 1].map(|lane| self.start(lane, lanes));
        let first = start % self.units;
        (member < lanes).then(|| (start / self.units, first..self.units.min(first + end - start)))
    }

    /// The lane's next piece, within one job. Pieces shrink towards the end, so that threads finish together.
    fn claim(&self, lane: &Lane) -> Option<(usize, Range<usize>)> {
        let grains = |at: usize| ((lane.end - at) / (2 * self.grain)).max(1);
        let room = |at: usize| (self.units - at % self.units).min(lane.end - at);
        let size = |at: usize| (grains(at) * self.grain).min(self.widest).min(room(at));
        let at = lane.next.fetch_update(Relaxed, Relaxed, |at| (at < lane.end).then(|| at + size(at))).ok()?;
        Some((at / self.units, at % self.units..at % self.units + size(at)))
    }
}

/// Calls `work(state, job, units)` so that each unit is covered once. Each thread that takes part makes one `state`.
///
/// A thread works through a lane of its own, so that what it prefetches is what it reads next, and then helps with
/// the others.
pub fn run<S>(
    threads: &dyn Threads,
    grid: Grid,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize, Range<usize>) + Sync,
) -> Result<()> {
    let awake = threads.awake();
    let (tasks, lanes) = grid.tasks_and_lanes(awake);
    let lanes = grid.lanes(lanes)?;
    let (arrivals, failure) = (AtomicUsize::new(0), OnceLock::new());
    let task = |index| {
        // A pool gives out its indices in no order, and a thread may get several.
        let own = if awake.is_some() { index } else { arrivals.fetch_add(1, Relaxed) };
        let (before, from_own) = lanes.split_at(own % lanes.len());
        let mut pieces = from_own.iter().chain(before).flat_map(|lane| std::iter::from_fn(|| grid.claim(lane)));
        let Some(first) = pieces.next() else { return };
        match state() {
            Ok(mut state) => std::iter::once(first).chain(pieces).for_each(|(job, units)| work(&mut state, job, units)),
            Err(error) => drop(failure.set(error)),
        }
    };
    if tasks > 1 {
        threads.run(tasks, &task)?;
    } else {
        task(0);
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// How many tasks reach every thread of a pool.
pub fn pool_tasks() -> usize {
    MIN_TASKS.max(*CORES)
}

/// The fewest jobs of so many `pieces` each that keep every core busy.
pub fn enough_jobs(pieces: usize) -> usize {
    (PIECES_PER_CORE * *CORES).div_ceil(pieces)
}

/// The bounds of the fewest even bands of at most `most` rows.
pub fn even_bands(rows: usize, most: usize) -> Result<Vec<usize>> {
    let bands = rows.div_ceil(most);
    collected((0..bands + 1).map(|band| band * rows / bands))
}
