//! Estimates how long a layer takes on a variant. `nibble-planner` fits the coefficients to a sweep.

use super::fitted::FITTED;
use super::routing::is_self_routed;
use super::tile::{Gemm, Machine};
use super::variants::{Family, Form, Variant};

/// What one variant costs, in nanoseconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Coefficients {
    /// The most blocks that share a multiprocessor, whatever its shared memory.
    pub resident: usize,
    /// Once per GEMM.
    pub launch: f32,
    /// The least that one 64-deep step of a block takes.
    pub latency: f32,
    /// How long a step keeps its multiprocessor busy: a constant, then per row.
    pub step: [f32; 2],
    /// Per step of a block, for the last blocks, which run with too few others to use the memory's bandwidth.
    pub tail: f32,
    /// A block's start and end: a constant, then per row, then per 64 logits if it routes itself.
    pub block: [f32; 3],
    /// Per KiB that a multiprocessor's share of the memory's bandwidth brings in.
    pub kib: f32,
}

impl Coefficients {
    pub const TIMES: usize = 9;

    pub const fn new(resident: usize, times: [f32; Self::TIMES]) -> Self {
        let [launch, latency, step0, step1, tail, block0, block1, block2, kib] = times;
        Self { resident, launch, latency, step: [step0, step1], tail, block: [block0, block1, block2], kib }
    }
}

/// The two are fitted apart: a dense GEMM's blocks are all alike, and load their weights before its input is ready.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    Dense,
    Moe,
}

pub fn fitted(variant: &str, layer: Layer) -> Option<Coefficients> {
    FITTED.iter().find(|entry| (entry.0, entry.1) == (variant, layer)).map(|entry| entry.2)
}

/// The rows of one run, before the logits say how they fall on the experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
}

/// Eight equally likely values of a standard normal variable.
const OCTILES: [f32; 8] = [-1.65, -0.9, -0.49, -0.16, 0.16, 0.49, 0.9, 1.65];

impl Load {
    /// The chance that a token picks a given expert, if all are as likely.
    fn chance(&self) -> f32 {
        self.top_k as f32 / self.experts as f32
    }

    fn active_experts(&self) -> f32 {
        self.experts as f32 * (1.0 - (1.0 - self.chance()).powf(self.tokens as f32))
    }

    /// The expected number of row tiles, and the rows that each multiplies on average.
    fn tiles(&self, variant: &Variant) -> (f32, f32) {
        let (tokens, active, height) = (self.tokens as f32, self.active_experts(), variant.rows as f32);
        let mean = tokens * self.top_k as f32 / active;
        let deviation = (tokens * self.chance() * (1.0 - self.chance())).sqrt();
        let (mut tiles, mut multiplied) = (0.0, 0.0);
        for octile in OCTILES {
            let rows = (mean + octile * deviation).round().clamp(1.0, tokens);
            let full = (rows / height).ceil() - 1.0;
            tiles += full + 1.0;
            multiplied += full * height + multiplied_rows(variant, (rows - full * height) as usize) as f32;
        }
        (tiles * active / OCTILES.len() as f32, multiplied / tiles)
    }
}

/// The rows that the kernel multiplies for a tile that has `rows`.
fn multiplied_rows(variant: &Variant, rows: usize) -> usize {
    match variant.family {
        Family::Float => variant.rows,
        Family::Quant { .. } => rows.next_power_of_two().max(variant.rows / 4).max(8),
        Family::Hopper { .. } | Family::HopperFloat => rows.next_multiple_of(16),
    }
}

/// Near the larger of the two, and somewhat more where they are close, as two limits that overlap imperfectly are.
fn soft_max(a: f32, b: f32) -> f32 {
    (f64::from(a).powi(4) + f64::from(b).powi(4)).sqrt().sqrt() as f32
}

/// One run of a layer on one variant, reduced to what its time depends on.
#[derive(Debug, Clone)]
pub struct Work {
    gemms: Vec<GemmWork>,
    /// Nanoseconds of routing and combining.
    around: f32,
}

impl Work {
    /// `gemms` is a dense layer's one, or FC1 and FC2.
    pub fn new(machine: &Machine, variant: &Variant, gemms: &[Gemm], load: &Load) -> Self {
        let [_, fc2] = gemms else {
            return Self { gemms: vec![GemmWork::new(machine, variant, &gemms[0], load, false, false)], around: 0.0 };
        };
        let self_routed = is_self_routed(load.tokens, load.experts, variant);
        // These cost every variant alike, so an estimate will do.
        let routing = if self_routed { 0.0 } else { 4000.0 };
        let combined_bytes = load.tokens as f32 * (load.top_k * fc2.channels * 4) as f32;
        let combine = 1000.0 + combined_bytes / (20.0 * machine.multiprocessors as f32);
        let work = |(index, gemm)| GemmWork::new(machine, variant, gemm, load, index == 0, self_routed);
        Self { gemms: gemms.iter().enumerate().map(work).collect(), around: routing + combine }
    }

