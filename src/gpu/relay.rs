//! Runs an operator on a device when its tensors are in the host's memory, or the other way round.

use super::{Device, Pointer, Stream};
use crate::error::Result;
use crate::quant::zeroed;

/// Pooled blocks, which go back when this is dropped.
struct Blocks<'a> {
    device: &'a Device,
    taken: Vec<Pointer>,
}

impl Blocks<'_> {
    fn take(&mut self, bytes: usize) -> Result<Pointer> {
        let block = self.device.allocate(bytes)?;
        self.taken.push(block);
        Ok(block)
    }
}

impl Drop for Blocks<'_> {
    fn drop(&mut self) {
        self.taken.iter().for_each(|&block| self.device.free(block));
    }
}

/// Gives `work` a stream, copies of `inputs` and room for `output` on the device, and waits for the result.
pub fn relay(
    device: &Device,
    inputs: &[&[u8]],
    output: &mut [u8],
    work: impl FnOnce(Stream, &[Pointer], Pointer) -> Result<()>,
) -> Result<()> {
    let (stream, mut blocks) = (device.stream()?, Blocks { device, taken: Vec::new() });
    let enqueue = || {
        for input in inputs {
            let (to, from) = (blocks.take(input.len())?, Pointer(input.as_ptr().expose_provenance()));
            // SAFETY: the stream is ours, and the input outlives the wait below.
            unsafe { device.copy(stream, to, from, input.len()) }?;
        }
        let result = blocks.take(output.len())?;
        work(stream, &blocks.taken[..inputs.len()], result)?;
        // SAFETY: likewise.
        unsafe { device.copy(stream, Pointer(output.as_mut_ptr().expose_provenance()), result, output.len()) }
    };
    // After a failure too, since earlier copies may still be reading the inputs.
    // SAFETY: the stream is ours.
    enqueue().and(unsafe { device.synchronize(stream) })
}

/// Gives `work` copies of `inputs` and room for `output` on the host. Each tensor is an address and a size in bytes.
///
/// # Safety
/// The tensors and `stream` are valid on `device`.
pub unsafe fn relay_to_host(
    device: &Device,
    stream: Stream,
    inputs: impl Iterator<Item = (Pointer, usize)>,
    (output, bytes): (Pointer, usize),
    work: impl FnOnce(&[&[u8]], &mut [u8]) -> Result<()>,
) -> Result<()> {
    let on_host = |copy: &mut [u8]| Pointer(copy.as_mut_ptr().expose_provenance());
    let mut copies: Vec<_> = inputs.map(|(from, bytes)| Ok((from, zeroed::<u8>(bytes)?))).collect::<Result<_>>()?;
    let downloads = copies.iter_mut().map(|(from, copy)| (on_host(copy), *from, copy.len()));
    // SAFETY: the caller's promise, and each copy has its tensor's size.
    unsafe { device.copy_and_wait(stream, downloads) }?;
    let mut result = zeroed(bytes)?;
    work(&Vec::from_iter(copies.iter().map(|(_, copy)| &copy[..])), &mut result)?;
    // SAFETY: likewise.
    unsafe { device.copy_and_wait(stream, [(output, on_host(&mut result), bytes)].into_iter()) }
}
