//! `MatMulNBits`.

use super::checked::{Checked, count_rows};
use super::node::Named;
use super::shape::{at_most, product};
use super::{Element, Node, Options};
use crate::error::{Error, Result};
use crate::problem::{self, MAX_WIDTH};
use crate::quant::{Bits, IntValues, Matrix, Order, Projection, Values, Zeros};

pub(super) struct Settings {
    n: usize,
    k: usize,
    bits: usize,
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
            bits: attributes.int_among("bits", 4, &[2, 4, 8])? as usize,
            block: attributes.block_size()?,
            order: [Order::Raw, Order::Sm80, Order::Sm90][order as usize],
            int8_activations: attributes.allow_int8(options.accuracy_level)?,
        })
    }

    fn blocks(&self) -> usize {
        self.k.div_ceil(self.block)
    }

    fn block_bytes(&self) -> usize {
        self.block / 8 * self.bits
    }

    /// Scales and zero points have a row per channel, and may be flat.
    fn expect_rows(&self, input: Named, columns: usize) -> Result<()> {
        let flat = product(&format!("input {}", input.name), &[self.n, columns])?;
        input.expect_shape(&[&[self.n, columns], &[flat]]).map(drop)
    }
}

pub(super) fn check<'a>(node: &'a Node, options: &Options) -> Result<Checked<'a>> {
    let codes = node.required("B")?;
    if codes.dims().is_some_and(|dims| dims.contains(&0)) {
        return Err(Error::Unsupported("an empty input B is not supported".into()));
    }
    let settings = Settings::parse(node, options)?;
    let Settings { n, k, block, order, int8_activations, .. } = settings;
    check_shapes(node, &settings)?;
    let bits = check_support(node, &settings)?;
    if order != Order::Raw {
        expect_granule(codes, order, bits, n, k)?;
        if !k.is_multiple_of(block) {
            return Err(codes.mismatch(format_args!("K to be a multiple of block_size {block} when prepacked"), k));
        }
    }
    let values = Values::Int(IntValues {
        bits,
        order,
        block: Some(block),
        row_bytes: settings.blocks() * settings.block_bytes(),
        codes: codes.bytes(),
        scales: node.required("scales")?.floats()?,
        zeros: node.optional("zero_points").map(|zeros| Zeros::PerBlock(zeros.bytes())),
    });
    let bias = node.optional("bias").map(Named::floats).transpose()?;
    let problem = problem::Dense { float: node.required("A")?.floats()?.kind, n, k, int8_activations };
    Ok(Checked::Dense(problem, Projection::Whole(Matrix { experts: 1, channels: n, depth: k, values, bias })))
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
            Element::U8 => (blocks * settings.bits).div_ceil(8),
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

fn check_groups(groups: Named, settings: &Settings) -> Result<()> {
    let blocks = settings.blocks();
    groups.expect_element(Element::I32)?;
    groups.expect_shape(&[&[settings.k], &[product("input g_idx", &[blocks, settings.block])?]])?;
    let values = groups.bytes().as_chunks().0.iter().map(|bytes| i32::from_le_bytes(*bytes));
    match values.enumerate().find(|&(_, group)| !usize::try_from(group).is_ok_and(|group| group < blocks)) {
        Some((at, group)) => {
            Err(groups.mismatch(format_args!("groups from 0 to {}", blocks - 1), format_args!("{group} at index {at}")))
        }
        None => Ok(()),
    }
}

fn check_support(node: &Node, settings: &Settings) -> Result<Bits> {
    if node.optional("g_idx").is_some() {
        return Err(Error::Unsupported("input g_idx is not supported".into()));
    }
    if node.optional("zero_points").is_some_and(|zeros| zeros.input.element != Element::U8) {
        return Err(Error::Unsupported("floating-point zero_points are not supported".into()));
    }
    at_most("N", settings.n, MAX_WIDTH)?;
    at_most("K", settings.k, MAX_WIDTH)?;
    at_most("block_size", settings.block, MAX_WIDTH)?;
    supported_bits(settings.bits)
}

pub(super) fn supported_bits(bits: usize) -> Result<Bits> {
    match bits {
        4 => Ok(Bits::Four),
        8 => Ok(Bits::Eight),
        _ => Err(Error::Unsupported(format!("{bits}-bit weights are not supported, only 4 and 8 bits"))),
    }
}

/// A CUDA order exists only for matrices made of whole tiles.
pub(super) fn expect_granule(codes: Named, order: Order, bits: Bits, channels: usize, depth: usize) -> Result<()> {
    let (rows, columns) = order.granule(bits);
    if !channels.is_multiple_of(rows) || !depth.is_multiple_of(columns) {
        return Err(codes.mismatch(
            format_args!("N and K to be multiples of {rows} and {columns} in CUDA's prepacked order"),
            format_args!("N = {channels} and K = {depth}"),
        ));
    }
    Ok(())
}
