//! The trials of the recurrent kernels.

use super::kernels::Form;

pub const TRIALS: &[Form] = &[];
