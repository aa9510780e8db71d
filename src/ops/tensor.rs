//! The tensors of a run. Integers are lengths and indices, which are few, so they are kept on the host.

use std::fmt;
use std::ops::Range;

use super::{Dims, product};
use crate::backend::Pointer;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::quant::zeroed;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(Float),
    U2,
    I2,
    U4,
    I4,
    U8,
    I8,
    I32,
    I64,
    E8m0,
    E4m3,
    /// Any other type, by its number in ONNX.
    Other(u32),
}

impl Element {
    /// By its number in ONNX's files.
    pub const fn of_onnx(number: u32) -> Self {
        match number {
            1 => Self::Float(Float::F32),
            2 => Self::U8,
            3 => Self::I8,
            6 => Self::I32,
            7 => Self::I64,
            10 => Self::Float(Float::F16),
            16 => Self::Float(Float::Bf16),
            17 => Self::E4m3,
            21 => Self::U4,
            22 => Self::I4,
            _ => Self::Other(number),
        }
    }

    /// Whether it is a type of lengths and indices.
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(Float::F32) => f.write_str("float32"),
            Self::Float(Float::F16) => f.write_str("float16"),
            Self::Float(Float::Bf16) => f.write_str("bfloat16"),
            Self::U2 => f.write_str("uint2"),
            Self::I2 => f.write_str("int2"),
            Self::U4 => f.write_str("uint4"),
            Self::I4 => f.write_str("int4"),
            Self::U8 => f.write_str("uint8"),
            Self::I8 => f.write_str("int8"),
            Self::I32 => f.write_str("int32"),
            Self::I64 => f.write_str("int64"),
            Self::E8m0 => f.write_str("float8e8m0"),
            Self::E4m3 => f.write_str("float8e4m3fn"),
            Self::Other(number) => write!(f, "ONNX type {number}"),
        }
    }
}

/// In the host's memory or a device's.
#[derive(Clone, PartialEq, Eq)]
pub struct Tensor {
    pub element: Element,
    pub dims: Dims,
    pub address: Pointer,
    pub bytes: usize,
    pub on_host: bool,
}

impl Tensor {
    pub fn span(&self) -> Range<usize> {
        self.address.0..self.address.0 + self.bytes
    }

    pub fn overlaps(&self, other: &Range<usize>) -> bool {
        self.address.0 < other.end && other.start < self.address.0 + self.bytes
    }

    /// For a tensor whose type was checked at load.
    pub(super) fn float(&self) -> Float {
        let Element::Float(float) = self.element else { unreachable!("the type was checked at load") };
        float
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Integers {
    /// int32 or int64.
    pub element: Element,
    pub dims: Vec<usize>,
    pub values: Vec<i64>,
}

impl Integers {
    /// `value` gets each index in order.
    pub fn from_fn(element: Element, dims: Vec<usize>, value: impl Fn(usize) -> i64) -> Result<Self> {
        let narrow = |value: i64| if element == Element::I32 { (value as i32).into() } else { value };
        let mut values = zeroed(product("the output", &dims)?)?;
        values.iter_mut().enumerate().for_each(|(index, slot)| *slot = narrow(value(index)));
        Ok(Self { element, dims, values })
    }

    pub fn decode(element: Element, dims: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        Self::from_fn(element, dims, |index| match element {
            Element::I32 => i32::from_le_bytes(bytes.as_chunks().0[index]).into(),
            _ => i64::from_le_bytes(bytes.as_chunks().0[index]),
        })
    }

    /// A value that does not fit saturates.
    pub fn encode(&self, element: Element) -> Result<Vec<u8>> {
        let size = if element == Element::I32 { 4 } else { 8 };
        let mut bytes = zeroed(self.values.len() * size)?;
        for (to, &value) in bytes.chunks_mut(size).zip(&self.values) {
            to.copy_from_slice(&saturate(value.into(), element).to_le_bytes()[..size]);
        }
        Ok(bytes)
    }

    /// Where `index` points among `count` things, if it does. A negative one counts from the end.
    pub fn position(index: i64, count: usize) -> Option<usize> {
        usize::try_from(if index < 0 { index + count as i64 } else { index }).ok().filter(|&position| position < count)
    }

    /// Of indices into an axis.
    pub fn expect_within(&self, count: usize) -> Result<()> {
        match self.values.iter().find(|&&index| Self::position(index, count).is_none()) {
            Some(index) => Err(Error::Invalid(format!("index {index} is out of range for an axis of size {count}"))),
            None => Ok(()),
        }
    }
}

pub(super) fn saturate(value: i128, element: Element) -> i64 {
    let largest = if element == Element::I32 { i32::MAX.into() } else { i64::MAX };
    value.clamp((-largest - 1).into(), largest.into()) as i64
}
