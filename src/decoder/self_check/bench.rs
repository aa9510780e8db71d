//! Device memory for one small problem at a time, and the verdict on what a kernel leaves there.
#![allow(unsafe_code, reason = "it launches kernels")]

use crate::error::Result;
use crate::float::{Float, Floats};
use crate::gpu::decoder::Kernel;
use crate::gpu::{Allocation, Device, Pointer, Recording};
use crate::ops::{bound_of, compare_rows};

const BYTES: usize = 1 << 20;

pub struct Bench {
    /// Of the current trial's arrays.
    pub float: Float,
    device: &'static Device,
    memory: Allocation,
    used: usize,
    seed: u32,
}

impl Bench {
    pub fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { float: Float::F32, device, memory: Allocation::new(device, BYTES)?, used: 0, seed: 1 })
    }

    pub fn trial(&mut self, name: &str, float: Float, check: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        (self.float, self.used) = (float, 0);
        check(self).map_err(|error| error.within(format!("{name} in {float:?}")))
    }

    /// From -2 to 2, and exact in every type.
    pub fn random(&mut self, count: usize) -> Vec<f32> {
        let mut next = || {
            self.seed = self.seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            f32::from((self.seed >> 24) as i8) / 64.0
        };
        (0..count).map(|_| next()).collect()
    }

    pub fn upload_bytes(&mut self, bytes: &[u8]) -> Result<Pointer> {
        let offset = self.used;
        self.used = (offset + bytes.len()).next_multiple_of(256);
        self.memory.upload(offset, bytes).map(|()| self.memory.pointer().at(offset))
    }

    pub fn upload(&mut self, values: &[f32]) -> Result<Pointer> {
        self.upload_bytes(&self.float.encode(values.iter().copied()))
    }

    /// For `count` elements, which start as NaN.
    pub fn room(&mut self, count: usize) -> Result<Pointer> {
        self.upload_bytes(&vec![0xff; count * self.float.bytes()])
    }

    /// The kernel's arrays are this trial's, with the sizes that it states.
    pub fn launch(&self, kernel: &Kernel) -> Result<()> {
        // SAFETY: every trial of this module keeps to that.
        unsafe { kernel.enqueue(self.device, self.device.stream()?) }
    }

    /// Likewise, from a recording. A device that cannot record is sound: regions then launch directly too.
    pub fn replay(&self, kernel: &Kernel) -> Result<()> {
        // SAFETY: as above.
        match Recording::of(self.device, |stream| unsafe { kernel.enqueue(self.device, stream) }) {
            // SAFETY: as above.
            Ok(recording) => unsafe { recording.replay() },
            Err(_) => self.launch(kernel),
        }
    }

    /// Judges each row of `width` elements.
    pub fn expect(&self, what: &str, array: Pointer, expected: &[f32], width: usize) -> Result<()> {
        let (mut bytes, mut found) = (vec![0_u8; expected.len() * self.float.bytes()], vec![0.0; expected.len()]);
        let copy = (Pointer(bytes.as_mut_ptr().expose_provenance()), array, bytes.len());
        // SAFETY: the array is this trial's, and has as many elements as are expected.
        unsafe { self.device.copy_and_wait(self.device.stream()?, [copy].into_iter()) }?;
        Floats { kind: self.float, bytes: &bytes }.read(0, &mut found);
        compare_rows(&found, expected, width, bound_of(self.float)).map_err(|error| error.within(what))
    }
}

pub fn normalize(row: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let root = (row.iter().map(|value| value * value).sum::<f32>() / row.len() as f32 + epsilon).sqrt();
    row.iter().zip(gain).map(|(value, gain)| value / root * gain).collect()
}