    pub fn nanoseconds(&self, cost: &Coefficients) -> f32 {
        self.around + self.gemms.iter().map(|gemm| gemm.nanoseconds(cost)).sum::<f32>()
    }
}

#[derive(Debug, Clone, Copy)]
struct GemmWork {
    /// Blocks for each multiprocessor, with fewer, the expected and more tiles.
    blocks: [f32; 3],
    room: usize,
    steps: f32,
    rows: f32,
    /// What a block that routes itself reads, in tokens of 64 logits.
    logit_loads: f32,
    kib: f32,
}

impl GemmWork {
    /// `gathers` says whether the rows are picked out of the tokens, as FC1's are.
    fn new(machine: &Machine, variant: &Variant, gemm: &Gemm, load: &Load, gathers: bool, self_routed: bool) -> Self {
        let (tiles, rows) = load.tiles(variant);
        // A dense tile on Hopper fills all of its rows in shared memory, however few it multiplies.
        let rows = if variant.needs_sm90a() && load.experts == 1 { rows.midpoint(variant.rows as f32) } else { rows };
        let (splits, blocks_per_tile) = match variant.family {
            Family::Quant { splits, .. } => (splits, 1),
            Family::Hopper { splits } => (splits, splits),
            Family::Float | Family::HopperFloat => (1, 1),
        };
        let multiprocessors = machine.multiprocessors as f32;
        let blocks = tiles * (gemm.channels.div_ceil(variant.channels) * blocks_per_tile) as f32 / multiprocessors;
        // A cluster stays within one group of multiprocessors, of which an odd size leaves some over.
        let blocks = if blocks_per_tile > 2 { blocks / 0.85 } else { blocks };
        let doubt = if load.tokens > 1 && load.experts > load.top_k { 0.05 } else { 0.0 };
        let held_rows = if variant.rows == 8 { load.tokens.min(8) } else { variant.rows };
        let input_rows = if gathers { load.tokens } else { load.tokens * load.top_k };
        let input_bytes = (input_rows * gemm.depth * 2) as f32;
        Self {
            blocks: [-doubt, 0.0, doubt].map(|error| (blocks * (1.0 + error)).max(0.02)),
            room: machine.room(variant, gemm.form, held_rows).max(1),
            steps: gemm.depth.div_ceil(64 * splits) as f32,
            rows,
            logit_loads: if self_routed { (load.tokens * load.experts.div_ceil(64)) as f32 } else { 0.0 },
            kib: (load.active_experts() * weight_bytes(gemm) + input_bytes) / 1024.0 / multiprocessors,
        }
    }

    fn nanoseconds(&self, cost: &Coefficients) -> f32 {
        let resident = self.room.min(cost.resident) as f32;
        let step = cost.step[0] + self.rows * cost.step[1];
        let block = cost.block[0] + cost.block[1] * self.rows + cost.block[2] * self.logit_loads;
        // Blocks that run together share the multiprocessor, and hide each other's latency.
        let round = |together: f32| self.steps * soft_max(cost.latency, together * step) + together * block;
        // A last round of few blocks cannot make up for the time that the others waited for the memory.
        let busiest = |blocks: f32| {
            let earlier_rounds = (blocks / resident - 1e-3).ceil() - 1.0;
            let (last, memory) = (blocks - earlier_rounds * resident, self.kib * cost.kib / blocks);
            earlier_rounds * soft_max(round(resident), resident * memory)
                + soft_max(round((last - 1e-3).ceil().max(1.0)), last * memory)
        };
        cost.launch + self.steps * cost.tail + self.blocks.into_iter().map(busiest).sum::<f32>() / 3.0
    }
}

/// Of one expert.
fn weight_bytes(gemm: &Gemm) -> f32 {
    let scale = 2.0 / 2f32.powi(gemm.group_shift as i32);
    let per_weight = match gemm.form {
        Form::Int4 | Form::Fp4 => 0.5 + scale,
        Form::Int8 => 1.0 + scale,
        Form::Silu | Form::Gelu => 2.0,
    };
    gemm.channels as f32 * gemm.depth as f32 * per_weight
}
