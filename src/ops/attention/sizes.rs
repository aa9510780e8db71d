//! Checks one run's shapes and lengths. The kernels trust them.

use super::{
    Attention, COSINES, INPUTS, KEY, KEY_GAIN, LAST_POSITIONS, MAX_POSITIONS, PAST_KEY, PAST_VALUE, QUERY, QUERY_GAIN,
    SINES, SINKS, TOTAL_LENGTH, VALUE,
};
use crate::error::{Error, Result};
use crate::ops::planner::{IntegerInputs, Planner};
use crate::ops::shape::expect_dims;
use crate::ops::{Shape, at_most, product, with_width};

/// All are within [`MAX_POSITIONS`].
#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub tokens: usize,
    pub past_capacity: usize,
    pub capacity: usize,
    pub rotary_size: usize,
    /// The longest sequence that the caches and the rotary table have room for.
    pub max_length: usize,
}

impl Attention {
    pub(super) fn query_width(&self) -> usize {
        (self.heads + if self.is_packed { 2 * self.kv_heads } else { 0 }) * self.head_dim
    }

    /// Of the new tokens, whose other axes are those of `query`, and of the sinks and the gains.
    pub(super) fn expect_widths(&self, planner: &Planner, query: &[usize]) -> Result<()> {
        expect_each(planner, &[QUERY], &with_width(query, self.query_width()))?;
        expect_each(planner, &[KEY, VALUE], &with_width(query, self.kv_heads * self.head_dim))?;
        expect_each(planner, &[SINKS], &[self.heads])?;
        expect_each(planner, &[QUERY_GAIN, KEY_GAIN], &[self.head_dim])
    }

    pub(super) fn sizes(&self, planner: &mut Planner) -> Result<Sizes> {
        let [batch, tokens, _] = dims_of(planner, QUERY)?;
        let [_, _, past_capacity, _] = planner.optional(PAST_KEY).map_or(Ok([0; 4]), |_| dims_of(planner, PAST_KEY))?;
        self.expect_widths(planner, &[batch, tokens, 0])?;
        expect_each(planner, &[PAST_KEY, PAST_VALUE], &[batch, self.kv_heads, past_capacity, self.head_dim])?;
        if tokens == 0 {
            return Err(Error::Invalid("input query: expected at least one token, found none".into()));
        }
        at_most("the number of queries", product("the query", &[batch.max(1), tokens, self.heads])?, MAX_POSITIONS)?;
        let [rotary_positions, rotary_size] = self.rotary_table(planner)?;
        let sizes = Sizes { batch, tokens, past_capacity, capacity: 0, rotary_size, max_length: 0 };
        let attention = *self;
        let capacity = if planner.optional(LAST_POSITIONS).or(planner.optional(TOTAL_LENGTH)).is_some() {
            self.fixed_capacity(planner, sizes)?
        } else {
            planner.depend_on(move |inputs| attention.capacity(inputs, sizes, rotary_positions))?
        };
        let max_length = rotary_positions.min(if self.window_cache { MAX_POSITIONS } else { capacity });
        if max_length == 0 && batch > 0 {
            return Err(Error::Invalid("input cos_cache: expected at least one position, found none".into()));
        }
        Ok(Sizes { capacity, max_length, ..sizes })
    }

    /// Where a length stays on the device, a cache cannot grow, and the kernels clamp the lengths.
    fn fixed_capacity(&self, planner: &mut Planner, sizes: Sizes) -> Result<usize> {
        let Sizes { batch, tokens, past_capacity, .. } = sizes;
        at_most("the length of the cache", past_capacity, MAX_POSITIONS)?;
        let needed = if self.window_cache { self.window } else { tokens };
        if needed > past_capacity {
            let cause =
                format!("with integers=device it must have room for {needed} positions, and has {past_capacity}");
            return Err(Error::Invalid(format!("input past_key: {cause}")));
        }
        let count = match planner.optional(LAST_POSITIONS) {
            Some(last_positions) => last_positions.bytes / size_of::<i32>(),
            None => planner.depend_on(|inputs| Ok(inputs.required(LAST_POSITIONS)?.values.len()))?,
        };
        expect_dims(INPUTS[LAST_POSITIONS], &[count], &[batch]).map(|()| past_capacity)
    }

