use std::cell::OnceCell;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRng;

use super::moe::{FUNCTIONS, GATE, ROUTINGS, activate, small};
use super::weights::{Array, any_float};
use super::{Pool, assert_close, rng, seeded};
use crate::backend::{OneThread, Threads};
use crate::cpu::isa::StandardFloats;
use crate::cpu::{Answer, Crew, Experts, lead, variant_names};
use crate::error::Error;
use crate::float::Float;
use crate::problem::{self, Activation, Function};
use crate::quant::gpu::{Arrangement, Layout, Section};
use crate::quant::native::{Groups, NativeValues, NativeZeros, Packing, ScaleType};
use crate::quant::{Code, Matrix, Order, Projection, Values, WeightReader, Zeros};

/// The projections have so many experts, and the host has all but the first and the last.
const EXPERTS: usize = 5;
const HOST_PLACES: i32 = 3;
/// What an answer holds until it is written.
const UNTOUCHED: f32 = 77.0;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Floats,
    Int {
        code: Code,
        block: Option<usize>,
        has_zeros: bool,
    },
    /// With `g_idx`.
    Shuffled,
    Mxfp4,
    Nvfp4,
}

const INT4: Kind = Kind::Int { code: Code::Int4, block: Some(32), has_zeros: false };

fn any_kind() -> impl Strategy<Value = Kind> {
    let block = select(&[None, Some(16), Some(32), Some(128)]);
    let int = (select(&[Code::Int2, Code::Int4, Code::Int8]), block, any::<bool>());
    let others = select(&[Kind::Floats, Kind::Shuffled, Kind::Mxfp4, Kind::Nvfp4]);
    prop_oneof![int.prop_map(|(code, block, has_zeros)| Kind::Int { code, block, has_zeros }), others]
}

/// Random tensors, more than any kind reads.
struct Tensors {
    kind: Kind,
    channels: usize,
    depth: usize,
    bytes: Vec<u8>,
    floats: Array,
    byte_scales: Vec<u8>,
    globals: Array,
    groups: Vec<[u8; 4]>,
    bias: Array,
}

impl Tensors {
    fn new(rng: &mut TestRng, kind: Kind, float: Float, [channels, depth]: [usize; 2]) -> Self {
        let (count, reach) = (EXPERTS * channels * depth, 2.0 / (depth as f32).sqrt());
        let largest_code = match kind {
            Kind::Floats => 1.0,
            Kind::Int { code, .. } => code.midpoint().into(),
            _ => 8.0,
        };
        let mut bytes =
            |range: std::ops::RangeInclusive<u8>| Vec::from_iter((0..count).map(|_| rng.random_range(range.clone())));
        let (bytes, byte_scales) = (bytes(0..=255), bytes(if kind == Kind::Mxfp4 { 123..=128 } else { 0..=0x40 }));
        Self {
            kind,
            channels,
            depth,
            bytes,
            floats: Array::random(rng, float, count, 0.0, reach / largest_code),
            byte_scales,
            globals: Array::random(rng, Float::F32, EXPERTS, reach / 4.0, reach / 8.0),
            groups: (0..depth).map(|_| rng.random_range(0..depth.div_ceil(16) as u32).to_le_bytes()).collect(),
            bias: Array::random(rng, Float::F32, EXPERTS * channels, 0.0, 1.0),
        }
    }

    fn values(&self) -> Values<'_> {
        let floats = (ScaleType::Float(self.floats.kind), &self.floats.bytes);
        let (code, block, (scale_type, scales)) = match self.kind {
            Kind::Floats => return Values::Float(self.floats.view()),
            Kind::Int { code, block, .. } => (code, block, floats),
            Kind::Shuffled => (Code::Int4, Some(16), floats),
            Kind::Mxfp4 => (Code::E2m1, Some(32), (ScaleType::E8m0, &self.byte_scales)),
            Kind::Nvfp4 => (Code::E2m1, Some(16), (ScaleType::E4m3, &self.byte_scales)),
        };
        let has_zeros = matches!(self.kind, Kind::Int { has_zeros: true, .. });
        let along_depth = Packing::AlongDepth { order: Order::Raw, row_bytes: (self.depth * code.bits()).div_ceil(8) };
        Values::quantized(NativeValues {
            code,
            packing: if code == Code::E2m1 && self.channels.is_multiple_of(2) {
                Packing::AlongChannels
            } else {
                along_depth
            },
            block,
            codes: &self.bytes,
            scale_type,
            scales,
            global_scales: (code == Code::E2m1).then(|| self.globals.view()),
            zeros: if has_zeros { NativeZeros::Packed(Zeros::PerBlock(&self.bytes)) } else { NativeZeros::None },
            groups: (self.kind == Kind::Shuffled).then_some(Groups(&self.groups)),
        })
    }

    fn projection(&self, has_bias: bool) -> Projection<'_> {
        let (&Self { channels, depth, .. }, bias) = (self, has_bias.then(|| self.bias.view()));
        Projection::Whole(Matrix { experts: EXPERTS, channels, depth, values: self.values(), bias })
    }
}

