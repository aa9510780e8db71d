//! A small problem on which a GPU's kernels are compared with the CPU's.
#![allow(unsafe_code, reason = "it runs the back ends")]

use std::fmt;

use super::rows::{bound_of, compare_rows};
use super::weights::{Random, Storage, Weights};
use crate::cpu;
use crate::error::Result;
use crate::float::{Float, Floats};
use crate::gpu::Device;
use crate::ops::backend::{Backend, Target};
use crate::ops::checked::Checked;
use crate::problem::{self, Activation, Function, Gate, Routing};

const EXPERTS: usize = 3;
const TOP_K: usize = 2;

pub struct Sample {
    float: Float,
    rows: usize,
    x: Vec<u8>,
    layer: Layer,
}

enum Layer {
    Dense(Weights),
    Moe { logits: Vec<u8>, fc1: Box<Weights>, fc2: Box<Weights> },
}

struct OneThread;

impl cpu::Threads for OneThread {
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        (0..tasks).for_each(task);
        Ok(())
    }
}

impl Sample {
    /// Every token picks expert 0, and one of the others.
    pub fn moe(float: Float, storage: Storage, rows: usize, [hidden, inter]: [usize; 2]) -> Self {
        let random = &mut Random::new(float);
        let logits = random.floats(rows * EXPERTS, |index, value| if index % EXPERTS == 0 { 1.5 } else { value });
        let fc1 = Weights::new(random, storage, [EXPERTS, 2 * inter, hidden]).into();
        let fc2 = Weights::new(random, storage, [EXPERTS, hidden, inter]).into();
        Self { float, rows, x: random.floats(rows * hidden, |_, value| value), layer: Layer::Moe { logits, fc1, fc2 } }
    }

    pub fn dense(float: Float, storage: Storage, rows: usize, [n, k]: [usize; 2]) -> Self {
        let random = &mut Random::new(float);
        let layer = Layer::Dense(Weights::new(random, storage, [1, n, k]));
        Self { float, rows, x: random.floats(rows * k, |_, value| value), layer }
    }

    /// Forces each of `variants`, which come with their kernels' names.
    pub fn check(
        &self,
        device: &'static Device,
        int8_activations: bool,
        mut variants: impl Iterator<Item = (String, String)>,
    ) -> Result<()> {
        // The CPU's answer is the exact one: it would round activations in its own way.
        let expected = self.run(Target::Cpu, false, &[])?;
        let bound = if int8_activations { 4e-2 } else { bound_of(self.float) };
        variants.try_for_each(|(variant, kernel)| {
            let found = self.run(Target::Gpu(device), int8_activations, &[variant]);
            let compared = found.and_then(|found| compare_rows(&found, &expected, self.output_width(), bound));
            compared.map_err(|error| error.within(format!("{kernel} on {self}")))
        })
    }

    fn run(&self, target: Target, int8_activations: bool, forced: &[String]) -> Result<Vec<f32>> {
        let backend = Backend::new(&self.checked(int8_activations), target, forced)?;
        let mut values = vec![0.0; self.rows * self.output_width()];
        let mut bytes = vec![0; values.len() * self.float.bytes()];
        let host = cpu::Context { threads: &OneThread, log: None };
        // SAFETY: a sample's tensors have its problem's sizes.
        unsafe { backend.run_on_host(&host, self.rows, &self.inputs(), &mut bytes) }?;
        Floats { kind: self.float, bytes: &bytes }.read(0, &mut values);
        Ok(values)
    }

    fn checked(&self, int8_activations: bool) -> Checked<'_> {
        let float = self.float;
        match &self.layer {
            Layer::Dense(weights) => {
                let problem = problem::Dense { float, n: weights.channels, k: weights.depth, int8_activations };
                Checked::Dense(problem, weights.view())
            }
            Layer::Moe { fc1, fc2, .. } => {
                let gate = Gate { gate_limit: 7.0, activated_limit: f32::INFINITY, up_limit: 7.0, beta: 1.0 };
                let problem = problem::Moe {
                    float,
                    experts: EXPERTS,
                    hidden: fc2.channels,
                    inter: fc2.depth,
                    top_k: TOP_K,
                    routing: Routing::Softmax { normalize: true },
                    activation: Activation { function: Function::Silu { alpha: 1.702 }, gate: Some(gate) },
                    int8_activations,
                };
                Checked::Moe(problem, fc1.view(), fc2.view())
            }
        }
    }

    fn inputs(&self) -> Vec<&[u8]> {
        match &self.layer {
            Layer::Dense(_) => vec![&self.x],
            Layer::Moe { logits, .. } => vec![&self.x, logits],
        }
    }

    fn output_width(&self) -> usize {
        match &self.layer {
            Layer::Dense(weights) => weights.channels,
            Layer::Moe { fc2, .. } => fc2.channels,
        }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layer = if matches!(self.layer, Layer::Dense(_)) { "a dense layer" } else { "a mixture" };
        write!(f, "{layer} with {} rows of {:?}", self.rows, self.float)
    }
}
