//! The library inside a real ONNX Runtime, by both routes. The numerical cases are in `tests/ops`.

mod abi;
mod host;
mod onnx;

use half::f16;
use host::{Loaded, ROUTES, Route};
use onnx::{BOOL, F16, F32, Graph, INT4, Node, Tensor, U8, branch, node, tensor, value};
use ort::inputs;
use ort::session::SessionInputs;
use ort::value::Tensor as Array;

/// Every matrix is square. Weights and inputs are small whole numbers, so every answer is exact.
const WIDTH: usize = 64;
const W: i64 = WIDTH as i64;
const DENSE: &[(&str, i64)] = &[("K", W), ("N", W), ("block_size", 32)];

/// Two weights of -1, 0 or 1 to a byte.
fn codes(seed: usize) -> Vec<u8> {
    let code = |index: usize| 7 + (index * index / 5 + index / WIDTH + seed) % 3;
    (0..WIDTH * WIDTH / 2).map(|byte| (code(2 * byte) | code(2 * byte + 1) << 4) as u8).collect()
}

fn multiply(x: &[f32], codes: &[u8]) -> Vec<f32> {
    let weights: Vec<_> =
        codes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(|code| f32::from(code) - 8.0).collect();
    let dot = |x: &[f32], weights: &[f32]| x.iter().zip(weights).map(|(x, w)| x * w).sum();
    x.chunks(WIDTH).flat_map(|x| weights.chunks(WIDTH).map(move |weights| dot(x, weights))).collect()
}

fn ones(name: &str, dims: &[i64]) -> Tensor {
    tensor(name, F32, dims, 1_f32.to_le_bytes().repeat(dims.iter().product::<i64>() as usize))
}

fn weights() -> Vec<Tensor> {
    vec![tensor("b", U8, &[W, 2, 16], codes(0)), ones("s", &[W, 2])]
}

fn dense(input: &str, output: &str) -> Node {
    node("MatMulNBits", &[input, "b", "s"], output, DENSE)
}

fn graph(constants: Vec<Tensor>, nodes: Vec<Node>) -> Graph {
    Graph::new(vec![value("x", F32, Some(&[None, Some(W)]))], constants, nodes, "y")
}

fn rows(count: usize) -> Vec<f32> {
    (0..count * WIDTH).map(|index| (index % 5) as f32 - 2.0).collect()
}

fn matrix(x: &[f32]) -> Array<f32> {
    Array::from_array(([x.len() / WIDTH, WIDTH], x.to_vec())).unwrap()
}

/// Runs the session, and checks that `nodes` of its nodes ran on our kernels.
#[track_caller]
fn run<'a>(loaded: &mut Loaded, feeds: impl Into<SessionInputs<'a, 'a>>, nodes: usize) -> Vec<f32> {
    let y = loaded.session.run(feeds).unwrap()[0].try_extract_tensor::<f32>().unwrap().1.to_vec();
    let mut names: Vec<_> = loaded.choices().iter().map(|line| line.split(':').next().unwrap().to_owned()).collect();
    names.sort();
    names.dedup();
    assert_eq!(names.len(), nodes, "{names:?}");
    y
}

#[test]
fn nodes_share_weights_with_prepacking_on_or_off() {
    let model = graph(weights(), vec![dense("x", "a"), node("Abs", &["a"], "c", &[]), dense("c", "y")]).into_model();
    let expected = multiply(&Vec::from_iter(multiply(&rows(3), &codes(0)).iter().map(|a| a.abs())), &codes(0));
    for (route, off) in ROUTES.into_iter().flat_map(|route| [(route, "0"), (route, "1")]) {
        let mut loaded = route.load(&model, &[("session.disable_prepacking", off)]).unwrap();
        assert_eq!(run(&mut loaded, inputs!["x" => matrix(&rows(3))], 2), expected, "{route:?}");
    }
}