    /// Checks the lengths, and gives the present cache's capacity.
    fn capacity(&self, inputs: IntegerInputs, sizes: Sizes, rotary_positions: usize) -> Result<usize> {
        let Sizes { batch, tokens, past_capacity, .. } = sizes;
        let total = total_length(inputs, tokens)?;
        at_most("the length of the context or the cache", total.max(past_capacity), MAX_POSITIONS)?;
        let longest = longest_length(inputs, batch, total)?;
        let (needed, what) = match self.window_cache {
            true => (self.window, "the sliding window"),
            false => (longest.saturating_sub(tokens), "the context before this step"),
        };
        if needed > past_capacity {
            let cause = format!("{what} has {needed} positions, which is past the cache's {past_capacity}");
            return Err(Error::Invalid(format!("input past_key: {cause}")));
        }
        if longest > rotary_positions {
            let cause = format!("a context of {longest} positions is past the rotary table's {rotary_positions}");
            return Err(Error::Invalid(format!("input cos_cache: {cause}")));
        }
        Ok(if self.window_cache { past_capacity } else { past_capacity.max(total) })
    }

    /// Its positions, and how many of a head's elements it rotates.
    pub(super) fn rotary_table(&self, planner: &Planner) -> Result<[usize; 2]> {
        if !self.rotates {
            return Ok([usize::MAX, 0]);
        }
        let [positions, angles] = dims_of(planner, COSINES)?;
        expect_each(planner, &[SINES], &[positions, angles])?;
        if angles % 8 != 0 || !(1..=(self.head_dim - self.rotary_offset) / 2).contains(&angles) {
            let offset = if self.rotary_offset > 0 { " less rotary_offset" } else { "" };
            let expected = format!("a multiple of 8 columns, at most half the head size {}{offset}", self.head_dim);
            return Err(Error::Invalid(format!("input cos_cache: expected {expected}, found {angles}")));
        }
        Ok([positions, 2 * angles])
    }
}

fn dims_of<const RANK: usize>(planner: &Planner, place: usize) -> Result<[usize; RANK]> {
    let (name, dims) = (INPUTS[place], planner.tensor(place)?.dims);
    dims[..]
        .try_into()
        .map_err(|_| Error::Invalid(format!("input {name}: expected rank {RANK}, found {}", Shape::of(&dims))))
}

/// Of those inputs that are present.
fn expect_each(planner: &Planner, places: &[usize], expected: &[usize]) -> Result<()> {
    let mut present = places.iter().filter_map(|&place| Some((INPUTS[place], planner.optional(place)?)));
    present.try_for_each(|(name, tensor)| expect_dims(name, &tensor.dims, expected))
}

fn total_length(inputs: IntegerInputs, tokens: usize) -> Result<usize> {
    let found = match inputs.required(TOTAL_LENGTH)?.values[..] {
        [total] if total >= tokens as i64 => return Ok(total as usize),
        [total] => total.to_string(),
        ref values => format!("{} values", values.len()),
    };
    Err(Error::Invalid(format!("input total_sequence_length: expected one value of at least {tokens}, found {found}")))
}

fn longest_length(inputs: IntegerInputs, batch: usize, total: usize) -> Result<usize> {
    let last_positions = inputs.required(LAST_POSITIONS)?;
    // Early exports keep an axis of size 1.
    if last_positions.values.len() != batch {
        expect_dims(INPUTS[LAST_POSITIONS], &last_positions.dims, &[batch])?;
    }
    if let Some(last) = last_positions.values.iter().find(|last| !(0..total as i64).contains(last)) {
        let expected = format!("values from 0 to {}, which is total_sequence_length - 1", total - 1);
        return Err(Error::Invalid(format!("input seqlens_k: expected {expected}, found {last}")));
    }
    Ok(last_positions.values.iter().max().map_or(0, |&last| last as usize + 1))
}
