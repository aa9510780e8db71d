//! Partitioning and fusion, which need no device. `tests/decoder` runs their results.

use super::draft::Draft;
use super::fuse::fuse;
use super::{Graph, Id, Reach, Value, Vertex, partition};
use crate::backend::Limits;
use crate::float::Float;
use crate::ops::{Attribute, Element, Input, Op, Options, Setup, Shape};

const F32: Element = Element::Float(Float::F32);
const WIDTH: usize = 16;
static ZEROS: [u8; 4 * WIDTH.pow(3)] = [0; _];

fn setup(options: &Options) -> Setup<'_> {
    Setup { options, limits: Limits { host_memory: true, exact_f32: true, max_head_dim: 128, max_fused_logits: 128 } }
}

/// Every node is named for its output, and every activation is f32.
#[derive(Default)]
struct Builder(Graph<'static>);

impl Builder {
    fn value(&mut self, name: &str, known: Input<'static>) -> Id {
        self.0.values.push(Value { is_constant: known.bytes.is_some(), known, ..Value::named(name.into()) });
        self.0.values.len() - 1
    }

    fn input(&mut self, name: &str) -> Id {
        self.value(name, Input { element: F32, shape: None, bytes: None })
    }

    fn constant(&mut self, element: Element, dims: &[usize]) -> Id {
        let bytes = &ZEROS[..dims.iter().product::<usize>() * if element == F32 { 4 } else { 1 }];
        self.value("constant", Input { element, shape: Some(Shape::of(dims)), bytes: Some(bytes) })
    }

    fn node(&mut self, name: &str, kind: &str, inputs: &[Id]) -> Id {
        let (output, is_ours) = (self.input(name), matches!(kind, "MatMulNBits" | "MoE") || kind.starts_with("Skip"));
        self.0.vertices.push(Vertex {
            domain: if is_ours { Op::DOMAIN } else { "" }.into(),
            kind: kind.into(),
            version: if is_ours { 1 } else { 13 },
            name: name.into(),
            inputs: inputs.iter().copied().map(Some).collect(),
            outputs: vec![Some(output)],
            ..Vertex::default()
        });
        output
    }

    fn dense(&mut self, name: &str, x: Id) -> Id {
        let weights = [self.constant(Element::U8, &[WIDTH, 1, WIDTH / 2]), self.constant(F32, &[WIDTH, 1])];
        let y = self.node(name, "MatMulNBits", &[x, weights[0], weights[1]]);
        let sizes = ["N", "K", "block_size"].map(|name| (name.to_owned(), Attribute::Int(WIDTH as i64)));
        self.0.vertices.last_mut().unwrap().attributes.0.extend(sizes);
        y
    }

    /// The gate's output, and the product.
    fn mlp(&mut self, gate_input: Id, up_input: Id) -> (Id, Id) {
        let (gate, up) = (self.dense("gate", gate_input), self.dense("up", up_input));
        let sigmoid = self.node("sigmoid", "Sigmoid", &[gate]);
        let silu = self.node("silu", "Mul", &[sigmoid, gate]);
        (gate, self.node("product", "Mul", &[up, silu]))
    }

    fn regions(&self, fallback: bool) -> Vec<String> {
        let names =
            |region: Vec<usize>| Vec::from_iter(region.into_iter().map(|at| &*self.0.vertices[at].name)).join(" ");
        partition(&self.0, setup(&Options::default()), Reach::Decoders { fallback })
            .regions
            .into_iter()
            .map(names)
            .collect()
    }

    /// The names of the tasks that are left.
    fn fused(&self, results: &[Id]) -> String {
        let options = Options::default();
        let tasks =
            (0..self.0.vertices.len()).map(|index| Draft::new(&self.0, index, setup(&options)).unwrap()).collect();
        let tasks =
            Vec::from_iter(fuse(&self.0, tasks, results, &options, &|_| {}).into_iter().map(|draft| draft.task));
        assert!(results.iter().all(|&id| tasks.iter().any(|task| task.outputs.contains(&Some(id)))));
        Vec::from_iter(tasks.iter().map(|task| task.label.split('\'').nth(1).unwrap())).join(" ")
    }
}

#[test]
fn no_path_leaves_a_region_and_comes_back() {
    let mut graph = Builder::default();
    let x = graph.input("x");
    let early = graph.node("early", "Abs", &[x]);
    let first = graph.dense("first", x);
    let sum = graph.node("sum", "Add", &[first, early]);
    let outside = graph.node("outside", "Abs", &[sum]);
    let joined = graph.node("joined", "Add", &[outside, sum]);
    graph.dense("last", joined);
    graph.node("aside", "Sigmoid", &[first]);
    assert_eq!(graph.regions(true), ["first sum aside", "joined last"]);
    let declined = partition(&graph.0, setup(&Options::default()), Reach::Decoders { fallback: true }).declined;
    assert!(declined.len() == 2 && declined[1].starts_with("Abs node 'outside': we have no kernel"), "{declined:?}");
}

#[test]
fn quantized_nodes_alone_make_no_region_and_light_ones_only_if_they_must() {
    let mut graph = Builder::default();
    let x = graph.input("x");
    let dense = graph.dense("dense", x);
    let outside = graph.node("outside", "Abs", &[dense]);
    graph.node("light", "Sigmoid", &[outside]);
    assert!(graph.regions(true).is_empty());
    assert_eq!(graph.regions(false), ["light"]);
}

#[test]
fn a_bias_joins_its_gemm_once_if_it_is_a_constant_row_and_nobody_else_reads_the_product() {
    let fused = |dims: Option<&[usize]>, exposes_product: bool| {
        let mut graph = Builder::default();
        let x = graph.input("x");
        let (product, bias) = (graph.dense("dense", x), dims.map_or(x, |dims| graph.constant(F32, dims)));
        let biased = graph.node("bias", "Add", &[bias, product]);
        let again = graph.node("again", "Add", &[biased, bias]);
        // As a result, `biased` cannot join the formula that reads it.
        graph.fused(&[again, biased, product][..2 + usize::from(exposes_product)])
    };
    assert_eq!(fused(Some(&[WIDTH]), false), "dense again");
    for (dims, exposes_product) in
        [(Some(&[WIDTH][..]), true), (Some(&[WIDTH, 1]), false), (Some(&[1]), false), (None, false)]
    {
        assert_eq!(fused(dims, exposes_product), "dense bias again");
    }
}

#[test]
fn only_a_scalar_joins_a_norm() {
    for (dims, left) in [(&[][..], "norm"), (&[1], "norm"), (&[WIDTH], "scale norm"), (&[1, 1, 1, 1], "scale norm")] {
        let mut graph = Builder::default();
        let (x, factor, gain) = (graph.input("x"), graph.constant(F32, dims), graph.constant(F32, &[WIDTH]));
        let scaled = graph.node("scale", "Mul", &[x, factor]);
        let y = graph.node("norm", "SkipSimplifiedLayerNormalization", &[x, scaled, gain]);
        assert_eq!(graph.fused(&[y]), left);
    }
}

#[test]
fn a_router_joins_the_norm_that_it_reads_if_a_mixture_reads_it() {
    for (reads_norm, is_read, left) in
        [(true, true, "norm mixture"), (false, true, "norm router mixture"), (true, false, "norm router mixture")]
    {
        let mut graph = Builder::default();
        let (x, gain) = (graph.input("x"), graph.constant(F32, &[WIDTH]));
        let normalized = graph.node("norm", "SkipSimplifiedLayerNormalization", &[x, x, gain]);
        let logits = graph.dense("router", if reads_norm { normalized } else { x });
        let weights = graph.constant(F32, &[WIDTH; 3]);
        let y = graph.node("mixture", "MoE", &[normalized, if is_read { logits } else { x }, weights]);
        graph.0.vertices.last_mut().unwrap().inputs.extend([None, Some(weights)]);
        assert_eq!(graph.fused(&[y, logits]), left);
    }
}

#[test]
fn gate_and_up_join_if_they_read_one_input_and_stay_inside() {
    const APART: &str = "gate up product down";
    for (shares_input, exposed, left) in [(true, 0, "gate down"), (false, 0, APART), (true, 1, APART), (true, 2, APART)]
    {
        let mut graph = Builder::default();
        let (x, other) = (graph.input("x"), graph.input("other"));
        let (gate, product) = graph.mlp(x, if shares_input { x } else { other });
        let y = graph.dense("down", product);
        assert_eq!(graph.fused(&[y, [y, gate, product][exposed]]), left);
    }
}