struct Case {
    problem: problem::Moe,
    fc: [Tensors; 2],
    has_bias: bool,
    /// FC2's.
    factor: f32,
    x: Array,
    places: Vec<i32>,
}

impl Case {
    fn new(problem: problem::Moe, kinds: [Kind; 2], tokens: usize, has_bias: bool, seed: u8) -> Self {
        let (rng, problem::Moe { float, hidden, inter, .. }) = (&mut rng(seed), problem);
        let sizes = [[inter * problem.activation.inputs_per_value(), hidden], [hidden, inter]];
        let fc = [0, 1].map(|index| Tensors::new(rng, kinds[index], float, sizes[index]));
        let places = (0..tokens * problem.ranks()).map(|_| rng.random_range(0..=HOST_PLACES)).collect();
        Self { problem, fc, has_bias, factor: 0.75, x: Array::random(rng, float, tokens * hidden, 0.0, 1.0), places }
    }

    fn stride(&self) -> usize {
        self.problem.hidden.next_multiple_of(8)
    }

    fn layout(&self, index: usize) -> Layout {
        let element = if self.problem.float == Float::Bf16 { Float::Bf16 } else { Float::F16 };
        let mut layout = Layout::of_shapes(&self.fc[index].projection(self.has_bias), element, Arrangement::Fragments);
        layout.factor = [1.0, self.factor][index];
        layout.part(1..EXPERTS).part(0..HOST_PLACES as usize).on_host()
    }

    fn experts(&self, variant: &str) -> Experts {
        let [fc1, fc2] = self.fc.each_ref().map(|tensors| tensors.projection(self.has_bias));
        Experts::new(self.problem, [(&self.layout(0), &fc1), (&self.layout(1), &fc2)], &[variant.into()]).unwrap()
    }

    fn run(&self, experts: &Experts, threads: &dyn Threads) -> Vec<f32> {
        let mut answers = vec![UNTOUCHED; self.places.len() * self.stride()];
        experts.run(threads, &self.x.bytes, &self.places, &mut answers).unwrap();
        answers
    }

    fn apply(&self, index: usize, expert: usize, x: &[f64]) -> Vec<f64> {
        let projection = self.fc[index].projection(self.has_bias);
        let mut reader = WeightReader::new(&projection).unwrap();
        let channel = |channel| {
            let products = reader.read(expert, channel).iter().zip(x).map(|(&weight, x)| f64::from(weight) * x);
            products.sum::<f64>() + f64::from(projection.channel(expert, channel).bias())
        };
        (0..projection.channels()).map(channel).collect()
    }

    fn expected(&self, route: usize) -> Vec<f64> {
        let (hidden, expert) = (self.problem.hidden, 1 + self.places[route] as usize);
        let first = route / self.problem.ranks() * hidden;
        let x = Vec::from_iter((first..first + hidden).map(|k| f64::from(self.x.view().get(k))));
        let inner = activate(self.problem.activation, &self.apply(0, expert, &x));
        self.apply(1, expert, &inner).iter().map(|sum| sum * f64::from(self.factor)).collect()
    }

    fn tolerance(&self) -> f64 {
        let has = |is_it: fn(Kind) -> bool| self.fc.iter().any(|tensors| is_it(tensors.kind));
        // The layout rounds f32 scales and weights, and those that `g_idx` makes, to 16 bits.
        let is_rounded = has(|kind| kind == Kind::Shuffled);
        match self.problem.float {
            _ if self.problem.int8_activations => 4e-2,
            Float::Bf16 if is_rounded => 1e-2,
            Float::F16 if is_rounded => 1.5e-3,
            Float::F32 => 1.5e-3,
            _ => 1.5e-4,
        }
    }

