//! A small layer on which a GPU's kernels are compared with the CPU's.

use std::fmt;
use std::sync::Arc;

use super::trial::{Output, Trial, bound_of, compare};
use super::weights::{Random, Storage, Weights};
use crate::backend::{self, Backend, Context, LayerSpec, Packing, Pointer, Stream, Work};
use crate::cpu::Cpu;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::Gpu;
use crate::problem::{self, Activation, Finish, Function, Gate, Routing};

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
        gpu: &Gpu,
        int8_activations: bool,
        mut variants: impl Iterator<Item = (String, String)>,
    ) -> Result<()> {
        let packing = Packing { finish: Finish::NONE, exact_f32: false, forced: &[] };
        // The CPU's answer is the exact one: it would round activations in its own way.
        let expected = self.run(&Cpu, Stream(0), Cpu.pack(&self.spec(false), packing)?)?;
        let bound = if int8_activations { 4e-2 } else { bound_of(self.float) };
        let check = |variant: String| {
            let layer = gpu.pack_unchecked(&self.spec(int8_activations), Packing { forced: &[variant], ..packing })?;
            compare(&self.run(gpu, gpu.device.stream()?, layer)?, &expected, bound)
        };
        variants.try_for_each(|(variant, kernel)| {
            check(variant).map_err(|error| error.within(format!("{kernel} on {self}")))
        })
    }

    fn run(&self, backend: &dyn Backend, stream: Stream, layer: Arc<dyn backend::Layer>) -> Result<Vec<Output>> {
        let mut trial = Trial::new(backend, Context::on(stream), self.float)?;
        let logits = match &self.layer {
            Layer::Dense(_) => Pointer::NULL,
            Layer::Moe { logits, .. } => trial.upload(logits)?,
        };
        let inputs = backend::LayerInputs { logits, ..backend::LayerInputs::of(trial.upload(&self.x)?) };
        let output = trial.output("output", self.rows, self.output_width())?;
        trial.run("the layer", Work::Layer { layer, rows: self.rows, inputs, output }, 1)
    }

    fn spec(&self, int8_activations: bool) -> LayerSpec<'_> {
        let float = self.float;
        match &self.layer {
            Layer::Dense(weights) => {
                let problem = problem::Dense { float, n: weights.channels, k: weights.depth, int8_activations };
                LayerSpec::Dense(problem, weights.view())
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
                    shared: problem::Shared::NONE,
                };
                LayerSpec::Moe(problem, fc1.view(), fc2.view())
            }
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
