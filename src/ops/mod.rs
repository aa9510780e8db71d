//! Turns a node's attributes and shapes into a checked problem, a reason to decline, or an error; then runs it.

mod attributes;
mod backend;
mod checked;
mod dense;
mod expert_format;
mod experts;
pub mod joined;
mod misread;
mod moe;
mod node;
mod omitted;
mod operator;
mod options;
mod prepared;
mod self_check;
mod shape;
mod summary;
#[cfg(test)]
mod tests;

pub use attributes::{Attribute, Attributes};
pub use backend::{MISPLACED, ON_CPU, Target};
pub use checked::{check, check_alone, has_unknown_value, needs_cpu};
pub use misread::misread;
pub use node::{Element, Input, Node, Op};
pub use operator::Operator;
pub use options::{Options, SESSION_PREFIX};
pub use prepared::{Call, Prepared, Tensor};
pub use self_check::{Verdicts, bound_of, compare_rows};
pub use shape::{Dims, Shape, at_most, product, with_width};
