//! The sampler's trial, and that of the uploads which feed it.

use super::kernels::Form;
use super::trial::Trial;
use crate::backend::{Buffer, Pointer, Transfer, Work, abi, type_code};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::{Device, Pooled};

pub const TRIALS: &[Form] = &[("sample", sample, 1)];

/// Three chunks, of which the last is partial.
const VOCABULARY: usize = 2 * abi::SAMPLE_CHUNK as usize + 13;

/// A draw is compared as floats, among which its tokens count for nothing. Its log-probability stands for its token.
fn sample(trial: &mut Trial) -> Result<Work> {
    // The temperature, top k, top p, and the row of the masks and of the adjustments.
    const ASKS: [(f32, i32, f32, i32); 4] = [(0.0, 0, 1.0, 0), (1.0, 0, 1.0, -1), (2.0, 0, 0.3, -1), (0.7, 50, 0.5, 1)];
    let words = ASKS.into_iter().zip(0..).flat_map(|((temperature, top_k, top_p, extra), index): (_, i32)| {
        let [temperature, top_p, one] = [temperature, top_p, 1.0].map(|value| value.to_bits().cast_signed());
        let (alternatives, seed) = (index % 2, [7, index]);
        let settings = [temperature, top_k, top_p, 0, one, 0, 0, alternatives, extra];
        [&settings[..], &seed, &[index % 2, index, -1, -1, extra]].concat()
    });
    let asks = Vec::from_iter(words.flat_map(i32::to_ne_bytes));
    assert_eq!(asks.len(), ASKS.len() * size_of::<abi::Ask>());
    let masks = trial.random.bytes(2 * VOCABULARY.div_ceil(32) * 4);
    let adjustments = Vec::from_iter((0..2 * VOCABULARY).map(|token| [(token % 5) as f32 / 4.0, 0.0]));
    let (draw_bytes, chunks) = (size_of::<abi::Draw>(), VOCABULARY.div_ceil(abi::SAMPLE_CHUNK as usize));
    Ok(Work::Kernel(Box::new(abi::Sample {
        logits: trial.input(2 * VOCABULARY)?,
        asks: trial.upload(&asks)?,
        masks: trial.upload(&masks)?,
        adjustments: trial.upload(bytemuck::cast_slice(&adjustments))?,
        tokens: Pointer::NULL,
        draws: trial.updated_as(Float::F32, "draws", vec![0; ASKS.len() * draw_bytes], ASKS.len(), draw_bytes / 4)?,
        summaries: trial.upload(&vec![0; ASKS.len() * chunks * abi::SUMMARY_BYTES as usize])?,
        count: ASKS.len() as i32,
        rows: 2,
        mask_rows: 2,
        adjustment_rows: 2,
        destinations: 0,
        vocabulary: VOCABULARY as i32,
        type_: type_code(trial.float),
    })))
}

/// The second lies beside the first in pinned memory, where no cache of the device may hide it.
pub fn check_uploads(device: &'static Device) -> Result<()> {
    const BYTES: usize = 37;
    let memory = Pooled::new(device, 1 + BYTES)?;
    let address = memory.pointer().at(1);
    for first in [1, 101] {
        let (sent, mut found): ([u8; BYTES], _) = (std::array::from_fn(|index| first + index as u8), [0; BYTES]);
        let read = Transfer { to: Pointer::of(&raw mut found[..]), from: address, bytes: BYTES };
        // SAFETY: every side has that many bytes, and the stream is the device's.
        unsafe { device.send(address, &sent).and_then(|()| device.copy_and_wait(device.stream()?, &[read])) }?;
        if found != sent {
            return Err(Error::Runtime("an upload through pinned memory did not arrive".into()));
        }
    }
    Ok(())
}
