//! A paged launch. It depends on the shapes alone, so one plan serves every step that has them.

use super::paged::{CUMULATIVE, PAST_LENGTHS, Paging, SLOTS, TABLE};
use super::{Attention, MAX_POSITIONS, PAST_KEY, PAST_VALUE, QUERY};
use crate::backend::{Pointer, abi};
use crate::error::{Error, Result};
use crate::ops::planner::{IntegerInputs, Planner};
use crate::ops::shape::{expect_dims, int32};
use crate::ops::{Dims, Shape, at_most, product, with_width};

/// What the lengths must fit.
#[derive(Clone, Copy)]
struct Bounds {
    tokens: usize,
    /// Of a row of the table.
    capacity: usize,
    rotary_positions: usize,
    packed_decode: bool,
}

impl Attention {
    pub(super) fn plan_paged(&self, planner: &mut Planner, paging: Paging) -> Result<()> {
        let query = planner.tensor(QUERY)?.dims;
        let ([tokens, _] | [1, tokens, _]) = query[..] else {
            return Err(wrong_shape("query", "[tokens, width] or [1, tokens, width]", &query));
        };
        self.expect_widths(planner, &query)?;
        at_most("the number of queries", product("the query", &[tokens, self.heads])?, MAX_POSITIONS)?;
        let [count, size] = self.pool(planner, paging)?;
        let [batch, table_width] = table(planner, tokens)?;
        let capacity = product("the table", &[table_width, size])?;
        at_most("the length of a row of block_table, in positions,", capacity, MAX_POSITIONS)?;
        let [rotary_positions, rotary_size] = self.rotary_table(planner)?;
        let packed_decode = paging.packed_decode && tokens == batch;
        if planner.optional(CUMULATIVE).or(planner.optional(PAST_LENGTHS)).is_none() {
            let bounds = Bounds { tokens, capacity, rotary_positions, packed_decode };
            planner.depend_on(move |inputs| bounds.expect_lengths(inputs))?;
        }
        if planner.optional(SLOTS).is_none() {
            planner.depend_on(move |inputs| expect_slots(inputs, count * size))?;
        }

        let common = self.launch(planner, rotary_size)?;
        let output = planner.output(0, self.float, &with_width(&query, self.output_width()))?;
        let keys = planner.output_in_place(1, PAST_KEY)?;
        let values = if paging.is_latent { keys } else { planner.output_in_place(2, PAST_VALUE)? };
        if tokens == 0 {
            return Ok(());
        }
        if !paging.is_latent && keys.0.abs_diff(values.0) < planner.tensor(PAST_KEY)?.bytes {
            return Err(Error::Invalid("key_cache and value_cache share memory".into()));
        }
        if batch == 0 || count == 0 || capacity.min(rotary_positions) == 0 {
            let expected = "at least one sequence, block, column of block_table and row of cos_cache";
            return Err(Error::Invalid(format!("{tokens} tokens need {expected}")));
        }
        let pages = abi::Pages {
            cumulative: planner.upload(CUMULATIVE)?,
            past_lengths: planner.upload(PAST_LENGTHS)?,
            table: planner.upload(TABLE)?,
            slots: if integer_dims(planner, SLOTS)?.is_some() { planner.upload(SLOTS)? } else { Pointer::NULL },
            count: count as i32,
            size: size as i32,
            table_width: table_width as i32,
            heads_first: paging.heads_first.into(),
            packed_decode: packed_decode.into(),
        };
        planner.launch(abi::Attention {
            past_key: keys,
            past_value: values,
            present_key: keys,
            present_value: values,
            output,
            pages,
            batch: batch as i32,
            tokens: tokens as i32,
            past_capacity: capacity as i32,
            capacity: capacity as i32,
            max_length: capacity.min(rotary_positions) as i32,
            ..common
        });
        Ok(())
    }

