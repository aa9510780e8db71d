//! The host's part of a split mixture, which no node reaches without a GPU.

use onnxruntime_ep_nibble::backend::OneThread;
use onnxruntime_ep_nibble::cpu::{Answer, Experts};
use onnxruntime_ep_nibble::error::{Error, Result};
use onnxruntime_ep_nibble::float::{Float, Floats};
use onnxruntime_ep_nibble::problem::{Activation, Function, Moe, Routing, Shared};
use onnxruntime_ep_nibble::quant::gpu::{Arrangement, Layout};
use onnxruntime_ep_nibble::quant::{Matrix, Projection, Values};

use crate::heap;

const WIDTH: usize = 24;
/// So many that whatever grows with the experts, or with the routes of one pass, is a large block.
const EXPERTS: usize = heap::LARGE_BYTES / 4;
const TOKENS: usize = 128;
const PROBLEM: Moe = Moe {
    float: Float::F32,
    experts: EXPERTS,
    hidden: WIDTH,
    inter: WIDTH,
    top_k: 64,
    routing: Routing::Softmax { normalize: true },
    activation: Activation { function: Function::Relu, gate: None },
    int8_activations: false,
    shared: Shared::NONE,
};

#[test]
fn each_large_allocation_may_fail() {
    let values = Vec::from_iter((0..EXPERTS * WIDTH * WIDTH).flat_map(|index| ((index % 7) as f32).to_le_bytes()));
    let weights = Values::Float(Floats { kind: Float::F32, bytes: &values });
    let fc = Projection::Whole(Matrix { experts: EXPERTS, channels: WIDTH, depth: WIDTH, values: weights, bias: None });
    let layout = Layout::of_shapes(&fc, Float::F16, Arrangement::Fragments).on_host();
    let x = &values[..TOKENS * WIDTH * Float::F32.bytes()];
    let places = Vec::from_iter((0..TOKENS * PROBLEM.top_k).map(|route| (route % EXPERTS) as i32));
    for answer in [0.0, 0.5, 1.0].map(|share| Answer::skipping(&PROBLEM, share)) {
        let run = |answers: &mut [f32]| -> Result<()> {
            answers.fill(f32::NAN);
            Experts::new(PROBLEM, [(&layout, &fc); 2], &[])?.answer(&OneThread, x, &places, (answer, answers), &|_| {})
        };
        let [mut expected, mut answers] =
            [(); 2].map(|()| vec![0.0; places.len() * answer.widths(&PROBLEM).iter().sum::<usize>()]);
        run(&mut expected).unwrap();
        let mut failures = 0;
        while let Some(result) = heap::failing(failures, || run(&mut answers)) {
            assert!(matches!(result, Err(Error::OutOfMemory(_))), "block {failures}: {result:?}");
            failures += 1;
        }
        assert!(failures > 0, "no block was large");
        assert!(answers == expected, "wrong after a want of memory");
    }
}
