//! The one list of CUDA GEMM variants. The build script turns it into translation units, and the planner chooses
//! from it. A variant is a tile and a schedule; it is compiled once per element type and form.

/// A kernel's 16-bit element type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    F16,
    Bf16,
}

/// What else a kernel is compiled for: the kind of code if quantized, else the smooth function of its epilogue.
/// `Silu` also serves the activations that need neither function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Int4,
    Int8,
    Fp4,
    Silu,
    Gelu,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// 16-bit weights: `float_gemm.cuh`.
    Float,
    /// Quantized weights on `mma.sync`: `quant_gemm.cuh`. `splits` groups of warps share the depth.
    Quant { warp_channels: usize, splits: usize },
    /// Quantized weights on sm_90a's `wgmma`: `hopper_gemm.cuh`. A cluster of `splits` blocks shares the depth.
    Hopper { splits: usize },
    /// 16-bit weights on the same kernel.
    HopperFloat,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Variant {
    pub family: Family,
    pub rows: usize,
    pub channels: usize,
    /// Pipeline stages; on Hopper, fewer where they do not fit.
    pub stages: usize,
}

const fn float(rows: usize, channels: usize, stages: usize) -> Variant {
    Variant { family: Family::Float, rows, channels, stages }
}

const fn quant(rows: usize, channels: usize, warp_channels: usize, splits: usize, stages: usize) -> Variant {
    Variant { family: Family::Quant { warp_channels, splits }, rows, channels, stages }
}

const fn hopper(rows: usize, channels: usize, splits: usize, stages: usize) -> Variant {
    Variant { family: Family::Hopper { splits }, rows, channels, stages }
}

const fn hopper_float(rows: usize, channels: usize, stages: usize) -> Variant {
    Variant { family: Family::HopperFloat, rows, channels, stages }
}

#[rustfmt::skip]
pub const VARIANTS: &[Variant] = &[
    float(16, 128, 2), float(16, 128, 3), float(16, 128, 4),
    float(16, 256, 2), float(16, 256, 3), float(16, 256, 4),
    float(32, 128, 2), float(32, 128, 3), float(32, 128, 4),
    float(64, 128, 2), float(64, 128, 3), float(64, 128, 4),
    float(128, 128, 2), float(128, 128, 3), float(128, 128, 4),
    // Decode: the warps split the depth, so that few rows still fill the GPU.
    quant(8, 16, 16, 8, 4),
    quant(8, 32, 32, 4, 4), quant(8, 32, 32, 8, 4),
    quant(8, 64, 32, 2, 4),
    quant(16, 32, 32, 8, 3),
    quant(16, 64, 32, 2, 4), quant(16, 64, 32, 4, 4),
    quant(16, 128, 64, 4, 3),
    quant(16, 256, 32, 1, 4),
    quant(32, 64, 32, 4, 3),
    quant(32, 128, 32, 2, 4),
    // Prefill.
    quant(64, 128, 32, 1, 4),
    quant(64, 256, 64, 1, 3),
    hopper(32, 256, 1, 12),
    hopper(64, 128, 1, 8), hopper(64, 128, 3, 12),
    hopper(64, 256, 1, 8),
    hopper(96, 256, 1, 8),
    hopper(128, 128, 1, 8), hopper(128, 128, 2, 8),
    hopper(128, 256, 1, 8),
    hopper(160, 256, 1, 8),
    hopper_float(32, 128, 5), hopper_float(96, 256, 5), hopper_float(160, 256, 4),
];

impl Element {
    pub const ALL: [Self; 2] = [Self::F16, Self::Bf16];

    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    fn cpp_type(self) -> &'static str {
        match self {
            Self::F16 => "__half",
            Self::Bf16 => "__nv_bfloat16",
        }
    }
}

impl Form {
    fn name(self) -> &'static str {
        match self {
            Self::Int4 => "int4",
            Self::Int8 => "int8",
            Self::Fp4 => "fp4",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
        }
    }

    fn cpp_argument(self) -> &'static str {
        match self {
            Self::Int4 => "Code::kInt4",
            Self::Int8 => "Code::kInt8",
            Self::Fp4 => "Code::kFp4",
            Self::Silu => "Smooth::kSilu",
            Self::Gelu => "Smooth::kGelu",
        }
    }
}

