//! A node's attributes.

use std::collections::BTreeMap;
use std::fmt;

use crate::error::{Error, Result};
use crate::float::Float;

#[derive(Debug, Clone, PartialEq)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    /// A tensor of one float.
    Element(Float, f32),
    /// Any other list or tensor, or a graph.
    Other,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Attributes(pub BTreeMap<String, Attribute>);

impl Attributes {
    pub fn int(&self, name: &str) -> Result<Option<i64>> {
        match self.0.get(name) {
            None => Ok(None),
            Some(&Attribute::Int(value)) => Ok(Some(value)),
            Some(other) => Err(mismatch(name, "an integer", other)),
        }
    }

    pub fn ints(&self, name: &str) -> Result<Option<&[i64]>> {
        match self.0.get(name) {
            None => Ok(None),
            Some(Attribute::Ints(values)) => Ok(Some(values)),
            Some(other) => Err(mismatch(name, "a list of integers", other)),
        }
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f32> {
        match self.0.get(name) {
            None => Ok(default),
            Some(&Attribute::Float(value)) if !value.is_nan() => Ok(value),
            Some(other) => Err(mismatch(name, "a floating-point number", other)),
        }
    }

    /// A count or a length. With no `default` the attribute is required.
    pub fn size(&self, name: &str, default: Option<i64>) -> Result<usize> {
        let value =
            self.int(name)?.or(default).ok_or_else(|| Error::Invalid(format!("attribute {name} is missing")))?;
        usize::try_from(value).ok().filter(|&size| size > 0).ok_or_else(|| mismatch(name, "at least 1", value))
    }

    pub(super) fn block_size(&self) -> Result<usize> {
        let block = self.size("block_size", None)?;
        if block < 16 || !block.is_power_of_two() {
            return Err(mismatch("block_size", "a power of two from 16 up", block));
        }
        Ok(block)
    }

    /// One of the `known` integers. A later schema may give another a meaning, so another is not malformed.
    pub fn int_among(&self, name: &str, default: i64, known: &[i64]) -> Result<i64> {
        among(name, self.int(name)?.unwrap_or(default), known)
    }

    pub fn text_among<'a>(&'a self, name: &str, default: &'a str, known: &[&'a str]) -> Result<&'a str> {
        match self.0.get(name) {
            None => Ok(default),
            Some(Attribute::Text(value)) => among(name, value.as_str(), known),
            Some(other) => Err(mismatch(name, "a string", other)),
        }
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int_among(name, 0, &[0, 1])? == 1)
    }

    /// Whether activations may be quantized to int8. The option, where given, replaces the attribute.
    pub(super) fn allow_int8(&self, option: Option<i64>) -> Result<bool> {
        Ok(option.unwrap_or(self.int_among("accuracy_level", 0, &[0, 1, 2, 3, 4])?) == 4)
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => write!(f, "the integer {value}"),
            Self::Float(value) => write!(f, "the float {value}"),
            Self::Text(value) => write!(f, "the string {value:?}"),
            Self::Ints(_) | Self::Element(..) | Self::Other => f.write_str("a value of another type"),
        }
    }
}

pub(super) fn mismatch(name: &str, expected: impl fmt::Display, found: impl fmt::Display) -> Error {
    Error::Invalid(format!("attribute {name}: expected {expected}, found {found}"))
}

fn among<T: PartialEq + fmt::Debug>(name: &str, value: T, known: &[T]) -> Result<T> {
    if !known.contains(&value) {
        return Err(Error::Unsupported(format!("attribute {name}: {value:?} is unknown; known values: {known:?}")));
    }
    Ok(value)
}
