//! The weights of a `QMoE` or `MoE` node: which sizes and byte order their shapes mean, and views of them.

use std::collections::BTreeSet;

use super::checked::count_rows;
use super::dense::expect_granule;
use super::expert_format::{Quantization, Shaped};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::ops::node::Named;
use crate::ops::shape::product;
use crate::ops::{Element, Node, Shape};
use crate::problem::MAX_WIDTH;
use crate::quant::native::{NativeValues, NativeZeros, Packing, ScaleType};
use crate::quant::{Matrix, Projection, Values, Zeros};

/// Where the gate and up channels are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Gating {
    None,
    Interleaved,
    Halves,
    /// The gate is FC1 and up is FC3.
    Separate,
}

/// One way to read the shapes of a node's weights.
#[derive(Debug, Clone, Copy)]
pub(super) struct Layout {
    pub experts: usize,
    pub hidden: usize,
    pub inter: usize,
    pub gating: Gating,
    quantization: Option<Quantization>,
    /// Codes are declared as `[E, K, N/pack]`, as CUDA exports do, not as `[E, N, K/pack]`.
    transposed: bool,
    /// The other declaration fits as well.
    square: bool,
}

/// The inputs of FC1, FC2 or FC3.
struct Inputs<'a> {
    weights: Named<'a>,
    scales: Option<Named<'a>>,
    zeros: Option<Named<'a>>,
    global_scales: Option<Named<'a>>,
    bias: Option<Named<'a>>,
}

impl<'a> Inputs<'a> {
    fn of(node: &'a Node, fc: usize, quantized: bool) -> Result<Self> {
        Ok(Self {
            weights: node.required(&format!("fc{fc}_experts_weights"))?,
            scales: quantized.then(|| node.required(&format!("fc{fc}_scales"))).transpose()?,
            zeros: node.optional(&format!("fc{fc}_zero_points")),
            // FC3 is the other half of FC1, and the schema gives it no global scale of its own.
            global_scales: node.optional(if fc == 2 { "fc2_global_scale" } else { "fc1_global_scale" }),
            bias: node.optional(&format!("fc{fc}_experts_bias")),
        })
    }
}

fn weight_dims(weights: Named) -> Result<Option<[usize; 3]>> {
    let Some(dims) = weights.dims() else { return Ok(None) };
    // No size that is derived from these, in codes or in bits, can then overflow.
    product(format_args!("input {}", weights.name), &[&dims[..], &[128]].concat())?;
    match <[usize; 3]>::try_from(&dims[..]) {
        Ok(dims) if !dims.contains(&0) => Ok(Some(dims)),
        _ => Err(weights.mismatch("three dimensions, none of them 0", Shape::of(&dims))),
    }
}

/// The number of experts, if FC1's shape is known.
pub(super) fn count(node: &Node) -> Result<Option<usize>> {
    Ok(weight_dims(node.required("fc1_experts_weights")?)?.map(|[experts, ..]| experts))
}

/// The reading that all the shapes agree with; `None` while some are not known.
pub(super) fn find_layout(
    node: &Node,
    gatings: &[Gating],
    quantization: Option<Quantization>,
) -> Result<Option<Layout>> {
    check_types(node, quantization)?;
    if node.weights().any(|(_, input)| input.shape.as_ref().and_then(Shape::known).is_none()) {
        return Ok(None);
    }
    let stated = read_shapes(node, gatings, quantization);
    let (Err(_), Some(format @ Quantization { block: None, .. })) = (&stated, quantization) else {
        return stated.map(Some);
    };
    // Some exports have block scales and no `block_size`.
    let fit = |block| Some((block, read_shapes(node, gatings, Some(format.with_block(block))).ok()?));
    match Vec::from_iter(possible_blocks(node, format).into_iter().filter_map(fit))[..] {
        [(block, layout)] if block >= 16 && block.is_power_of_two() => Ok(Some(layout)),
        [] => stated.map(Some),
        ref fits => Err(Error::Invalid(format!(
            "attribute block_size is missing, and the scales fit blocks of {:?}: expected one power of two from 16 up",
            Vec::from_iter(fits.iter().map(|(block, _)| block))
        ))),
    }
}

/// Any power of two, whose last block may be partial, and any size that divides a row as the scales do.
fn possible_blocks(node: &Node, format: Quantization) -> BTreeSet<usize> {
    let mut blocks = BTreeSet::from_iter((4..=MAX_WIDTH.ilog2()).map(|power| 1 << power));
    for fc in [1, 2] {
        let dims = |part| node.optional(&format!("fc{fc}_{part}")).and_then(Named::dims).unwrap_or_default();
        if let (&[_, rows, bytes], &[_, _, groups @ (2..)]) = (&dims("experts_weights")[..], &dims("scales")[..]) {
            let depths = [rows, bytes.saturating_mul(8) / format.bits];
            blocks.extend(
                depths.into_iter().filter(|&depth| depth > 0 && depth % groups == 0).map(|depth| depth / groups),
            );
        }
    }
    blocks
}

