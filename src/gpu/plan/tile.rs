//! Chooses a node's variant from the rows per expert, its sizes and the device.

use std::sync::atomic::{AtomicU64, Ordering};

use super::cost::{Coefficients, Layer, Load, Work, fitted};
use super::variants::{Form, VARIANTS, Variant};
use crate::error::{Error, Result};

/// What the planner knows of a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Machine {
    pub multiprocessors: usize,
    pub shared_bytes_per_block: usize,
    pub shared_bytes_per_multiprocessor: usize,
    /// Whether the GPU is an sm_90 and the library holds the kernels that need sm_90a.
    pub has_sm90a: bool,
}

impl Machine {
    /// How many of a variant's blocks have shared memory on one multiprocessor, with `rows` rows each.
    pub fn room(&self, variant: &Variant, form: Form, rows: usize) -> usize {
        // The driver keeps 1 KiB of shared memory per block.
        self.shared_bytes_per_multiprocessor / (variant.shared_bytes(form, rows).unwrap_or(0) + 1024)
    }
}

/// One GEMM of a node, in the padded sizes of its packed weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gemm {
    pub form: Form,
    pub channels: usize,
    pub depth: usize,
    /// A group of weights that share a scale is `1 << group_shift` deep.
    pub group_shift: u32,
}

/// Chooses the variants that the `N` GEMMs of one node run on.
#[derive(Debug)]
pub struct Selector<const N: usize> {
    machine: Machine,
    gemms: [Gemm; N],
    experts: usize,
    top_k: usize,
    candidates: Vec<&'static Variant>,
    costs: Vec<Coefficients>,
    /// The last answer, in a byte above which stand its tokens. Decoding asks the same every time.
    last: AtomicU64,
}

/// The variants that `machine` runs, in all of their forms.
pub fn runnable(machine: &Machine) -> impl Iterator<Item = &'static Variant> {
    VARIANTS.iter().filter(|v| v.forms().iter().all(|&form| fits(machine, v, form)))
}

fn fits(machine: &Machine, variant: &Variant, form: Form) -> bool {
    variant.shared_bytes(form, variant.rows).map_or(machine.has_sm90a, |bytes| bytes <= machine.shared_bytes_per_block)
}

/// A variant that no sweep has measured yet is chosen only where it is forced. Unquantized ones are measured only as
/// experts.
fn coefficients(variant: &Variant, layer: Layer) -> Coefficients {
    let measured = [layer, Layer::Moe].into_iter().find_map(|layer| fitted(&variant.name(), layer));
    measured.unwrap_or(Coefficients::new(1, [1e12, 0., 0., 0., 0., 0., 0., 0., 0.]))
}

impl<const N: usize> Selector<N> {
    /// A dense node has one expert and a `top_k` of 1. The first name in `forced` of a variant or a family that suits
    /// the node limits the choice to it; the others are ignored.
    pub fn new(machine: Machine, gemms: [Gemm; N], experts: usize, top_k: usize, forced: &[String]) -> Result<Self> {
        let suited = || VARIANTS.iter().filter(|v| gemms.iter().all(|gemm| v.forms().contains(&gemm.form)));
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

    /// For each GEMM, an index into [`Self::candidates`]. All have the same tile. `tokens` is at least 1.
    pub fn choose_each(&self, tokens: usize) -> [usize; N] {
        let choice = self.choose(tokens);
        self.gemms.map(|gemm| if tokens == 1 && N > 1 { self.in_one_wave(choice, &gemm) } else { choice })
    }

    /// Blocks that start together end together, and the memory idles until the next ones have found their experts. So
    /// a GEMM takes fewer splits if that lets all of its blocks run at once.
    fn in_one_wave(&self, choice: usize, gemm: &Gemm) -> usize {
        let chosen = self.candidates[choice];
        let blocks = self.top_k * gemm.channels.div_ceil(chosen.channels);
        let suits = |variant: &Variant| {
            let room = variant.resident_blocks().unwrap_or(0).min(self.machine.room(variant, gemm.form, 1));
            (variant.rows, variant.channels) == (chosen.rows, chosen.channels)
                && blocks <= room * self.machine.multiprocessors
        };
        if suits(chosen) { choice } else { self.candidates.iter().position(|variant| suits(variant)).unwrap_or(choice) }
    }

    /// Such a twin does the same with fewer rows, so it is no slower, whatever the error of the two estimates.
    fn has_shorter_twin(&self, variant: &Variant, tokens: usize) -> bool {
        let twin = Variant { rows: 8, ..*variant };
        tokens <= 4 && variant.rows > twin.rows && self.candidates.contains(&&twin)
    }

    /// The cheapest for the whole node.
    fn choose(&self, tokens: usize) -> usize {
        let last = self.last.load(Ordering::Relaxed);
        if last >> 8 == tokens as u64 {
            return usize::from(last as u8);
        }
        let load = Load { tokens, experts: self.experts, top_k: self.top_k };
        let time =
            |(variant, cost): (&&Variant, _)| Work::new(&self.machine, variant, &self.gemms, &load).nanoseconds(cost);
        let times = self.candidates.iter().zip(&self.costs).map(time).enumerate();
        let times = times.filter(|&(index, _)| !self.has_shorter_twin(self.candidates[index], tokens));
        let (choice, _) = times.min_by(|a, b| a.1.total_cmp(&b.1)).expect("a selector has candidates");
        self.last.store((tokens as u64) << 8 | choice as u64, Ordering::Relaxed);
        choice
    }
}

#[cfg(test)]
mod tests {
    use super::super::routing::is_self_routed;
    use super::*;