    /// Against f64, and for the same bits from every variant and pool.
    fn check(&self) {
        let (hidden, answers) = (self.problem.hidden, self.run(&self.experts("portable"), &OneThread));
        for (route, answer) in answers.chunks(self.stride()).enumerate() {
            if self.places[route] >= HOST_PLACES {
                assert!(answer.iter().all(|&value| value == UNTOUCHED));
                continue;
            }
            let got = Vec::from_iter(answer[..hidden].iter().map(|&value| f64::from(value)));
            assert_close(&got, &self.expected(route), hidden, self.tolerance(), "portable");
            assert!(answer[hidden..].iter().all(|value| value.to_bits() == 0));
        }
        for variant in variant_names() {
            assert!(bits(&self.run(&self.experts(&variant), &Pool(3))) == bits(&answers), "{variant} differs");
        }
        self.check_skipping(&answers);
    }

    /// The channels that are left have the bits of the whole `outputs`, and the activation those that it has alone.
    fn check_skipping(&self, outputs: &[f32]) {
        let (experts, routes) = (self.experts(""), self.places.len());
        let [part, alone] = [0.6, 1.0].map(|share| {
            let answer = Answer::skipping(&self.problem, share);
            let [first, second] = answer.widths(&self.problem);
            let mut answers = vec![UNTOUCHED; routes * (first + second)];
            let early = OnceCell::new();
            let keep = |activations: &[f32]| early.set(activations.to_vec()).unwrap();
            experts.answer(&Pool(3), &self.x.bytes, &self.places, (answer, &mut answers), &keep).unwrap();
            assert_eq!(early.get().is_some(), self.places.iter().any(|&place| place < HOST_PLACES));
            assert!(early.get().is_none_or(|early| bits(early) == bits(&answers[..routes * first])));
            let rest = outputs.chunks(self.stride()).flat_map(|output| &output[output.len() - second..]);
            assert!(bits(&answers.split_off(routes * first)) == bits(&Vec::from_iter(rest.copied())), "{answer:?}");
            answers
        });
        assert!(bits(&part) == bits(&alone));
    }
}

fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

fn problem(hidden: usize, inter: usize) -> problem::Moe {
    problem::Moe { float: Float::F16, experts: EXPERTS, hidden, inter, ..small(ROUTINGS[0]) }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn every_variant_gives_the_same_bits_near_f64(
        (kinds, float, function) in ([any_kind(), any_kind()], any_float(), select(FUNCTIONS)),
        (tokens, top_k, hidden, inter) in (0..20usize, 1..4usize, 1..100usize, 1..100usize),
        (gated, has_bias, int8_activations, seed) in (any::<bool>(), any::<bool>(), prop::bool::weighted(0.25), any::<u8>()),
    ) {
        let activation = Activation { function, gate: gated.then_some(GATE) };
        let problem = problem::Moe { float, top_k, activation, int8_activations, ..problem(hidden, inter) };
        Case::new(problem, kinds, tokens, has_bias, seed).check();
    }
}

#[test]
fn wide_layers_and_many_tokens_are_cut_into_pieces() {
    for kind in [INT4, Kind::Floats] {
        Case::new(problem(600, 330), [kind; 2], 2, true, 0).check();
        Case::new(problem(20, 9), [kind; 2], 1101, true, 0).check();
    }
}

#[test]
fn a_route_has_the_bits_that_it_has_alone() {
    for (kind, variant) in [INT4, Kind::Nvfp4, Kind::Floats]
        .into_iter()
        .flat_map(|kind| variant_names().into_iter().map(move |name| (kind, name)))
    {
        let case = Case::new(problem(300, 70), [kind; 2], 80, true, 1);
        let (experts, stride) = (case.experts(&variant), case.stride());
        let together = case.run(&experts, &Pool(3));
        for (route, x) in (0..10).step_by(2).zip(case.x.bytes.chunks(2 * 300)) {
            let mut alone = vec![UNTOUCHED; 2 * stride];
            experts.run(&OneThread, x, &[case.places[route], HOST_PLACES], &mut alone).unwrap();
            assert!(bits(&alone[..stride]) == bits(&together[route * stride..][..stride]), "{variant}: {kind:?}");
        }
    }
}

