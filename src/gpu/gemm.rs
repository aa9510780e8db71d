//! The GEMMs of one node: their weights, and every kernel that the planner may choose for them.

use super::rows::{GemmInput, Precision, Rows};
use super::token::Unpadded;
use super::weights::Weights;
use super::{Context, Device, Kind, Pointer, abi, int};
use crate::backend::type_code;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::plan::planner::{Node, Planner, Variant};
use crate::problem::{Activation, Finish, Function, Gate};
use crate::quant::gpu::{Arrangement, Layout};
use crate::quant::{Format, Projection};

/// One GEMM of a node, before it is prepared.
pub struct Source<'a> {
    /// For the log.
    pub label: &'static str,
    pub projection: &'a Projection<'a>,
    pub finish: Finish,
    /// So many experts, from the first on, are not uploaded.
    pub host_experts: usize,
}

impl Source<'_> {
    /// Of all experts.
    pub fn layout(&self, kind: Kind, graph: Float) -> Layout {
        let arrangement = match kind {
            Kind::Cuda => Arrangement::Fragments,
            Kind::Xpu => Arrangement::Lines { gated: self.finish.activation.gate.is_some() },
        };
        let mut layout = Layout::new(self.projection, kind.element(graph, self.projection.format()), arrangement);
        layout.factor = self.finish.factor;
        // The CPU reads these scales too, and the time goes to the bus, not to unpacking.
        layout.prescaled &= self.host_experts == 0 || layout.is_fp4;
        layout
    }
}

struct Prepared {
    label: &'static str,
    element: Float,
    n: usize,
    k: usize,
    weights: Weights,
    bytes: usize,
    /// `None` unless the weights are integers.
    bits: Option<usize>,
    activation: abi::Activation,
    /// Each of the planner's candidates, with the library's handle for its kernel.
    kernels: Vec<(Variant, i32)>,
}

pub struct Gemms<const N: usize> {
    device: &'static Device,
    planner: Planner<N>,
    prepared: Vec<Prepared>,
    is_forced: bool,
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
        let layouts = sources.each_ref().map(|source| source.layout(device.kind(), float));
        let functions = sources.each_ref().map(|source| source.finish.activation.function);
        let node = Node { layouts: &layouts, functions, int8_activations, top_k };
        let planner = Planner::new(device.kind(), device.machine, &node, forced)?;
        let prepare = |(index, (source, layout)): (usize, (&Source, &Layout))| {
            let own = layout.part(source.host_experts..layout.experts);
            Ok(Prepared {
                label: source.label,
                element: layout.element,
                n: source.projection.channels(),
                k: source.projection.depth(),
                activation: activation_codes(source.finish.activation),
                kernels: kernels(device, &planner, index)?,
                weights: Weights::upload(device, &own, source.projection, source.host_experts > 0)?,
                bytes: own.bytes(),
                bits: match layout.format {
                    Format::Int(int) if !layout.is_fp4 => Some(int.code.bits()),
                    _ => None,
                },
            })
        };
        let prepared = sources.iter().zip(&layouts).enumerate().map(prepare).collect::<Result<_>>()?;
        Ok(Self { device, planner, prepared, is_forced: !forced.is_empty() })
    }

    /// Forces other variants on the same weights.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        let planner = self.planner.forcing(forced)?;
        let found: Vec<_> = (0..N).map(|index| kernels(self.device, &planner, index)).collect::<Result<_>>()?;
        self.prepared.iter_mut().zip(found).for_each(|(gemm, kernels)| gemm.kernels = kernels);
        (self.planner, self.is_forced) = (planner, !forced.is_empty());
        Ok(())
    }

    pub fn weight_bytes(&self) -> usize {
        self.prepared.iter().map(|gemm| gemm.bytes).sum()
    }

    pub fn weights(&self) -> [abi::Weights; N] {
        std::array::from_fn(|index| self.prepared[index].weights.view)
    }

    /// `None` unless the GEMM has integer weights with no padding, and the planner's free choice of kernels.
    pub fn unpadded(&self, index: usize) -> Option<Unpadded> {
        let Prepared { n, k, ref weights, activation, bits, .. } = self.prepared[index];
        let is_whole = [weights.view.channels, weights.view.depth] == [int(n), int(k)];
        (is_whole && !self.is_forced).then_some((weights.view, activation, int(bits?)))
    }

    /// The kernels for a chunk of `tokens`. Their tiles have the same rows.
    pub fn choose(&self, tokens: usize) -> [Choice<'_>; N] {
        let candidates = self.planner.choose(tokens);
        std::array::from_fn(|index| {
            let gemm = &self.prepared[index];
            let (variant, kernel) = gemm.kernels[candidates[index]];
            Choice { device: self.device, gemm, weights: gemm.weights.view, variant, kernel, tokens }
        })
    }
}

