//! Chooses attention's tiles, and lays out its scratch.

use std::sync::Arc;

use super::Device;
use super::executable::Take;
use super::overlap::kernel_as;
use super::plan::tile::Machine;
use crate::backend::{Buffer, Launch, Pointer, abi, float_of_code};
use crate::error::{Error, Result};

/// Enough to even out their times.
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// Hopper's kernel does not split a context. Up to this window, that does not matter however few its blocks are.
const SHORT_WINDOW: i32 = 1024;

/// However many the sequences of one token are, a long one may have this many splits, or it would run alone at the end.
const SPLITS_AMONG_MANY: usize = 4;

/// Fills in what the operator has left open. The launches share the scratch that this gives, if they need any.
pub fn complete(device: &'static Device, launches: &mut [Launch], take: Take) -> Result<Option<Arc<dyn Buffer>>> {
    let (mut launches, mut bytes) = (Vec::from_iter(launches.iter_mut().filter_map(kernel_as::<abi::Attention>)), 0);
    for attention in &mut launches {
        attention.is_aligned = is_aligned(attention).into();
        choose_tiles(attention, &device.machine());
        if is_paged(attention) {
            choose_single_splits(attention, &device.machine());
        }
        bytes = bytes.max(scratch_sizes(attention)?.iter().sum());
    }
    let scratch = (bytes > 0).then(|| take(bytes)).transpose()?;
    let start = scratch.as_ref().map_or(Pointer::NULL, |scratch| scratch.pointer());
    for attention in launches {
        let [staged, partials] = scratch_sizes(attention)?;
        attention.staged = if staged > 0 { start } else { Pointer::NULL };
        attention.partials = if partials > 0 { start.at(staged) } else { Pointer::NULL };
    }
    Ok(scratch)
}

/// The rows of a block's tile, and among how many blocks its context is split to fill the GPU.
fn choose_tiles(a: &mut abi::Attention, machine: &Machine) {
    let (rows, multiprocessors) = ((a.tokens * (a.heads / a.kv_heads)) as usize, machine.multiprocessors);
    let heads = (batch_axis(a) * a.kv_heads) as usize;
    let hopper_tiles = rows / abi::HOPPER_TILE as usize;
    let has_tall_tile = a.head_dim * float_of_code(a.type_).bytes() as i32 <= abi::TALL_TILE_BYTES;
    // The other kernel is the slower by far where it has only short tiles.
    let enough_tiles = multiprocessors.div_ceil(if has_tall_tile { 2 } else { 8 });
    let fills_gpu = heads * hopper_tiles >= enough_tiles;
    if machine.has_sm90a && suits_hopper(a) && hopper_tiles > 0 && (fills_gpu || a.window <= SHORT_WINDOW) {
        (a.tile_rows, a.splits) = (abi::HOPPER_TILE, 1);
        return;
    }
    let (tile_rows, keys_worth_a_block) = if rows > 16 && has_tall_tile { (64, 256) } else { (16, shortest_split(a)) };
    let blocks = heads * rows.div_ceil(tile_rows);
    // One decoding block on each multiprocessor is the fastest, if they come out about even.
    let is_even = tile_rows == 16 && BLOCKS_PER_MULTIPROCESSOR * blocks <= multiprocessors;
    let most = if is_even { 1 } else { BLOCKS_PER_MULTIPROCESSOR } * multiprocessors / blocks;
    let wanted = (a.capacity.min(a.window) as usize).div_ceil(keys_worth_a_block);
    a.tile_rows = tile_rows as i32;
    a.split_keys = keys_worth_a_block as i32;
    a.splits = wanted.min(most).clamp(1, abi::MAX_SPLITS as usize) as i32;
}

