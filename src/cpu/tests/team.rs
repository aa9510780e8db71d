use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Pool;
use crate::backend::{OneThread, Threads};
use crate::cpu::schedule::{self, Grid};
use crate::cpu::team::lead;
use crate::error::Error;

#[test]
fn each_offer_is_finished_before_the_next_whatever_the_pool() {
    const UNITS: usize = 37;
    for pool in [&OneThread as &dyn Threads, &Pool(1), &Pool(2), &Pool(7)] {
        let rounds: [AtomicUsize; UNITS] = bytemuck::Zeroable::zeroed();
        let work = lead(pool, |team| {
            (0..2000).try_for_each(|round| {
                schedule::run(
                    team,
                    Grid::of_units(UNITS, usize::MAX),
                    || Ok(()),
                    |(), _, units| {
                        units.for_each(|unit| rounds[unit].store(rounds[unit].load(Relaxed) + 1, Relaxed));
                    },
                )?;
                assert!(rounds.iter().all(|done| done.load(Relaxed) == round + 1));
                Ok(())
            })
        });
        work.unwrap();
    }
}

#[test]
fn followers_take_part() {
    let helped = AtomicUsize::new(0);
    let task = |member: usize| {
        helped.fetch_or(1 << member, Relaxed);
        std::thread::yield_now();
    };
    lead(&Pool(3), |team| {
        while helped.load(Relaxed) != 0b111 {
            team.run(4, &task)?;
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn an_error_or_a_panic_ends_the_team() {
    let failure = Err(Error::Invalid("stop".into()));
    assert_eq!(lead(&Pool(3), |_| failure.clone()), failure);
    for culprit in [0, 1] {
        let has_panicked = AtomicUsize::new(0);
        let task = |member| {
            std::thread::yield_now();
            assert!(member != culprit || has_panicked.fetch_add(1, Relaxed) > 0);
        };
        let work = || {
            lead(&Pool(3), |team| {
                while has_panicked.load(Relaxed) == 0 {
                    team.run(3, &task)?;
                }
                Ok(())
            })
        };
        assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
    }
}
