//! `MatMulNBits`.

use super::checked::count_rows;
use crate::backend::LayerSpec;
use crate::error::{Error, Result};
use crate::ops::node::Named;
use crate::ops::shape::{at_most, product};
use crate::ops::{Element, Node, Options};
use crate::problem::{self, MAX_WIDTH};
use crate::quant::native::{Code, Groups, NativeValues, NativeZeros, Packing, ScaleType};
use crate::quant::{Matrix, Order, Projection, Values, Zeros};

pub(super) struct Settings {
    n: usize,
    k: usize,
    code: Code,
    block: usize,
    order: Order,
    int8_activations: bool,
}

impl Settings {
    pub fn parse(node: &Node, options: &Options) -> Result<Self> {
        let attributes = &node.attributes;
        let order = attributes.int_among("weight_prepacked", 0, &[0, 1, 2])?;
        Ok(Self {
            n: attributes.size("N", None)?,
            k: attributes.size("K", None)?,
            code: integer_code(attributes.int_among("bits", 4, &[2, 4, 8])? as usize)?,
            block: attributes.block_size()?,
            order: [Order::Raw, Order::Sm80, Order::Sm90][order as usize],
            int8_activations: attributes.allow_int8(options.accuracy_level)?,
        })
    }

    fn blocks(&self) -> usize {
        self.k.div_ceil(self.block)
    }

    fn block_bytes(&self) -> usize {
        self.block / 8 * self.code.bits()
    }

    /// Scales and zero points have a row per channel, and may be flat.
    fn expect_rows(&self, input: Named, columns: usize) -> Result<()> {
        let flat = product(format_args!("input {}", input.name), &[self.n, columns])?;
        input.expect_shape(&[&[self.n, columns], &[flat]]).map(drop)
    }
}

pub(super) fn check<'a>(node: &'a Node, options: &Options) -> Result<LayerSpec<'a>> {
    let codes = node.required("B")?;
    if codes.dims().is_some_and(|dims| dims.contains(&0)) {
        return Err(Error::Unsupported("an empty input B is not supported".into()));
    }
    let settings = Settings::parse(node, options)?;
    let Settings { n, k, code, block, order, int8_activations } = settings;
    check_shapes(node, &settings)?;
    at_most("N", n, MAX_WIDTH)?;
    at_most("K", k, MAX_WIDTH)?;
    at_most("block_size", block, MAX_WIDTH)?;
    if order != Order::Raw {
        expect_granule(codes, order, code, n, k)?;
        if !k.is_multiple_of(block) {
            return Err(codes.mismatch(format_args!("K to be a multiple of block_size {block} when prepacked"), k));
        }
    }
    let zeros = match node.optional("zero_points") {
        None => NativeZeros::None,
        Some(zeros) if zeros.input.element == Element::U8 => NativeZeros::Packed(Zeros::PerBlock(zeros.bytes())),
        Some(zeros) => NativeZeros::Float(zeros.floats()?),
    };
    let scales = node.required("scales")?.floats()?;
    let values = Values::quantized(NativeValues {
        code,
        packing: Packing::AlongDepth { order, row_bytes: settings.blocks() * settings.block_bytes() },
        block: Some(block),
        codes: codes.bytes(),
        scale_type: ScaleType::Float(scales.kind),
        scales: scales.bytes,
        global_scales: None,
        zeros,
        groups: node.optional("g_idx").map(|groups| Groups(group_entries(groups, k))),
    });
    let bias = node.optional("bias").map(Named::floats).transpose()?;
    let problem = problem::Dense { float: node.required("A")?.floats()?.kind, n, k, int8_activations };
    Ok(LayerSpec::Dense(problem, Projection::Whole(Matrix { experts: 1, channels: n, depth: k, values, bias })))
}

fn check_shapes(node: &Node, settings: &Settings) -> Result<()> {
    let (n, blocks) = (settings.n, settings.blocks());
    let codes = node.required("B")?;
    let dims = [n, blocks, settings.block_bytes()];
    product("input B", &dims)?;
    codes.expect_element(Element::U8)?;
    codes.expect_shape(&[&dims])?;
    settings.expect_rows(node.required("scales")?, blocks)?;
    if let Some(zeros) = node.optional("zero_points") {
        let columns = match zeros.input.element {
            Element::U8 => (blocks * settings.code.bits()).div_ceil(8),
            Element::Float(_) => blocks,
            other => return Err(zeros.mismatch("uint8 or a floating-point type", other)),
        };
        settings.expect_rows(zeros, columns)?;
    }
    if let Some(groups) = node.optional("g_idx") {
        check_groups(groups, settings)?;
    }
    if let Some(bias) = node.optional("bias") {
        bias.expect_shape(&[&[n]])?;
    }
    if let Some(rows) = count_rows(node.required("A")?, settings.k)? {
        product("the output for input A", &[rows, n, size_of::<f32>()])?;
    }
    Ok(())
}

/// Without those of the last block's padding.
fn group_entries(groups: Named<'_>, depth: usize) -> &[[u8; 4]] {
    let entries = groups.bytes().as_chunks().0;
    &entries[..depth.min(entries.len())]
}

fn check_groups(groups: Named, settings: &Settings) -> Result<()> {
    let blocks = settings.blocks();
    groups.expect_element(Element::I32)?;
    groups.expect_shape(&[&[settings.k], &[product("input g_idx", &[blocks, settings.block])?]])?;
    let values = group_entries(groups, settings.k).iter().map(|bytes| i32::from_le_bytes(*bytes));
    match values.enumerate().find(|&(_, group)| !usize::try_from(group).is_ok_and(|group| group < blocks)) {
        Some((at, group)) => {
            Err(groups.mismatch(format_args!("groups from 0 to {}", blocks - 1), format_args!("{group} at index {at}")))
        }
        None => Ok(()),
    }
}

pub(super) fn integer_code(bits: usize) -> Result<Code> {
    match bits {
        2 => Ok(Code::Int2),
        4 => Ok(Code::Int4),
        8 => Ok(Code::Int8),
        _ => Err(Error::Unsupported(format!("{bits}-bit weights are not supported, only 2, 4 and 8 bits"))),
    }
}

/// A CUDA order exists only for matrices made of whole tiles.
pub(super) fn expect_granule(codes: Named, order: Order, code: Code, channels: usize, depth: usize) -> Result<()> {
    if order == Order::Raw {
        return Ok(());
    }
    if !code.is_plain() {
        let reason = format!("input {}: {}-bit weights in CUDA's prepacked order", codes.name, code.bits());
        return Err(Error::Unsupported(format!("{reason} are not supported")));
    }
    let (rows, columns) = order.granule(code);
    if !channels.is_multiple_of(rows) || !depth.is_multiple_of(columns) {
        return Err(codes.mismatch(
            format_args!("N and K to be multiples of {rows} and {columns} in CUDA's prepacked order"),
            format_args!("N = {channels} and K = {depth}"),
        ));
    }
    Ok(())
}
