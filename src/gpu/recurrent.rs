//! Chooses each recurrence's kernels, and lays out their scratch.

use std::sync::Arc;

use super::Device;
use super::backend::Pooled;
use super::executable::Take;
use super::overlap::kernel_as;
use crate::backend::{Buffer, Launch, Pointer, abi, float_of_code};
use crate::error::{Error, Result};
use crate::quant::zeroed;

/// Fewer go token by token, in less time than the two launches of the chunks take.
const MIN_CHUNKED_TOKENS: i32 = 12;

/// Fills in what the operator has left open. The launches share the scratch that this gives, if they need any.
pub fn complete(device: &'static Device, launches: &mut [Launch], take: Take) -> Result<[Option<Arc<dyn Buffer>>; 2]> {
    // The launch before the first is the last run's, which wrote the past.
    if let Some(first) = launches.first_mut().and_then(kernel_as::<abi::Recurrence>) {
        (first.past_is_older, first.convolution.packing.is_older) = (0, 0);
    }
    if let Some(first) = launches.first_mut().and_then(kernel_as::<abi::Convolution>) {
        first.packing.is_older = 0;
    }
    let launches = Vec::from_iter(launches.iter_mut().filter_map(kernel_as::<abi::Recurrence>));
    let (mut counters, mut records) = (0, 0);
    for launch in &launches {
        let sizes = scratch_sizes(launch)?;
        (counters, records) = (counters.max(sizes[0]), records.max(sizes[1]));
    }
    let scratch = [
        (counters > 0).then(|| zeros(device, counters)).transpose()?,
        (records > 0).then(|| take(records)).transpose()?,
    ];
    let [counters, records] = scratch.each_ref().map(|part| part.as_ref().map_or(Pointer::NULL, |part| part.pointer()));
    for launch in launches {
        let [counts, is_chunked] = scratch_sizes(launch)?.map(|bytes| bytes > 0);
        launch.counters = if counts { counters } else { Pointer::NULL };
        launch.records = if is_chunked { records } else { Pointer::NULL };
    }
    Ok(scratch)
}

fn zeros(device: &'static Device, bytes: usize) -> Result<Arc<dyn Buffer>> {
    let memory = Pooled::new(device, bytes)?;
    // SAFETY: it has that many bytes, and the pool's blocks are free in this stream's order.
    unsafe { device.send(memory.pointer(), &zeroed::<u8>(bytes)?) }?;
    Ok(Arc::new(memory))
}

fn is_packed(r: &abi::Recurrence) -> bool {
    r.packing.cumulative != Pointer::NULL
}

fn convolves_in_step(r: &abi::Recurrence) -> bool {
    r.convolution.table != Pointer::NULL
        && (r.tokens == 1 || r.packing.is_decode != 0 || (is_packed(r) && suits_chunks(r)))
        && r.query_heads == r.key_heads
        && r.value_size <= abi::MAX_KEY_SIZE
}

fn suits_chunks(r: &abi::Recurrence) -> bool {
    let element = float_of_code(r.type_).bytes();
    let is_aligned = |array: &abi::ByToken| (array.data.0 | (array.stride as usize * element)).is_multiple_of(16);
    let are_aligned = [r.query, r.key, r.value].iter().all(is_aligned) && r.output.0.is_multiple_of(16);
    r.tokens >= MIN_CHUNKED_TOKENS
        && r.packing.is_decode == 0
        && are_aligned
        && r.key_size % 8 == 0
        && r.value_size % 8 == 0
}

/// The bytes of `counters` and of `records`. Each is a multiple of 16.
fn scratch_sizes(r: &abi::Recurrence) -> Result<[usize; 2]> {
    let bytes = |is_needed: bool, factors: &[i64]| {
        let bytes =
            factors.iter().try_fold(4 * isize::from(is_needed), |bytes, &factor| bytes.checked_mul(factor as isize));
        bytes.map(isize::cast_unsigned).ok_or_else(|| Error::OutOfMemory("a recurrence's scratch is too large".into()))
    };
    let (batch, chunks) = (i64::from(r.batch), i64::from((r.tokens - 1) / abi::CHUNK_TOKENS + 1));
    let chunks = if is_packed(r) { batch + chunks } else { batch * chunks };
    Ok([
        bytes(convolves_in_step(r), &[batch, r.key_heads.into(), abi::COUNTERS_PER_KEY_HEAD.into()])?,
        bytes(suits_chunks(r), &[chunks, r.heads.into(), abi::CHUNK_FLOATS.into()])?,
    ])
}