/// The splits of a paged step's sequences of one token. Only the GPU knows their lengths.
fn choose_single_splits(a: &mut abi::Attention, machine: &Machine) {
    // The launch that keeps that promise writes where the table says.
    a.pages.packed_decode &= i32::from(a.pages.slots == Pointer::NULL);
    if a.pages.packed_decode != 0 {
        a.splits = 1;
    } else if a.batch == 1 {
        return;
    }
    let blocks = (a.batch * a.kv_heads) as usize * ((a.heads / a.kv_heads) as usize).div_ceil(16);
    let at_once = machine.multiprocessors * if a.head_dim <= 128 { 3 } else { 1 };
    // The more blocks there are without splits, the longer a context must be for those to pay.
    let (most, tiles_of_keys) = match blocks {
        _ if a.batch == 1 => (machine.multiprocessors / blocks, 1),
        _ if 6 * blocks <= at_once => (at_once / blocks, (blocks / 16).clamp(1, 4)),
        _ if blocks < at_once => (2 * at_once / blocks, 4),
        _ => (SPLITS_AMONG_MANY, 48),
    };
    let keys = tiles_of_keys * shortest_split(a);
    let wanted = (a.capacity.min(a.window) as usize).div_ceil(keys);
    a.single_split_keys = keys as i32;
    a.single_splits = wanted.min(most).clamp(1, abi::MAX_SPLITS as usize) as i32;
}

/// For tiles of 16 rows it is one tile of keys, which arrives while the previous launch ends.
fn shortest_split(a: &abi::Attention) -> usize {
    match a.head_dim {
        ..=64 => 128,
        65..=256 => 64,
        _ => 32,
    }
}

fn is_paged(a: &abi::Attention) -> bool {
    a.pages.table != Pointer::NULL
}

/// How many times the step has `tokens`.
fn batch_axis(a: &abi::Attention) -> i32 {
    if is_paged(a) { 1 } else { a.batch }
}

fn is_aligned(a: &abi::Attention) -> bool {
    let heads = [a.query, a.key, a.value, a.gate, a.output, a.past_key, a.past_value, a.present_key, a.present_value];
    let tables = [a.cosines, a.sines, a.query_gain, a.key_gain, a.value_gain];
    let strides = [a.query_stride, a.key_stride, a.value_stride, a.gate_stride];
    let element = float_of_code(a.type_).bytes();
    heads.iter().chain(&tables).all(|array| array.0.is_multiple_of(16))
        && strides.iter().all(|&stride| (stride as usize * element).is_multiple_of(16))
}

fn suits_hopper(a: &abi::Attention) -> bool {
    let rows = i64::from(a.batch) * i64::from(a.kv_heads) * i64::from(a.capacity + a.tokens);
    let has_few_rows = is_paged(a) || rows <= i32::MAX.into();
    a.type_ != abi::F32 && a.softcap == 0.0 && a.scale > 0.0 && a.is_aligned != 0 && has_few_rows
}

/// The bytes of `staged` and of `partials`. Each is a multiple of 16.
fn scratch_sizes(a: &abi::Attention) -> Result<[usize; 2]> {
    let too_large = || Error::OutOfMemory("attention's scratch is too large".into());
    let bytes = |is_needed: bool, factors: &[i32]| {
        let bytes =
            factors.iter().try_fold(isize::from(is_needed), |bytes, &factor| bytes.checked_mul(factor as isize));
        bytes.map(isize::cast_unsigned).ok_or_else(too_large)
    };
    let element = float_of_code(a.type_).bytes() as i32;
    let caches = if a.present_key == a.present_value { 1 } else { 2 };
    let staged = if is_paged(a) {
        let tiles = (a.tokens * (a.heads / a.kv_heads) + 15) / 16 + a.batch;
        bytes(a.pages.packed_decode == 0, &[tiles, abi::LISTED_TILE_BYTES])?
    } else {
        bytes(a.window_cache != 0, &[caches, a.batch, a.capacity + a.tokens, a.kv_heads, a.head_dim, element])?
    };
    let partials = |tokens, splits| bytes(splits > 1, &[tokens, a.heads, splits, a.head_dim + abi::PARTIAL_EXTRA, 4]);
    match partials(batch_axis(a) * a.tokens, a.splits)?.max(partials(a.batch, a.single_splits)?) {
        partials if partials / 4 <= i32::MAX as usize => Ok([staged, partials]),
        _ => Err(too_large()),
    }
}
