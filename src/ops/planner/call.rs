//! A program's inputs and outputs in one run.

use super::Id;
use crate::backend::Limits;
use crate::error::{Error, Result};
use crate::ops::{Element, Input, Tensor};

/// The runtime's tensors for one run.
///
/// # Safety
/// Each tensor's memory is as it says and outlives the call; on a device, it also outlives the work on the run's stream.
/// Nothing else touches an output meanwhile.
#[allow(unsafe_code)]
pub unsafe trait Call {
    fn activation(&self, index: usize) -> Result<Option<Tensor>>;
    /// Only for a weight that the runtime still holds.
    fn weight(&self, index: usize) -> Result<Option<Input<'_>>>;
    /// May be asked again, with the same `dims`.
    fn output(&self, index: usize, dims: &[usize]) -> Result<Tensor>;
}

/// The values that the runtime owns.
pub struct Ends<'a> {
    pub call: &'a dyn Call,
    pub limits: Limits,
    /// The inputs that launches read.
    pub arguments: Vec<(Id, Tensor)>,
    /// In the runtime's order.
    pub results: &'a [Id],
}

impl Ends<'_> {
    pub fn expect_placed(&self, tensor: &Tensor) -> Result<()> {
        if tensor.bytes > 0 && tensor.on_host != self.limits.host_memory {
            return Err(Error::Runtime("ONNX Runtime has placed a tensor on another device than the node".into()));
        }
        Ok(())
    }

    pub(super) fn place_of(&self, id: Id) -> Option<usize> {
        self.results.iter().position(|&result| result == id)
    }

    /// The output at `place`. Of the arguments, it may lie only on `shared`.
    pub(super) fn result(&self, place: usize, element: Element, dims: &[usize], shared: &[Id]) -> Result<Tensor> {
        let tensor = self.call.output(place, dims)?;
        if tensor.element != element {
            return Err(Error::Invalid(format!("output: expected {element}, found {}", tensor.element)));
        }
        self.expect_placed(&tensor)?;
        let is_allowed = |id: Id, argument: &Tensor| shared.contains(&id) && argument.address == tensor.address;
        if self.arguments.iter().any(|(id, argument)| tensor.overlaps(&argument.span()) && !is_allowed(*id, argument)) {
            return Err(Error::Invalid("the output shares memory with an input".into()));
        }
        Ok(tensor)
    }
}
