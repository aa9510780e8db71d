//! The one list of CUDA GEMM variants. The build script turns it into translation units, and the planner chooses
//! from it. A variant is a tile and a schedule; it is compiled once per element type and form.

/// A kernel's 16-bit element type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    F16,
    Bf16,
}

/// What else a kernel is compiled for: the weight width if quantized, else the smooth function of its epilogue.
/// `Silu` also serves the activations that need neither function.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Int4,
    Int8,
    Silu,
    Gelu,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// 16-bit weights: `float_gemm.cuh`.
    Float,
    /// Quantized weights on `mma.sync`: `quant_gemm.cuh`. `splits` groups of warps share the depth.
    Quant { warp_channels: usize, splits: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Variant {
    pub family: Family,
    pub rows: usize,
    pub channels: usize,
    /// Pipeline stages, each 64 deep.
    pub stages: usize,
}

const fn float(rows: usize, channels: usize, stages: usize) -> Variant {
    Variant { family: Family::Float, rows, channels, stages }
}

const fn quant(rows: usize, channels: usize, warp_channels: usize, splits: usize, stages: usize) -> Variant {
    Variant { family: Family::Quant { warp_channels, splits }, rows, channels, stages }
}

#[rustfmt::skip]
pub const VARIANTS: &[Variant] = &[
    float(16, 128, 2), float(16, 128, 3), float(16, 128, 4),
    float(16, 256, 2), float(16, 256, 3), float(16, 256, 4),
    float(32, 128, 2), float(32, 128, 3), float(32, 128, 4),
    float(64, 128, 2), float(64, 128, 3), float(64, 128, 4),
    float(128, 128, 2), float(128, 128, 3), float(128, 128, 4),
    // Decode: narrow tiles whose warps split the depth, so that few rows still fill the GPU.
    quant(8, 16, 16, 8, 4),
    quant(8, 32, 32, 4, 4),
    quant(8, 128, 32, 1, 4),
    quant(16, 32, 32, 8, 3),
    quant(16, 128, 32, 2, 4),
    quant(32, 64, 32, 4, 3),
    quant(32, 128, 32, 1, 4),
    // Prefill.
    quant(64, 128, 32, 1, 4),
    quant(64, 256, 64, 1, 3),
    quant(128, 128, 32, 1, 3),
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
            Self::Silu => "silu",
            Self::Gelu => "gelu",
        }
    }

    fn cpp_argument(self) -> &'static str {
        match self {
            Self::Int4 => "4",
            Self::Int8 => "8",
            Self::Silu => "Smooth::kSilu",
            Self::Gelu => "Smooth::kGelu",
        }
    }
}

impl Variant {
    fn family_name(&self) -> &'static str {
        match self.family {
            Family::Float => "float",
            Family::Quant { .. } => "quant",
        }
    }

    /// The family and tile, which the variants of one translation unit share.
    fn tile_name(&self) -> String {
        format!("{}_{}x{}", self.family_name(), self.rows, self.channels)
    }

    /// The name that the `variant` option takes.
    pub fn name(&self) -> String {
        match self.family {
            Family::Float => format!("{}_s{}", self.tile_name(), self.stages),
            Family::Quant { splits, .. } => format!("{}_k{splits}", self.tile_name()),
        }
    }

    pub fn forms(&self) -> [Form; 2] {
        match self.family {
            Family::Float => [Form::Silu, Form::Gelu],
            Family::Quant { .. } => [Form::Int4, Form::Int8],
        }
    }

    /// The name that `nibble_find_kernel` takes.
    pub fn kernel_name(&self, element: Element, form: Form) -> String {
        format!("{}_{}_{}", self.name(), element.name(), form.name())
    }

    fn launcher(&self, element: Element, form: Form) -> String {
        let Self { rows, channels, stages, .. } = self;
        let (kernel, schedule) = match self.family {
            Family::Float => ("FloatGemm", format!("{stages}")),
            Family::Quant { warp_channels, splits } => ("QuantGemm", format!("{warp_channels}, {splits}, {stages}")),
        };
        format!(
            "{} {{\n  return {kernel}<{}, {}, {rows}, {channels}, {schedule}>::launch(gemm, target);\n}}\n",
            signature(&self.kernel_name(element, form)),
            element.cpp_type(),
            form.cpp_argument(),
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
}

const BANNER: &str = "// Generated from kernels/cuda/variants.rs.\n";

fn signature(kernel_name: &str) -> String {
    format!("cudaError_t {kernel_name}(const NibbleGemm& gemm, const Target& target)")
}

fn kernels(variants: &[Variant]) -> impl Iterator<Item = (&Variant, Element, Form)> {
    variants.iter().flat_map(|v| Element::ALL.into_iter().flat_map(move |e| v.forms().map(|form| (v, e, form))))
}

fn unit(stem: &str, header: &str, body: &str) -> Unit {
    let text = format!("{BANNER}#include \"{header}\"\n\nnamespace nibble {{\n{body}}}  // namespace nibble\n");
    Unit { file_name: format!("{stem}.cu"), text }
}

/// Every generated source: the launchers, then the table through which the library finds them by name.
pub fn units(variants: &[Variant], split: Split) -> Vec<Unit> {
    let mut bodies = std::collections::BTreeMap::<(&str, String), String>::new();
    let (mut declarations, mut entries) = (String::new(), String::new());
    for (variant, element, form) in kernels(variants) {
        let group = if split == Split::Tile { variant.tile_name() } else { variant.family_name().to_owned() };
        let body = bodies.entry((variant.family_name(), format!("{group}_{}", element.name()))).or_default();
        *body += &variant.launcher(element, form);
        let name = variant.kernel_name(element, form);
        declarations += &format!("{};\n", signature(&name));
        entries += &format!("    {{\"{name}\", {name}}},\n");
    }
    let table = format!(
        "{declarations}\nconst Kernel kKernels[] = {{\n{entries}}};\nconst int kKernelCount = {};\n",
        kernels(variants).count()
    );
    let launchers = bodies.iter().map(|((family, stem), body)| unit(stem, &format!("{family}_gemm.cuh"), body));
    launchers.chain([unit("registry", "registry.cuh", &table)]).collect()
}
