//! `RotaryEmbedding` and `MRotaryEmbedding`, for graphs that rotate outside their attention.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{expect_dims, int32};
use super::{Integers, Node, Operator, Setup, Shape, product};
use crate::backend::{Kernel, abi, type_code};
use crate::error::{Error, Result};

const INPUTS: &[&str] = &["input", "position_ids", "cos_cache", "sin_cache"];
const ATTRIBUTES: &[&str] = &["interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim", "scale"];
pub const ROTARY: Schema =
    Schema { attributes: &[ATTRIBUTES], ..Schema::microsoft(INPUTS, |node, _| check(node, None)) };
pub const MULTIMODAL: Schema = Schema {
    attributes: &[ATTRIBUTES, &["mrope_section", "mrope_layout"]],
    ..Schema::microsoft(INPUTS, check_sections)
};

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Rotary {
    fn name(&self) -> &'static str {
        "rotary"
    }
}

#[derive(Clone, Copy)]
struct Sections {
    sizes: [i32; 3],
    take_turns: bool,
}

struct Rotary {
    /// Either may be 0, which leaves it to the shapes.
    heads: usize,
    rotated: usize,
    interleaved: bool,
    sections: Option<Sections>,
}

fn check_sections(node: &Node, _: Setup) -> Checked {
    let given = node.attributes.ints("mrope_section")?.unwrap_or_default();
    let sizes = given.iter().map(|&size| u16::try_from(size).ok().map(i32::from)).collect::<Option<Vec<_>>>();
    let sizes = sizes.and_then(|sizes| sizes.try_into().ok());
    let sizes = sizes.ok_or_else(|| Error::Invalid(format!("attribute mrope_section: {given:?} are not 3 sizes")))?;
    check(node, Some(Sections { sizes, take_turns: node.attributes.flag("mrope_layout")? }))
}

fn check(node: &Node, sections: Option<Sections>) -> Checked {
    node.float(&[0, 2, 3])?;
    node.integer(1)?;
    node.attributes.int_among("is_packed_batching", 0, &[0])?;
    if node.attributes.float("scale", 1.0)? != 1.0 {
        return Err(Error::Unsupported("attribute scale is not 1".into()));
    }
    let size = |name| if node.int(name, 0)? == 0 { Ok(0) } else { node.attributes.size(name, None) };
    let (heads, rotated) = (size("num_heads")?, size("rotary_embedding_dim")?);
    Ok(Box::new(Rotary { heads, rotated, interleaved: node.attributes.flag("interleaved")?, sections }))
}

impl Operator for Rotary {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (input, cosines, sines) = (planner.tensor(0)?, planner.tensor(2)?, planner.tensor(3)?);
        let [length, columns] = cosines.dims[..] else {
            return Err(Error::Invalid(format!("input cos_cache: {} has not two axes", Shape::of(&cosines.dims))));
        };
        expect_dims("sin_cache", &sines.dims, &cosines.dims)?;
        let [batch, tokens, heads, head_dim] = self.sizes(&input.dims, columns)?;
        let pairs = if self.rotated == 0 { head_dim } else { self.rotated } / 2;
        let sections =
            self.sections.unwrap_or(Sections { sizes: [int32("the pairs", pairs)?, 0, 0], take_turns: false });
        if pairs > columns.min(head_dim / 2) || sections.sizes.iter().sum::<i32>() as usize != pairs {
            let sizes =
                format!("heads of {head_dim}, a table of {columns} columns and sections of {:?}", sections.sizes);
            return Err(Error::Invalid(format!("{pairs} pairs cannot rotate with {sizes}")));
        }
        let wanted = [&[3][..usize::from(self.sections.is_some())], &[batch, tokens]].concat();
        let is_offset = planner.depend_on(move |inputs| is_offset(inputs.required(1)?, &wanted, length))?;
        let output = planner.output(0, input.float(), &input.dims)?;
        if input.bytes == 0 {
            return Ok(());
        }
        let rotary = abi::Rotary {
            input: input.address,
            positions: planner.upload(1)?,
            cosines: cosines.address,
            sines: sines.address,
            output,
            batch: int32("the batch", batch)?,
            tokens: int32("the number of tokens", tokens)?,
            heads: int32("the number of heads", heads)?,
            head_dim: int32("the size of a head", head_dim)?,
            pairs: pairs as i32,
            columns: int32("the width of the table", columns)?,
            sections: sections.sizes,
            take_turns: sections.take_turns.into(),
            interleaved: self.interleaved.into(),
            heads_first: (input.dims.len() == 4).into(),
            is_offset: is_offset.into(),
            type_: type_code(input.float()),
        };
        planner.launch(rotary);
        Ok(())
    }
}

impl Rotary {
    /// The batch, the tokens, the heads and their size.
    fn sizes(&self, dims: &[usize], columns: usize) -> Result<[usize; 4]> {
        match *dims {
            [batch, heads, tokens, head_dim] => return Ok([batch, tokens, heads, head_dim]),
            [batch, tokens, width] => {
                let head_dim = width.checked_div(self.heads).unwrap_or(product("a head", &[2, columns])?);
                if let Some(heads) = width.checked_div(head_dim).filter(|heads| heads * head_dim == width) {
                    return Ok([batch, tokens, heads, head_dim]);
                }
            }
            _ => {}
        }
        Err(Error::Invalid(format!("input input: shape {} does not divide into heads", Shape::of(dims))))
    }
}

/// Whether the positions are one number, which is the first token's. Either way they must lie in a table of `length`.
fn is_offset(positions: &Integers, wanted: &[usize], length: usize) -> Result<bool> {
    let is_offset = positions.dims.len() <= 1 && positions.values.len() == 1 && wanted.len() == 2;
    if !is_offset {
        expect_dims("position_ids", &positions.dims, wanted)?;
    }
    let run = if is_offset { wanted[1] as i64 } else { 1 };
    match positions.values.iter().find(|&&first| first < 0 || first > length.min(i32::MAX as usize) as i64 - run) {
        Some(position) => Err(Error::Invalid(format!("position {position} does not fit a table of {length} rows"))),
        None => Ok(is_offset),
    }
}