#[test]
fn a_weight_stays_for_a_node_of_the_runtime_that_reads_it() {
    let sum = node("ReduceSum", &["s", "axes"], "t", &[]);
    let mut graph = graph(weights(), vec![dense("x", "a"), sum, node("Add", &["a", "t"], "y", &[])]);
    // Fed, so that the sum is not folded away at load.
    graph.inputs.push(value("axes", 7, Some(&[Some(2)])));
    let expected: Vec<_> = multiply(&rows(2), &codes(0)).iter().map(|y| y + 2.0 * WIDTH as f32).collect();
    for route in ROUTES {
        let feeds = inputs!["x" => matrix(&rows(2)), "axes" => Array::from_array(([2], vec![0_i64, 1])).unwrap()];
        assert_eq!(run(&mut route.load(&graph.clone().into_model(), &[]).unwrap(), feeds, 1), expected, "{route:?}");
    }
}

#[test]
fn fed_weights_are_followed_and_checked() {
    let mut graph = graph(vec![ones("s", &[W, 2])], vec![dense("x", "y")]);
    graph.inputs.push(value("b", U8, None));
    let feeds = |seed, dims: [usize; 3]| inputs!["x" => matrix(&rows(2)), "b" => Array::from_array((dims, codes(seed))).unwrap()];
    for route in ROUTES {
        let mut loaded = route.load(&graph.clone().into_model(), &[]).unwrap();
        for seed in [0, 0, 1, 0] {
            assert_eq!(run(&mut loaded, feeds(seed, [WIDTH, 2, 16]), 1), multiply(&rows(2), &codes(seed)), "{route:?}");
            let error = loaded.session.run(feeds(seed, [WIDTH, 16, 2])).unwrap_err().to_string();
            assert!(error.contains("input B: expected shape [64, 2, 16], found [64, 16, 2]"), "{route:?}: {error}");
        }
    }
}

#[test]
fn branches_use_their_own_and_outer_weights() {
    let own = vec![tensor("own", U8, &[W, 2, 16], codes(1))];
    let mut choose = node("If", &["flag"], "y", &[]);
    choose.attributes = vec![
        branch("then_branch", Graph::new(vec![], vec![], vec![dense("x", "t")], "t")),
        branch("else_branch", Graph::new(vec![], own, vec![node("MatMulNBits", &["x", "own", "s"], "e", DENSE)], "e")),
    ];
    let mut graph = graph(weights(), vec![choose]);
    graph.inputs.push(value("flag", BOOL, Some(&[Some(1)])));
    for route in ROUTES {
        let mut loaded = route.load(&graph.clone().into_model(), &[]).unwrap();
        for (flag, nodes) in [(true, 1), (false, 2), (true, 2)] {
            let feeds = inputs!["x" => matrix(&rows(2)), "flag" => Array::from_array(([1], vec![flag])).unwrap()];
            assert_eq!(run(&mut loaded, feeds, nodes), multiply(&rows(2), &codes(usize::from(!flag))), "{route:?}");
        }
    }
}

#[test]
fn an_f16_node_runs_between_nodes_that_the_runtime_widens() {
    let scales = tensor("s", F16, &[W, 2], f16::ONE.to_le_bytes().repeat(2 * WIDTH));
    let nodes = vec![
        node("Cast", &["x"], "h", &[("to", F16.into())]),
        node("Softmax", &["h"], "p", &[("axis", 0)]),
        dense("p", "a"),
        node("Relu", &["a"], "r", &[]),
        node("Cast", &["r"], "y", &[("to", F32.into())]),
    ];
    let model = graph(vec![weights().remove(0), scales], nodes).into_model();
    let expected: Vec<_> = multiply(&[1.0; WIDTH], &codes(0)).iter().map(|y| y.max(0.0)).collect();
    for route in ROUTES {
        assert_eq!(
            run(&mut route.load(&model, &[]).unwrap(), inputs!["x" => matrix(&rows(1))], 1),
            expected,
            "{route:?}"
        );
    }
}