fn read_shapes(node: &Node, gatings: &[Gating], quantization: Option<Quantization>) -> Result<Layout> {
    let readings = |fc| -> Result<Vec<Layout>> {
        let dims = weight_dims(node.required(&format!("fc{fc}_experts_weights"))?)?.expect("every shape is known");
        let transposes: &[bool] = if quantization.is_some() { &[false, true] } else { &[false] };
        let choices = transposes.iter().flat_map(|&transposed| gatings.iter().map(move |&gating| (gating, transposed)));
        Ok(choices.map(|(gating, transposed)| Layout::new(fc, dims, gating, quantization, transposed)).collect())
    };
    let (from_fc1, from_fc2) = (readings(1)?, readings(2)?);
    let fits: Vec<_> = from_fc1.iter().copied().filter(|layout| layout.mismatches(node).is_empty()).collect();
    match fits[..] {
        [] => {
            // The input to blame is the one that disagrees with most of the others, and that may be FC1 itself.
            // In a tie, sizes that need padding are the less likely ones.
            let readings = from_fc1.iter().chain(&from_fc2).map(|layout| (layout.mismatches(node), layout.is_padded()));
            let wrong = readings.filter(|(mismatches, _)| !mismatches.is_empty());
            let likeliest = wrong.min_by_key(|(mismatches, is_padded)| (mismatches.len(), *is_padded));
            Err(likeliest.expect("there is a reading").0.swap_remove(0))
        }
        [only] => Ok(only),
        [raw, ..] => Ok(Layout { square: true, ..raw }),
    }
}

fn check_types(node: &Node, quantization: Option<Quantization>) -> Result<()> {
    let (quantized, fp4_scales) = (quantization.is_some(), quantization.and_then(|format| format.kind.fp4_scales()));
    let has_fc3 = node.optional("fc3_experts_weights").is_some();
    let mut fc3_inputs = node.op.inputs().iter().filter(|name| name.starts_with("fc3_"));
    if let (false, Some(stray)) = (has_fc3, fc3_inputs.find_map(|name| node.optional(name))) {
        return Err(stray.mismatch("none without fc3_experts_weights", "one"));
    }
    let weight_type = if quantized { Element::U8 } else { node.required("input")?.input.element };
    for fc in 1..=2 + usize::from(has_fc3) {
        let Inputs { weights, scales, zeros, bias, .. } = Inputs::of(node, fc, quantized)?;
        weights.expect_element(weight_type)?;
        zeros.map(|zeros| zeros.expect_element(Element::U8)).transpose()?;
        bias.map(Named::floats).transpose()?;
        if let Some(scales) = scales {
            let float = || node.required("fc1_scales")?.floats().map(|scales| Element::Float(scales.kind));
            scales.expect_element(fp4_scales.map_or_else(float, Ok)?)?;
        }
        if let (Some(_), Some(zeros)) = (fp4_scales, zeros) {
            return Err(zeros.mismatch("none with FP4 weights", "one"));
        }
    }
    if fp4_scales.is_some() {
        for name in ["fc1_global_scale", "fc2_global_scale"] {
            node.required(name)?.expect_element(Element::Float(Float::F32))?;
        }
    }
    Ok(())
}

impl Layout {
    /// The sizes that follow from the shape of FC1 or of FC2.
    fn new(fc: usize, dims: [usize; 3], gating: Gating, quantization: Option<Quantization>, transposed: bool) -> Self {
        let [experts, rows, columns] = dims;
        let columns = quantization.map_or(columns, |quantization| columns * 8 / quantization.bits);
        let (channels, depth) = if transposed { (columns, rows) } else { (rows, columns) };
        let (hidden, inter) = match fc {
            1 => (depth, channels.div_ceil(gating.fc1_channels_per_output())),
            _ => (channels, depth),
        };
        Self { experts, hidden, inter, gating, quantization, transposed, square: false }
    }

    /// The channels and the depth of FC1, FC2 or FC3.
    fn sizes(&self, fc: usize) -> (usize, usize) {
        match fc {
            1 => (self.inter * self.gating.fc1_channels_per_output(), self.hidden),
            2 => (self.hidden, self.inter),
            _ => (self.inter, self.hidden),
        }
    }

    /// The length of a last dimension that holds `count` weights or zero points.
    fn packed(&self, count: usize) -> usize {
        self.quantization.map_or(count, |quantization| (count * quantization.bits).div_ceil(8))
    }

    /// Whether the hidden or the intermediate size ends within a byte of codes.
    fn is_padded(&self) -> bool {
        self.quantization.is_some_and(|format| [self.hidden, self.inter].iter().any(|size| size * format.bits % 8 != 0))
    }