fn kernels<const N: usize>(device: &Device, planner: &Planner<N>, index: usize) -> Result<Vec<(Variant, i32)>> {
    planner.candidates(index).into_iter().map(|(variant, name)| Ok((variant, device.library.kernel(name)?))).collect()
}

pub fn activation_codes(activation: Activation) -> abi::Activation {
    let (function, alpha) = match activation.function {
        Function::Identity => (abi::IDENTITY, 1.0),
        Function::Relu => (abi::RELU, 1.0),
        Function::Relu2 => (abi::RELU2, 1.0),
        Function::Silu { alpha } => (abi::SILU, alpha),
        Function::Gelu => (abi::GELU, 1.0),
    };
    let Gate { gate_limit, activated_limit, up_limit, beta } = activation.gate.unwrap_or(Gate::PLAIN);
    abi::Activation {
        function,
        gated: activation.gate.is_some().into(),
        alpha,
        gate_limit,
        activated_limit,
        up_limit,
        beta,
    }
}

/// For a GEMM that is not self-routed.
const NO_CHOICE: abi::Choice = abi::Choice {
    logits: Pointer::NULL,
    given_weights: Pointer::NULL,
    score_biases: Pointer::NULL,
    shared_logits: Pointer::NULL,
    type_: 0,
    tokens: 0,
    experts: 0,
    top_k: 0,
    mode: 0,
    normalize: 0,
    shared: 0,
    shared_weight: 0.0,
};

/// Which rows belong to which expert; the fields are those of `NibbleGemm`.
#[derive(Clone, Copy)]
pub struct Grouping {
    pub choice: abi::Choice,
    pub tiles: Pointer,
    pub tile_slots: usize,
    pub gather: Pointer,
    pub input_per_token: bool,
    pub ready: bool,
}

impl Grouping {
    /// One expert, and no table to wait for.
    pub const NONE: Self = Self {
        choice: NO_CHOICE,
        tiles: Pointer::NULL,
        tile_slots: 0,
        gather: Pointer::NULL,
        input_per_token: false,
        ready: true,
    };

    /// For a GEMM that reads an earlier launch's output, whose rows are in order and whose routing is older.
    pub fn next(self) -> Self {
        Self { gather: Pointer::NULL, input_per_token: false, ready: true, ..self }
    }
}

/// A GEMM with its kernel.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    device: &'a Device,
    gemm: &'a Prepared,
    weights: abi::Weights,
    variant: Variant,
    kernel: i32,
    tokens: usize,
}

impl Choice<'_> {
    /// The same, for other experts of the same layout.
    pub fn with(self, weights: abi::Weights) -> Self {
        Self { weights, ..self }
    }

    pub fn variant(&self) -> Variant {
        self.variant
    }

    pub fn precision(&self) -> Precision {
        if self.variant.reads_int8() { Precision::Int8 } else { Precision::Half(self.gemm.element) }
    }

    /// # Safety
    /// All arrays and the stream are valid on the device, and of the sizes that the weights and `output` imply.
    pub unsafe fn launch(&self, context: &Context, input: GemmInput, grouping: Grouping, output: Rows) -> Result<()> {
        let Self { device, gemm, weights, variant, kernel, tokens } = *self;
        if let Some(log) = context.log {
            let Prepared { label, n, k, .. } = gemm;
            let routing = if grouping.choice.logits == Pointer::NULL { "" } else { " self-routed" };
            log(&format!("{label} variant={} rows={} N={n} K={k}{routing}", variant.name(), output.count));
        }
        let launch = abi::Gemm {
            weights,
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
            max_tile_rows: int(variant.rows().min(tokens)),
            input_per_token: grouping.input_per_token.into(),
            tiles_ready: grouping.ready.into(),
            input_stride: int(input.stride),
            output_type: type_code(output.float),
            output_stride: int(output.stride),
        };
        // SAFETY: the caller's promise, and the weights live as long as the operator.
        device.library.check(unsafe { (device.library.gemm)(device.queue(context.stream), kernel, &launch) })
    }
}
