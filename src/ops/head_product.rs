//! `Einsum` in one form: each head times a constant matrix of its own, as latent attention needs it.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{expect_dims, int32};
use super::{Attribute, Loader, Node, Operator, Setup, Shape, at_most, product};
use crate::backend::{Buffer, Kernel, Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::problem::MAX_WIDTH;
use crate::quant::zeroed;

pub const SCHEMA: Schema = Schema {
    attributes: &[&["equation"]],
    activations: Some(&[0]),
    ..Schema::onnx(12..=28, &["input", "weights"], check)
};
const EQUATION: &str = "bthk,hkn->bthn";

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::HeadProduct {
    fn name(&self) -> &'static str {
        "head_product"
    }
}

struct HeadProduct {
    heads: usize,
    depth: usize,
    width: usize,
    weights: Option<Box<dyn Buffer>>,
}

/// The same for equations that differ only in their letters and spaces.
fn form(equation: &str) -> Vec<String> {
    let equation = equation.replace(' ', "");
    let first_use = |sign: char| equation.find(sign).filter(|_| sign.is_ascii_alphabetic());
    equation.chars().map(|sign| first_use(sign).map_or(sign.into(), |at| at.to_string())).collect()
}

fn check(node: &Node, setup: Setup) -> Checked {
    if !matches!(node.attributes.0.get("equation"), Some(Attribute::Text(given)) if form(given) == form(EQUATION)) {
        return Err(Error::Unsupported(format!("only the equation {EQUATION} is supported")));
    }
    setup.expect_precision(node.float(&[0, 1])?)?;
    let Some(&[heads @ 1..=usize::MAX, depth @ 2..=usize::MAX, width @ 1..=usize::MAX]) =
        node.input(1)?.dims().as_deref()
    else {
        return Err(Error::Unsupported("the weights are not a stack of matrices".into()));
    };
    // A size of 1 could broadcast.
    let sizes = node.input(0)?.input.shape.as_ref().map(|shape| &shape.0[..]);
    if !matches!(sizes, Some([_, _, own @ ..]) if own == [Some(heads), Some(depth)]) {
        return Err(Error::Unsupported(format!("the input is not known to have {heads} heads of {depth}")));
    }
    [heads, depth, width].into_iter().try_for_each(|size| at_most("a size of the weights", size, MAX_WIDTH))?;
    Ok(Box::new(HeadProduct { heads, depth, width, weights: None }))
}

impl Operator for HeadProduct {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        let (given, Self { heads, depth, width, .. }) = (nodes[0].input(1)?.floats()?, &*self);
        let size = given.kind.bytes();
        let [lines, line] = [width, depth].map(|count| count.next_multiple_of(abi::HEAD_PADDING as usize));
        let mut packed = zeroed::<u8>(product("the weights", &[*heads, lines, line, size])?)?;
        for (row, values) in given.bytes.chunks(width * size).enumerate() {
            for (column, value) in values.chunks(size).enumerate() {
                packed[((row / depth * lines + column) * line + row % depth) * size..][..size].copy_from_slice(value);
            }
        }
        self.weights = Some(loader.backend.constant(&packed)?);
        Ok(())
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(0)?;
        let [batch, tokens, _, _] = input.dims[..] else {
            return Err(Error::Invalid(format!("input input: shape {} has not four axes", Shape::of(&input.dims))));
        };
        expect_dims("input", &input.dims, &[batch, tokens, self.heads, self.depth])?;
        let (address, stride) = planner.rows(0, self.depth)?;
        let output = planner.output(0, input.float(), &[batch, tokens, self.heads, self.width])?;
        if input.bytes > 0 {
            planner.launch(abi::HeadProduct {
                input: address,
                weights: self.weights.as_ref().map_or(Pointer::NULL, |weights| weights.pointer()),
                output,
                input_stride: stride as i64,
                tokens: int32("the number of tokens", batch * tokens)?,
                heads: self.heads as i32,
                depth: self.depth as i32,
                width: self.width as i32,
                type_: type_code(input.float()),
            });
        }
        Ok(())
    }
}
