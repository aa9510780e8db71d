//! The one list of Intel GEMM variants. The build script turns it into translation units, and the planner chooses
//! from it. A variant is a tile with its layout of sub-groups; it is compiled once per form.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Family {
    /// 16-bit weights: `float_gemm.hpp`.
    Float,
    /// W4A16 and W8A16: `quant_gemm.hpp`.
    Quant,
    /// `w4a8_gemm.hpp`.
    W4a8,
}

/// The weights that a kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    F16,
    Bf16,
    Int4,
    Int8,
    /// A `group` of 128 also serves larger ones.
    W4a8 {
        group: usize,
        zeros: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Variant {
    pub family: Family,
    pub rows: usize,
    pub channels: usize,
    /// Along the rows, the channels and the depth.
    pub sub_groups: [usize; 3],
    /// The planner takes the first variant of a family within both limits: on the mean rows per expert, and on N.
    pub max_rows: usize,
    pub max_channels: usize,
}

const ANY: usize = usize::MAX;

const fn variant(family: Family, [rows, channels]: [usize; 2], sub_groups: [usize; 3], most: [usize; 2]) -> Variant {
    Variant { family, rows, channels, sub_groups, max_rows: most[0], max_channels: most[1] }
}

#[rustfmt::skip]
pub const VARIANTS: &[Variant] = &[
    variant(Family::Float, [8, 32],    [1, 1, 8], [8, ANY]),
    variant(Family::Float, [32, 128],  [1, 4, 1], [32, ANY]),
    variant(Family::Float, [64, 128],  [2, 4, 1], [64, ANY]),
    variant(Family::Float, [256, 64],  [8, 1, 1], [ANY, 64]),
    variant(Family::Float, [256, 128], [8, 2, 1], [ANY, 512]),
    variant(Family::Float, [256, 256], [8, 4, 1], [ANY, ANY]),
    variant(Family::Quant, [8, 32],    [1, 1, 8], [8, ANY]),
    variant(Family::Quant, [32, 32],   [1, 1, 4], [32, ANY]),
    variant(Family::Quant, [128, 256], [2, 8, 1], [ANY, ANY]),
    variant(Family::W4a8,  [16, 32],   [1, 1, 8], [64, ANY]),
    variant(Family::W4a8,  [256, 128], [8, 4, 1], [ANY, ANY]),
];

impl Family {
    /// The `variant` option takes this too, to leave the choice within the family to the planner.
    pub fn name(self) -> &'static str {
        match self {
            Self::Float => "float",
            Self::Quant => "quant",
            Self::W4a8 => "w4a8",
        }
    }

    pub fn forms(self) -> Vec<Form> {
        match self {
            Self::Float => vec![Form::F16, Form::Bf16],
            Self::Quant => vec![Form::Int4, Form::Int8],
            Self::W4a8 => [32, 64, 128].map(|group| [false, true].map(|zeros| Form::W4a8 { group, zeros })).concat(),
        }
    }
}

impl Form {
    fn name(self) -> String {
        match self {
            Self::W4a8 { group, zeros } => format!("g{group}{}", if zeros { "_zeros" } else { "" }),
            _ => format!("{self:?}").to_lowercase(),
        }
    }

    fn steps(self) -> String {
        match self {
            Self::F16 => "FloatSteps<Tile, cute::half_t>".into(),
            Self::Bf16 => "FloatSteps<Tile, cute::bfloat16_t>".into(),
            Self::Int4 => "QuantSteps<Tile, 4>".into(),
            Self::Int8 => "QuantSteps<Tile, 8>".into(),
            Self::W4a8 { group, zeros } => format!("W4a8Steps<Tile, {group}, {zeros}>"),
        }
    }
}

impl Variant {
    /// The name that the `variant` option takes.
    pub fn name(&self) -> String {
        let tile = format!("{}_{}x{}", self.family.name(), self.rows, self.channels);
        match self.sub_groups {
            [_, _, 1] => tile,
            [_, _, splits] => format!("{tile}_k{splits}"),
        }
    }

    /// The name that `nibble_find_kernel` takes, and that the kernel has in a profile.
    pub fn kernel_name(&self, form: Form) -> String {
        format!("{}_{}", self.name(), form.name())
    }

    fn launchers(&self) -> String {
        let Self { rows, channels, sub_groups: [down, across, deep], .. } = self;
        let mut text = format!("using Tile = Tiling<{rows}, {channels}, {down}, {across}, {deep}>;\n");
        for form in self.family.forms() {
            let (name, steps) = (self.kernel_name(form), form.steps());
            text += &format!("namespace kernel {{ struct {name} : Gemm<Tile, {steps}> {{}}; }}\n");
            text += &format!("{} {{ enqueue<kernel::{name}>(queue, gemm); }}\n", signature(&name));
        }
        text
    }
}

fn signature(kernel_name: &str) -> String {
    format!("void {kernel_name}(void* queue, const NibbleGemm& gemm)")
}

/// The name and text of every generated source: one per tile, then the table in which the library finds kernels.
///
/// A tile's element types share a unit, because reading SYCL's headers takes several times as long as a kernel.
pub fn units() -> Vec<(String, String)> {
    let unit = |stem: &str, header: &str, body: String| {
        let banner = "// Generated from kernels/xpu/variants.rs.";
        (format!("{stem}.cpp"), format!("{banner}\n#include \"{header}.hpp\"\n\nnamespace nibble {{\n{body}}}\n"))
    };
    let names = Vec::from_iter(VARIANTS.iter().flat_map(|v| v.family.forms().into_iter().map(|f| v.kernel_name(f))));
    let declarations = String::from_iter(names.iter().map(|name| signature(name) + ";\n"));
    let entries = String::from_iter(names.iter().map(|name| format!("    {{\"{name}\", {name}}},\n")));
    let count = names.len();
    let table =
        format!("{declarations}const GemmKernel kKernels[] = {{\n{entries}}};\nconst int kKernelCount = {count};\n");
    let launchers = VARIANTS.iter().map(|v| unit(&v.name(), &format!("{}_gemm", v.family.name()), v.launchers()));
    launchers.chain([unit("registry", "registry", table)]).collect()
}
