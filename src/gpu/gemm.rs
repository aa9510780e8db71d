//! The GEMMs of one node: their weights, and every kernel that the planner may choose for them.

use std::ffi::CString;

use super::rows::{GemmInput, Rows};
use super::weights::Weights;
use super::{Context, Device, Pointer, abi, int};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::plan::tile::{self, Selector};
use crate::plan::variants::{Element, Form, Variant};
use crate::problem::{Activation, Function};
use crate::quant::gpu::Layout;
use crate::quant::{Bits, Format, Projection};

pub const NO_ACTIVATION: Activation = Activation { function: Function::Identity, gate: None };

/// One GEMM of a node, before it is prepared.
pub struct Source<'a> {
    /// For the log.
    pub label: &'static str,
    pub projection: &'a Projection<'a>,
    pub activation: Activation,
}

impl Source<'_> {
    fn form(&self) -> Form {
        match self.projection.format() {
            Format::Int(int) if int.bits == Bits::Four => Form::Int4,
            Format::Int(_) => Form::Int8,
            Format::Float(_) if self.activation.function == Function::Gelu => Form::Gelu,
            Format::Float(_) => Form::Silu,
        }
    }
}

struct Prepared {
    label: &'static str,
    n: usize,
    k: usize,
    weights: Weights,
    activation: abi::Activation,
    /// The library's handle for each of the selector's candidates.
    kernels: Vec<i32>,
}

pub struct Gemms<const N: usize> {
    device: &'static Device,
    selector: Selector<N>,
    prepared: Vec<Prepared>,
}

impl<const N: usize> Gemms<N> {
    pub fn new(
        device: &'static Device,
        float: Float,
        sources: [Source; N],
        top_k: usize,
        forced: &[String],
    ) -> Result<Self> {
        // f32 graphs run on the f16 kernels, with row scales and multipliers to keep them in range.
        let (element, stored) = if float == Float::Bf16 { (Element::Bf16, float) } else { (Element::F16, Float::F16) };
        let layouts = sources.each_ref().map(|source| Layout::new(source.projection, stored));
        let shapes = std::array::from_fn(|index| {
            let Layout { channels, depth, .. } = layouts[index];
            tile::Gemm { form: sources[index].form(), channels, depth }
        });
        let selector = Selector::new(device.machine, shapes, layouts[0].experts, top_k, forced)?;
        let prepare = |(source, layout): (&Source, &Layout)| {
            let names = selector.candidates().iter().map(|variant| variant.kernel_name(element, source.form()));
            Ok(Prepared {
                label: source.label,
                n: source.projection.channels(),
                k: source.projection.depth(),
                activation: source.activation.into(),
                kernels: names.map(|name| find_kernel(device, name)).collect::<Result<_>>()?,
                weights: Weights::upload(device, layout, source.projection)?,
            })
        };
        let prepared = sources.iter().zip(&layouts).map(prepare).collect::<Result<_>>()?;
        Ok(Self { device, selector, prepared })
    }

    /// The kernels for a chunk of `tokens`. Their tiles all have the same rows.
    pub fn choose(&self, tokens: usize) -> [Choice<'_>; N] {
        let candidates = self.selector.choose(tokens);
        std::array::from_fn(|index| {
            let (gemm, candidate) = (&self.prepared[index], candidates[index]);
            let variant = self.selector.candidates()[candidate];
            Choice { device: self.device, gemm, variant, kernel: gemm.kernels[candidate], tokens }
        })
    }
}

fn find_kernel(device: &Device, name: String) -> Result<i32> {
    let name = CString::new(name).map_err(|error| Error::Runtime(error.to_string()))?;
    let mut kernel = 0;
    // SAFETY: it reads the C string and writes `kernel`.
    device.library.check(unsafe { (device.library.find_kernel)(name.as_ptr(), &mut kernel) })?;
    Ok(kernel)
}

/// Which rows belong to which expert; the fields are those of `NibbleGemm`.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub tiles: Pointer,
    pub tile_slots: usize,
    pub gather: Pointer,
    pub settled: bool,
}

impl Grouping {
    /// One expert, and no table to wait for.
    pub const NONE: Self = Self { tiles: Pointer::NULL, tile_slots: 0, gather: Pointer::NULL, settled: true };
}

/// A GEMM with its kernel.
pub struct Choice<'a> {
    device: &'a Device,
    gemm: &'a Prepared,
    variant: &'static Variant,
    kernel: i32,
    tokens: usize,
}

impl Choice<'_> {
    pub fn tile_rows(&self) -> usize {
        self.variant.rows
    }

    /// # Safety
    /// All arrays and the stream are valid on the device, and of the sizes that the weights and `output` imply.
    pub unsafe fn launch(&self, context: &Context, input: GemmInput, grouping: Grouping, output: Rows) -> Result<()> {
        let Self { device, gemm, variant, kernel, tokens } = *self;
        if let Some(log) = context.log {
            log(&format!("{} variant={} rows={} N={} K={}", gemm.label, variant.name(), output.count, gemm.n, gemm.k));
        }
        let launch = abi::Gemm {
            weights: gemm.weights.view,
            input: input.values,
            gather: grouping.gather,
            row_scales: input.row_scales,
            tiles: grouping.tiles,
            output: output.pointer,
            activation: gemm.activation,
            rows: int(output.count),
            tile_slots: int(grouping.tile_slots),
            // A token picks an expert at most once.
            most_tile_rows: int(variant.rows.min(tokens)),
            tiles_settled: grouping.settled.into(),
            input_stride: int(input.stride),
            output_type: abi::type_code(output.float),
            output_stride: int(output.stride),
            output_width: int(output.width),
        };
        // SAFETY: the caller's promise, and the weights live as long as the operator.
        device.library.check(unsafe { (device.library.gemm)(device.queue(context.stream), kernel, &launch) })
    }
}
