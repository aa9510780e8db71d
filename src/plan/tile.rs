//! Chooses each GEMM's variant from the rows per expert, its sizes and the device.

use super::variants::{Family, Form, VARIANTS, Variant};
use crate::error::{Error, Result};

/// What the planner knows of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    /// 90 for sm_90.
    pub capability: usize,
    pub multiprocessors: usize,
    pub shared_bytes_per_block: usize,
    pub shared_bytes_per_multiprocessor: usize,
}

/// One GEMM of a node, in the padded sizes of its packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gemm {
    pub form: Form,
    pub channels: usize,
    pub depth: usize,
}

/// Chooses for the `N` GEMMs of one node. They read one tile table, so their tiles have the same rows.
#[derive(Debug)]
pub struct Selector<const N: usize> {
    machine: Machine,
    gemms: [Gemm; N],
    experts: usize,
    top_k: usize,
    candidates: Vec<&'static Variant>,
}

/// The variants that `machine` runs, in both of their forms.
pub fn variant_names(machine: &Machine) -> Vec<String> {
    VARIANTS.iter().filter(|v| v.forms().iter().all(|&form| fits(machine, v, form))).map(Variant::name).collect()
}

fn shared_bytes(variant: &Variant, form: Form, rows: usize) -> usize {
    let code_bytes = if form == Form::Int4 { 32 } else { 64 };
    let (pipeline, splits) = match variant.family {
        Family::Float => ((variant.rows + variant.channels) * 128, 1),
        Family::Quant { splits, .. } => (splits * (rows * 128 + variant.channels * (code_bytes + 12)), splits),
    };
    (variant.stages * pipeline).max(splits * variant.rows * (variant.channels + 4) * 4)
}

fn fits(machine: &Machine, variant: &Variant, form: Form) -> bool {
    variant.forms().contains(&form) && shared_bytes(variant, form, variant.rows) <= machine.shared_bytes_per_block
}

impl<const N: usize> Selector<N> {
    /// A dense node has one expert and a `top_k` of 1. The first name in `forced` that suits the weights is always
    /// chosen; the others are ignored.
    pub fn new(machine: Machine, gemms: [Gemm; N], experts: usize, top_k: usize, forced: &[String]) -> Result<Self> {
        let suited = || VARIANTS.iter().filter(|v| gemms.iter().all(|gemm| v.forms().contains(&gemm.form)));
        let forced = forced.iter().find_map(|name| suited().find(|v| v.name() == *name));
        let candidates: Vec<_> = suited()
            .filter(|v| forced.is_none_or(|forced| forced == *v) && gemms.iter().all(|g| fits(&machine, v, g.form)))
            .collect();
        match forced {
            _ if !candidates.is_empty() => Ok(Self { machine, gemms, experts, top_k, candidates }),
            Some(forced) => Err(Error::Invalid(format!("this GPU cannot run the variant {}", forced.name()))),
            None => Err(Error::Unsupported("no kernel fits this GPU's shared memory".into())),
        }
    }

    /// Every variant that `choose` may name.
    pub fn candidates(&self) -> &[&'static Variant] {
        &self.candidates
    }

    /// For each GEMM, an index into [`Self::candidates`]. `tokens` is at least 1.
    pub fn choose(&self, tokens: usize) -> [usize; N] {
        let mean_rows = (tokens * self.top_k).div_ceil(self.experts);
        let tiles = (tokens * self.top_k).min(self.experts);
        let rows = self.candidates.iter().map(|v| v.rows).min_by_key(|rows| rows.abs_diff(mean_rows));
        self.gemms.map(|gemm| {
            let blocks = |v: &Variant| tiles * gemm.channels.div_ceil(v.channels);
            let same_rows = self.candidates.iter().enumerate().filter(|(_, v)| Some(v.rows) == rows);
            same_rows.min_by_key(|(_, v)| blocks(v).abs_diff(4 * self.machine.multiprocessors)).map_or(0, |(i, _)| i)
        })
    }
}
