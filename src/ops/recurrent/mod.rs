//! Operators that carry a state of fixed size from token to token, and their gates. See `docs/recurrent.md`.

pub mod convolution;
mod gates;
pub mod packing;
mod plan;
pub mod recurrence;

pub use convolution::{CONVOLUTION, Convolution, PACKED_CONVOLUTION, VARLEN_CONVOLUTION};
pub use gates::{GATED_NORM, GatedNorm, LINEAR_ATTENTION_GATE};
pub use recurrence::{GATED_DELTA_NET, LINEAR_ATTENTION, PACKED_DELTA_NET, PACKED_LINEAR_ATTENTION, Recurrence};

use super::planner::Planner;
use super::{Element, Node};
use crate::backend::{Kernel, abi};
use crate::error::{Error, Result};
use crate::float::Float;

macro_rules! kernels {
    ($($launch:ident => $name:literal,)*) => {$(
        // SAFETY: the header declares it so.
        #[allow(unsafe_code)]
        unsafe impl Kernel for abi::$launch {
            fn name(&self) -> &'static str {
                $name
            }
        }
    )*};
}

kernels! {
    Convolution => "convolution",
    DecayGate => "decay_gate",
    GatedNorm => "gated_norm",
    Recurrence => "recurrence",
}

/// The input at `place`, as a row of `width` for each token.
fn by_token(planner: &mut Planner, place: usize, width: usize) -> Result<abi::ByToken> {
    planner.rows(place, width).map(|(data, stride)| abi::ByToken { data, stride: stride as i64 })
}

fn expect_f32(node: &Node, places: &[usize]) -> Result<()> {
    places.iter().try_for_each(|&place| node.input(place)?.expect_element(Element::Float(Float::F32)))
}

fn wrong_rank(name: &str, expected: &str, found: &[usize]) -> Error {
    Error::Invalid(format!("input {name}: expected rank {expected}, found shape {found:?}"))
}

/// Defines the table of operators: these, and the `others`.
macro_rules! operators_and {
    ($($others:tt)*) => {
        schema::operators! {
            CausalConvWithState => recurrent::CONVOLUTION,
            VarlenCausalConvWithState => recurrent::VARLEN_CONVOLUTION,
            NibblePackedConv => recurrent::PACKED_CONVOLUTION,
            NibblePackedDeltaNet => recurrent::PACKED_DELTA_NET,
            NibblePackedLinearAttention => recurrent::PACKED_LINEAR_ATTENTION,
            GatedDeltaNet => recurrent::GATED_DELTA_NET,
            LinearAttention => recurrent::LINEAR_ATTENTION,
            LinearAttentionGate => recurrent::LINEAR_ATTENTION_GATE,
            GatedRMSNorm => recurrent::GATED_NORM,
            $($others)*
        }
    };
}
pub(super) use operators_and;
