//! `SimplifiedLayerNormalization` and `SkipSimplifiedLayerNormalization`: the RMS norm, alone or after a sum.

mod projections;
mod terms;

use projections::Projections;
use terms::{Source, Term, gain_at};

use super::layer::Layer;
use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{axis_of, int32};
use super::{Loader, Node, Operator, Setup, Shape, product};
use crate::backend::{Kernel, abi, type_code};
use crate::error::{Error, Result};

pub const NORM: Schema =
    Schema { attributes: &[&["axis", "epsilon", "stash_type"]], ..Schema::onnx(1..=1, &["X", "scale"], check) };
pub const SKIP_NORM: Schema =
    Schema { attributes: &[&["epsilon"]], ..Schema::microsoft(&["input", "skip", "gamma", "bias"], check_with_skip) };

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Norm {
    fn name(&self) -> &'static str {
        "norm"
    }
}

pub struct Norm {
    /// The input, and any skip.
    pub terms: Vec<Term>,
    /// The first of those that are normalized.
    axis: i64,
    epsilon: f32,
    /// For each output, the place of its gain among the inputs.
    gains: Vec<usize>,
    projections: Projections,
}

fn check(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0])?;
    node.float(&[0, 1])?;
    node.attributes.int_among("stash_type", 1, &[1])?;
    let (axis, epsilon) = (node.int("axis", -1)?, node.attributes.float("epsilon", 1e-5)?);
    expect_plain_scale(node.input(0)?.input.shape.as_ref(), node.input(1)?.input.shape.as_ref(), axis)?;
    Ok(Box::new(Norm::new(1, axis, epsilon)))
}

/// The schema lets the scale broadcast, which no decoder uses. So each of its sizes that could be 1 must be the input's.
fn expect_plain_scale(input: Option<&Shape>, scale: Option<&Shape>, axis: i64) -> Result<()> {
    let scale = scale.ok_or_else(|| Error::Unsupported("the shape of the scale is unknown".into()))?;
    let normalized = match input {
        Some(input) => &input.0[axis_of(axis, input.0.len())?..],
        None if axis == -1 => &[None],
        None => return Err(Error::Unsupported("the rank of the input is unknown".into())),
    };
    let is_plain = |(size, own): (&Option<usize>, &Option<usize>)| match size {
        Some(_) => own == size,
        None => own.is_some_and(|own| own != 1),
    };
    if normalized.len() != scale.0.len() || !normalized.iter().zip(&scale.0).all(is_plain) {
        return Err(Error::Unsupported(format!("a scale of shape {scale} may not be that of the normalized axes")));
    }
    Ok(())
}

fn check_with_skip(node: &Node, _: Setup) -> Checked {
    node.expect_outputs(&[0, Norm::SUM])?;
    node.float(&[0, 1, 2, 3])?;
    let epsilon = node.attributes.float("epsilon", 1e-12)?;
    Ok(Box::new(Norm::new(2, -1, epsilon)))
}

impl Norm {
    /// Its place among the inputs.
    pub const BIAS: usize = 3;
    /// Its place among the outputs.
    pub const SUM: usize = 3;
    /// The places of the normalized ones.
    pub const OUTPUTS: [usize; abi::NORM_OUTPUTS as usize] = [0, 4, 5];

    fn new(terms: usize, axis: i64, epsilon: f32) -> Self {
        let (gains, terms) = (vec![terms], (0..terms).map(Term::of).collect());
        Self { terms, axis, epsilon, gains, projections: Projections::default() }
    }

    /// From now on the input, or the skip, is multiplied by `factor` first.
    pub fn take_scale(&mut self, side: usize, factor: f32) -> Option<()> {
        (self.terms.len() == 2).then(|| self.terms[side].factor *= factor)
    }

    /// The place of the gain among the inputs.
    pub fn gain(&self) -> usize {
        self.gains[0]
    }

    /// The epsilon of a norm without a skip.
    pub fn plain_epsilon(&self) -> Option<f32> {
        (self.terms.len() == 1).then_some(self.epsilon)
    }

    /// Its terms if `inner` makes the one on `side`, from inputs whose places now start at `first`. `None` if the
    /// kernel has no such form.
    pub fn terms_with(&self, side: usize, inner: &Self, first: usize) -> Option<Vec<Term>> {
        let (mut terms, other) = (self.terms.clone(), self.terms.get(1).and(self.terms.get(1 - side))?);
        terms[side].source = match &inner.terms[..] {
            _ if other.is_sum() || inner.terms.iter().any(Term::is_sum) => return None,
            [only] => only.moved(first).source,
            both if other.norm.is_none() => Source::Sum(both.iter().map(|term| term.moved(first)).collect()),
            _ => return None,
        };
        terms[side].norm = Some((first + inner.gain(), inner.epsilon));
        Some(terms)
    }

    /// If the sum is now normalized with the gain at the place `gain` too, the place of that output.
    pub fn add_output(&mut self, gain: usize, epsilon: f32) -> Option<usize> {
        let place = Self::OUTPUTS.get(self.gains.len()).filter(|_| epsilon == self.epsilon)?;
        self.gains.push(gain);
        Some(*place)
    }

    /// Whether it has room for a layer that reads the output `source`.
    pub fn may_project(&self, source: usize) -> bool {
        let count = self.projections.layers.len();
        count == 0 || (count < abi::NORM_PROJECTIONS as usize && source == self.projections.source)
    }

    /// Gives the place of the layer's output.
    pub fn add_projection(&mut self, source: usize, layer: Layer, channels: usize) -> usize {
        self.projections.source = source;
        self.projections.layers.push((layer, channels));
        projections::FIRST_PLACE + self.projections.layers.len() - 1
    }
}

impl Operator for Norm {
    /// The nodes are the norm, then those of any projections.
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        self.projections.load(&nodes[1..], loader)
    }

    fn reads_rows(&self, place: usize) -> bool {
        place < self.terms.len()
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let input = planner.tensor(self.terms[0].place())?;
        let (lead, normalized) = input.dims.split_at(axis_of(self.axis, input.dims.len())?);
        let float = input.float();
        let mut norm = abi::Norm {
            rows: product("the input", lead)? as i64,
            width: int32("the width", product("the input", normalized)?)?,
            type_: type_code(float),
            epsilon: self.epsilon,
            ..abi::Norm::default()
        };
        for (index, &place) in self.gains.iter().enumerate() {
            let name = if index == 0 && self.terms.len() == 2 { "gamma" } else { "scale" };
            norm.gains[index] = gain_at(planner, place, name, normalized)?;
        }
        if planner.optional(Self::BIAS).is_some() {
            norm.bias = gain_at(planner, Self::BIAS, "bias", normalized)?;
        }
        terms::plan(&self.terms, planner, normalized, &mut norm)?;
        for (output, place) in norm.outputs.iter_mut().zip(Self::OUTPUTS) {
            *output = planner.output(place, float, &input.dims)?;
        }
        norm.sum = planner.output(Self::SUM, float, &input.dims)?;
        self.projections.plan(planner, &input, norm)
    }
}
