//! When a MoE layer needs no routing launch, because its kernels read the logits themselves.

use super::variants::{Family, Variant};
use crate::backend::abi;

pub const SELF_ROUTED_TOKENS: usize = abi::SELF_ROUTED_TOKENS as usize;
pub const SELF_ROUTED_EXPERTS: usize = abi::SELF_ROUTED_EXPERTS as usize;
const LONE_TOKEN_EXPERTS: usize = abi::LONE_TOKEN_EXPERTS as usize;

/// Whether a layer that runs on `variant` routes itself.
pub fn is_self_routed(tokens: usize, experts: usize, variant: &Variant) -> bool {
    matches!(variant.family, Family::Quant { .. })
        && (tokens..=SELF_ROUTED_TOKENS).contains(&variant.rows)
        && experts <= if tokens == 1 { LONE_TOKEN_EXPERTS } else { SELF_ROUTED_EXPERTS }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_limit_holds() {
        let family = Family::Quant { warp_channels: 32, splits: 1 };
        let [q8, q16, q32] = [8, 16, 32].map(|rows| Variant { family, rows, channels: 128, stages: 4 });
        assert!(is_self_routed(8, 128, &q8) && is_self_routed(16, 1, &q16));
        assert!(is_self_routed(1, 1024, &q8) && !is_self_routed(1, 1025, &q8));
        assert!(!is_self_routed(2, 129, &q8) && !is_self_routed(9, 8, &q8) && !is_self_routed(1, 8, &q32));
        for family in [Family::Float, Family::Hopper { splits: 1 }, Family::HopperFloat] {
            assert!(!is_self_routed(1, 8, &Variant { family, ..q16 }));
        }
    }
}
