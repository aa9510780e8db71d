//! What a norm adds up. Fusions put other norms into it.

use crate::backend::{Pointer, abi};
use crate::error::Result;
use crate::ops::planner::Planner;
use crate::ops::shape::expect_dims;
use crate::ops::{Tensor, product};

/// Its source, normalized if it has a gain, times `factor`.
#[derive(Clone)]
pub struct Term {
    pub source: Source,
    /// The gain's place among the task's inputs, and the epsilon.
    pub norm: Option<(usize, f32)>,
    pub factor: f32,
}

#[derive(Clone)]
pub enum Source {
    /// By its place.
    Input(usize),
    /// An input and a skip, neither of which is a sum.
    Sum(Vec<Term>),
}

impl Term {
    pub const fn of(place: usize) -> Self {
        Self { source: Source::Input(place), norm: None, factor: 1.0 }
    }

    pub const fn is_sum(&self) -> bool {
        matches!(self.source, Source::Sum(_))
    }

    /// For a term that is no sum, if the inputs of its task now start at `first`.
    pub fn moved(&self, first: usize) -> Self {
        let norm = self.norm.map(|(gain, epsilon)| (first + gain, epsilon));
        Self { source: Source::Input(first + self.place()), norm, factor: self.factor }
    }

    /// Of the input whose shape it has.
    pub fn place(&self) -> usize {
        match &self.source {
            Source::Input(place) => *place,
            Source::Sum(terms) => terms[0].place(),
        }
    }

    fn scaling(&self, planner: &Planner, normalized: &[usize]) -> Result<abi::Scaling> {
        let (gain, epsilon) = match self.norm {
            Some((place, epsilon)) => (gain_at(planner, place, "scale", normalized)?, epsilon),
            None => (Pointer::NULL, 0.0),
        };
        Ok(abi::Scaling { gain, epsilon, factor: self.factor })
    }
}

pub fn gain_at(planner: &Planner, place: usize, name: &str, normalized: &[usize]) -> Result<Pointer> {
    let gain = planner.tensor(place)?;
    expect_dims(name, &gain.dims, normalized).map(|()| gain.address)
}

/// Gives `norm` the `terms`, an input and any skip.
pub fn plan(terms: &[Term], planner: &mut Planner, normalized: &[usize], norm: &mut abi::Norm) -> Result<()> {
    if let [input, skip] = terms {
        expect_skip(&planner.tensor(input.place())?, &planner.tensor(skip.place())?)?;
    }
    // The kernel takes a sum's terms first.
    let mut slot = if terms.iter().any(Term::is_sum) { 2 } else { 0 };
    for term in terms {
        let scaling = term.scaling(planner, normalized)?;
        match &term.source {
            Source::Sum(inner) => {
                norm.inner = scaling;
                plan(inner, planner, normalized, norm)?;
            }
            &Source::Input(place) => {
                let width = norm.width as usize;
                let rows = product("the input", &planner.tensor(place)?.dims)? / width.max(1);
                let (values, stride) = planner.rows(place, width)?;
                norm.terms[slot] = abi::Term { values, rows: rows as i64, stride: stride as i64, scaling };
                slot += 1;
            }
        }
    }
    Ok(())
}

/// The skip has the input's shape, or one sequence's for all of a batch.
fn expect_skip(input: &Tensor, skip: &Tensor) -> Result<()> {
    let is_shared = match input.dims[..] {
        [_, tokens, width] => skip.dims[..] == [tokens, width] || skip.dims[..] == [1, tokens, width],
        _ => false,
    };
    if is_shared { Ok(()) } else { expect_dims("skip", &skip.dims, &input.dims) }
}
