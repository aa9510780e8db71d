//! Operators that carry a state of fixed size from token to token.

use super::schema::{Checked, Schema};
use super::{Node, Setup};
use crate::error::Error;

pub const CONVOLUTION: Schema = Schema::microsoft(&[], check);
pub const GATED_DELTA_NET: Schema = Schema::microsoft(&[], check);
pub const LINEAR_ATTENTION: Schema = Schema::microsoft(&[], check);
pub const LINEAR_ATTENTION_GATE: Schema = Schema::microsoft(&[], check);
pub const GATED_NORM: Schema = Schema::microsoft(&[], check);

fn check(_: &Node, _: Setup) -> Checked {
    Err(Error::Unsupported("we have no kernel for this operator".into()))
}
