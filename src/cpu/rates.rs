//! How fast this machine computes [`Experts`].

use std::time::{Duration, Instant};

use super::isa::evict;
use super::schedule::{self, Grid};
use super::{Crew, Experts, Threads, lead};
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::problem::{self, Activation, Function, Gate, Routing, Shared};
use crate::quant::cpu::{Packed, zeroed};
use crate::quant::gpu::{Arrangement, Layout};
use crate::quant::{Code, IntValues, Matrix, Order, Projection, Values};

/// 57 MB of int4 in blocks of 32. A token goes through every expert.
const PROBLEM: problem::Moe = problem::Moe {
    float: Float::F16,
    experts: 8,
    hidden: 2048,
    inter: 2048,
    top_k: 8,
    routing: Routing::Softmax { normalize: true },
    activation: Activation { function: Function::Silu { alpha: 1.0 }, gate: Some(Gate::PLAIN) },
    int8_activations: false,
    shared: Shared::NONE,
};
/// Repeated, it is a modest number in every type.
const FILLER: u8 = 0x38;
/// Rows of one expert, enough that the memory is not the limit.
const MANY_ROWS: usize = 16;
/// A rate is that of the median of so many runs, or of as many as begin within the time.
const RUNS: usize = 12;
const TIME: Duration = Duration::from_millis(50);

/// Of int4 weights in blocks of 32, with two terms in a row.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rates {
    /// Of weights from RAM, each for one row.
    pub bytes_per_second: f64,
    /// A product is one weight times one activation.
    pub products_per_second: f64,
}

impl Rates {
    pub fn measure(crew: &Crew) -> Result<Self> {
        let problem::Moe { experts, hidden, inter, top_k, .. } = PROBLEM;
        let layer = Experts::of(PROBLEM, [filled(2 * inter, hidden)?, filled(hidden, inter)?], &[]);
        let outcome = std::sync::OnceLock::new();
        lead(crew, |team| {
            let bytes = layer.memory(0).len() + layer.memory(1).len();
            let reading = seconds(team, &layer, &Vec::from_iter(0..top_k as i32))?;
            // A small crew gets through fewer experts in the time.
            let used = crew.threads().min(experts);
            let places = (0..MANY_ROWS * top_k).map(|route| if route % top_k < used { route % top_k } else { experts });
            let multiplying = seconds(team, &layer, &Vec::from_iter(places.map(|place| place as i32)))?;
            let products = MANY_ROWS * used * 3 * hidden * inter;
            outcome.get_or_init(|| Self {
                bytes_per_second: bytes as f64 / reading,
                products_per_second: products as f64 / multiplying,
            });
            Ok(())
        })?;
        Ok(outcome.into_inner().expect("the leader has measured"))
    }
}

fn filled(channels: usize, depth: usize) -> Result<Packed> {
    let (scales, block) = (Floats { kind: Float::F16, bytes: &[] }, Some(32));
    let int = IntValues { code: Code::Int4, order: Order::Raw, block, row_bytes: 0, codes: &[], scales, zeros: None };
    let shapes = Matrix { experts: PROBLEM.experts, channels, depth, values: Values::Int(int), bias: None };
    let layout = Layout::of_shapes(&Projection::Whole(shapes), Float::F16, Arrangement::Panels);
    let mut packed = Packed::blank(&layout)?;
    packed.memory.fill(FILLER);
    Ok(packed)
}

/// What a run takes when no cache holds the weights.
fn seconds(team: &dyn Threads, layer: &Experts, places: &[i32]) -> Result<f64> {
    let x = vec![FILLER; places.len() / PROBLEM.top_k * PROBLEM.hidden * PROBLEM.float.bytes()];
    let (mut answers, mut times) = (zeroed(places.len() * PROBLEM.hidden)?, Vec::new());
    let (start, chunks) = (Instant::now(), Vec::from_iter((0..2).flat_map(|fc| layer.memory(fc).chunks(1 << 20))));
    for _ in (0..RUNS).take_while(|&run| run == 0 || start.elapsed() < TIME) {
        let grid = Grid::of_units(chunks.len(), usize::MAX);
        schedule::run(team, grid, || Ok(()), |(), _, units| chunks[units].iter().for_each(|chunk| evict(chunk)))?;
        let begun = Instant::now();
        layer.run(team, &x, places, &mut answers)?;
        times.push(begun.elapsed());
    }
    times.sort();
    Ok(times[(times.len() - 1) / 2].as_secs_f64())
}
