//! `MatMul` and `Gemm` by constant weights that come from a `DequantizeLinear`, as the `MatMulNBits` that they equal.

use super::codes::{Codes, Spread};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};
use crate::ops::attributes::mismatch;
use crate::ops::schema::{Checked, Schema};
use crate::ops::shape::axis_of;
use crate::ops::shapes::Reshape;
use crate::ops::{Attribute, Attributes, Element, Input, Integers, Node, Op, Setup, Shape, at_most};
use crate::problem::MAX_WIDTH;
use crate::quant::{Code, zeroed};

pub const DEQUANTIZE: Schema = Schema {
    attributes: &[&["axis", "block_size", "output_dtype"]],
    ..Schema::onnx(10..=28, &["x", "x_scale", "x_zero_point"], decline)
};
pub const GEMM: Schema =
    Schema { attributes: &[&["alpha", "beta", "transA", "transB"]], ..Schema::onnx(7..=29, &["A", "B", "C"], decline) };

const MIN_BLOCK: usize = 16;

fn decline(_: &Node, _: Setup) -> Checked {
    Err(Error::Unsupported("we take it only as a part of a product with constant quantized weights".into()))
}

fn unsupported<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Unsupported(reason.into()))
}

/// A matrix of quantized weights, where the file has them.
pub struct Dequantized<'a> {
    codes: Codes<'a>,
    scales: Floats<'a>,
    zeros: Option<Codes<'a>>,
    spread: Spread,
    pub channels: usize,
    depth: usize,
    /// How far apart the codes of neighbouring channels lie, and those of neighbouring depths.
    strides: [usize; 2],
    block: usize,
    /// Not if they are all those that `MatMulNBits` has by default, since it runs faster without.
    needs_zeros: bool,
}

/// The codes, the scales and the zero points of a `MatMulNBits`.
pub type Converted = [Vec<u8>; 3];

impl<'a> Dequantized<'a> {
    /// `chain` leads from the `DequantizeLinear` to the input B of `product`. Its other inputs are constant.
    pub fn new(chain: &[Node<'a>], product: &Node) -> Result<Self> {
        let source = &chain[0];
        let (code, is_signed) = match source.input(0)?.input.element {
            Element::U8 => (Code::Int8, false),
            Element::I8 => (Code::Int8, true),
            Element::U4 => (Code::Int4, false),
            Element::I4 => (Code::Int4, true),
            Element::U2 => (Code::Int2, false),
            Element::I2 => (Code::Int2, true),
            other => return unsupported(format!("its codes are {other}, and not integers of 2, 4 or 8 bits")),
        };
        let Some(dims) = source.input(0)?.dims().filter(|dims| !dims.contains(&0)) else {
            return unsupported("they are empty");
        };
        let (kind, spread) = (source.float(&[1])?, spread(source, &dims)?);
        let ([channels, depth], strides) = layout(dims, &chain[1..], product)?;
        at_most("a size of input B", channels.max(depth), MAX_WIDTH)?;
        let block = match spread.run([channels, depth], strides) {
            run if run >= depth => depth.next_power_of_two().max(MIN_BLOCK),
            run if run.is_multiple_of(MIN_BLOCK) => 1 << run.trailing_zeros(),
            run => {
                return unsupported(format!("a scale covers {run} of a channel's weights, and not a multiple of 16"));
            }
        };
        let bytes = |place: usize| Some(source.inputs.get(place)?.as_ref()?.bytes.unwrap_or_default());
        let codes = |bytes| Codes { code, is_signed, bytes };
        let (scales, zeros) = (Floats { kind, bytes: bytes(1).unwrap_or_default() }, bytes(2).map(codes));
        // Zero points that cannot be read yet may.
        let count = scales.bytes.len() / kind.bytes();
        let differs = |zeros: Codes| count == 0 || (0..count).any(|at| zeros.get(at) != code.midpoint());
        let (needs_zeros, codes) = (zeros.map_or(!is_signed, differs), codes(bytes(0).unwrap_or_default()));
        Ok(Self { codes, scales, zeros, spread, channels, depth, strides, block, needs_zeros })
    }

    pub fn attributes(&self) -> Attributes {
        let sizes =
            [("N", self.channels), ("K", self.depth), ("bits", self.codes.code.bits()), ("block_size", self.block)];
        Attributes(sizes.map(|(name, size)| (name.to_owned(), Attribute::Int(size as i64))).into())
    }

    /// Those after A. They have bytes if they have been converted.
    pub fn inputs<'b>(&self, converted: Option<&'b Converted>) -> [Option<Input<'b>>; 3] {
        let (blocks, bits) = (self.depth.div_ceil(self.block), self.codes.code.bits());
        let input = |index: usize, element, dims: &[usize]| {
            Some(Input { element, shape: Some(Shape::of(dims)), bytes: converted.map(|all| &all[index][..]) })
        };
        [
            input(0, Element::U8, &[self.channels, blocks, self.block * bits / 8]),
            input(1, Element::Float(self.scales.kind), &[self.channels, blocks]),
            input(2, Element::U8, &[self.channels, (blocks * bits).div_ceil(8)]).filter(|_| self.needs_zeros),
        ]
    }