#[test]
fn a_team_s_run_leaves_nothing_behind_for_the_next() {
    let mut case = Case::new(problem(600, 330), [INT4; 2], 9, true, 2);
    let (experts, clean, places) = (case.experts(""), case.x.clone(), case.places.clone());
    let (expected, crew) = (case.run(&case.experts(""), &OneThread), Crew::new(3).unwrap());
    for tokens in [1, 3, 2, 9, 8, 1] {
        case.places = places[..2 * tokens].to_vec();
        for is_clean in [false, true] {
            case.x.bytes =
                if is_clean { clean.bytes[..2 * 600 * tokens].to_vec() } else { vec![0xff; 2 * 600 * tokens] };
            let run = |team: &dyn Threads| bits(&case.run(&experts, team)) == bits(&expected[..2 * tokens * 600]);
            lead(&crew, |team| {
                assert_eq!(run(team), is_clean);
                Ok(())
            })
            .unwrap();
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_token_only() {
    let plain = Activation { function: Function::Silu { alpha: 1.0 }, gate: Some(problem::Gate::PLAIN) };
    for (kind, bad) in
        [INT4, Kind::Mxfp4, Kind::Floats].into_iter().flat_map(|kind| [(kind, f32::NAN), (kind, f32::INFINITY)])
    {
        let mut case = Case::new(problem::Moe { activation: plain, ..problem(20, 9) }, [kind; 2], 4, true, 0);
        case.places = [0, 1].repeat(4);
        let (clean, token) = (case.run(&case.experts("portable"), &OneThread), 2 * case.stride());
        case.x.bytes[2 * 25..][..2].copy_from_slice(&Array::new(Float::F16, [bad]).bytes);
        for variant in variant_names() {
            for (at, (got, clean)) in case.run(&case.experts(&variant), &OneThread).iter().zip(&clean).enumerate() {
                let is_spoiled = at / token == 1 && at % case.stride() < 20;
                assert!(if is_spoiled { !got.is_finite() } else { got == clean }, "{variant}: {kind:?} at {at}");
            }
        }
    }
}

#[test]
fn subnormals_are_kept_whatever_the_caller_s_mode() {
    let mut case = Case::new(problem(600, 330), [INT4; 2], 2, false, 0);
    (case.factor, case.places) = (1e-39, vec![0, 1, 2, 0]);
    let experts = case.experts("");
    let expected = case.run(&experts, &OneThread);
    assert!(expected.iter().any(|value| value.is_subnormal()));
    let _mode = StandardFloats::flush_subnormals();
    let crew = Crew::new(3).unwrap();
    assert!(bits(&case.run(&experts, &OneThread)) == bits(&expected));
    lead(&crew, |team| {
        (0..20).for_each(|_| assert!(bits(&case.run(&experts, team)) == bits(&expected)));
        Ok(())
    })
    .unwrap();
}

#[test]
fn the_memory_is_whole_pages_that_hold_the_layout() {
    let case = Case::new(problem(70, 40), [INT4; 2], 0, true, 0);
    let (layout, experts) = (case.layout(1), case.experts(""));
    let memory = experts.memory(1);
    assert!(memory.len() >= layout.bytes() && (memory.len() | memory.as_ptr().addr()).is_multiple_of(4096));
    let second = layout.offset(Section::Biases).unwrap() + layout.expert_bytes(Section::Biases);
    let bias = case.fc[1].projection(true).channel(2, 0).bias() * case.factor;
    assert_eq!(memory[second..][..4], bias.to_le_bytes());
    assert_eq!(layout.part(0..0).pack(&case.fc[1].projection(true), &|_, _| unreachable!()), Ok(Default::default()));
}

#[test]
fn wrong_sizes_and_places_are_errors() {
    let case = Case::new(problem(16, 9), [INT4; 2], 1, false, 0);
    let (experts, x) = (case.experts(""), &case.x.bytes[..]);
    for (x, places, answers) in [(&x[2..], &[0, 1][..], 32), (x, &[0, 1, 2], 48), (x, &[0, 1], 31), (x, &[0, -1], 32)] {
        assert!(matches!(experts.run(&OneThread, x, places, &mut vec![0.0; answers]), Err(Error::Invalid(_))));
    }
}
