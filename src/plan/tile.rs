//! Chooses each GEMM's variant from the rows per expert, its sizes and the device.

use std::sync::atomic::{AtomicU64, Ordering};

use super::cost::{Coefficients, Layer, Load, ROUTING_NANOSECONDS, Work, fitted};
use super::routing::is_self_routed;
use super::variants::{Family, Form, VARIANTS, Variant};
use crate::error::{Error, Result};

/// Decoding keeps to three launches, which cost the host less, unless a fourth is clearly faster.
const FOURTH_LAUNCH_HANDICAP: f32 = 1.1;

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
    costs: Vec<Coefficients>,
    /// The last answer, a byte per GEMM, above which stand its tokens. Decoding asks the same every time.
    last: AtomicU64,
}

/// The variants that `machine` runs, in all of their forms.
pub fn runnable(machine: &Machine) -> impl Iterator<Item = &'static Variant> {
    VARIANTS.iter().filter(|v| v.forms().iter().all(|&form| fits(machine, v, form)))
}

/// What a block that holds `rows` asks for, unless the kernel sizes its shared memory to the device.
pub(super) fn shared_bytes(variant: &Variant, form: Form, rows: usize) -> Option<usize> {
    let Variant { channels, stages, .. } = *variant;
    let code_bytes = if form == Form::Int4 { 32 } else { 64 };
    let (pipeline, splits, routing) = match variant.family {
        Family::Float => ((rows + channels) * 128, 1, 0),
        Family::Quant { splits, .. } => (splits * (rows * 128 + channels * (code_bytes + 12)), splits, 256),
        Family::Hopper { .. } | Family::W4a8 => return None,
    };
    Some((stages * pipeline).max(splits * rows * (channels + 4) * 4) + routing)
}

fn fits(machine: &Machine, variant: &Variant, form: Form) -> bool {
    shared_bytes(variant, form, variant.rows).map_or(machine.has_sm90a, |bytes| bytes <= machine.shared_bytes_per_block)
}

