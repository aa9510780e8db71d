//! Fits each variant's coefficients to its samples, and writes them as Rust.

use std::fmt::Write;

use onnxruntime_ep_nibble::gpu::plan::cost::{Coefficients, Layer, Load, Work, fitted};
use onnxruntime_ep_nibble::gpu::plan::tile::{Machine, Selector};
use onnxruntime_ep_nibble::gpu::plan::variants::{VARIANTS, Variant};

use crate::Result;
use crate::record::{Sample, Sweep};
use crate::shapes::Shape;

type Times = [f32; Coefficients::TIMES];

pub fn candidates(machine: Machine, shape: &Shape) -> Result<Vec<&'static Variant>> {
    Ok(Selector::new(machine, [shape.gemms()[0]], shape.experts, shape.top_k, &[])?.candidates().to_vec())
}

struct Observation {
    work: Work,
    nanoseconds: f32,
    weight: f32,
}

impl Observation {
    /// `best` is the time of the fastest variant in the sample's cell.
    fn new(machine: &Machine, variant: &Variant, sample: &Sample, best: f32) -> Self {
        let Sample { shape, tokens, micros, .. } = *sample;
        let load = Load { tokens, experts: shape.experts, top_k: shape.top_k };
        Self {
            work: Work::new(machine, variant, &shape.gemms(), &load),
            nanoseconds: micros * 1e3,
            // The choice is decided among the variants that are nearly the best.
            weight: (best / micros).powi(5).max(0.02),
        }
    }
}

/// Where the search starts.
const GUESS: Times = [1500.0, 150.0, 60.0, 2.0, 30.0, 400.0, 10.0, 20.0, 45.0];
/// How strongly each time is drawn to its guess. It settles those that the samples leave open; the last, the memory's,
/// could otherwise be traded for a step's, and would then mislead on int8 weights.
const PULL: Times = [1e-4, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4, 1e-4, 1e-2];

fn loss(observations: &[Observation], resident: usize, times: Times) -> f32 {
    let cost = Coefficients::new(resident, times);
    let error = |seen: &Observation| {
        // Not squared, so that a disturbed sample has little say.
        seen.weight * (seen.work.nanoseconds(&cost) / seen.nanoseconds).ln().hypot(0.02)
    };
    let drift: f32 = (0..times.len()).map(|i| PULL[i] * (times[i] / GUESS[i]).ln().abs()).sum();
    drift + observations.iter().map(error).sum::<f32>() / observations.iter().map(|seen| seen.weight).sum::<f32>()
}

/// A pattern search that scales one time, or trades two, in ever smaller steps.
fn descend(observations: &[Observation], resident: usize) -> (f32, Times) {
    let mut times = GUESS;
    let mut least = loss(observations, resident, times);
    for factor in [2.0f32, 1.4, 1.15, 1.05, 1.02] {
        for _ in 0..30 {
            let before = least;
            let indices = || 0..=Coefficients::TIMES;
            for (up, down) in indices().flat_map(|up| indices().map(move |down| (up, down))) {
                let mut tried = times;
                tried.get_mut(up).into_iter().for_each(|time| *time *= factor);
                tried.get_mut(down).into_iter().for_each(|time| *time /= factor);
                let tried_loss = loss(observations, resident, tried);
                if tried_loss < least * 0.9999 {
                    (least, times) = (tried_loss, tried);
                }
            }
            if least == before {
                break;
            }
        }
    }
    (least, times)
}

fn fit(sweep: &Sweep, variant: &Variant, layer: Layer) -> Option<Coefficients> {
    let (name, mut observations) = (variant.name(), Vec::new());
    for cell in sweep.samples.chunk_by(|a, b| (a.shape, a.tokens) == (b.shape, b.tokens)) {
        // Against its own kind, since the sm_80 kernels have only each other on other GPUs.
        let rivals =
            cell.iter().filter(|sample| variant.needs_sm90a() || sample.variant.starts_with(variant.family_name()));
        let best = rivals.map(|sample| sample.micros).fold(f32::INFINITY, f32::min);
        let own =
            cell.iter().filter(|sample| sample.variant == name && (sample.shape.experts > 1) == (layer == Layer::Moe));
        observations.extend(own.map(|sample| Observation::new(&sweep.machine, variant, sample, best)));
    }
    if observations.is_empty() {
        return None;
    }
    let tries = [1, 2, 3, 4, 6].map(|resident| (resident, descend(&observations, resident)));
    let (resident, (loss, times)) = tries.into_iter().min_by(|a, b| a.1.0.total_cmp(&b.1.0))?;
    eprintln!("{name}, {layer:?}: {} samples, error {:.1}%", observations.len(), 100.0 * loss);
    Some(Coefficients::new(resident, times))
}

/// The text of `src/gpu/plan/fitted.rs`. A variant that the sweep lacks keeps the coefficients that it has.
pub fn source(sweep: &Sweep) -> Result<String> {
    let mut text = format!(
        "//! Written by `nibble-planner fit`, from a sweep on an {}.\n\nuse super::cost::{{Coefficients, Layer}};\n\n\
         #[rustfmt::skip]\n#[allow(clippy::approx_constant)]\npub const FITTED: &[(&str, Layer, Coefficients)] = &[\n",
        sweep.device
    );
    for (variant, layer) in VARIANTS.iter().flat_map(|variant| [(variant, Layer::Dense), (variant, Layer::Moe)]) {
        let name = variant.name();
        let cost = fit(sweep, variant, layer).or_else(|| fitted(&name, layer));
        if let Some(Coefficients { resident, launch, latency, step, tail, block, kib }) = cost {
            let times = [&[launch, latency][..], &step, &[tail], &block, &[kib]].concat();
            writeln!(text, "    ({name:?}, Layer::{layer:?}, Coefficients::new({resident}, {times:.2?})),")?;
        }
    }
    Ok(text + "];\n")
}
