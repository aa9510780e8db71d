//! Fits each variant's coefficients to its samples, and writes them as Rust.

use std::fmt::Write;

use onnxruntime_ep_nibble::plan::cost::{Coefficients, Layer, Load, ROUTING_NANOSECONDS, Work, fitted};
use onnxruntime_ep_nibble::plan::routing::is_self_routed;
use onnxruntime_ep_nibble::plan::tile::{Machine, Selector};
use onnxruntime_ep_nibble::plan::variants::{VARIANTS, Variant};

use crate::Result;
use crate::record::{Sample, Sweep};
use crate::shapes::Shape;

type Times = [f32; Coefficients::TIMES];

pub fn candidates(machine: Machine, shape: &Shape) -> Result<Vec<&'static Variant>> {
    Ok(Selector::new(machine, [shape.gemms()[0]], shape.experts, shape.top_k, &[])?.candidates().to_vec())
}

struct Observation {
    gemms: Vec<Work>,
    /// What the layer takes beside its GEMMs.
    around: f32,
    nanoseconds: f32,
    weight: f32,
}

impl Observation {
    /// `best` is the time of the fastest variant in the sample's cell.
    fn new(machine: &Machine, variant: &Variant, sample: &Sample, best: f32) -> Self {
        let Sample { shape, tokens, micros, .. } = *sample;
        let load = Load { tokens, experts: shape.experts, top_k: shape.top_k };
        let is_moe = shape.experts > 1;
        let gemms = shape.gemms();
        let gemms =
            gemms.iter().enumerate().map(|(i, gemm)| Work::new(machine, variant, gemm, &load, is_moe && i == 0));
        // The combine and the routing cost every variant alike, so an estimate will do.
        let combine =
            1000.0 + (tokens * shape.top_k * shape.hidden * 4) as f32 / (20.0 * machine.multiprocessors as f32);
        let routing = if is_self_routed(tokens, shape.experts, &[variant]) { 0.0 } else { ROUTING_NANOSECONDS };
        Self {
            gemms: gemms.collect(),
            around: if is_moe { combine + routing } else { 0.0 },
            nanoseconds: micros * 1e3,
            // The choice is decided among the variants that are nearly the best.
            weight: (best / micros).powi(3).max(0.02),
        }
    }
}

fn loss(observations: &[Observation], resident: usize, times: Times) -> f32 {
    let cost = Coefficients::new(resident, times);
    let error = |seen: &Observation| {
        let estimate = seen.around + seen.gemms.iter().map(|work| work.nanoseconds(&cost)).sum::<f32>();
        // Not squared, so that a disturbed sample has little say.
        seen.weight * (estimate / seen.nanoseconds).ln().hypot(0.02)
    };
    observations.iter().map(error).sum::<f32>() / observations.iter().map(|seen| seen.weight).sum::<f32>()
}

/// A pattern search that scales one time, or trades two, in ever smaller steps.
fn descend(observations: &[Observation], resident: usize) -> (f32, Times) {
    let mut times = [1500.0, 150.0, 60.0, 2.0, 0.2, 400.0, 10.0, 20.0, 45.0];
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

/// The text of `src/plan/fitted.rs`. A variant that the sweep lacks keeps the coefficients that it has.
pub fn source(sweep: &Sweep) -> Result<String> {
    let mut text = format!(
        "//! Written by `nibble-planner fit`, from a sweep on an {}.\n\nuse super::cost::{{Coefficients, Layer}};\n\n\
         #[rustfmt::skip]\n#[allow(clippy::approx_constant)]\npub const FITTED: &[(&str, Layer, Coefficients)] = &[\n",
        sweep.device
    );
    for (variant, layer) in VARIANTS.iter().flat_map(|variant| [(variant, Layer::Dense), (variant, Layer::Moe)]) {
        let name = variant.name();
        let cost = fit(sweep, variant, layer).or_else(|| fitted(&name, layer));
        if let Some(Coefficients { resident, launch, latency, step, block, kib }) = cost {
            let times = [&[launch, latency][..], &step, &block, &[kib]].concat();
            writeln!(text, "    ({name:?}, Layer::{layer:?}, Coefficients::new({resident}, {times:.2?})),")?;
        }
    }
    Ok(text + "];\n")
}
