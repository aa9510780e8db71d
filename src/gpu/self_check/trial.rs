//! One small launch on one back end, and the comparison of its outputs with another's.

use super::weights::Random;
use crate::backend::{Backend, Buffer, Compiling, Context, Launch, Pointer, Transfer, Work};
use crate::error::{Error, Result};
use crate::float::{Float, Floats};
use crate::quant::zeroed;

/// Holds a trial's arrays.
const BYTES: usize = 1 << 20;

pub struct Trial<'a> {
    pub float: Float,
    /// The same on every back end.
    pub random: Random,
    backend: &'a dyn Backend,
    context: Context<'static>,
    memory: Box<dyn Buffer>,
    used: usize,
    /// Each with its address, and what it holds before the launch.
    outputs: Vec<(Output, Pointer, Vec<u8>)>,
}

pub struct Output {
    name: &'static str,
    float: Float,
    width: usize,
    values: Vec<f32>,
}

impl<'a> Trial<'a> {
    pub fn new(backend: &'a dyn Backend, context: Context<'static>, float: Float) -> Result<Self> {
        let memory = backend.allocate(BYTES)?;
        Ok(Self { float, random: Random::new(float), backend, context, memory, used: 0, outputs: Vec::new() })
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Result<Pointer> {
        let address = self.memory.pointer().at(self.used);
        self.used = (self.used + bytes.len()).next_multiple_of(256);
        assert!(self.used <= BYTES, "a trial overruns its memory");
        self.copy(address, Pointer::of(bytes), bytes.len()).map(|()| address)
    }

    /// `count` floats from -1 to 1.
    pub fn input(&mut self, count: usize) -> Result<Pointer> {
        let values = self.random.floats(count, |_, value| value);
        self.upload(&values)
    }

    /// An array that is compared by rows. It starts as NaN.
    pub fn output(&mut self, name: &'static str, rows: usize, width: usize) -> Result<Pointer> {
        self.updated(name, vec![0xff; rows * width * self.float.bytes()], rows, width)
    }

    /// Likewise, but it starts as `bytes`, which may have more rows than are compared.
    pub fn updated(&mut self, name: &'static str, bytes: Vec<u8>, rows: usize, width: usize) -> Result<Pointer> {
        self.updated_as(self.float, name, bytes, rows, width)
    }

    /// Likewise, in another type than the trial's.
    pub fn updated_as(
        &mut self,
        float: Float,
        name: &'static str,
        bytes: Vec<u8>,
        rows: usize,
        width: usize,
    ) -> Result<Pointer> {
        let address = self.upload(&bytes)?;
        self.outputs.push((Output { name, float, width, values: vec![0.0; rows * width] }, address, bytes));
        Ok(address)
    }

    /// Gives the outputs of the last of `runs`. From the second on, a GPU replays a recording.
    ///
    /// `work` uses only this trial's arrays, with the sizes that it states.
    pub fn run(mut self, name: &str, work: Work, runs: usize) -> Result<Vec<Output>> {
        let mut executable = self
            .backend
            .compile(vec![Launch { label: name.into(), work }], Compiling { replay: true, ..Compiling::default() })?;
        for _ in 0..runs {
            for (_, address, before) in &self.outputs {
                self.copy(*address, Pointer::of(&before[..]), before.len())?;
            }
            // SAFETY: every trial of this module keeps to the above.
            unsafe { executable.submit(&self.context) }?;
        }
        let outputs = std::mem::take(&mut self.outputs);
        let read = |(mut output, address, before): (Output, Pointer, Vec<u8>)| {
            let mut bytes = zeroed::<u8>(before.len())?;
            self.copy(Pointer::of(&raw mut bytes[..]), address, before.len())?;
            Floats { kind: output.float, bytes: &bytes }.read(0, &mut output.values);
            Ok(output)
        };
        outputs.into_iter().map(read).collect()
    }

    fn copy(&self, to: Pointer, from: Pointer, bytes: usize) -> Result<()> {
        // SAFETY: one side is in this trial's memory, and the other is a slice of that size.
        unsafe { self.backend.transfer(&self.context, &[Transfer { to, from, bytes }]) }
    }
}

/// For kernels that do not quantize activations.
pub fn bound_of(float: Float) -> f32 {
    if float == Float::Bf16 { 3e-2 } else { 4e-3 }
}

/// Judges as the tests do, by each row's relative error.
pub fn compare(found: &[Output], expected: &[Output], bound: f32) -> Result<()> {
    for (found, Output { name, width, values, .. }) in found.iter().zip(expected) {
        for (row, (found, expected)) in found.values.chunks(*width).zip(values.chunks(*width)).enumerate() {
            let distance: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
            let error = (distance / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
            if error.is_nan() || error > bound {
                let cause = format!("row {row} differs from the CPU's by {error:.1e}, over {bound:.0e}");
                return Err(Error::Runtime(cause).within(name));
            }
        }
    }
    Ok(())
}
