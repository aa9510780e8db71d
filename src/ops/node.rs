//! A node as a model states it, before any check.

use std::fmt;

use super::{Attributes, Element, Op, Shape};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};

/// What is known about an input: at load, maybe not even its rank.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Input<'a> {
    pub element: Element,
    pub shape: Option<Shape>,
    pub bytes: Option<&'a [u8]>,
}

#[derive(Debug, Clone)]
pub struct Node<'a> {
    pub op: Op,
    pub name: String,
    /// Identifies a node that has no name.
    pub output: String,
    pub attributes: Attributes,
    /// `None` is an omitted input.
    pub inputs: Vec<Option<Input<'a>>>,
    /// Whether each output is there.
    pub outputs: Vec<bool>,
    /// The file has this node in f16, and the runtime has cast it to f32.
    pub widened: bool,
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.as_str() {
            "" => write!(f, "{} node with output '{}'", self.op.name(), self.output),
            name => write!(f, "{} node '{name}'", self.op.name()),
        }
    }
}

impl Node<'_> {
    /// The same node with other inputs.
    pub fn with_inputs<'b>(&self, inputs: Vec<Option<Input<'b>>>) -> Node<'b> {
        Node {
            op: self.op,
            name: self.name.clone(),
            output: self.output.clone(),
            attributes: self.attributes.clone(),
            inputs,
            outputs: self.outputs.clone(),
            widened: self.widened,
        }
    }

    /// The weight inputs that are present, with their positions.
    pub fn weights(&self) -> impl Iterator<Item = (usize, &Input<'_>)> {
        let present = self.inputs.iter().enumerate().filter_map(|(index, input)| Some((index, input.as_ref()?)));
        present.filter(|&(index, _)| self.op.is_weight(index))
    }

    /// `None` if the input is omitted, or of unknown rank.
    pub fn shape_of(&self, place: usize) -> Option<&Shape> {
        self.inputs.get(place)?.as_ref()?.shape.as_ref()
    }

    /// `None` if the input is omitted, or if this operator has none of that name.
    pub(super) fn optional(&self, name: &str) -> Option<Named<'_>> {
        self.at(self.op.inputs().iter().position(|&known| known == name)?)
    }

    pub(super) fn required(&self, name: &str) -> Result<Named<'_>> {
        self.optional(name).ok_or_else(|| Error::Invalid(format!("input {name} is missing")))
    }

    /// `None` if the input is omitted.
    pub(super) fn at(&self, place: usize) -> Option<Named<'_>> {
        Some(Named { name: self.op.inputs().get(place)?, input: self.inputs.get(place)?.as_ref()? })
    }

    pub(super) fn input(&self, place: usize) -> Result<Named<'_>> {
        self.required(self.op.inputs()[place])
    }

    /// The input's type. The node is declined unless `accept` takes it.
    pub(super) fn element(&self, place: usize, accept: impl Fn(Element) -> bool) -> Result<Element> {
        let Named { name, input } = self.input(place)?;
        if !accept(input.element) {
            return Err(Error::Unsupported(format!("input {name} is {}", input.element)));
        }
        Ok(input.element)
    }

    /// The one float type of those inputs at `places` that are present, of which the first must be.
    pub(super) fn float(&self, places: &[usize]) -> Result<Float> {
        let first = self.element(places[0], |element| matches!(element, Element::Float(_)))?;
        for &place in places.iter().filter(|&&place| self.at(place).is_some()) {
            self.element(place, |element| element == first)?;
        }
        Ok(self.input(places[0])?.floats()?.kind)
    }

    pub(super) fn integer(&self, place: usize) -> Result<Element> {
        self.element(place, Element::is_integer)
    }

    /// Any type that a program can hold.
    pub(super) fn any(&self, place: usize) -> Result<Element> {
        self.element(place, |element| element.is_integer() || matches!(element, Element::Float(_) | Element::U8))
    }

    pub(super) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.attributes.int(name)?.unwrap_or(default))
    }

    /// Declines a node with an input or an attribute that the schema lacks.
    pub fn expect_known_names(&self) -> Result<()> {
        if let Some(place) = (self.op.inputs().len()..self.inputs.len()).find(|&place| self.inputs[place].is_some()) {
            return Err(Error::Unsupported(format!("input {place} is unknown")));
        }
        match self.attributes.0.keys().find(|&name| !self.op.attributes().any(|known| known == name)) {
            Some(name) => Err(Error::Unsupported(format!("attribute {name} is unknown"))),
            None => Ok(()),
        }
    }

    /// Declines a node that has an output whose place is not in `supported`.
    pub(super) fn expect_outputs(&self, supported: &[usize]) -> Result<()> {
        match (0..self.outputs.len()).find(|place| self.outputs[*place] && !supported.contains(place)) {
            Some(place) => Err(Error::Unsupported(format!("output {place} is not supported"))),
            None => Ok(()),
        }
    }
}

/// An input with the name that errors call it by.
#[derive(Debug, Clone, Copy)]
pub(super) struct Named<'a> {
    pub name: &'static str,
    pub input: &'a Input<'a>,
}

impl<'a> Named<'a> {
    pub fn mismatch(self, expected: impl fmt::Display, found: impl fmt::Display) -> Error {
        Error::Invalid(format!("input {}: expected {expected}, found {found}", self.name))
    }

    pub fn dims(self) -> Option<Vec<usize>> {
        self.input.shape.as_ref()?.known()
    }

    /// Empty until the values are known; only a node whose weights all are is ever prepared.
    pub fn bytes(self) -> &'a [u8] {
        self.input.bytes.unwrap_or_default()
    }

    pub fn floats(self) -> Result<Floats<'a>> {
        match self.input.element {
            Element::Float(kind) => Ok(Floats { kind, bytes: self.bytes() }),
            other => Err(self.mismatch("float32, float16 or bfloat16", other)),
        }
    }

    pub fn expect_element(self, element: Element) -> Result<()> {
        if self.input.element != element {
            return Err(self.mismatch(element, self.input.element));
        }
        Ok(())
    }

    /// The position of the first of `choices` that the input's shape can be.
    pub fn expect_shape(self, choices: &[&[usize]]) -> Result<usize> {
        let Some(found) = &self.input.shape else { return Ok(0) };
        let choices: Vec<_> = choices.iter().map(|dims| Shape::of(dims)).collect();
        choices.iter().position(|choice| choice.agrees_with(found)).ok_or_else(|| {
            let choices: Vec<_> = choices.iter().map(Shape::to_string).collect();
            self.mismatch(format_args!("shape {}", choices.join(" or ")), found)
        })
    }
}
