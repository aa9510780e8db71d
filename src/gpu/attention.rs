//! Chooses attention's tiles, and lays out its scratch.

use super::Device;
use super::backend::Pooled;
use crate::backend::{Buffer, Pointer, abi, float_of_code};
use crate::error::{Error, Result};

/// About as many blocks as one multiprocessor holds at once.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// One thread merges them all.
const MAX_SPLITS: usize = 32;

/// Fills in what the operator has left open. The launches share the scratch that this gives, if they need any.
pub fn complete(device: &'static Device, mut launches: Vec<&mut abi::Attention>) -> Result<Option<Pooled>> {
    let mut bytes = 0;
    for attention in &mut launches {
        choose_tiles(attention, device.machine().multiprocessors);
        bytes = bytes.max(scratch_sizes(attention)?.iter().sum());
    }
    let scratch = (bytes > 0).then(|| Pooled::new(device, bytes)).transpose()?;
    let start = scratch.as_ref().map_or(Pointer::NULL, Pooled::pointer);
    for attention in launches {
        let [staged, partials] = scratch_sizes(attention)?;
        attention.staged = if staged > 0 { start } else { Pointer::NULL };
        attention.partials = if partials > 0 { start.at(staged) } else { Pointer::NULL };
    }
    Ok(scratch)
}

/// The rows of a block's tile, and among how many blocks its context is split to fill the GPU.
fn choose_tiles(a: &mut abi::Attention, multiprocessors: usize) {
    let rows = (a.tokens * (a.heads / a.kv_heads)) as usize;
    let (tile_rows, keys_worth_a_block) = if rows <= 16 { (16, 128) } else { (64, 256) };
    let blocks = (a.batch * a.kv_heads) as usize * rows.div_ceil(tile_rows);
    let wanted = (a.capacity.min(a.window) as usize).div_ceil(keys_worth_a_block);
    a.tile_rows = tile_rows as i32;
    a.splits = wanted.min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors / blocks).clamp(1, MAX_SPLITS) as i32;
}

/// The bytes of `staged` and of `partials`. Each is a multiple of 16.
fn scratch_sizes(a: &abi::Attention) -> Result<[usize; 2]> {
    let bytes = |is_needed: bool, factors: &[i32]| {
        let bytes =
            factors.iter().try_fold(isize::from(is_needed), |bytes, &factor| bytes.checked_mul(factor as isize));
        bytes.map(isize::cast_unsigned).ok_or_else(|| Error::OutOfMemory("attention's scratch is too large".into()))
    };
    let element = float_of_code(a.type_).bytes() as i32;
    Ok([
        bytes(a.window_cache != 0, &[2, a.batch, a.capacity + a.tokens, a.kv_heads, a.head_dim, element])?,
        bytes(a.splits > 1, &[a.batch, a.tokens, a.heads, a.splits, a.head_dim + abi::PARTIAL_EXTRA, 4])?,
    ])
}
