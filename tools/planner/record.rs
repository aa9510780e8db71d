//! A sweep's results, and their text form: the device's name, its facts, then a line per sample.

use std::error::Error;
use std::fmt;
use std::str::FromStr;

use onnxruntime_ep_nibble::gpu::plan::tile::Machine;

use crate::Result;
use crate::shapes::Shape;

/// Stands for a variant's name where none was forced.
pub const PLANNER: &str = "planner";

pub struct Sample {
    pub shape: Shape,
    pub tokens: usize,
    pub variant: String,
    /// For the whole layer.
    pub micros: f32,
}

pub struct Sweep {
    pub device: String,
    pub machine: Machine,
    /// Those of one shape and token count are together.
    pub samples: Vec<Sample>,
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {:.2}", self.shape, self.tokens, self.variant, self.micros)
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Machine { multiprocessors, shared_bytes_per_block, shared_bytes_per_multiprocessor, has_sm90a } =
            self.machine;
        writeln!(f, "{}", self.device)?;
        writeln!(
            f,
            "{multiprocessors} {shared_bytes_per_block} {shared_bytes_per_multiprocessor} {}",
            u8::from(has_sm90a)
        )?;
        self.samples.iter().try_for_each(|sample| writeln!(f, "{sample}"))
    }
}

/// A line's leading numbers, and its other words.
fn fields<const N: usize>(line: &str) -> Result<([usize; N], Vec<&str>)> {
    let mut words = line.split_whitespace();
    let numbers: Vec<usize> = words.by_ref().take(N).map_while(|word| word.parse().ok()).collect();
    Ok((numbers.try_into().map_err(|_| format!("expected {N} numbers in {line:?}"))?, words.collect()))
}

fn sample(line: &str) -> Result<Sample> {
    let ([hidden, inner, experts, top_k, block, tokens], rest) = fields(line)?;
    let [variant, micros] = rest[..] else { return Err(format!("expected a variant and a time in {line:?}").into()) };
    let shape = Shape { hidden, inner, experts, top_k, block };
    Ok(Sample { shape, tokens, variant: variant.to_owned(), micros: micros.parse()? })
}

impl FromStr for Sweep {
    type Err = Box<dyn Error>;

    fn from_str(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let (Some(device), Some(facts)) = (lines.next(), lines.next()) else { return Err("the sweep is empty".into()) };
        let ([multiprocessors, shared_bytes_per_block, shared_bytes_per_multiprocessor, sm90a], _) = fields(facts)?;
        let machine =
            Machine { multiprocessors, shared_bytes_per_block, shared_bytes_per_multiprocessor, has_sm90a: sm90a != 0 };
        Ok(Self { device: device.to_owned(), machine, samples: lines.map(sample).collect::<Result<_>>()? })
    }
}
