use proptest::prelude::*;

use super::weights::{Array, Weights, any_float, any_format};
use super::{assert_close, output, rng, seeded, tolerance};
use crate::cpu::routing::RoutingInputs;
use crate::cpu::{Moe, activation, variant_names};
use crate::float::Float;
use crate::problem::{self, Activation, Function, Gate, Routing};
use crate::quant::{Code, Format, IntFormat, Projection};

pub const FUNCTIONS: &[Function] =
    &[Function::Identity, Function::Relu, Function::Relu2, Function::Silu { alpha: 1.702 }, Function::Gelu];
pub const ROUTINGS: &[Routing] = &[
    Routing::Softmax { normalize: false },
    Routing::Softmax { normalize: true },
    Routing::Given { normalize: false },
    Routing::Given { normalize: true },
    Routing::SparseMixer,
];
pub const GATE: Gate = Gate { gate_limit: 1.0, activated_limit: 0.75, up_limit: 0.5, beta: 1.0 };
const INT4: Format =
    Format::Int(IntFormat { code: Code::Int4, block: Some(32), scale_type: Float::F32, has_zeros: false });

fn function(function: Function, x: f64) -> f64 {
    match function {
        Function::Identity => x,
        Function::Relu => x.max(0.0),
        Function::Relu2 => x.max(0.0).powi(2),
        Function::Silu { alpha } => x / (1.0 + (-f64::from(alpha) * x).exp()),
        Function::Gelu => 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
    }
}

pub fn activate(activation: Activation, sums: &[f64]) -> Vec<f64> {
    let Some(gate) = activation.gate else { return sums.iter().map(|&x| function(activation.function, x)).collect() };
    let [limit, activated, up, beta] = [gate.gate_limit, gate.activated_limit, gate.up_limit, gate.beta].map(f64::from);
    let gated =
        |x: &[f64]| function(activation.function, x[0].min(limit)).min(activated) * (x[1].clamp(-up, up) + beta);
    sums.chunks(2).map(gated).collect()
}

fn route(problem: &problem::Moe, logits: &[f64], given: &[f64]) -> Vec<(usize, f64)> {
    let mut order = Vec::from_iter(0..problem.experts);
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let total = |experts: &[usize], of: &dyn Fn(usize) -> f64| experts.iter().map(|&expert| of(expert)).sum::<f64>();
    let (chosen, exp) = (&order[..problem.top_k], |expert: usize| logits[expert].exp());
    let share = |rank: usize, expert: usize| match problem.routing {
        Routing::Softmax { normalize } => exp(expert) / total(if normalize { chosen } else { &order }, &exp),
        Routing::Given { normalize } => given[expert] / if normalize { total(chosen, &|e| given[e]) } else { 1.0 },
        Routing::SparseMixer => {
            let near = |other: usize| logits[expert] - logits[other] <= 0.02 * logits[other].abs().max(logits[expert]);
            exp(expert) / total(&order[rank..], &|other| if near(other) { exp(other) } else { 0.0 })
        }
        Routing::Sigmoid => unreachable!("only a region's fusion makes it"),
    };
    chosen.iter().enumerate().map(|(rank, &expert)| (expert, share(rank, expert))).collect()
}

struct Case {
    problem: problem::Moe,
    tokens: usize,
    fc: [Weights; 2],
    x: Array,
    logits: Array,
    given: Array,
}

impl Case {
    fn new(problem: problem::Moe, format: Format, tokens: usize, bias: bool, seed: u8) -> Self {
        let (rng, problem::Moe { float, experts, hidden, inter, .. }) = (&mut rng(seed), problem);
        let channels = inter << usize::from(problem.activation.gate.is_some());
        let fc = [[experts, channels, hidden], [experts, hidden, inter]].map(|s| Weights::random(rng, format, s, bias));
        // Few distinct logits, so that ties and near misses are common.
        let logits =
            Array::new(float, (0..tokens * experts).map(|_| [-1.0, 3.5, 3.96875, 4.0][rng.random_range(0..4)]));
        let x = Array::random(rng, float, tokens * hidden, 0.0, 1.0);
        Self { problem, tokens, fc, x, logits, given: Array::random(rng, float, tokens * experts, 0.6, 0.4) }
    }

    fn expected(&self) -> Vec<f64> {
        let problem::Moe { experts, hidden, activation, .. } = self.problem;
        let (x, logits, given) = (self.x.values(), self.logits.values(), self.given.values());
        let mut y = vec![0.0; x.len()];
        for (token, (x, y)) in x.chunks(hidden).zip(y.chunks_mut(hidden)).enumerate() {
            for (expert, share) in route(&self.problem, &logits[token * experts..], &given[token * experts..]) {
                let out = self.fc[1].apply(expert, &activate(activation, &self.fc[0].apply(expert, x)));
                y.iter_mut().zip(out).for_each(|(y, out)| *y += share * out);
            }
        }
        y
    }

