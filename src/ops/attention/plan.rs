//! The launch. With a shared cache it does not depend on the lengths, so one plan serves every step.

use super::paged::{self, CUMULATIVE, PAST_LENGTHS, SLOTS, TABLE};
use super::sizes::Sizes;
use super::{
    Attention, COSINES, GATE, KEY, KEY_GAIN, LAST_POSITIONS, PAST_KEY, PAST_VALUE, QUERY, QUERY_GAIN, SINES, SINKS,
    TOTAL_LENGTH, VALUE, VALUE_GAIN,
};
use crate::backend::{Kernel, Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::ops::planner::{Id, Planner};
use crate::ops::{Operator, product};

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Attention {
    fn name(&self) -> &'static str {
        "attention"
    }
}

impl Operator for Attention {
    fn arrange(&self, inputs: &mut Vec<Option<Id>>) {
        if self.paging.is_some() {
            paged::arrange(inputs);
        }
    }

    fn may_leave_on_device(&self, place: usize) -> bool {
        match self.paging {
            Some(_) => [CUMULATIVE, PAST_LENGTHS, TABLE, SLOTS].contains(&place),
            None => self.has_past && [LAST_POSITIONS, TOTAL_LENGTH].contains(&place),
        }
    }

    fn reads_rows(&self, place: usize) -> bool {
        [QUERY, KEY, VALUE, GATE].contains(&place)
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        if let Some(paging) = self.paging {
            return self.plan_paged(planner, paging);
        }
        let sizes = self.sizes(planner)?;
        let Sizes { batch, tokens, past_capacity, capacity, rotary_size, max_length } = sizes;
        let common = self.launch(planner, rotary_size)?;
        let output = planner.output(0, self.float, &[batch, tokens, self.output_width()])?;
        let present_key = self.present(planner, 1, &sizes)?;
        let present_value = self.present(planner, 2, &sizes)?;
        if batch == 0 {
            return Ok(());
        }
        let attention = abi::Attention {
            past_key: planner.address(PAST_KEY),
            past_value: planner.address(PAST_VALUE),
            present_key,
            present_value,
            last_positions: planner.upload(LAST_POSITIONS)?,
            output,
            batch: batch as i32,
            tokens: tokens as i32,
            past_capacity: past_capacity as i32,
            capacity: capacity as i32,
            max_length: max_length as i32,
            ..common
        };
        expect_caches_apart_or_one(&attention)?;
        planner.launch(attention);
        Ok(())
    }
}

impl Attention {
    /// One without its caches, its lengths and its output.
    pub(super) fn launch(&self, planner: &mut Planner, rotary_size: usize) -> Result<abi::Attention> {
        let (query, query_stride) = planner.rows(QUERY, self.query_width())?;
        let after_heads = |heads: usize| (query.at(heads * self.head_dim * self.float.bytes()), query_stride);
        let key_width = self.kv_heads * self.head_dim;
        let [(key, key_stride), (value, value_stride)] = match self.is_packed {
            true => [after_heads(self.heads), after_heads(self.heads + self.kv_heads)],
            false if self.paging.is_some_and(|paging| paging.is_latent) => [planner.rows(KEY, key_width)?; 2],
            false => [planner.rows(KEY, key_width)?, planner.rows(VALUE, key_width)?],
        };
        let (gate, gate_stride) = planner.rows(GATE, self.output_width())?;
        Ok(abi::Attention {
            query,
            key,
            value,
            cosines: if self.rotates { planner.address(COSINES) } else { Pointer::NULL },
            sines: if self.rotates { planner.address(SINES) } else { Pointer::NULL },
            query_gain: planner.address(QUERY_GAIN),
            key_gain: planner.address(KEY_GAIN),
            value_gain: planner.address(VALUE_GAIN),
            gate,
            sinks: planner.address(SINKS),
            query_stride: query_stride as i64,
            key_stride: key_stride as i64,
            value_stride: value_stride as i64,
            gate_stride: gate_stride as i64,
            type_: type_code(self.float),
            heads: self.heads as i32,
            kv_heads: self.kv_heads as i32,
            head_dim: self.head_dim as i32,
            value_dim: self.value_dim as i32,
            window: self.window as i32,
            window_cache: self.window_cache.into(),
            rotary_size: rotary_size as i32,
            rotary_offset: self.rotary_offset as i32,
            interleaved: self.interleaved.into(),
            smooth: self.smooth.into(),
            rounds_products: self.rounds_products.into(),
            scale: self.scale,
            softcap: self.softcap,
            query_epsilon: self.epsilons[QUERY],
            key_epsilon: self.epsilons[KEY],
            value_epsilon: self.epsilons[VALUE],
            // The back end chooses its tiles and its scratch.
            ..abi::Attention::default()
        })
    }

    /// The cache at output `place`. It may be a past's own buffer, and is scratch if the node omits it.
    fn present(&self, planner: &mut Planner, place: usize, sizes: &Sizes) -> Result<Pointer> {
        let Sizes { batch, past_capacity, capacity, .. } = *sizes;
        let dims = [batch, self.kv_heads, capacity, self.head_dim];
        let grows = capacity > past_capacity;
        match planner.output_over(place, self.float, &dims, [PAST_KEY, PAST_VALUE].into_iter().filter(|_| !grows)) {
            Ok(Pointer::NULL) if batch > 0 => {
                planner.scratch(product("the cache", &[product("the cache", &dims)?, self.float.bytes()])?)
            }
            Err(error) if grows && !matches!(error, Error::OutOfMemory(_)) => Err(error.within(format!(
                "a context of {capacity} positions is past the cache's {past_capacity}, and needs a larger one"
            ))),
            present => present,
        }
    }
}

/// One buffer may be both caches only where the key is also the value, as in latent attention.
fn expect_caches_apart_or_one(a: &abi::Attention) -> Result<()> {
    let is_one = a.present_key == a.present_value;
    let cause = if !is_one && (a.present_key == a.past_value || a.present_value == a.past_key) {
        "an output shares memory with an input that is not its own past"
    } else if is_one
        && ((a.key, a.key_stride) != (a.value, a.value_stride) || [a.key_gain, a.value_gain] != [Pointer::NULL; 2])
    {
        "outputs present_key and present_value share memory, but the key and the value differ"
    } else if is_one && a.past_key != a.past_value {
        "outputs present_key and present_value share memory, but inputs past_key and past_value do not"
    } else {
        return Ok(());
    };
    Err(Error::Invalid(cause.into()))
}
