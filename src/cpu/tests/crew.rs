use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::backend::Threads;
use crate::cpu::crew::threads_for;
use crate::cpu::schedule::CORES;
use crate::cpu::{Crew, Rates, default_threads, lead};

#[test]
fn every_thread_joins_each_run_whoever_calls() {
    let crew = Crew::new(3).unwrap();
    let runs = || {
        for _ in 0..100 {
            let (barrier, seen) = (Barrier::new(3), AtomicUsize::new(0));
            let task = |index: usize| {
                barrier.wait();
                seen.fetch_add(1 << index, Relaxed);
            };
            crew.run(8, &task).unwrap();
            assert_eq!(seen.into_inner(), 0b111);
            crew.run(1, &|index| assert_eq!(index, 0)).unwrap();
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(runs);
        runs();
    });
}

#[test]
fn a_panic_is_an_error_and_the_crew_goes_on() {
    let (crew, barrier) = (Crew::new(3).unwrap(), Barrier::new(3));
    for culprit in 0..3 {
        let task = |index| {
            barrier.wait();
            assert!(index != culprit, "on purpose");
        };
        assert!(crew.run(3, &task).unwrap_err().to_string().contains("on purpose"));
        assert_eq!(crew.run(3, &|_| _ = barrier.wait()), Ok(()));
    }
}

#[test]
fn the_leader_learns_of_a_follower_s_panic_with_that_offer() {
    let (crew, barrier, learnt) = (Crew::new(2).unwrap(), Barrier::new(2), AtomicUsize::new(0));
    let task = |member| {
        barrier.wait();
        assert!(member == 0, "on purpose");
    };
    assert!(lead(&crew, |team| team.run(2, &task).inspect_err(|_| learnt.store(1, Relaxed))).is_err());
    assert_eq!(learnt.into_inner(), 1);
}

#[test]
fn a_large_crew_leaves_a_processor_free() {
    let machines = [(1, 1), (4, 4), (6, 6), (8, 8), (16, 16), (8, 16), (32, 12)];
    assert_eq!(machines.map(|(cores, processors)| threads_for(cores, processors)), [1, 4, 6, 7, 15, 8, 11]);
}

#[test]
fn the_default_crew_has_rates() {
    assert!((1..=*CORES).contains(&default_threads()));
    let rates = Rates::measure(&Crew::new(default_threads()).unwrap()).unwrap();
    assert!([rates.bytes_per_second, rates.products_per_second].iter().all(|rate| rate.is_normal() && *rate > 0.0));
}