/// A variant that no sweep has measured yet is chosen only where it is forced.
fn coefficients(variant: &Variant, layer: Layer) -> Coefficients {
    fitted(&variant.name(), layer).unwrap_or(Coefficients::new(1, [1e12, 0., 0., 0., 0., 0., 0., 0., 0.]))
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
            _ if !candidates.is_empty() => {
                let costs = candidates
                    .iter()
                    .map(|variant| coefficients(variant, if N == 1 { Layer::Dense } else { Layer::Moe }))
                    .collect();
                Ok(Self { machine, gemms, experts, top_k, candidates, costs, last: AtomicU64::new(0) })
            }
            Some(name) => Err(Error::Invalid(format!("this GPU cannot run the variant {name}"))),
            None => Err(Error::Unsupported("no kernel fits this GPU's shared memory".into())),
        }
    }

    /// The same node, with other names forced.
    pub fn forcing(&self, forced: &[String]) -> Result<Self> {
        Self::new(self.machine, self.gemms, self.experts, self.top_k, forced)
    }

    /// Every variant that `choose` may name.
    pub fn candidates(&self) -> &[&'static Variant] {
        &self.candidates
    }

    /// For each GEMM, an index into [`Self::candidates`]. `tokens` is at least 1.
    pub fn choose(&self, tokens: usize) -> [usize; N] {
        let last = self.last.load(Ordering::Relaxed);
        if last >> (8 * N) == tokens as u64 {
            return std::array::from_fn(|gemm| usize::from((last >> (8 * gemm)) as u8));
        }
        let choice = self.cheapest(tokens);
        let packed = choice.iter().rev().fold(tokens as u64, |packed, &index| packed << 8 | index as u64);
        self.last.store(packed, Ordering::Relaxed);
        choice
    }

    /// The GEMMs of `tokens` on `variant`, as the cost model sees them.
    fn work(&self, variant: &Variant, tokens: usize) -> [Work; N] {
        let load = Load { tokens, experts: self.experts, top_k: self.top_k };
        std::array::from_fn(|gemm| Work::new(&self.machine, variant, &self.gemms[gemm], &load, N > 1 && gemm == 0))
    }

    fn cheapest(&self, tokens: usize) -> [usize; N] {
        // The GEMMs must agree on their rows, and on whether a routing launch comes first.
        let mut best = std::collections::BTreeMap::<(usize, bool), [(f32, usize); N]>::new();
        for (index, variant) in self.candidates.iter().enumerate() {
            let needs_routing = N > 1 && !is_self_routed(tokens, self.experts, &[variant]);
            let best = best.entry((variant.rows, needs_routing)).or_insert([(f32::INFINITY, index); N]);
            for (best, work) in best.iter_mut().zip(self.work(variant, tokens)) {
                let time = work.nanoseconds(&self.costs[index]);
                if time < best.0 {
                    *best = (time, index);
                }
            }
        }
        let totals = best.into_iter().map(|((_, needs_routing), gemms)| {
            let time: f32 = gemms.iter().map(|(time, _)| time).sum();
            (if needs_routing { (time + ROUTING_NANOSECONDS) * FOURTH_LAUNCH_HANDICAP } else { time }, gemms)
        });
        let (_, gemms) = totals.min_by(|a, b| a.0.total_cmp(&b.0)).expect("a selector has candidates");
        gemms.map(|(_, index)| index)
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

    fn chosen(machine: Machine, experts: usize, tokens: usize) -> [&'static Variant; 2] {
        let gemm = |channels, depth| Gemm { channels, depth, int8_activations: false, ..GEMM };
        let selector = Selector::new(machine, [gemm(5760, 2880), gemm(2880, 2880)], experts, 4, &[]).unwrap();
        let choice = selector.choose(tokens);
        assert_eq!(selector.choose(tokens), choice, "the remembered answer differs");
        selector.choose(tokens + 1000);
        assert_eq!(selector.choose(tokens), choice, "another answer was remembered");
        choice.map(|index| selector.candidates()[index])
    }

    #[test]
    fn every_variant_is_fitted() {
        for variant in VARIANTS {
            let has = |layer| fitted(&variant.name(), layer).is_some();
            assert!(has(Layer::Moe) && (has(Layer::Dense) || variant.family == Family::Float), "{variant:?}");
        }
    }

    #[test]
    fn both_tiles_have_the_same_rows_and_decoding_routes_itself() {
        for tokens in (1..=20).chain([100, 1000, 10_000]) {
            let [fc1, fc2] = chosen(H100, 32, tokens);
            assert_eq!(fc1.rows, fc2.rows);
            assert_eq!(is_self_routed(tokens, 32, &[fc1, fc2]), tokens <= 16);
        }
    }

    #[test]
    fn the_tile_follows_the_rows_per_expert_and_not_the_tokens() {
        assert!(chosen(H100, 8, 1024).iter().all(|v| v.needs_sm90a() && v.rows >= 128));
        assert!(chosen(H100, 1024, 1024).iter().all(|v| v.rows <= 32));
    }

    #[test]
    fn a_gpu_with_less_shared_memory_gets_only_what_fits() {
        let sm86 = Machine {
            capability: 86,
            multiprocessors: 82,
            shared_bytes_per_block: 99 << 10,
            shared_bytes_per_multiprocessor: 100 << 10,
            has_sm90a: false,
        };
        for form in [Form::Int4, Form::Int8, Form::Silu] {
            let candidates = |machine| Selector::new(machine, [Gemm { form, ..GEMM }], 1, 1, &[]).unwrap().candidates;
            assert!(candidates(sm86).iter().all(|v| shared_bytes(v, form, v.rows).unwrap() <= 99 << 10));
            assert!(candidates(sm86).iter().any(|v| v.rows <= 16) && candidates(sm86).len() < candidates(H100).len());
        }
    }

    #[test]
    fn even_tiles_are_possible_for_every_variant_that_asks_for_them() {
        assert!(VARIANTS.iter().filter(|v| v.needs_sm90a()).all(|v| v.rows % 16 == 0));
    }
}
