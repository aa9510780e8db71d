//! The trials of the norm kernels.

use super::kernels::{EPSILON, Form, ROWS, WIDTH};
use super::trial::Trial;
use crate::backend::{Work, abi, type_code};
use crate::error::Result;
use crate::float::Float;

pub const TRIALS: &[Form] = &[
    ("norm", |trial| norm(trial, false, [0, 0], false), 1),
    ("norm with a router", |trial| norm(trial, false, [7, 0], false), 1),
    ("chain of norms", |trial| norm(trial, true, [0, 0], false), 1),
    ("chain of norms with projections", |trial| norm(trial, true, [9, 5], false), 1),
    ("norm with projections apart", |trial| norm(trial, false, [19, 5], true), 1),
    ("group router", group_router, 1),
];

fn norm(trial: &mut Trial, is_chained: bool, channels: [usize; 2], is_apart: bool) -> Result<Work> {
    let width = if is_apart { WIDTH.next_multiple_of(8) } else { WIDTH };
    let mut norm = abi::Norm {
        sum: trial.output("sum", ROWS, width)?,
        rows: ROWS as i64,
        width: width as i32,
        type_: type_code(trial.float),
        epsilon: EPSILON,
        channels: channels.map(|count| count as i32),
        projects_apart: is_apart.into(),
        ..abi::Norm::default()
    };
    for (term, factor) in norm.terms.iter_mut().zip([1.0, 0.5, 2.0]).take(2 + usize::from(is_chained)) {
        let scaling = abi::Scaling { factor, ..abi::Scaling::default() };
        *term = abi::Term { values: trial.input(ROWS * width)?, rows: ROWS as i64, stride: width as i64, scaling };
    }
    for output in 0..if is_chained { norm.outputs.len() } else { 1 } {
        (norm.gains[output], norm.outputs[output]) = (trial.input(width)?, trial.output("output", ROWS, width)?);
    }
    if is_chained {
        let [first, second, _] = &mut norm.terms;
        for scaling in [&mut first.scaling, &mut second.scaling, &mut norm.inner] {
            *scaling = abi::Scaling { gain: trial.input(width)?, epsilon: EPSILON, factor: 1.5 };
        }
    }
    if let all @ 1.. = channels[0] + channels[1] {
        let (float, stride) = (if is_chained { Float::Bf16 } else { Float::F32 }, width.next_multiple_of(8));
        let weights =
            float.encode((0..all * stride).map(|at| if at % stride < width { trial.random.number() } else { 0.0 }));
        let biases = Float::F32.encode((0..all).map(|_| trial.random.number()));
        (norm.weights, norm.biases, norm.weight_type) =
            (trial.upload(&weights)?, trial.upload(&biases)?, type_code(float));
        for (projection, count) in norm.projections.iter_mut().zip(channels).filter(|&(_, count)| count > 0) {
            *projection = trial.output("projection", ROWS, count)?;
        }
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