#[test]
fn the_output_shape_is_inferred_past_omitted_inputs() {
    let mut constants = weights();
    constants.push(ones("bias", &[W]));
    let model = graph(constants, vec![node("MatMulNBits", &["x", "b", "s", "", "", "bias"], "y", DENSE)]).into_model();
    let expected: Vec<_> = multiply(&rows(2), &codes(0)).iter().map(|y| y + 1.0).collect();
    for route in ROUTES {
        let mut loaded = route.load(&model, &[]).unwrap();
        assert_eq!(loaded.session.outputs()[0].dtype().tensor_shape().unwrap()[..], [-1, W], "{route:?}");
        assert_eq!(run(&mut loaded, inputs!["x" => matrix(&rows(2))], 1), expected, "{route:?}");
    }
}

#[test]
fn an_input_of_unknown_rank_may_be_a_vector() {
    let model = Graph::new(vec![value("x", F32, None)], weights(), vec![dense("x", "y")], "y").into_model();
    for route in ROUTES {
        let feeds = inputs!["x" => Array::from_array(([WIDTH], rows(1))).unwrap()];
        assert_eq!(run(&mut route.load(&model, &[]).unwrap(), feeds, 1), multiply(&rows(1), &codes(0)), "{route:?}");
    }
}

#[test]
fn a_single_expert_is_two_products() {
    let experts = |name, seed| tensor(name, U8, &[1, W, W / 2], codes(seed));
    let constants = vec![ones("logits", &[3, 1]), experts("fc1", 0), experts("fc2", 1), ones("s", &[1, W, 1])];
    let model =
        graph(constants, vec![node("QMoE", &["x", "logits", "fc1", "s", "", "fc2", "s"], "y", &[])]).into_model();
    let inner: Vec<_> = multiply(&rows(3), &codes(0)).iter().map(|y| y.max(0.0)).collect();
    for route in ROUTES {
        let mut loaded = route.load(&model, &[]).unwrap();
        assert_eq!(run(&mut loaded, inputs!["x" => matrix(&rows(3))], 1), multiply(&inner, &codes(1)), "{route:?}");
        let error = loaded.session.run(inputs!["x" => matrix(&rows(2))]).unwrap_err().to_string();
        assert!(error.contains("input router_probs: expected shape [2, 1]"), "{route:?}: {error}");
    }
}

#[test]
fn custom_ops_take_a_node_that_an_optimizer_adds_to_a_model_without_our_domain() {
    let constants = vec![tensor("q", INT4, &[W, W], vec![0x11; WIDTH * WIDTH / 2]), ones("s", &[2, W])];
    let dequantize = node("DequantizeLinear", &["q", "s"], "w", &[("axis", 0), ("block_size", 32)]);
    let mut model = graph(constants, vec![dequantize, node("MatMul", &["x", "w"], "y", &[])]).into_model();
    model.opsets.pop();
    for route in [Route::CustomOps, Route::CustomOpsBesideCuda] {
        let mut loaded = route.load(&model, &[("nibble.accuracy_level", "0")]).unwrap();
        assert_eq!(run(&mut loaded, inputs!["x" => matrix(&[1.0; WIDTH])], 1), [WIDTH as f32; WIDTH], "{route:?}");
    }
}

#[test]
fn faults_are_errors_at_load() {
    let with = |attribute| node("MatMulNBits", &["x", "b", "s"], "y", &[DENSE, &[attribute]].concat());
    for route in ROUTES {
        let error =
            |node, config| route.load(&graph(weights(), vec![node]).into_model(), config).err().unwrap().to_string();
        let wrong_width = error(with(("bits", 8)), &[]);
        assert!(wrong_width.contains("node with output 'y': input B: expected shape [64, 2, 32]"), "{wrong_width}");
        let wrong_option = error(dense("x", "y"), &[("nibble.layout", "raw")]);
        assert!(wrong_option.contains("'layout' is unknown; known options: weights_layout"), "{wrong_option}");
        // Where our schema replaces the runtime's, only the names that some operator has can be seen.
        let unknown = if route.replaces_schemas() { "quant_type" } else { "novel" };
        let unknown_attribute = error(with((unknown, 1)), &[]);
        assert!(unknown_attribute.contains(unknown), "{unknown_attribute}");
    }
}
