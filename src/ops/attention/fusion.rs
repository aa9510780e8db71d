//! The work of other nodes that attention can take over.

use super::{Attention, GATE, KEY_GAIN, QUERY_GAIN, VALUE_GAIN};

impl Attention {
    /// The place of a gate among the task's inputs. Its sigmoid multiplies the output, whose shape it must have.
    pub const GATE: usize = GATE;
    /// Those of the gains that normalize each head of the query, the key and the value.
    pub const GAINS: [usize; 3] = [QUERY_GAIN, KEY_GAIN, VALUE_GAIN];

    pub fn output_width(&self) -> usize {
        self.heads * self.value_dim
    }

    pub fn takes_gate(&self) -> bool {
        self.value_dim == self.head_dim
    }

    /// Whether it takes over the norm of each `size` elements of the input at `place`, which has none yet.
    pub fn take_norm(&mut self, place: usize, size: usize, epsilon: f32) -> bool {
        let fits = !self.is_packed && size == self.head_dim;
        if fits {
            self.epsilons[place] = epsilon;
        }
        fits
    }
}