    fn run(&self, variant: &str) -> Vec<f64> {
        let [fc1, fc2] = self.fc.each_ref().map(|weights| Projection::Whole(weights.matrix()));
        let moe = Moe::new(self.problem, &fc1, &fc2, &[variant.into()]).unwrap();
        let bytes = output(self.x.bytes.len(), |context, y| {
            let inputs =
                RoutingInputs { logits: &self.logits.bytes, given: Some(&self.given.bytes), ..Default::default() };
            moe.run(context, self.tokens, &self.x.bytes, inputs, y)
        });
        Array { kind: self.problem.float, bytes }.values()
    }

    fn check(&self) {
        let (expected, tolerance) = (self.expected(), tolerance(self.problem.float, self.problem.int8_activations));
        for variant in variant_names() {
            assert_close(&self.run(&variant), &expected, self.problem.hidden, tolerance, &variant);
        }
    }
}

pub fn small(routing: Routing) -> problem::Moe {
    let activation = Activation { function: Function::Gelu, gate: Some(GATE) };
    let (float, int8_activations) = (Float::F32, false);
    problem::Moe {
        float,
        experts: 3,
        hidden: 20,
        inter: 9,
        top_k: 2,
        routing,
        activation,
        int8_activations,
        shared: problem::Shared::NONE,
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn matches_f64(
        (format, float) in (any_format(), any_float()),
        (tokens, experts, top_k) in (0..20usize, 2..7usize, 1..4usize),
        (hidden, inter) in (1..80usize, 1..80usize),
        (routing, function) in (prop::sample::select(ROUTINGS), prop::sample::select(FUNCTIONS)),
        (gated, bias, int8_activations, seed) in any::<(bool, bool, bool, u8)>(),
    ) {
        let top_k = if routing == Routing::SparseMixer { 2 } else { top_k.min(experts) };
        let activation = Activation { function, gate: gated.then_some(GATE) };
        let problem = problem::Moe { float, experts, hidden, inter, top_k, activation, int8_activations, ..small(routing) };
        Case::new(problem, format, tokens, bias, seed).check();
    }
}

#[test]
fn many_tokens_take_several_passes() {
    Case::new(small(Routing::Given { normalize: true }), INT4, 1101, true, 0).check();
}

#[test]
fn one_token_is_split_within_its_experts() {
    Case::new(problem::Moe { hidden: 600, inter: 330, ..small(ROUTINGS[0]) }, INT4, 1, true, 0).check();
}

#[test]
fn a_nan_logit_spoils_its_own_row_only() {
    for &routing in ROUTINGS {
        let mut case = Case::new(small(routing), INT4, 4, false, 0);
        let expected = case.expected();
        let bad = Array::new(Float::F32, [1.0, 2.0, f32::NAN].into_iter().chain([f32::NEG_INFINITY; 3]));
        case.logits.bytes[..bad.bytes.len()].copy_from_slice(&bad.bytes);
        for variant in variant_names() {
            let got = case.run(&variant);
            assert!(got[..20].iter().all(|y| y.is_nan()), "{variant}: {routing:?}");
            assert_close(&got[40..], &expected[40..], 20, 2e-5, &variant);
        }
    }
}

#[test]
fn a_token_s_bits_do_not_depend_on_where_the_others_go() {
    for (tokens, int8_activations) in [(16, false), (40, false), (70, false), (70, true)] {
        let problem = problem::Moe { hidden: 600, top_k: 1, int8_activations, ..small(ROUTINGS[0]) };
        let mut case = Case::new(problem, INT4, tokens, true, 0);
        let mut first_token = |others: usize, variant: &str| {
            let logit = |at: usize| f32::from(at % 3 == if at < 3 { 0 } else { others });
            case.logits = Array::new(Float::F32, (0..3 * tokens).map(logit));
            case.run(variant)[..600].to_vec()
        };
        for variant in variant_names() {
            assert!(first_token(0, &variant) == first_token(1, &variant), "{variant} at {tokens} tokens");
        }
    }
}

#[test]
fn activations_are_accurate_over_the_whole_range_and_keep_nan() {
    let inputs = Vec::from_iter((-2000..2000).map(|step| step as f32 * 0.0613).chain([-1e12, 1e12]));
    for &kind in FUNCTIONS {
        let mut out = vec![0.0; inputs.len()];
        activation::apply(&Activation { function: kind, gate: None }, &inputs, &mut out);
        for (&x, &got) in inputs.iter().zip(&out) {
            let expected = function(kind, x.into());
            assert!((f64::from(got) - expected).abs() <= 5e-7 * expected.abs().max(0.1), "{kind:?} at {x}: {got}");
        }
        activation::apply(&Activation { function: kind, gate: Some(GATE) }, &[f32::NAN, 0.0, 0.0, f32::NAN], &mut out);
        assert!(out[0].is_nan() && out[1].is_nan(), "{kind:?}");
    }
}
