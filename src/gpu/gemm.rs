//! The GEMMs of one node: their weights, and every kernel that the planner may choose for them.

use super::rows::{GemmInput, Precision, Rows};
use super::weights::Weights;
use super::{Context, Device, Pointer, abi, int};
use crate::error::Result;
use crate::float::Float;
use crate::plan::tile::{self, Selector};
use crate::plan::variants::{Element, Family, Form, Variant};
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
    form: Form,
    n: usize,
    k: usize,
    weights: Weights,
    bytes: usize,
    activation: abi::Activation,
    /// The library's handle for each of the selector's candidates.
    kernels: Vec<i32>,
}

pub struct Gemms<const N: usize> {
    device: &'static Device,
    element: Element,
    selector: Selector<N>,
    prepared: Vec<Prepared>,
}

impl<const N: usize> Gemms<N> {
    pub fn new(
        device: &'static Device,
        float: Float,
        int8_activations: bool,
        sources: [Source; N],
        top_k: usize,
        forced: &[String],
    ) -> Result<Self> {
        // f32 graphs run on the f16 kernels, with row scales and multipliers to keep them in range.
        let (element, stored) = if float == Float::Bf16 { (Element::Bf16, float) } else { (Element::F16, Float::F16) };
        let layouts = sources.each_ref().map(|source| Layout::new(source.projection, stored));
        let shapes = std::array::from_fn(|index| {
            let Layout { channels, depth, group_shift, .. } = layouts[index];
            tile::Gemm { form: sources[index].form(), channels, depth, group_shift, int8_activations }
        });
        let selector = Selector::new(device.machine, shapes, layouts[0].experts, top_k, forced)?;
        let prepare = |(source, layout): (&Source, &Layout)| {
            Ok(Prepared {
                label: source.label,
                form: source.form(),
                n: source.projection.channels(),
                k: source.projection.depth(),
                activation: source.activation.into(),
                kernels: kernels(device, &selector, element, source.form())?,
                weights: Weights::upload(device, layout, source.projection)?,
                bytes: layout.bytes(),
            })
        };
        let prepared = sources.iter().zip(&layouts).map(prepare).collect::<Result<_>>()?;
        Ok(Self { device, element, selector, prepared })
    }

    /// Forces other variants on the same weights.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        let selector = self.selector.forcing(forced)?;
        let found = self.prepared.iter().map(|gemm| kernels(self.device, &selector, self.element, gemm.form));
        let found: Vec<_> = found.collect::<Result<_>>()?;
        self.prepared.iter_mut().zip(found).for_each(|(gemm, kernels)| gemm.kernels = kernels);
        self.selector = selector;
        Ok(())
    }

    pub fn weight_bytes(&self) -> usize {
        self.prepared.iter().map(|gemm| gemm.bytes).sum()
    }

    /// The kernels for a chunk of `tokens`. All are of one variant.
    pub fn choose(&self, tokens: usize) -> [Choice<'_>; N] {
        let candidate = self.selector.choose(tokens);
        let variant = self.selector.candidates()[candidate];
        std::array::from_fn(|index| {
            let gemm = &self.prepared[index];
            Choice { device: self.device, gemm, variant, kernel: gemm.kernels[candidate], tokens }
        })
    }
}

fn kernels<const N: usize>(device: &Device, selector: &Selector<N>, element: Element, form: Form) -> Result<Vec<i32>> {
    selector.candidates().iter().map(|variant| device.library.kernel(variant.kernel_name(element, form))).collect()
}

/// Which rows belong to which expert; the fields are those of `NibbleGemm`.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub choice: abi::Choice,
    pub tiles: Pointer,
    pub tile_slots: usize,
    pub gather: Pointer,
    pub input_per_token: bool,
    pub settled: bool,
}

impl Grouping {
    /// One expert, and no table to wait for.
    pub const NONE: Self = Self {
        choice: abi::Choice::NONE,
        tiles: Pointer::NULL,
        tile_slots: 0,
        gather: Pointer::NULL,
        input_per_token: false,
        settled: true,
    };

    /// For the GEMM that reads this one's output, whose rows are in order and whose routing is older.
    pub fn next(self) -> Self {
        Self { gather: Pointer::NULL, input_per_token: false, settled: true, ..self }
    }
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
    pub fn variant(&self) -> &'static Variant {
        self.variant
    }

    pub fn precision(&self) -> Precision {
        if self.variant.family == Family::W4a8 { Precision::Int8 } else { Precision::Half }
    }

    /// # Safety
    /// All arrays and the stream are valid on the device, and of the sizes that the weights and `output` imply.
    pub unsafe fn launch(&self, context: &Context, input: GemmInput, grouping: Grouping, output: Rows) -> Result<()> {
        let Self { device, gemm, variant, kernel, tokens } = *self;
        if let Some(log) = context.log {
            let Prepared { label, n, k, .. } = gemm;
            let routing = if grouping.choice.logits == Pointer::NULL { "" } else { " self-routed" };
            log(&format!("{label} variant={} rows={} N={n} K={k}{routing}", variant.name(), output.count));
        }
        let launch = abi::Gemm {
            weights: gemm.weights.view,
            choice: grouping.choice,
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
            input_per_token: grouping.input_per_token.into(),
            tiles_settled: grouping.settled.into(),
            input_stride: int(input.stride),
            output_type: abi::type_code(output.float),
            output_stride: int(output.stride),
        };
        // SAFETY: the caller's promise, and the weights live as long as the operator.
        device.library.check(unsafe { (device.library.gemm)(device.queue(context.stream), kernel, &launch) })
    }
}