    /// The number of blocks, and their size.
    fn pool(&self, planner: &Planner, paging: Paging) -> Result<[usize; 2]> {
        let (dims, kv_heads, head_dim) = (planner.tensor(PAST_KEY)?.dims, self.kv_heads, self.head_dim);
        let [count, mut size, mut heads, _] = dims[..] else {
            return Err(wrong_shape("key_cache", "of rank 4", &dims));
        };
        if paging.heads_first {
            (size, heads) = (heads, size);
        }
        if [heads, dims[3]] != [kv_heads, head_dim] {
            return Err(wrong_shape("key_cache", &format!("with {kv_heads} heads of size {head_dim}"), &dims));
        }
        if size < abi::MIN_PAGE_SIZE as usize || !size.is_power_of_two() {
            let expected = format!("whose block size is a power of two from {}", abi::MIN_PAGE_SIZE);
            return Err(wrong_shape("key_cache", &expected, &dims));
        }
        planner.optional(PAST_VALUE).map_or(Ok(()), |values| expect_dims("value_cache", &values.dims, &dims))?;
        int32("the number of rows in key_cache", product("the cache", &dims[..3])?).map(|_| [count, size])
    }
}

/// The number of sequences, and the table's width.
fn table(planner: &mut Planner, tokens: usize) -> Result<[usize; 2]> {
    let dims = integer_dims(planner, TABLE)?.unwrap_or_default();
    let [batch, width] = dims[..] else { return Err(wrong_shape("block_table", "of rank 2", &dims)) };
    at_most("the size of block_table", product("the table", &[batch, width.max(1)])?, MAX_POSITIONS)?;
    let lists = [
        (CUMULATIVE, "cumulative_sequence_length", batch + 1),
        (PAST_LENGTHS, "past_seqlens", batch),
        (SLOTS, "slot_mapping", tokens),
    ];
    for (place, name, length) in lists {
        integer_dims(planner, place)?.map_or(Ok(()), |dims| expect_dims(name, &dims, &[length]))?;
    }
    Ok([batch, width])
}

/// Of an input on the host or on the device. `None` if it is omitted.
fn integer_dims(planner: &mut Planner, place: usize) -> Result<Option<Dims>> {
    match planner.optional(place) {
        Some(tensor) => Ok(Some(tensor.dims)),
        None => planner.depend_on(move |inputs| Ok(inputs.optional(place).map(|input| Dims::from_slice(&input.dims)))),
    }
}

impl Bounds {
    fn expect_lengths(self, inputs: IntegerInputs) -> Result<()> {
        let (cumulative, past_lengths) = (&inputs.required(CUMULATIVE)?.values, &inputs.required(PAST_LENGTHS)?.values);
        let refuse = |name: &str, cause: String| Err(Error::Invalid(format!("input {name}: {cause}")));
        if cumulative[0] != 0 || !cumulative.is_sorted() || cumulative[cumulative.len() - 1] > self.tokens as i64 {
            let expected = format!("values that start at 0, never fall, and end within the {} tokens", self.tokens);
            return refuse("cumulative_sequence_length", format!("expected {expected}"));
        }
        for (index, (range, &past)) in cumulative.windows(2).zip(past_lengths).enumerate() {
            if range[0] == range[1] {
                continue;
            }
            if self.packed_decode && range != [index as i64, index as i64 + 1] {
                let cause = format!("packed_decode promises that token {index} is the only one of sequence {index}");
                return refuse("cumulative_sequence_length", cause);
            }
            if past < 0 {
                return refuse("past_seqlens", format!("expected no negative length, found {past}"));
            }
            let length = (past + range[1] - range[0]) as usize;
            for (name, room) in [("block_table", self.capacity), ("cos_cache", self.rotary_positions)] {
                if length > room {
                    return refuse(name, format!("sequence {index} has {length} positions, which is past its {room}"));
                }
            }
        }
        Ok(())
    }
}

fn expect_slots(inputs: IntegerInputs, count: usize) -> Result<()> {
    let slots = inputs.optional(SLOTS).map_or(&[][..], |slots| &slots.values);
    match slots.iter().find(|slot| !(-1..count as i64).contains(slot)) {
        Some(slot) => {
            Err(Error::Invalid(format!("input slot_mapping: expected -1 or one of {count} slots, found {slot}")))
        }
        None => Ok(()),
    }
}

fn wrong_shape(name: &str, expected: &str, found: &[usize]) -> Error {
    Error::Invalid(format!("input {name}: expected a shape {expected}, found {}", Shape::of(found)))
}
