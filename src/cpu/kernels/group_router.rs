//! Sigmoid routing by groups.

use crate::backend::{Threads, abi};
use crate::cpu::variant::Variant;
use crate::error::Result;

pub unsafe fn run(_: &abi::Norm, _: &dyn Threads, _: &Variant) -> Result<()> {
    unreachable!("no operator launches it")
}
