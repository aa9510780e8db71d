//! The trials of the norm kernels.

use super::kernels::{EPSILON, Form, ROWS, WIDTH};
use super::trial::Trial;
use crate::backend::{Work, abi, type_code};
use crate::error::Result;
use crate::float::Float;

pub const TRIALS: &[Form] = &[
    ("norm", |trial| norm(trial, 0), 1),
    ("norm with a router", |trial| norm(trial, 7), 1),
    ("group router", group_router, 1),
];

/// With any `experts`, it has a router.
fn norm(trial: &mut Trial, experts: usize) -> Result<Work> {
    let mut norm = abi::Norm {
        input: trial.input(ROWS * WIDTH)?,
        skip: trial.input(ROWS * WIDTH)?,
        gain: trial.input(WIDTH)?,
        output: trial.output("output", ROWS, WIDTH)?,
        sum: trial.output("sum", ROWS, WIDTH)?,
        rows: ROWS as i64,
        skip_rows: ROWS as i64,
        width: WIDTH as i32,
        type_: type_code(trial.float),
        input_scale: 1.0,
        skip_scale: 0.5,
        epsilon: EPSILON,
        experts: experts as i32,
        ..abi::Norm::default()
    };
    if experts > 0 {
        let table = Float::F32.encode((0..experts * (WIDTH + 1)).map(|_| trial.random.number()));
        norm.router = trial.upload(&table)?;
        norm.logits = trial.output("logits", ROWS, experts)?;
    }
    Ok(Work::Kernel(Box::new(norm)))
}

fn group_router(trial: &mut Trial) -> Result<Work> {
    const EXPERTS: usize = 72;
    let biases = Float::F32.encode((0..EXPERTS).map(|_| trial.random.number() / 4.0));
    Ok(Work::Kernel(Box::new(abi::GroupRouter {
        logits: trial.input(ROWS * EXPERTS)?,
        biases: trial.upload(&biases)?,
        output: trial.output("output", ROWS, EXPERTS)?,
        rows: ROWS as i64,
        type_: type_code(trial.float),
        experts: EXPERTS as i32,
        groups: 6,
        group_top_k: 2,
        top_groups: 3,
        top_k: 5,
        sentinel: 0.0,
    })))
}