    /// The file's bytes.
    pub fn stored(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        [self.codes.bytes, self.scales.bytes].into_iter().chain(self.zeros.map(|zeros| zeros.bytes))
    }

    pub fn convert(&self) -> Result<Converted> {
        let Self { channels, depth, strides, block, .. } = *self;
        let (blocks, bits, size) = (depth.div_ceil(block), self.codes.code.bits(), self.scales.kind.bytes());
        let zero_bytes = (blocks * bits).div_ceil(8);
        let mut codes = zeroed(channels * blocks * (block * bits / 8))?;
        let (mut scales, mut zeros) = (zeroed(channels * blocks * size)?, zeroed(channels * zero_bytes)?);
        self.codes.copy_rows([channels, depth], strides, &mut codes);
        for (channel, (scales, zeros)) in scales.chunks_mut(blocks * size).zip(zeros.chunks_mut(zero_bytes)).enumerate()
        {
            for (group, scale) in scales.chunks_mut(size).enumerate() {
                let at = self.spread.index(channel * strides[0] + group * block * strides[1]);
                scale.copy_from_slice(&self.scales.bytes[at * size..][..size]);
                zeros[group * bits / 8] |= self.zeros.map_or(0, |zeros| zeros.get(at)) << (group * bits % 8);
            }
        }
        Ok([codes, scales, zeros])
    }
}

/// Checks the scales and the zero points of `source`, whose codes have `dims`.
fn spread(source: &Node, dims: &[usize]) -> Result<Spread> {
    let (scales, block) = (source.input(1)?, source.int("block_size", 0)?);
    let block = usize::try_from(block).map_err(|_| mismatch("block_size", "at least 0", block))?;
    let (spread, shapes) = if block == 0 && matches!(scales.dims().as_deref(), Some([] | [1])) {
        (Spread::Tensor, vec![vec![], vec![1]])
    } else {
        let axis = axis_of(source.int("axis", 1)?, dims.len())?;
        let (size, inner) = (dims[axis], dims[axis + 1..].iter().product());
        if block == 0 {
            (Spread::Axis { size, inner }, vec![vec![size]])
        } else {
            let shape = [&dims[..axis], &[size.div_ceil(block)], &dims[axis + 1..]].concat();
            (Spread::Blocks { size, inner, block }, vec![shape])
        }
    };
    let shapes = Vec::from_iter(shapes.iter().map(Vec::as_slice));
    scales.expect_shape(&shapes)?;
    if let Some(zeros) = source.at(2) {
        zeros.expect_element(source.input(0)?.input.element)?;
        zeros.expect_shape(&shapes)?;
    }
    Ok(spread)
}

/// The channels and the depth of the matrix that `steps` make of codes of `dims`, and the strides of the two.
fn layout(mut dims: Vec<usize>, steps: &[Node], product: &Node) -> Result<([usize; 2], [usize; 2])> {
    let float = product.float(&[0, 1])?;
    let mut is_transposed = false;
    for step in steps {
        // A narrower type would round the weights by more than the product's own.
        step.element(0, |element| [float, Float::F32].map(Element::Float).contains(&element))?;
        match (step.op, step.attributes.ints("perm")?) {
            (Op::Cast, _) => {}
            (Op::Transpose, None | Some([1, 0])) if dims.len() == 2 => is_transposed ^= true,
            (Op::Reshape, _) if !is_transposed => {
                let (element, wanted) = (step.integer(1)?, step.input(1)?);
                let wanted = Integers::decode(element, wanted.dims().unwrap_or_default(), wanted.bytes())?;
                dims = Reshape::To { allows_zero: step.attributes.flag("allowzero")? }.dims(&dims, &wanted)?.to_vec();
            }
            _ => return unsupported(format!("{step} moves them in a way that is not supported")),
        }
    }
    let [rows, columns] = dims[..] else { return unsupported("they are not a matrix") };
    let has_factor = |name| Ok::<_, Error>(product.attributes.float(name, 1.0)? != 1.0);
    if product.attributes.flag("transA")? || has_factor("alpha")? || (product.at(2).is_some() && has_factor("beta")?) {
        return unsupported("transA, and an alpha or a beta other than 1, are not supported");
    }
    let has_channel_rows = is_transposed != product.attributes.flag("transB")?;
    Ok(if has_channel_rows { ([rows, columns], [columns, 1]) } else { ([columns, rows], [1, columns]) })
}
