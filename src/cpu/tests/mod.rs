//! Every variant that this CPU runs, against plain f64 arithmetic.

mod crew;
mod dense;
mod experts;
mod lanes;
mod moe;
mod schedule;
mod team;
mod weights;

use proptest::test_runner::{Config, RngAlgorithm, RngSeed, TestRng};

use super::{Context, Threads};
use crate::backend::Stream;
use crate::error::Result;
use crate::float::Float;

/// Runs tasks on this many threads.
struct Pool(usize);

impl Threads for Pool {
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        std::thread::scope(|scope| {
            for first in 0..self.0 {
                scope.spawn(move || (first..tasks).step_by(self.0).for_each(task));
            }
        });
        Ok(())
    }
}

/// The bytes that `run` writes, which must not depend on the number of threads.
fn output(bytes: usize, run: impl Fn(&Context, &mut [u8]) -> Result<()>) -> Vec<u8> {
    let [one, many] = [1, 5].map(|threads| {
        let mut y = vec![0xff; bytes];
        run(&Context { threads: &Pool(threads), ..Context::on(Stream(0)) }, &mut y).unwrap();
        y
    });
    assert!(one == many, "the result depends on the number of threads");
    one
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn rng(seed: u8) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32])
}

fn tolerance(float: Float, int8: bool) -> f64 {
    match float {
        _ if int8 => 4e-2,
        Float::F32 => 2e-5,
        Float::F16 => 1e-3,
        Float::Bf16 => 8e-3,
    }
}

/// Checks each row's L2 error. A row that happens to be small is judged against a typical one.
fn assert_close(got: &[f64], expected: &[f64], width: usize, tolerance: f64, variant: &str) {
    let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|value| value * value).sum::<f64>().sqrt();
    for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
        let error = norm(&mut got.iter().zip(expected).map(|(got, expected)| got - expected));
        let size = norm(&mut expected.iter().copied()).max(0.5);
        assert!(error <= tolerance * size, "{variant}: row {row} is off by {:e}", error / size);
    }
}
