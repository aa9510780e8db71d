//! `MoEGroupRouter`.

use super::schema::{Checked, Schema};
use super::{Node, Setup};
use crate::error::Error;

pub const SCHEMA: Schema = Schema::microsoft(&[], check);

fn check(_: &Node, _: Setup) -> Checked {
    Err(Error::Unsupported("we have no kernel for this operator".into()))
}
