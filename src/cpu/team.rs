//! Runs all of a step's launches inside one parallel region of the runtime's pool.
//!
//! The first thread to arrive leads: it walks the launches, and offers each piece of parallel work to the others, which
//! spin in between. It waits only for those that have taken the offer, so a pool that runs its tasks one after another,
//! or late, cannot deadlock it.
#![allow(unsafe_code, reason = "followers borrow the leader's closure")]

use std::cell::UnsafeCell;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{hint, thread};

use super::ahead;
use super::schedule::{CORES, pool_tasks};
use crate::backend::Threads;
use crate::error::{Error, Result};

/// A thread that has waited this long gives its core to any other that needs it, such as the one that it waits for.
const SPINS_BEFORE_YIELDING: usize = 2000;
/// For this many offers, threads that were asleep may still be on their way.
const EARLY_OFFERS: usize = 4;
const ENDED: usize = usize::MAX - 1;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// In cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

struct Offer {
    /// Counts up. It is odd while an offer is open.
    epoch: AtomicUsize,
    /// With the number of threads that it is for. Written only while no offer is open and no follower is busy.
    task: UnsafeCell<(Task<'static>, usize)>,
}

pub struct Team {
    offer: Padded<Offer>,
    arrivals: Padded<AtomicUsize>,
    /// By the order of arrival.
    is_busy: Vec<Padded<AtomicBool>>,
    /// Whether a follower has panicked, and so left some work undone.
    has_failed: AtomicBool,
}

// SAFETY: the offer's task is `Sync`, and the epoch guards it. Only the leader is given the team, to make offers with.
unsafe impl Sync for Team {}

/// Calls `work` on one of the `pool`'s threads, with the others as its team. It must make one offer at a time.
pub fn lead(pool: &dyn Threads, work: impl Fn(&Team) -> Result<()> + Sync) -> Result<()> {
    let team = Team {
        offer: Padded(Offer { epoch: AtomicUsize::new(0), task: UnsafeCell::new((&|_| {}, 0)) }),
        arrivals: Padded::default(),
        is_busy: (0..pool_tasks()).map(|_| Padded::default()).collect(),
        has_failed: AtomicBool::new(false),
    };
    let outcome = OnceLock::new();
    pool.run(team.is_busy.len(), &|_| match team.arrivals.0.fetch_add(1, SeqCst) {
        0 => {
            let _end = OnDrop(|| team.offer.0.epoch.store(ENDED, Release));
            outcome.get_or_init(|| work(&team));
        }
        member => team.follow(member),
    })?;
    outcome.into_inner().expect("a pool runs at least one task")
}

impl Team {
    fn follow(&self, member: usize) {
        let (offer, is_busy) = (&self.offer.0, &self.is_busy[member].0);
        let mut seen = 0;
        loop {
            seen = wait_for(|| Some(offer.epoch.load(Acquire)).filter(|&epoch| epoch != seen));
            if seen == ENDED {
                return;
            }
            if seen % 2 == 0 {
                continue;
            }
            is_busy.store(true, SeqCst);
            let _idle = OnDrop(|| {
                if thread::panicking() {
                    self.has_failed.store(true, Relaxed);
                }
                is_busy.store(false, Release);
            });
            // Either this finds the offer closed, or the leader finds this thread busy once it has closed it.
            if offer.epoch.load(SeqCst) == seen {
                // SAFETY: the leader leaves the task alone, and alive, until this thread is no longer busy.
                let (task, threads) = unsafe { *offer.task.get() };
                if member < threads {
                    ahead::forget();
                    task(member);
                }
            }
        }
    }
}

impl Threads for Team {
    fn run(&self, tasks: usize, task: Task) -> Result<()> {
        let offer = &self.offer.0;
        let epoch = offer.epoch.load(Relaxed);
        // SAFETY: no offer is open and nobody is busy; and the same holds again before this returns or unwinds.
        unsafe { *offer.task.get() = (std::mem::transmute::<Task, Task<'static>>(task), tasks) };
        offer.epoch.store(epoch + 1, Release);
        let close = OnDrop(|| {
            offer.epoch.store(epoch + 2, SeqCst);
            let followers = &self.is_busy[1..self.arrivals.0.load(SeqCst)];
            wait_for(|| (!followers.iter().fold(false, |any, is_busy| any | is_busy.0.load(SeqCst))).then_some(()));
        });
        ahead::forget();
        task(0);
        drop(close);
        if self.has_failed.load(Relaxed) {
            return Err(Error::Runtime("internal error in Nibble: a thread panicked".into()));
        }
        Ok(())
    }

    fn awake(&self) -> Option<usize> {
        let arrivals = self.arrivals.0.load(Relaxed);
        Some(if self.offer.0.epoch.load(Relaxed) < 2 * EARLY_OFFERS { arrivals.max(*CORES) } else { arrivals })
    }
}

fn wait_for<T>(find: impl Fn() -> Option<T>) -> T {
    let mut spins = 0;
    loop {
        if let Some(found) = find() {
            return found;
        }
        if ahead::prefetch_some() {
            continue;
        }
        spins += 1;
        if spins < SPINS_BEFORE_YIELDING { hint::spin_loop() } else { thread::yield_now() }
    }
}

/// Also runs when a panic unwinds, which would otherwise leave the other threads waiting for ever.
struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}