impl Variant {
    /// The `variant` option takes this too, to leave the choice within the family to the planner.
    pub fn family_name(&self) -> &'static str {
        match self.family {
            Family::Float => "float",
            Family::Quant { .. } => "quant",
            Family::Hopper { .. } | Family::HopperFloat => "hopper",
        }
    }

    /// Such a variant is compiled for that architecture alone, and only if it is among those built.
    pub fn needs_sm90a(&self) -> bool {
        matches!(self.family, Family::Hopper { .. } | Family::HopperFloat)
    }

    /// The family and tile, which the variants of one translation unit share.
    fn tile_name(&self) -> String {
        format!("{}_{}x{}", self.family_name(), self.rows, self.channels)
    }

    /// The name that the `variant` option takes.
    pub fn name(&self) -> String {
        match self.family {
            Family::Float | Family::HopperFloat => format!("{}_s{}", self.tile_name(), self.stages),
            Family::Quant { splits, .. } | Family::Hopper { splits } => format!("{}_k{splits}", self.tile_name()),
        }
    }

    pub fn forms(&self) -> &'static [Form] {
        match self.family {
            Family::Float | Family::HopperFloat => &[Form::Silu, Form::Gelu],
            Family::Quant { .. } | Family::Hopper { .. } => &[Form::Int4, Form::Int8, Form::Fp4],
        }
    }

    /// The name that `nibble_find_kernel` takes.
    pub fn kernel_name(&self, element: Element, form: Form) -> String {
        format!("{}_{}_{}", self.name(), element.name(), form.name())
    }

    /// What a block that holds `rows` asks for, unless the kernel sizes its shared memory to the device.
    pub fn shared_bytes(&self, form: Form, rows: usize) -> Option<usize> {
        let Self { channels, stages, .. } = *self;
        let code_bytes = if form == Form::Int8 { 64 } else { 32 };
        let (pipeline, splits, routing) = match self.family {
            Family::Float => ((rows + channels) * 128, 1, 0),
            Family::Quant { splits, .. } => (splits * (rows * 128 + channels * (code_bytes + 12)), splits, 256),
            Family::Hopper { .. } | Family::HopperFloat => return None,
        };
        Some((stages * pipeline).max(splits * rows * (channels + 4) * 4) + routing)
    }

    /// How many of a quant kernel's blocks have registers on one multiprocessor.
    pub fn resident_blocks(&self) -> Option<usize> {
        let Family::Quant { warp_channels, splits } = self.family else { return None };
        let threads = match warp_channels * self.rows / 32 {
            ..=8 => 768,
            9..=32 => 512,
            _ => 256,
        };
        Some(threads / (32 * self.channels / warp_channels * splits))
    }

    fn launcher(&self, element: Element, form: Form) -> String {
        let Self { rows, channels, stages, .. } = self;
        let (kernel, schedule) = match self.family {
            Family::Float => ("FloatGemm", format!("{stages}")),
            Family::Quant { warp_channels, splits } => ("QuantGemm", format!("{warp_channels}, {splits}, {stages}")),
            Family::Hopper { splits } => ("HopperGemm", format!("{splits}, {stages}")),
            Family::HopperFloat => ("HopperGemm", format!("1, {stages}")),
        };
        let cpp_type = element.cpp_type();
        // Hopper's epilogue has both smooth functions, so those two forms are one kernel.
        let argument = if self.family == Family::HopperFloat { "Code::kFloat" } else { form.cpp_argument() };
        // The planner relies on its figure to keep a kernel from a GPU that it does not fit.
        let check = self
            .shared_bytes(form, *rows)
            .map(|bytes| format!("  static_assert(Gemm::max_shared_bytes() <= {bytes});\n"));
        let resident = self
            .resident_blocks()
            .map(|blocks| format!("  static_assert(Gemm::kBlocksPerMultiprocessor == {blocks});\n"));
        format!(
            "{} {{\n  using Gemm = {kernel}<{cpp_type}, {argument}, {rows}, {channels}, {schedule}>;\n\
             {}  return Gemm::launch(gemm, target);\n}}\n",
            signature(&self.kernel_name(element, form)),
            check.unwrap_or_default() + &resident.unwrap_or_default(),
        )
    }
}

/// How kernels are grouped into translation units.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// One per element type and tile.
    Tile,
    /// One per element type and family, to measure what the finer split gains.
    Type,
}

/// A generated source file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unit {
    pub file_name: String,
    pub text: String,
    pub needs_sm90a: bool,
}

const BANNER: &str = "// Generated from kernels/cuda/variants.rs.\n";

fn signature(kernel_name: &str) -> String {
    format!("cudaError_t {kernel_name}(const NibbleGemm& gemm, const Target& target)")
}

fn kernels(variants: &[Variant]) -> impl Iterator<Item = (&Variant, Element, Form)> {
    variants
        .iter()
        .flat_map(|v| Element::ALL.into_iter().flat_map(move |e| v.forms().iter().map(move |&form| (v, e, form))))
}

fn unit(stem: &str, header: &str, body: &str, needs_sm90a: bool) -> Unit {
    let text = format!("{BANNER}#include \"{header}\"\n\nnamespace nibble {{\n{body}}}  // namespace nibble\n");
    Unit { file_name: format!("{stem}.cu"), text, needs_sm90a }
}

/// Every generated source: the launchers, then the table through which the library finds them by name.
pub fn units(variants: &[Variant], split: Split) -> Vec<Unit> {
    let mut bodies = std::collections::BTreeMap::<String, (&Variant, String)>::new();
    let (mut declarations, mut entries) = (String::new(), String::new());
    for (variant, element, form) in kernels(variants) {
        let group = if split == Split::Tile { variant.tile_name() } else { variant.family_name().to_owned() };
        let (_, body) = bodies.entry(format!("{group}_{}", element.name())).or_insert((variant, String::new()));
        *body += &variant.launcher(element, form);
        let name = variant.kernel_name(element, form);
        declarations += &format!("{};\n", signature(&name));
        entries += &format!("    {{\"{name}\", {name}}},\n");
    }
    let table = format!(
        "{declarations}\nconst Kernel kKernels[] = {{\n{entries}}};\nconst int kKernelCount = {};\n",
        kernels(variants).count()
    );
    let launchers = bodies
        .iter()
        .map(|(stem, (v, body))| unit(stem, &format!("{}_gemm.cuh", v.family_name()), body, v.needs_sm90a()));
    launchers.chain([unit("registry", "registry.cuh", &table, false)]).collect()
}
