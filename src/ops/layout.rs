//! `Transpose`, `Concat` and `ConstantOfShape`, which move floats by the map kernel.

use super::broadcast::Broadcast;
use super::integers::IntegerOperator;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{axis_of, expect_dims};
use super::{Attribute, Dims, Element, Formula, Integers, Loader, Node, Operator, Setup, Tensor, product};
use crate::backend::{Buffer, Pointer, abi};
use crate::error::{Error, Result};
use crate::float::Float;

pub const TRANSPOSE: Schema = Schema { attributes: &[&["perm"]], ..Schema::onnx(1..=25, &["data"], check_transpose) };
/// The schema has no limit to the inputs.
pub const CONCAT: Schema = Schema {
    attributes: &[&["axis"]],
    ..Schema::onnx(4..=13, &["0", "1", "2", "3", "4", "5", "6", "7"], check_concat)
};
pub const CONSTANT_OF_SHAPE: Schema =
    Schema { attributes: &[&["value"]], ..Schema::onnx(9..=25, &["input"], check_filling) };

pub struct Transpose {
    /// Without one, the axes are reversed.
    pub order: Option<Vec<usize>>,
}

fn check_transpose(node: &Node, _: Setup) -> Checked {
    node.float(&[0])?;
    let Some(given) = node.attributes.ints("perm")? else { return Ok(Box::new(Transpose { order: None })) };
    if !(0..given.len() as i64).all(|axis| given.contains(&axis)) {
        return Err(Error::Invalid(format!("attribute perm: {given:?} is no order of axes")));
    }
    Ok(Box::new(Transpose { order: Some(given.iter().map(|&axis| axis as usize).collect()) }))
}

impl Operator for Transpose {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (input, strides) = planner.strided(0)?;
        let rank = input.dims.len();
        let order = self.order.clone().unwrap_or_else(|| (0..rank).rev().collect());
        if order.len() != rank {
            return Err(Error::Invalid(format!("attribute perm has {} axes, and the input has {rank}", order.len())));
        }
        let [dims, strides] = [&input.dims, &strides].map(|old| Dims::from_iter(order.iter().map(|&axis| old[axis])));
        let output = Tensor { dims, ..input };
        match Broadcast::strided(&[(&output.dims, strides.clone())])?.axes[..] {
            // As when the tokens are one of two axes, and there is one token.
            [only] if only.strides[0] == 1 => planner.output_view(0, output, None),
            _ => Formula::copy(output.float()).launch(planner, &[(output, strides)]),
        }
    }
}

struct Concat {
    axis: i64,
    parts: usize,
}

fn check_concat(node: &Node, _: Setup) -> Checked {
    let axis = node.attributes.int("axis")?.ok_or_else(|| Error::Invalid("attribute axis is missing".into()))?;
    let parts = node.inputs.len();
    if node.integer(0).is_ok() {
        return Ok(Box::new(IntegerOperator::Concat { axis, parts }));
    }
    node.float(&Vec::from_iter(0..parts))?;
    Ok(Box::new(Concat { axis, parts }))
}

/// The sizes of `parts` when they are joined.
pub fn joined_dims<'a>(axis: usize, parts: impl IntoIterator<Item = &'a [usize]>) -> Result<Vec<usize>> {
    let mut parts = parts.into_iter();
    let mut dims = parts.next().expect("a node has an input").to_vec();
    for (place, part) in parts.enumerate() {
        let before = std::mem::replace(&mut dims[axis], part.get(axis).copied().unwrap_or(0));
        expect_dims(&(place + 1).to_string(), part, &dims)?;
        dims[axis] = dims[axis].saturating_add(before);
    }
    Ok(dims)
}

impl Operator for Concat {
    fn reads_rows(&self, _: usize) -> bool {
        true
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let parts: Vec<_> = (0..self.parts).map(|place| planner.tensor(place)).collect::<Result<_>>()?;
        let (float, axis) = (parts[0].float(), axis_of(self.axis, parts[0].dims.len())?);
        let dims = joined_dims(axis, parts.iter().map(|part| &part.dims[..]))?;
        let (rows, stride) = (product("the output", &dims[..axis])?, product("the output", &dims[axis..])?);
        let mut to = planner.output(0, float, &dims)?;
        for (place, part) in parts.iter().enumerate().filter(|(_, part)| part.bytes > 0) {
            let width = product("the input", &part.dims[axis..])?;
            let from = planner.rows(place, width)?;
            planner.launch(abi::Map::copy(float, [rows, width], from, (to, stride)));
            to = to.at(width * float.bytes());
        }
        Ok(())
    }
}

struct Filling {
    float: Float,
    value: f32,
    /// Holds the value.
    buffer: Option<Box<dyn Buffer>>,
}

fn check_filling(node: &Node, _: Setup) -> Checked {
    node.integer(0)?;
    let (float, value) = match node.attributes.0.get("value") {
        None => (Float::F32, 0.0),
        Some(&Attribute::Element(float, value)) => (float, value),
        Some(_) => return Err(Error::Unsupported("attribute value is not a tensor of one float".into())),
    };
    Ok(Box::new(Filling { float, value, buffer: None }))
}

fn sizes(given: &Integers) -> Result<Dims> {
    let sizes = given.values.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<_>>();
    sizes.ok_or_else(|| Error::Invalid(format!("the shape {:?} has a negative size", given.values)))
}

impl Operator for Filling {
    fn load(&mut self, _: &[Node], loader: &Loader) -> Result<()> {
        self.buffer = Some(loader.backend.constant(&self.float.encode([self.value].into_iter()))?);
        Ok(())
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let dims = planner.depend_on(|inputs| sizes(inputs.required(0)?))?;
        let address = self.buffer.as_ref().map_or(Pointer::NULL, |buffer| buffer.pointer());
        let (strides, on_host) = (Dims::from_elem(0, dims.len()), planner.limits().host_memory);
        let value = Tensor { element: Element::Float(self.float), dims, address, bytes: self.float.bytes(), on_host };
        Formula::copy(self.float).launch(planner, &[(value, strides)])
    }
}
