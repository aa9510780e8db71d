//! Chooses each GEMM's variant from the rows per expert, its sizes and the device.

use super::routing::is_self_routed;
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
    /// Whether the GPU is an sm_90 and the library holds the kernels that need sm_90a.
    pub has_sm90a: bool,
}

/// One GEMM of a node, in the padded sizes of its packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gemm {
    pub form: Form,
    pub channels: usize,
    pub depth: usize,
    /// A group of weights that share a scale is `1 << group_shift` deep.
    pub group_shift: u32,
    /// Whether the node allows its activations to be quantized.
    pub int8_activations: bool,
}

impl Gemm {
    fn suits(&self, variant: &Variant) -> bool {
        // One int8 tensor-core step is 32 deep, and cannot span two scales.
        let takes_int8 = self.int8_activations && self.group_shift >= 5;
        variant.forms().contains(&self.form) && (variant.family != Family::W4a8 || takes_int8)
    }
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

/// The variants that `machine` runs, in all of their forms.
pub fn runnable(machine: &Machine) -> impl Iterator<Item = &'static Variant> {
    VARIANTS.iter().filter(|v| v.forms().iter().all(|&form| fits(machine, v, form)))
}

fn fits(machine: &Machine, variant: &Variant, form: Form) -> bool {
    let Variant { rows, channels, stages, .. } = *variant;
    let code_bytes = if form == Form::Int4 { 32 } else { 64 };
    let (pipeline, splits) = match variant.family {
        Family::Float => ((rows + channels) * 128, 1),
        Family::Quant { splits, .. } => (splits * (rows * 128 + channels * (code_bytes + 12)), splits),
        // These size their own shared memory.
        Family::Hopper { .. } | Family::W4a8 => return machine.has_sm90a,
    };
    (stages * pipeline).max(splits * rows * (channels + 4) * 4) <= machine.shared_bytes_per_block
}

impl<const N: usize> Selector<N> {
    /// A dense node has one expert and a `top_k` of 1. The first name in `forced` of a variant or a family that suits
    /// the node limits the choice to it; the others are ignored.
    pub fn new(machine: Machine, gemms: [Gemm; N], experts: usize, top_k: usize, forced: &[String]) -> Result<Self> {
        let suited = || VARIANTS.iter().filter(|v| gemms.iter().all(|gemm| gemm.suits(v)));
        let is_named = |v: &Variant, name: &str| v.name() == name || v.family_name() == name;
        let forced = forced.iter().find(|name| suited().any(|v| is_named(v, name)));
        let candidates: Vec<_> = suited()
            .filter(|v| forced.is_none_or(|name| is_named(v, name)) && gemms.iter().all(|g| fits(&machine, v, g.form)))
            .collect();
        match forced {
            _ if !candidates.is_empty() => Ok(Self { machine, gemms, experts, top_k, candidates }),
            Some(name) => Err(Error::Invalid(format!("this GPU cannot run the variant {name}"))),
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
        let cost = |v: &&&Variant| (!is_self_routed(tokens, self.experts, &[v]), v.rows.abs_diff(mean_rows));
        let rows = self.candidates.iter().min_by_key(cost).map(|v| v.rows);
        self.gemms.map(|gemm| {
            let blocks = |v: &Variant| tiles * gemm.channels.div_ceil(v.channels);
            let same_rows = self.candidates.iter().enumerate().filter(|(_, v)| Some(v.rows) == rows);
            let wanted_blocks = 4 * self.machine.multiprocessors;
            same_rows.min_by_key(|(_, v)| (cost(v), blocks(v).abs_diff(wanted_blocks))).map_or(0, |(i, _)| i)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: Machine = Machine {
        capability: 90,
        multiprocessors: 132,
        shared_bytes_per_block: 227 << 10,
        shared_bytes_per_multiprocessor: 228 << 10,
        has_sm90a: true,
    };
    const GEMM: Gemm = Gemm { form: Form::Int4, channels: 512, depth: 512, group_shift: 5, int8_activations: true };

    fn families(machine: Machine, gemm: Gemm, forced: &[&str]) -> Result<String> {
        let forced = Vec::from_iter(forced.iter().map(ToString::to_string));
        let selector = Selector::new(machine, [gemm], 1, 1, &forced)?;
        let names = std::collections::BTreeSet::from_iter(selector.candidates().iter().map(|v| v.family_name()));
        Ok(Vec::from_iter(names).join(" "))
    }

    #[test]
    fn w4a8_is_a_candidate_only_where_it_suits_even_if_forced() {
        assert_eq!(families(H100, GEMM, &[]).unwrap(), "hopper quant w4a8");
        let unsuited = [
            Gemm { int8_activations: false, ..GEMM },
            Gemm { group_shift: 4, ..GEMM },
            Gemm { form: Form::Int8, ..GEMM },
        ];
        for gemm in unsuited {
            assert_eq!(families(H100, gemm, &["w4a8"]).unwrap(), "hopper quant");
        }
    }

    #[test]
    fn the_first_family_that_suits_limits_the_choice() {
        assert_eq!(families(H100, GEMM, &["avx2", "float", "quant", "hopper"]).unwrap(), "quant");
    }

    #[test]
    fn without_sm90a_its_variants_are_left_out_or_refused() {
        let machine = Machine { has_sm90a: false, ..H100 };
        assert_eq!(families(machine, GEMM, &[]).unwrap(), "quant");
        assert!(families(machine, GEMM, &["hopper"]).unwrap_err().to_string().contains("hopper"));
    }

    #[test]
    fn even_tiles_are_possible_for_every_variant_that_asks_for_them() {
        assert!(VARIANTS.iter().filter(|v| v.needs_sm90a()).all(|v| v.rows % 16 == 0));
    }
}
