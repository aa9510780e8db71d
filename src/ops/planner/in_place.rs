//! Inputs that a kernel updates where they lie.

use super::Planner;
use crate::backend::{Pointer, Transfer, Work};
use crate::error::{Error, Result};

/// For the current task's operator.
impl Planner<'_> {
    /// Where to update the input at `source`, which the output at `place` aliases. That is the input's own memory, unless
    /// the runtime has another buffer for the output: then it is a copy in that buffer.
    pub(in crate::ops) fn output_in_place(&mut self, place: usize, source: usize) -> Result<Pointer> {
        let (mut tensor, id) = (self.tensor(source)?, self.output_id(place));
        let arguments = self.ends.arguments.iter().filter(|(_, argument)| argument.overlaps(&tensor.span()));
        let arguments = Vec::from_iter(arguments.map(|&(id, _)| id));
        let block = self.blocks.iter().find(|(holder, _)| Some(*holder) == self.input_id(source)).map(|held| held.1);
        let result = id.map(|id| self.result(id, tensor.element, &tensor.dims, &arguments)).transpose()?.flatten();
        match (result, block) {
            (Some(result), _) => {
                if result.address != tensor.address && tensor.bytes > 0 {
                    self.add_work(Work::Copy(Transfer {
                        to: result.address,
                        from: tensor.address,
                        bytes: tensor.bytes,
                    }));
                }
                tensor = result;
            }
            (None, Some(block)) => {
                id.into_iter().for_each(|_| self.workspace.hold(block));
                self.blocks.extend(id.map(|id| (id, block)));
            }
            (None, None) if arguments.is_empty() && tensor.bytes > 0 => {
                let cause = "is updated in place, so it must not be a constant or another node's result";
                return Err(Error::Invalid(format!("input {source} {cause}")));
            }
            (None, None) => {}
        }
        let address = tensor.address;
        if let Some(id) = id {
            self.values.tensors[id] = Some(tensor);
        }
        Ok(address)
    }
}
