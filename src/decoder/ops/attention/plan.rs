//! One run's launch. With a shared cache it does not depend on the lengths, so that a recording serves every step.

use super::sizes::Sizes;
use super::{
    Attention, COSINES, KEY, KEY_GAIN, LAST_POSITIONS, PAST_KEY, PAST_VALUE, QUERY, QUERY_GAIN, SINES, SINKS, VALUE,
};
use crate::decoder::step::Step;
use crate::error::{Error, Result};
use crate::gpu::Pointer;
use crate::gpu::decoder::{self as abi, Kernel, type_code};
use crate::ops::product;

/// About as many blocks as one multiprocessor holds at once.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// One thread merges them all.
const MAX_SPLITS: usize = 32;

impl Attention {
    pub fn plan(&self, step: &mut Step) -> Result<()> {
        let sizes = self.sizes(step)?;
        let Sizes { batch, tokens, past_capacity, capacity, rotary_size } = sizes;
        let output = step.output(0, self.float, &[batch, tokens, self.heads * self.head_dim])?;
        let (present_key, present_value) = (self.present(step, 1, &sizes)?, self.present(step, 2, &sizes)?);
        if batch == 0 {
            return Ok(());
        }
        if present_key == present_value {
            return Err(Error::Invalid("outputs present_key and present_value share memory".into()));
        }
        let (tile_rows, splits) = self.tiling(&sizes, step.multiprocessors());
        let (query, key_width) = (address(step, QUERY), self.kv_heads * self.head_dim);
        let after_heads = |heads: usize| query.at(heads * self.head_dim * self.float.bytes());
        let (key, value, key_stride) = match self.is_packed {
            true => (after_heads(self.heads), after_heads(self.heads + self.kv_heads), self.query_width()),
            false => (address(step, KEY), address(step, VALUE), key_width),
        };
        let staged = [2, batch, capacity + tokens, key_width, self.float.bytes()];
        let partials = [batch, tokens, self.heads, splits, self.head_dim + abi::PARTIAL_EXTRA, size_of::<f32>()];
        let attention = abi::Attention {
            query,
            key,
            value,
            past_key: address(step, PAST_KEY),
            past_value: address(step, PAST_VALUE),
            present_key,
            present_value,
            last_positions: step.on_device(LAST_POSITIONS)?,
            cosines: if self.rotates { address(step, COSINES) } else { Pointer::NULL },
            sines: if self.rotates { address(step, SINES) } else { Pointer::NULL },
            query_gain: address(step, QUERY_GAIN),
            key_gain: address(step, KEY_GAIN),
            sinks: address(step, SINKS),
            output,
            staged: if self.window_cache { scratch(step, &staged)? } else { Pointer::NULL },
            partials: if splits > 1 { scratch(step, &partials)? } else { Pointer::NULL },
            query_stride: self.query_width() as i64,
            key_stride: key_stride as i64,
            graph_type: type_code(self.float),
            batch: batch as i32,
            tokens: tokens as i32,
            heads: self.heads as i32,
            kv_heads: self.kv_heads as i32,
            head_dim: self.head_dim as i32,
            past_capacity: past_capacity as i32,
            capacity: capacity as i32,
            window: self.window as i32,
            window_cache: self.window_cache.into(),
            rotary_size: rotary_size as i32,
            interleaved: self.interleaved.into(),
            smooth: self.smooth.into(),
            tile_rows: tile_rows as i32,
            splits: splits as i32,
            scale: self.scale,
            softcap: self.softcap,
            query_epsilon: self.query_epsilon,
            key_epsilon: self.key_epsilon,
            reserved: 0,
        };
        step.launch(Kernel::Attention(attention));
        Ok(())
    }

    /// The cache at output `place`. It may be its past's own buffer, and is scratch if the node omits it.
    fn present(&self, step: &mut Step, place: usize, sizes: &Sizes) -> Result<Pointer> {
        let Sizes { batch, past_capacity, capacity, .. } = *sizes;
        let (dims, past) = ([batch, self.kv_heads, capacity, self.head_dim], [PAST_KEY, PAST_VALUE][place - 1]);
        let grows = capacity > past_capacity;
        match step.output_over(place, self.float, &dims, (!grows).then_some(past)) {
            Ok(Pointer::NULL) if batch > 0 => scratch(step, &[product("the cache", &dims)?, self.float.bytes()]),
            Err(error) if grows && !matches!(error, Error::OutOfMemory(_)) => Err(error.within(format!(
                "a context of {capacity} positions is past the cache's {past_capacity}, and needs a larger one"
            ))),
            present => present,
        }
    }

    /// The rows of a block's tile, and among how many blocks its context is split to fill the GPU.
    fn tiling(&self, sizes: &Sizes, multiprocessors: usize) -> (usize, usize) {
        let rows = sizes.tokens * (self.heads / self.kv_heads);
        let (tile_rows, keys_worth_a_block) = if rows <= 16 { (16, 128) } else { (64, 256) };
        let blocks = sizes.batch * self.kv_heads * rows.div_ceil(tile_rows);
        let wanted = sizes.capacity.min(self.window).div_ceil(keys_worth_a_block);
        (tile_rows, wanted.min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors / blocks).clamp(1, MAX_SPLITS))
    }
}

/// Null for an input that is omitted or empty.
fn address(step: &Step, place: usize) -> Pointer {
    step.optional(place).filter(|tensor| tensor.bytes > 0).map_or(Pointer::NULL, |tensor| tensor.address)
}

fn scratch(step: &mut Step, factors: &[usize]) -> Result<Pointer> {
    step.scratch(product("attention's scratch", factors)?)
}
