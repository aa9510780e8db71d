//! The choice, on made-up models and machines.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::demand::Mixture;
use super::{Demand, Placement, Supply};
use crate::float::Float;
use crate::gpu::Kind;
use crate::gpu::ledger::{Costs, Ledger};
use crate::ops::Placing;
use crate::problem::{self, Activation, Function, Routing, Shared};
use crate::quant::Format;

const MB: usize = 1_000_000;
const GB: usize = 1000 * MB;

fn mixture(experts: usize, expert_bytes: usize) -> Mixture {
    let problem = problem::Moe {
        float: Float::F16,
        experts,
        hidden: 2880,
        inter: 2880,
        top_k: 1,
        routing: Routing::Softmax { normalize: true },
        activation: Activation { function: Function::Relu, gate: None },
        int8_activations: false,
        shared: Shared::NONE,
    };
    Mixture { problem, format: Format::Float(Float::F16), parts: [expert_bytes - expert_bytes / 3, expert_bytes / 3] }
}

fn demand(dense: usize, tables: usize, mixtures: Vec<Mixture>) -> Demand {
    let moe_problems = mixtures.iter().map(|mixture| (Kind::Cuda, mixture.problem)).collect();
    Demand { dense, tables, mixtures, moe_problems, ..Demand::default() }
}

/// 10.75 GB of experts.
fn model() -> Demand {
    demand(700 * MB, 600 * MB, vec![mixture(32, 14 * MB); 24])
}

fn under(cap: usize, demand: &Demand, options: Placing) -> Placement {
    Placement::new(demand.clone(), Supply::imagined(cap, 1000 * GB), options)
}

fn reserving(bytes: usize) -> Placing {
    Placing { gpu_reserve: Some(bytes), ..Placing::AUTOMATIC }
}

#[test]
fn tables_leave_first_then_a_few_spaced_layers_then_all() {
    let at = |cap| under(cap, &model(), reserving(GB));
    let roomy = at(15 * GB);
    let whole = roomy.supply.overhead + roomy.gpu_bytes() + GB;
    let placements = [whole + 100 * MB, whole - 100 * MB, whole - 700 * MB, 4 * GB].map(at);
    assert_eq!(placements.each_ref().map(|placement| placement.tables_on_host), [false, true, true, true]);
    let [all, tables, few, most] = placements;
    assert_eq!([all.split_layers(), tables.split_layers(), most.split_layers()], [0, 0, 24]);
    let split = Vec::from_iter((0..24).filter(|&index| few.host_experts[index] > 0));
    assert!((2..12).contains(&split.len()), "{split:?}");
    assert!(split.iter().all(|&index| few.host_experts[index] >= 8), "{:?}", few.host_experts);
    assert!(split.windows(2).all(|pair| pair[1] - pair[0] >= 24 / split.len()), "{split:?}");
    assert!(most.host_experts.iter().max().unwrap() - most.host_experts.iter().min().unwrap() <= 1);
}

#[test]
fn under_a_cap_the_free_memory_does_not_matter() {
    let ledger = Ledger::new(Costs::of_cuda(132, 90), 80 * GB);
    let with_free = |free| {
        let supply = Supply::new(Kind::Cuda, &ledger, Some(8 * GB), free, 100 * GB);
        Placement::new(model(), supply, Placing::AUTOMATIC).host_experts
    };
    assert_eq!(with_free(8 * GB), under(8 * GB, &model(), Placing::AUTOMATIC).host_experts);
    assert_eq!(with_free(8 * GB), with_free(79 * GB));
    assert_ne!(with_free(8 * GB), with_free(6 * GB));
}

#[test]
fn a_forced_share_holds_in_every_mixture_or_is_refused() {
    let forced = |cap, share| under(cap, &model(), Placing { host_share: Some(share), ..Placing::AUTOMATIC });
    for (share, count) in [(0.0, 0), (0.001, 1), (0.5, 16), (1.0, 32)] {
        assert_eq!(forced(80 * GB, share).host_experts, [count; 24]);
    }
    assert!(forced(4 * GB, 0.5).refusal().unwrap().to_string().contains("host_experts"));
}

#[test]
fn a_host_that_is_too_small_is_named_with_both_sides() {
    let refusal = Placement::new(model(), Supply::imagined(4 * GB, 8 * GB), Placing::AUTOMATIC).refusal();
    let text = refusal.unwrap().to_string();
    assert!(text.contains("gpu_memory allows 4 GB") && text.contains("host's memory, where 8 GB is free"), "{text}");
}

fn demands() -> impl Strategy<Value = Demand> {
    let mixtures =
        prop::collection::vec((1..300usize, 3..20 * MB).prop_map(|(count, bytes)| mixture(count, bytes)), 0..40);
    (0..3 * GB, 0..GB, mixtures).prop_map(|(dense, tables, mixtures)| demand(dense, tables, mixtures))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_is_accepted_leaves_the_reserve_and_little_more(demand in demands(), cap in 1..40 * GB, reserve in 0..3 * GB) {
        let placement = under(cap, &demand, reserving(reserve));
        if placement.refusal().is_none() {
            let left = placement.supply.room().checked_sub(placement.gpu_bytes() + reserve);
            let slack = 20 * MB + placement.supply.costs.page_tables(demand.expert_bytes());
            prop_assert!(left.is_some_and(|left| placement.split_layers() == 0 || left <= slack), "{left:?}");
        }
    }

    #[test]
    fn a_refusal_names_the_least_cap_that_works(demand in demands(), reserve in prop::option::of(0..GB), more in 0..GB) {
        let options = Placing { gpu_reserve: reserve, ..Placing::AUTOMATIC };
        let needed = under(1, &demand, options).least().supply.gpu;
        prop_assert!(under(needed + more, &demand, options).fits_gpu() && under(needed, &demand, options).fits_gpu());
        prop_assert!(!under(needed - 1, &demand, options).fits_gpu());
    }
}