    const H100: Machine = Machine {
        multiprocessors: 132,
        shared_bytes_per_block: 227 << 10,
        shared_bytes_per_multiprocessor: 228 << 10,
        has_sm90a: true,
    };
    const GEMM: Gemm = Gemm { form: Form::Int4, channels: 512, depth: 512, group_shift: 5 };

    fn families(machine: Machine, gemm: Gemm, forced: &[&str]) -> Result<String> {
        let forced = Vec::from_iter(forced.iter().map(ToString::to_string));
        let selector = Selector::new(machine, [gemm], 1, 1, &forced)?;
        let names = std::collections::BTreeSet::from_iter(selector.candidates().iter().map(|v| v.family_name()));
        Ok(Vec::from_iter(names).join(" "))
    }

    #[test]
    fn hopper_has_kernels_for_every_form() {
        assert_eq!(families(H100, GEMM, &[]).unwrap(), "hopper quant");
        assert_eq!(families(H100, Gemm { form: Form::Gelu, ..GEMM }, &[]).unwrap(), "float hopper");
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

    fn chosen(machine: Machine, experts: usize, tokens: usize) -> &'static Variant {
        let gemm = |channels, depth| Gemm { channels, depth, ..GEMM };
        let selector = Selector::new(machine, [gemm(5760, 2880), gemm(2880, 2880)], experts, 4, &[]).unwrap();
        let choice = selector.choose(tokens);
        assert_eq!(selector.choose(tokens), choice, "the remembered answer differs");
        selector.choose(tokens + 1000);
        assert_eq!(selector.choose(tokens), choice, "another answer was remembered");
        selector.candidates()[choice]
    }

    #[test]
    fn every_variant_is_fitted() {
        for variant in VARIANTS {
            let has = |layer| fitted(&variant.name(), layer).is_some();
            assert!(has(Layer::Moe) && (has(Layer::Dense) || variant.forms().contains(&Form::Silu)), "{variant:?}");
        }
    }

    #[test]
    fn one_token_s_wide_fc1_takes_fewer_splits_than_its_fc2() {
        let gemm = |channels| Gemm { channels, depth: 2880, ..GEMM };
        let selector = Selector::new(H100, [gemm(5760), gemm(2880)], 32, 4, &[]).unwrap();
        let names = selector.choose_each(1).map(|choice| selector.candidates()[choice].name());
        assert_eq!(names, ["quant_8x32_k4", "quant_8x32_k8"]);
    }

    #[test]
    fn a_few_tokens_need_no_routing_launch() {
        assert!((1..=8).all(|tokens| is_self_routed(tokens, 32, chosen(H100, 32, tokens))));
    }

    #[test]
    fn the_tile_follows_the_rows_per_expert_and_not_the_tokens() {
        assert!(chosen(H100, 8, 1024).needs_sm90a() && chosen(H100, 8, 1024).rows >= 128);
        assert!(chosen(H100, 1024, 1024).rows <= 32);
    }

    #[test]
    fn every_architecture_gets_kernels_of_every_form_and_only_those_that_fit() {
        // A block's most shared memory, in KiB: 8.6, 8.9 and 12.x; 8.0 and 8.7; 9.0 to 11.0.
        for kibibytes in [99, 163, 227] {
            let machine = Machine {
                multiprocessors: 82,
                shared_bytes_per_block: kibibytes << 10,
                shared_bytes_per_multiprocessor: (kibibytes + 1) << 10,
                has_sm90a: false,
            };
            for form in [Form::Int4, Form::Int8, Form::Fp4, Form::Silu, Form::Gelu] {
                let candidates = Selector::new(machine, [Gemm { form, ..GEMM }], 1, 1, &[]).unwrap().candidates;
                assert!(candidates.iter().all(|v| v.shared_bytes(form, v.rows).unwrap() <= kibibytes << 10));
                assert!(candidates.iter().any(|v| v.rows <= 16) && candidates.iter().any(|v| v.rows >= 64));
                assert_eq!(
                    runnable(&machine).count() < VARIANTS.iter().filter(|v| !v.needs_sm90a()).count(),
                    kibibytes == 99
                );
            }
        }
    }

    #[test]
    fn even_tiles_are_possible_for_every_variant_that_asks_for_them() {
        assert!(VARIANTS.iter().filter(|v| v.needs_sm90a()).all(|v| v.rows % 16 == 0));
    }
}
