//! Chooses a node's variants on an Intel GPU, by the limits in the variant list. No timing has been fitted to them.

use super::xpu_variants::{Family, Form, VARIANTS, Variant};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::quant::gpu::Layout;
use crate::quant::{Code, Format};

/// Keeps the rows of activations, and the lines of a sub-group's weights, within what a 2D block surface may have.
pub const MAX_DEPTH: usize = 1 << 22;

/// One GEMM of a node.
#[derive(Debug, Clone, Copy)]
pub struct Gemm {
    channels: usize,
    /// With 16-bit activations.
    form: Form,
    /// With int8 activations, where the node and its weights allow them.
    w4a8: Option<Form>,
}

impl Gemm {
    pub fn new(layout: &Layout, int8_activations: bool) -> Result<Self> {
        let &Layout { format, element, channels, depth, group_shift, .. } = layout;
        if depth > MAX_DEPTH {
            return Err(Error::Unsupported(format!("an Intel GPU takes at most {MAX_DEPTH} input channels")));
        }
        let (form, w4a8) = match format {
            Format::Float(_) => (if element == Float::Bf16 { Form::Bf16 } else { Form::F16 }, None),
            Format::Int(int) if int.code == Code::Int8 => (Form::Int8, None),
            Format::Int(int) => {
                let w4a8 = Form::W4a8 { group: 1 << group_shift.min(7), zeros: int.has_zeros };
                // One int8 DPAS is 32 deep, and cannot span two scales.
                (Form::Int4, (int8_activations && group_shift >= 5).then_some(w4a8))
            }
        };
        Ok(Self { channels, form, w4a8 })
    }

    /// The form in which `family` runs this GEMM, if it does.
    pub fn form_in(&self, family: Family) -> Option<Form> {
        [Some(self.form), self.w4a8].into_iter().flatten().find(|form| family.forms().contains(form))
    }
}

/// The variants of one node's `N` GEMMs. They are of one family and have the same rows, which the routing sorts for.
#[derive(Debug)]
pub struct Selector<const N: usize> {
    pub(super) gemms: [Gemm; N],
    experts: usize,
    top_k: usize,
    candidates: Vec<&'static Variant>,
}

impl<const N: usize> Selector<N> {
    /// As CUDA's [`super::tile::Selector::new`].
    pub fn new(gemms: [Gemm; N], experts: usize, top_k: usize, forced: &[String]) -> Result<Self> {
        let suited = || VARIANTS.iter().filter(|v| gemms.iter().all(|gemm| gemm.form_in(v.family).is_some()));
        let is_named = |v: &Variant, name: &str| v.name() == name || v.family.name() == name;
        let forced = forced.iter().find(|name| suited().any(|v| is_named(v, name)));
        // W4A8 is listed last, and does less work than W4A16 at any size.
        let fastest = suited().next_back().map(|v| v.family);
        let chosen = |v: &&Variant| forced.map_or(Some(v.family) == fastest, |name| is_named(v, name));
        let candidates = Vec::from_iter(suited().filter(chosen));
        if candidates.is_empty() {
            return Err(Error::Unsupported("no kernel takes both quantized and unquantized experts".into()));
        }
        Ok(Self { gemms, experts, top_k, candidates })
    }

    pub fn forcing(&self, forced: &[String]) -> Result<Self> {
        Self::new(self.gemms, self.experts, self.top_k, forced)
    }

    pub fn candidates(&self) -> &[&'static Variant] {
        &self.candidates
    }

    /// For each GEMM, an index into [`Self::candidates`].
    pub fn choose(&self, tokens: usize) -> [usize; N] {
        let rows = (tokens * self.top_k).div_ceil(self.experts);
        self.gemms.map(|gemm| {
            let within = |v: &&Variant| rows <= v.max_rows && gemm.channels <= v.max_channels;
            // Only a forced variant is past its limits.
            self.candidates.iter().position(within).unwrap_or(0)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const W4A8: Option<Form> = Some(Form::W4a8 { group: 32, zeros: false });

    fn chosen(gemms: [Gemm; 2], rows: usize, forced: &[&str]) -> [&'static Variant; 2] {
        let selector = Selector::new(gemms, 16, 2, &Vec::from_iter(forced.iter().map(ToString::to_string))).unwrap();
        selector.choose(rows * 8).map(|index| selector.candidates()[index])
    }

    #[test]
    fn both_gemms_of_a_node_get_tiles_of_the_same_rows_within_their_limits() {
        for (form, w4a8) in [(Form::Bf16, None), (Form::Int8, None), (Form::Int4, W4A8)] {
            for rows in 1..600 {
                let variants = chosen([64, 4096].map(|channels| Gemm { channels, form, w4a8 }), rows, &[]);
                assert_eq!(variants[0].rows, variants[1].rows);
                assert!(variants.iter().all(|v| rows <= v.max_rows) && 4096 <= variants[1].max_channels);
            }
        }
    }

    #[test]
    fn w4a8_needs_both_gemms_to_allow_it_and_yields_to_a_forced_family() {
        let gemm = |w4a8| Gemm { channels: 64, form: Form::Int4, w4a8 };
        let family = |gemms, forced| chosen(gemms, 4, forced)[0].family;
        assert_eq!(family([gemm(W4A8); 2], &["avx2", "float"]), Family::W4a8);
        assert_eq!(family([gemm(W4A8); 2], &["quant"]), Family::Quant);
        assert_eq!(family([gemm(W4A8), gemm(None)], &["w4a8"]), Family::Quant);
    }
}