    fn inputs<'a>(&self, node: &'a Node, fc: usize) -> Result<Inputs<'a>> {
        Inputs::of(node, fc, self.quantization.is_some())
    }

    fn mismatches(&self, node: &Node) -> Vec<Error> {
        self.verdicts(node).unwrap_or_else(|error| vec![Err(error)]).into_iter().filter_map(Result::err).collect()
    }

    /// Whether each input has the shape that this reading gives it.
    fn verdicts(&self, node: &Node) -> Result<Vec<Result<()>>> {
        let experts = self.experts;
        let mut verdicts = Vec::new();
        for fc in 1..=if self.gating == Gating::Separate { 3 } else { 2 } {
            let Inputs { weights, scales, zeros, global_scales, bias } = self.inputs(node, fc)?;
            let (channels, depth) = self.sizes(fc);
            let (rows, columns) = if self.transposed { (depth, channels) } else { (channels, depth) };
            verdicts.push(weights.expect_shape(&[&[experts, rows, self.packed(columns)]]).map(drop));
            verdicts.extend(scales.map(|scales| self.check_scales(scales, channels, depth)));
            verdicts.extend(zeros.map(|zeros| self.zeros(zeros, channels, depth).map(drop)));
            verdicts.extend(global_scales.map(|scales| scales.expect_shape(&[&[experts]]).map(drop)));
            verdicts.extend(bias.map(|bias| bias.expect_shape(&[&[experts, channels]]).map(drop)));
        }
        verdicts.push(count_rows(node.required("input")?, self.hidden).map(drop));
        Ok(verdicts)
    }

    fn groups(&self, depth: usize) -> usize {
        self.quantization.and_then(|quantization| quantization.block).map_or(1, |block| depth.div_ceil(block))
    }

    fn check_scales(&self, scales: Named, channels: usize, depth: usize) -> Result<()> {
        match self.groups(depth) {
            1 => scales.expect_shape(&[&[self.experts, channels], &[self.experts, channels, 1]]).map(drop),
            groups => scales.expect_shape(&[&[self.experts, channels, groups]]).map(drop),
        }
    }

    fn zeros<'a>(&self, zeros: Named<'a>, channels: usize, depth: usize) -> Result<Zeros<'a>> {
        let groups = self.groups(depth);
        let choices: [&[usize]; 2] =
            [&[self.experts, channels, self.packed(groups)], &[self.experts, self.packed(channels)]];
        match zeros.expect_shape(if groups == 1 { &choices } else { &choices[..1] })? {
            0 => Ok(Zeros::PerBlock(zeros.bytes())),
            _ => Ok(Zeros::PerChannel(zeros.bytes())),
        }
    }

    fn matrix<'a>(&self, node: &'a Node, fc: usize) -> Result<Matrix<'a>> {
        let Inputs { weights, scales, zeros, global_scales, bias } = self.inputs(node, fc)?;
        let (channels, depth) = self.sizes(fc);
        let values = match self.quantization.zip(scales) {
            None => Values::Float(weights.floats()?),
            Some((quantization, scales)) => {
                let zeros = zeros.map(|zeros| self.zeros(zeros, channels, depth)).transpose()?;
                Values::quantized(NativeValues {
                    code: quantization.code()?,
                    packing: self.packing(node, quantization, weights, channels, depth)?,
                    block: quantization.block,
                    codes: weights.bytes(),
                    scale_type: match scales.input.element {
                        Element::E8m0 => ScaleType::E8m0,
                        Element::E4m3 => ScaleType::E4m3,
                        _ => ScaleType::Float(scales.floats()?.kind),
                    },
                    scales: scales.bytes(),
                    global_scales: global_scales.map(Named::floats).transpose()?,
                    zeros: zeros.map_or(NativeZeros::None, NativeZeros::Packed),
                    groups: None,
                })
            }
        };
        Ok(Matrix { experts: self.experts, channels, depth, values, bias: bias.map(Named::floats).transpose()? })
    }

    fn packing(&self, node: &Node, format: Quantization, weights: Named, n: usize, k: usize) -> Result<Packing> {
        let shaped = match (self.square, self.transposed) {
            (true, _) => Shaped::Either,
            (_, true) => Shaped::Transposed,
            (_, false) => Shaped::Raw,
        };
        let stored = weights.dims().map_or(0, |dims| dims[1] * dims[2]);
        let Some(order) = format.order(node, shaped)? else {
            if !n.is_multiple_of(2) || stored != n / 2 * k {
                return Err(weights.mismatch("channels that pair up in whole bytes", format_args!("N = {n}, K = {k}")));
            }
            return Ok(Packing::AlongChannels);
        };
        expect_granule(weights, order, format.code()?, n, k)?;
        let row_bytes = self.packed(k);
        if stored != n * row_bytes {
            return Err(weights.mismatch("channels that fill whole bytes", format_args!("K = {k}")));
        }
        Ok(Packing::AlongDepth { order, row_bytes })
    }

    /// FC1, with FC3 if there is one, and FC2.
    pub fn projections<'a>(&self, node: &'a Node) -> Result<(Projection<'a>, Projection<'a>)> {
        let fc1 = self.matrix(node, 1)?;
        let fc1 = match self.gating {
            Gating::None | Gating::Interleaved => Projection::Whole(fc1),
            Gating::Halves => Projection::Halves(fc1),
            Gating::Separate => Projection::Pair(fc1, self.matrix(node, 3)?),
        };
        Ok((fc1, Projection::Whole(self.matrix(node, 2)?)))
    }
}

impl Gating {
    const fn fc1_channels_per_output(self) -> usize {
        match self {
            Self::None | Self::Separate => 1,
            Self::Interleaved | Self::Halves => 2,
        }
    }
}
