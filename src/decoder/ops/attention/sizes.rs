//! Checks one run's shapes and lengths. The kernels trust them.

use super::{
    Attention, COSINES, INPUTS, KEY, KEY_GAIN, LAST_POSITIONS, PAST_KEY, PAST_VALUE, QUERY, QUERY_GAIN, SINES, SINKS,
    TOTAL_LENGTH, VALUE,
};
use crate::decoder::ops::stated::expect_dims;
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::gpu::decoder::MAX_POSITIONS;
use crate::ops::{Shape, at_most, product};

/// All are within [`MAX_POSITIONS`].
pub struct Sizes {
    pub batch: usize,
    pub tokens: usize,
    pub past_capacity: usize,
    pub capacity: usize,
    pub rotary_size: usize,
}

impl Attention {
    pub(super) fn query_width(&self) -> usize {
        (self.heads + if self.is_packed { 2 * self.kv_heads } else { 0 }) * self.head_dim
    }

    pub(super) fn sizes(&self, step: &Step) -> Result<Sizes> {
        let [batch, tokens, _] = dims_of(step, QUERY)?;
        let [_, _, past_capacity, _] = step.optional(PAST_KEY).map_or(Ok([0; 4]), |_| dims_of(step, PAST_KEY))?;
        expect_each(step, &[QUERY], &[batch, tokens, self.query_width()])?;
        expect_each(step, &[KEY, VALUE], &[batch, tokens, self.kv_heads * self.head_dim])?;
        expect_each(step, &[PAST_KEY, PAST_VALUE], &[batch, self.kv_heads, past_capacity, self.head_dim])?;
        expect_each(step, &[SINKS], &[self.heads])?;
        expect_each(step, &[QUERY_GAIN, KEY_GAIN], &[self.head_dim])?;
        if tokens == 0 {
            return Err(Error::Invalid("input query: expected at least one token, found none".into()));
        }
        let total = total_length(step, tokens)?;
        at_most("the number of queries", product("the query", &[batch.max(1), tokens, self.heads])?, MAX_POSITIONS)?;
        at_most("the length of the context or the cache", total.max(past_capacity), MAX_POSITIONS)?;

        let longest = longest_length(step, batch, total)?;
        let (needed, what) = match self.window_cache {
            true => (self.window, "the sliding window"),
            false => (longest.saturating_sub(tokens), "the context before this step"),
        };
        if needed > past_capacity {
            let cause = format!("{what} has {needed} positions, which is past the cache's {past_capacity}");
            return Err(Error::Invalid(format!("input past_key: {cause}")));
        }
        let capacity = if self.window_cache { past_capacity } else { past_capacity.max(total) };
        let rotary_size = if self.rotates { self.rotary_size(step, longest)? } else { 0 };
        Ok(Sizes { batch, tokens, past_capacity, capacity, rotary_size })
    }

    fn rotary_size(&self, step: &Step, longest: usize) -> Result<usize> {
        let [positions, angles] = dims_of(step, COSINES)?;
        expect_each(step, &[SINES], &[positions, angles])?;
        if angles % 8 != 0 || !(1..=self.head_dim / 2).contains(&angles) {
            let expected = format!("a multiple of 8 columns, at most half the head size {}", self.head_dim);
            return Err(Error::Invalid(format!("input cos_cache: expected {expected}, found {angles}")));
        }
        if longest > positions {
            let cause = format!("a context of {longest} positions is past the rotary table's {positions}");
            return Err(Error::Invalid(format!("input cos_cache: {cause}")));
        }
        Ok(2 * angles)
    }
}

fn dims_of<const RANK: usize>(step: &Step, place: usize) -> Result<[usize; RANK]> {
    let (name, dims) = (INPUTS[place], step.dims(place)?);
    dims.try_into()
        .map_err(|_| Error::Invalid(format!("input {name}: expected rank {RANK}, found {}", Shape::of(dims))))
}

/// Of those inputs that are present.
fn expect_each(step: &Step, places: &[usize], expected: &[usize]) -> Result<()> {
    let mut present = places.iter().filter(|&&place| step.slot(place).is_some());
    present.try_for_each(|&place| expect_dims(INPUTS[place], step.dims(place)?, expected))
}

fn total_length(step: &Step, tokens: usize) -> Result<usize> {
    let found = match step.integers(TOTAL_LENGTH)?.values[..] {
        [total] if total >= tokens as i64 => return Ok(total as usize),
        [total] => total.to_string(),
        ref values => format!("{} values", values.len()),
    };
    Err(Error::Invalid(format!("input total_sequence_length: expected one value of at least {tokens}, found {found}")))
}

fn longest_length(step: &Step, batch: usize, total: usize) -> Result<usize> {
    let last_positions = step.integers(LAST_POSITIONS)?;
    // Early exports keep an axis of size 1.
    if last_positions.values.len() != batch {
        expect_each(step, &[LAST_POSITIONS], &[batch])?;
    }
    if let Some(last) = last_positions.values.iter().find(|last| !(0..total as i64).contains(last)) {
        let expected = format!("values from 0 to {}, which is total_sequence_length - 1", total - 1);
        return Err(Error::Invalid(format!("input seqlens_k: expected {expected}, found {last}")));
    }
    Ok(last_positions.values.iter().max().map_or(0, |&last| last as usize + 1))
}
