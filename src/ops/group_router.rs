//! `MoEGroupRouter`: sigmoid routing, in the form whose output a mixture takes as its logits.

use super::attributes::mismatch;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::expect_dims;
use super::{Element, Node, Operator, Setup, at_most, product, with_width};
use crate::backend::{Kernel, abi, type_code};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::problem::MAX_EXPERTS;

pub const SCHEMA: Schema = Schema {
    attributes: &[&["top_k", "n_group", "topk_group", "group_topk", "router_sentinel"]],
    ..Schema::microsoft(&["logits", "expert_bias", "projection_weight"], check)
};

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::GroupRouter {
    fn name(&self) -> &'static str {
        "group_router"
    }
}

pub struct GroupRouter {
    experts: usize,
    groups: usize,
    group_top_k: usize,
    top_groups: usize,
    top_k: usize,
    sentinel: f32,
}

fn check(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0])?;
    if node.at(2).is_some() {
        return Err(Error::Unsupported("input projection_weight is not supported".into()));
    }
    node.float(&[0])?;
    let (attributes, biases) = (&node.attributes, node.input(1)?);
    biases.expect_element(Element::Float(Float::F32))?;
    let Some(&[experts]) = biases.dims().as_deref() else {
        return Err(Error::Unsupported("input expert_bias is not a vector of a known size".into()));
    };
    let groups = attributes.size("n_group", Some(1))?;
    if !experts.is_multiple_of(groups) {
        return Err(mismatch("n_group", format_args!("a divisor of the {experts} experts"), groups));
    }
    let top_groups = attributes.size("topk_group", Some(1))?;
    if top_groups > groups {
        return Err(mismatch("topk_group", format_args!("at most the {groups} of n_group"), top_groups));
    }
    let (size, top_k) = (experts / groups, attributes.size("top_k", None)?);
    if top_k > top_groups * size {
        return Err(mismatch(
            "top_k",
            format_args!("at most the {} experts of the chosen groups", top_groups * size),
            top_k,
        ));
    }
    let group_top_k = attributes.size("group_topk", Some(2))?.min(size);
    let sentinel = attributes.float("router_sentinel", -1e4)?;
    at_most("the number of experts", experts, MAX_EXPERTS)?;
    Ok(Box::new(GroupRouter { experts, groups, group_top_k, top_groups, top_k, sentinel }))
}

impl GroupRouter {
    /// The experts and how many of them it chooses, if groups do not matter and a softmax gives the others no weight.
    pub fn plain_choice(&self) -> Option<[usize; 2]> {
        (self.top_groups == self.groups && self.sentinel <= -200.0).then_some([self.experts, self.top_k])
    }
}

impl Operator for GroupRouter {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (logits, biases) = (planner.tensor(0)?, planner.tensor(1)?);
        expect_dims("expert_bias", &biases.dims, &[self.experts])?;
        expect_dims("logits", &logits.dims, &with_width(&logits.dims, self.experts))?;
        let rows = product("input logits", &logits.dims)? / self.experts;
        let output = planner.output(0, logits.float(), &[rows, self.experts])?;
        if rows > 0 {
            planner.launch(abi::GroupRouter {
                logits: logits.address,
                biases: biases.address,
                output,
                rows: rows as i64,
                type_: type_code(logits.float()),
                experts: self.experts as i32,
                groups: self.groups as i32,
                group_top_k: self.group_top_k as i32,
                top_groups: self.top_groups as i32,
                top_k: self.top_k as i32,
                sentinel: self.sentinel,
            });
        }
        Ok(())
    }
}
