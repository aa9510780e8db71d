//! The work that operators ask of a back end.

use std::any::Any;
use std::sync::Arc;

use super::{Context, Layer, LayerInputs, Pointer, Transfer, abi};
use crate::error::Result;
use crate::float::Float;

/// A launch structure of [`abi`], whose header says what it computes.
///
/// # Safety
/// `Self` is the structure that the headers' function `nibble_<name>` takes.
pub unsafe trait Kernel: Any + Send + Sync {
    fn name(&self) -> &'static str;
}

pub enum Work {
    Layer {
        layer: Arc<dyn Layer>,
        rows: usize,
        inputs: LayerInputs,
        output: Pointer,
    },
    Kernel(Box<dyn Kernel>),
    /// Within the back end's memory.
    Copy(Transfer),
}

pub struct Launch {
    /// The node, for errors and the log.
    pub label: Arc<str>,
    pub work: Work,
}

impl Launch {
    /// Calls `run`, and puts the label in front of its error and of each line that it logs.
    pub fn labelled(&self, context: &Context, run: impl FnOnce(&Context) -> Result<()>) -> Result<()> {
        let label = &self.label;
        let log = context.log.map(|log| move |line: &str| log(&format!("{label}: {line}")));
        run(&Context { log: log.as_ref().map(|log| log as _), ..*context }).map_err(|error| error.within(label))
    }
}

pub const fn type_code(float: Float) -> i32 {
    match float {
        Float::F32 => abi::F32,
        Float::F16 => abi::F16,
        Float::Bf16 => abi::BF16,
    }
}

/// The inverse of [`type_code`].
pub const fn float_of_code(code: i32) -> Float {
    match code {
        abi::F16 => Float::F16,
        abi::BF16 => Float::Bf16,
        _ => Float::F32,
    }
}
