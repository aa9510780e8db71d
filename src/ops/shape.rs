//! Shapes as far as they are known, and sizes that cannot overflow.

use std::fmt;
use std::ops::Range;

use smallvec::SmallVec;

use super::Integers;
use crate::error::{Error, Result};

/// Planning makes hundreds of these, so the usual ranks stay off the heap.
pub type Dims<T = usize> = SmallVec<[T; 4]>;

/// A tensor's dimensions. At load, a symbolic one is `None`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shape(pub Dims<Option<usize>>);

impl Shape {
    pub fn of(dims: &[usize]) -> Self {
        Self(dims.iter().copied().map(Some).collect())
    }

    pub fn known(&self) -> Option<Vec<usize>> {
        self.0.iter().copied().collect()
    }

    /// Whether some tensor could have both shapes.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let agree = |(a, b): (&Option<usize>, &Option<usize>)| a.is_none() || b.is_none() || a == b;
        self.0.len() == other.0.len() && self.0.iter().zip(&other.0).all(agree)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims: Vec<_> = self.0.iter().map(|dim| dim.map_or("?".into(), |dim| dim.to_string())).collect();
        write!(f, "[{}]", dims.join(", "))
    }
}

/// `dims` with another size on the last axis.
pub fn with_width(dims: &[usize], width: usize) -> Dims {
    let mut dims = Dims::from_slice(dims);
    dims.pop();
    dims.push(width);
    dims
}

/// The product of `factors`, which measure `what`. No buffer can be larger than `isize::MAX`.
#[inline]
pub fn product(what: impl fmt::Display, factors: &[usize]) -> Result<usize> {
    if factors.contains(&0) {
        return Ok(0);
    }
    let product = factors.iter().try_fold(1_usize, |product, &factor| product.checked_mul(factor));
    product
        .filter(|&product| isize::try_from(product).is_ok())
        .ok_or_else(|| Error::Invalid(format!("the size of {what} overflows: it is the product of {factors:?}")))
}

/// Declines a size that is above one of our limits.
pub fn at_most(what: &str, found: usize, limit: usize) -> Result<()> {
    if found > limit {
        return Err(Error::Unsupported(format!("{what} is {found}, above the limit of {limit}")));
    }
    Ok(())
}

/// An axis, which counts from the end if it is negative.
pub fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    Integers::position(axis, rank).ok_or_else(|| Error::Invalid(format!("axis {axis} is not within rank {rank}")))
}

/// What ONNX's two bounds leave of `count` things. A negative one counts from the end.
pub fn within(start: i64, end: i64, count: usize) -> Range<usize> {
    let count = count as i64;
    let [start, end] = [start, end].map(|at| if at < 0 { at + count } else { at }.clamp(0, count) as usize);
    start..end.max(start)
}

pub fn expect_dims(name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    Err(Error::Invalid(format!("input {name}: expected shape {}, found {}", Shape::of(expected), Shape::of(found))))
}

/// A size for a kernel that takes it in 32 bits.
pub fn int32(what: &str, size: usize) -> Result<i32> {
    at_most(what, size, i32::MAX as usize).map(|()| size as i32)
}
