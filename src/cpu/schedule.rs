//! Hands work out to a pool of unknown size. No result depends on how the work is cut.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use super::Threads;
use crate::error::Result;

/// Work of fewer multiply-adds than this takes less time than waking a thread.
const SERIAL_COST: usize = 1 << 17;
/// The least number of tasks offered, since the pool may be wider than the caller's affinity mask.
const MIN_TASKS: usize = 32;

static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get));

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

impl Grid {
    /// The next piece, within one job. Pieces shrink towards the end, so that threads finish together.
    fn claim(&self, next: &AtomicUsize) -> Option<(usize, Range<usize>)> {
        let total = self.jobs * self.units;
        let grains = |at: usize| ((total - at) / (2 * *CORES * self.grain)).max(1);
        let size = |at: usize| (grains(at) * self.grain).min(self.widest).min(self.units - at % self.units);
        let at = next.fetch_update(Relaxed, Relaxed, |at| (at < total).then(|| at + size(at))).ok()?;
        Some((at / self.units, at % self.units..at % self.units + size(at)))
    }
}

/// Calls `work(state, job, units)` so that each unit is covered once. Each thread that takes part makes one `state`.
pub fn run<S>(
    threads: &dyn Threads,
    grid: Grid,
    state: impl Fn() -> Result<S> + Sync,
    work: impl Fn(&mut S, usize, Range<usize>) + Sync,
) -> Result<()> {
    let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
    let task = |_| {
        let mut pieces = std::iter::from_fn(|| grid.claim(&next));
        let Some(first) = pieces.next() else { return };
        match state() {
            Ok(mut state) => std::iter::once(first).chain(pieces).for_each(|(job, units)| work(&mut state, job, units)),
            Err(error) => drop(failure.set(error)),
        }
    };
    let tasks = (grid.jobs * grid.units).min(MIN_TASKS.max(*CORES)).min(grid.cost / (SERIAL_COST / 2));
    if tasks > 1 {
        threads.run(tasks, &task)?;
    } else {
        task(0);
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// The bounds of the fewest even bands of at most `most` rows.
pub fn even_bands(rows: usize, most: usize) -> Vec<usize> {
    let bands = rows.div_ceil(most);
    (0..=bands).map(|band| band * rows / bands).collect()
}
