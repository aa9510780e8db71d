//! One face for the two GPUs' selectors and variants.

use super::variants::{Element, Form};
use super::{Kind, routing, tile, variants, xpu, xpu_variants};
use crate::error::Result;
use crate::float::Float;
use crate::problem::Function;
use crate::quant::gpu::Layout;
use crate::quant::{Code, Format};

#[derive(Debug, Clone, Copy)]
pub enum Variant {
    Cuda(&'static variants::Variant),
    Xpu(&'static xpu_variants::Variant),
}

impl Variant {
    /// Those that a device runs.
    pub fn all(kind: Kind, machine: &tile::Machine) -> Vec<Self> {
        match kind {
            Kind::Cuda => tile::runnable(machine).map(Self::Cuda).collect(),
            Kind::Xpu => xpu_variants::VARIANTS.iter().map(Self::Xpu).collect(),
        }
    }

    pub fn name(self) -> String {
        match self {
            Self::Cuda(variant) => variant.name(),
            Self::Xpu(variant) => variant.name(),
        }
    }

    pub fn family_name(self) -> &'static str {
        match self {
            Self::Cuda(variant) => variant.family_name(),
            Self::Xpu(variant) => variant.family.name(),
        }
    }

    pub fn rows(self) -> usize {
        match self {
            Self::Cuda(variant) => variant.rows,
            Self::Xpu(variant) => variant.rows,
        }
    }

    pub fn reads_int8(self) -> bool {
        matches!(self, Self::Xpu(variant) if variant.family == xpu_variants::Family::W4a8)
    }

    /// `NibbleRoute::even_tiles`.
    pub fn has_even_tiles(self) -> bool {
        matches!(self, Self::Cuda(variant) if variant.needs_sm90a())
    }

    pub fn is_self_routed(self, tokens: usize, experts: usize) -> bool {
        matches!(self, Self::Cuda(variant) if routing::is_self_routed(tokens, experts, variant))
    }
}

/// What the planner knows of a node with `N` GEMMs.
pub struct Node<'a, const N: usize> {
    pub layouts: &'a [Layout; N],
    /// Of each GEMM's epilogue.
    pub functions: [Function; N],
    pub int8_activations: bool,
    pub top_k: usize,
}

pub enum Planner<const N: usize> {
    Cuda(tile::Selector<N>, Element, [Form; N]),
    Xpu(xpu::Selector<N>),
}

/// The type of CUDA's kernels for a graph's: f32 runs on those of f16.
impl From<Float> for Element {
    fn from(float: Float) -> Self {
        if float == Float::Bf16 { Self::Bf16 } else { Self::F16 }
    }
}

fn cuda_form(layout: &Layout, function: Function) -> Form {
    match layout.format {
        _ if layout.is_fp4 => Form::Fp4,
        Format::Int(int) if int.code == Code::Int4 => Form::Int4,
        Format::Int(_) => Form::Int8,
        Format::Float(_) if function == Function::Gelu => Form::Gelu,
        Format::Float(_) => Form::Silu,
    }
}

impl<const N: usize> Planner<N> {
    pub fn new(kind: Kind, machine: tile::Machine, node: &Node<N>, forced: &[String]) -> Result<Self> {
        let &Node { layouts, functions, int8_activations, top_k } = node;
        let Layout { experts, element, .. } = layouts[0];
        if kind == Kind::Xpu {
            let gemms = layouts.iter().map(|layout| xpu::Gemm::new(layout, int8_activations));
            let gemms: Vec<_> = gemms.collect::<Result<_>>()?;
            return xpu::Selector::new(std::array::from_fn(|index| gemms[index]), experts, top_k, forced)
                .map(Self::Xpu);
        }
        let forms = std::array::from_fn(|index| cuda_form(&layouts[index], functions[index]));
        let gemms = std::array::from_fn(|index| {
            let Layout { channels, depth, group_shift, .. } = layouts[index];
            tile::Gemm { form: forms[index], channels, depth, group_shift }
        });
        Ok(Self::Cuda(tile::Selector::new(machine, gemms, experts, top_k, forced)?, element.into(), forms))
    }

    /// The same node, with other names forced.
    pub fn forcing(&self, forced: &[String]) -> Result<Self> {
        match self {
            Self::Cuda(selector, element, forms) => Ok(Self::Cuda(selector.forcing(forced)?, *element, *forms)),
            Self::Xpu(selector) => selector.forcing(forced).map(Self::Xpu),
        }
    }

    /// Every variant that [`Self::choose`] may name, with the name of its kernel for GEMM `index`.
    pub fn candidates(&self, index: usize) -> Vec<(Variant, String)> {
        match self {
            Self::Cuda(selector, element, forms) => {
                let named = |&v: &&'static variants::Variant| (Variant::Cuda(v), v.kernel_name(*element, forms[index]));
                selector.candidates().iter().map(named).collect()
            }
            Self::Xpu(selector) => {
                let named = |&v: &&'static xpu_variants::Variant| {
                    let form = selector.gemms[index].form_in(v.family).expect("a candidate suits every GEMM");
                    (Variant::Xpu(v), v.kernel_name(form))
                };
                selector.candidates().iter().map(named).collect()
            }
        }
    }

    /// For each GEMM, an index into [`Self::candidates`]. `tokens` is at least 1.
    pub fn choose(&self, tokens: usize) -> [usize; N] {
        match self {
            Self::Cuda(selector, ..) => selector.choose_each(tokens),
            Self::Xpu(selector) => selector.choose(tokens),
        }
    }
}
