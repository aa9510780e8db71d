//! Seeded properties of the checks: valid nodes pass, faults are named, and nothing that passes can be misread.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::checked::analyse;
use super::has_unknown_value;
use crate::backend::Backend;
use crate::backend::LayerSpec;
use crate::cpu::Cpu;
use crate::error::Error;
use crate::float::Float;
use crate::ops::{Attribute, Attributes, Element, Input, Node, Op, Options, Setup, Shape};
use crate::quant::native::Packing;
use crate::quant::{FloatBuffer, Format, Matrix, Order, Projection, Values};

const HALF: Element = Element::Float(Float::F16);

fn new_node(op: Op, attributes: &[(&str, usize)]) -> Node<'static> {
    let attributes = attributes.iter().map(|&(name, value)| (name.into(), Attribute::Int(value as i64))).collect();
    let inputs = vec![None; op.inputs().len()];
    Node {
        op,
        name: "n".into(),
        output: "y".into(),
        attributes: Attributes(attributes),
        inputs,
        outputs: vec![true],
        widened: false,
    }
}

fn check(node: &Node, options: &Options) -> crate::error::Result<()> {
    crate::ops::check(node, Setup { options, limits: Cpu.limits() }).map(drop)
}

impl Node<'_> {
    fn set(&mut self, name: &str, element: Element, dims: &[usize]) {
        let index = self.op.inputs().iter().position(|&known| known == name).unwrap();
        self.inputs[index] = Some(Input { element, shape: Some(Shape::of(dims)), bytes: None });
    }

    fn attribute(mut self, name: &str, value: Attribute) -> Self {
        self.attributes.0.insert(name.into(), value);
        self
    }

    /// One of the dimensions of one of `positions`, with the name of its input.
    fn dimension(&mut self, positions: &[usize], input: Index, axis: Index) -> (&'static str, &mut usize) {
        let index = *input.get(positions);
        let dims = &mut self.inputs[index].as_mut().unwrap().shape.as_mut().unwrap().0;
        (self.op.inputs()[index], axis.get_mut(dims).as_mut().unwrap())
    }
}

fn dense(n: usize, k: usize, bits: usize, block: usize, flat: bool) -> Node<'static> {
    let mut node = new_node(Op::MatMulNBits, &[("N", n), ("K", k), ("bits", bits), ("block_size", block)]);
    let blocks = k.div_ceil(block);
    let rows = |columns| if flat { vec![n * columns] } else { vec![n, columns] };
    node.set("A", HALF, &[3, k]);
    node.set("B", Element::U8, &[n, blocks, block * bits / 8]);
    node.set("scales", HALF, &rows(blocks));
    node.set("zero_points", Element::U8, &rows((blocks * bits).div_ceil(8)));
    node.set("bias", HALF, &[n]);
    node
}

/// With float zero points and `g_idx`.
fn shuffled_dense(n: usize, k: usize, bits: usize, block: usize) -> Node<'static> {
    let mut node = dense(n, k, bits, block, false);
    node.set("zero_points", HALF, &[n, k.div_ceil(block)]);
    node.set("g_idx", Element::I32, &[k]);
    node
}

#[derive(Debug, Clone, Copy)]
struct Mixture {
    experts: usize,
    hidden: usize,
    inter: usize,
    bits: usize,
    /// 0 for per channel.
    block: usize,
    /// FC1's width in units of `inter`, and whether there is an FC3.
    gating: (usize, bool),
    cuda_shape: bool,
}

impl Mixture {
    fn node(self) -> Node<'static> {
        let Self { experts, hidden, inter, bits, block, gating: (width, has_fc3), cuda_shape } = self;
        let activation = Attribute::Text(if width == 2 { "swiglu" } else { "silu" }.into());
        let mut node = new_node(Op::QMoE, &[("k", experts), ("expert_weight_bits", bits), ("block_size", block)])
            .attribute("activation_type", activation);
        node.set("input", HALF, &[2, 3, hidden]);
        node.set("router_probs", HALF, &[6, experts]);
        let sizes = [(1, width * inter, hidden), (2, hidden, inter), (3, inter, hidden)];
        let packed = |count: usize| (count * bits).div_ceil(8);
        for &(fc, n, k) in &sizes[..2 + usize::from(has_fc3)] {
            let codes = if cuda_shape { [experts, k, packed(n)] } else { [experts, n, packed(k)] };
            let (scales, zeros) = match block {
                0 => (vec![experts, n], vec![experts, packed(n)]),
                _ => (vec![experts, n, k.div_ceil(block)], vec![experts, n, packed(k.div_ceil(block))]),
            };
            node.set(&format!("fc{fc}_experts_weights"), Element::U8, &codes);
            node.set(&format!("fc{fc}_scales"), HALF, &scales);
            node.set(&format!("fc{fc}_zero_points"), Element::U8, &zeros);
            node.set(&format!("fc{fc}_experts_bias"), HALF, &[experts, n]);
        }
        node
    }

    fn fp4_node(self, quant_type: &str) -> Node<'static> {
        let (scale_type, block) = if quant_type == "fp4" { (Element::E8m0, 32) } else { (Element::E4m3, 16) };
        let mut node =
            Self { bits: 4, block, ..self }.node().attribute("quant_type", Attribute::Text(quant_type.into()));
        for (name, input) in node.op.inputs().iter().zip(&mut node.inputs) {
            input.take_if(|_| name.ends_with("_zero_points"));
            input.iter_mut().filter(|_| name.ends_with("_scales")).for_each(|scales| scales.element = scale_type);
        }
        for name in ["fc1_global_scale", "fc2_global_scale"] {
            node.set(name, Element::Float(Float::F32), &[self.experts]);
        }
        node
    }

    fn is_ambiguous(self) -> bool {
        self.gating.0 == 1 && self.hidden == self.inter
    }
}

fn mixtures() -> impl Strategy<Value = Mixture> {
    let format = (select(&[4_usize, 8][..]), select(&[0_usize, 16, 64, 128][..]), any::<bool>());
    (1..5_usize, 1..4_usize, 1..4_usize, select(&[(1, false), (1, true), (2, false)][..]), format).prop_map(
        |(experts, hidden, inter, gating, (bits, block, cuda_shape))| Mixture {
            experts,
            hidden: 64 * hidden,
            inter: 64 * inter,
            bits,
            block,
            gating,
            cuda_shape,
        },
    )
}

fn valid_nodes() -> impl Strategy<Value = Node<'static>> {
    let bits = || select(&[2_usize, 4, 8][..]);
    let unambiguous = || mixtures().prop_filter("has one reading", |mixture| !mixture.is_ambiguous());
    prop_oneof![
        (1..9_usize, 1..200_usize, bits(), select(&[16_usize, 32, 512][..]), any::<bool>())
            .prop_map(|(n, k, bits, block, flat)| dense(n, k, bits, block, flat)),
        // `g_idx` may also have the padded length, which is then none of `wild_sizes`.
        (1..9_usize, 65..112_usize, bits()).prop_map(|(n, k, bits)| shuffled_dense(n, k, bits, 16)),
        unambiguous().prop_map(Mixture::node),
        unambiguous().prop_map(|mixture| Mixture { bits: 2, cuda_shape: false, ..mixture }.node()),
        (mixtures(), select(&["fp4", "nvfp4"][..])).prop_map(|(mixture, quant_type)| mixture.fp4_node(quant_type)),
    ]
}

fn wild_sizes() -> impl Strategy<Value = usize> {
    prop_oneof![0..10_usize, (4..63_u32).prop_map(|power| 1 << power), Just(i64::MAX as usize)]
}

fn expert_order(node: &Node, options: &Options) -> Result<Order, Error> {
    match analyse(node, options)? {
        Some(LayerSpec::Moe(_, _, Projection::Whole(Matrix { values: Values::Int(values), .. }))) => Ok(values.order),
        other => panic!("{other:?} has no quantized experts"),
    }
}

/// Gives every weight exactly as many bytes as its shape says, and reads the far end of each view.
fn read_views(node: &Node) {
    let length = |input: &Input| {
        let size = match input.element {
            Element::Float(float) => float.bytes(),
            Element::I32 => 4,
            _ => 1,
        };
        input.shape.as_ref().unwrap().known().unwrap().iter().product::<usize>() * size
    };
    let zeros = vec![0; node.weights().map(|(_, input)| length(input)).max().unwrap()];
    let mut filled = node.with_inputs(node.inputs.clone());
    for (index, input) in node.weights() {
        filled.inputs[index].as_mut().unwrap().bytes = Some(&zeros[..length(input)]);
    }
    let projections = match analyse(&filled, &Options::default()).unwrap().unwrap() {
        LayerSpec::Dense(_, weights) => vec![weights],
        LayerSpec::Moe(_, fc1, fc2) => vec![fc1, fc2],
    };
    for projection in projections {
        let (last, depth) =
            (projection.channel(projection.experts() - 1, projection.channels() - 1), projection.depth());
        let weight = match projection.format() {
            Format::Float(_) => last.floats(&mut FloatBuffer::new(&projection).unwrap()).get(depth - 1),
            Format::Int(format) => {
                let mut scales = vec![f32::NAN; format.groups(depth)];
                last.read_scales(&mut scales);
                last.read_zeros(&mut vec![0; format.groups(depth)]);
                f32::from(format.code.unpack(last.codes(&mut Vec::new()), depth - 1)) * scales[scales.len() - 1]
            }
        };
        assert_eq!((weight, last.bias()), (0.0, 0.0));
    }
}

fn refusal(node: &Node) -> Error {
    check(node, &Options::default()).unwrap_err()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn valid_nodes_pass(node in valid_nodes()) {
        read_views(&node);
    }

    #[test]
    fn a_wrong_weight_dimension_is_named(mut node in valid_nodes(), input: Index, axis: Index, size in wild_sizes()) {
        let weights: Vec<_> = node.weights().map(|(index, _)| index).collect();
        let (name, dimension) = node.dimension(&weights, input, axis);
        prop_assume!(size != *dimension && size != 0);
        *dimension = size;
        let error = refusal(&node);
        let is_named = matches!(&error, Error::Invalid(text) if text.contains("node 'n'") && text.contains(name));
        prop_assert!(is_named, "{error}");
    }

    #[test]
    fn whatever_passes_can_be_read(
        mut node in valid_nodes(),
        dimensions in prop::collection::vec((any::<Index>(), any::<Index>(), wild_sizes()), 0..3),
        attributes in prop::collection::vec((any::<Index>(), wild_sizes(), any::<bool>()), 0..3),
    ) {
        let present: Vec<_> = (0..node.inputs.len()).filter(|&index| node.inputs[index].is_some()).collect();
        for (input, axis, size) in dimensions {
            *node.dimension(&present, input, axis).1 = size;
        }
        let names: Vec<_> = Op::QUANTIZED.into_iter().flat_map(Op::attributes).collect();
        for (name, size, negative) in attributes {
            let value = if negative { -(size as i64) } else { size as i64 };
            node = node.attribute(names[name.index(names.len())], Attribute::Int(value));
        }
        if check(&node, &Options::default()).is_ok() {
            read_views(&node);
        }
    }

    #[test]
    fn unknown_shapes_wait_for_the_run(mut node in valid_nodes(), input: Index) {
        let mut present: Vec<_> = node.inputs.iter_mut().flatten().collect();
        input.get_mut(&mut present).shape = None;
        prop_assert_eq!(check(&node, &Options::default()), Ok(()));
    }

    #[test]
    fn the_byte_order_follows_the_attribute_then_the_option_then_the_shape(mixture in mixtures()) {
        let (node, none) = (mixture.node(), Options::default());
        match expert_order(&node, &none) {
            Err(error) => prop_assert!(mixture.is_ambiguous() && error.to_string().contains("weights_layout=raw|cuda")),
            Ok(order) => prop_assert!(!mixture.is_ambiguous() && (order == Order::Sm80) == mixture.cuda_shape),
        }
        for (flag, order, other) in [(0, Order::Raw, Order::Sm80), (1, Order::Sm80, Order::Raw)] {
            let option = |order| Options { weights_layout: Some(order), ..Options::default() };
            prop_assert_eq!(expert_order(&node, &option(order)), Ok(order));
            let marked = node.clone().attribute("weights_prepacked", Attribute::Int(flag));
            prop_assert_eq!(expert_order(&marked, &option(other)), Ok(order));
        }
    }
}

#[test]
fn ambiguous_experts_are_raw_only_if_the_file_has_them_in_f32() {
    let mixture =
        Mixture { experts: 2, hidden: 64, inter: 64, bits: 4, block: 0, gating: (1, false), cuda_shape: false };
    let mut node = mixture.node();
    node.inputs[..2].iter_mut().flatten().for_each(|input| input.element = Element::Float(Float::F32));
    assert_eq!(expert_order(&node, &Options::default()), Ok(Order::Raw));
    node.widened = true;
    assert!(refusal(&node).to_string().contains("weights_layout"));
}

#[test]
fn fp4_is_packed_as_its_attribute_option_and_shape_say() {
    let (raw, cuda) = (Some(Order::Raw), Some(Order::Sm80));
    // The type, `weights_prepacked`, the option, whether the shape is CUDA's, and whether codes pair up along N.
    let table = [
        ("fp4", -1, None, true, Some(true)),
        ("fp4", -1, None, false, Some(false)),
        ("fp4", -1, raw, true, Some(false)),
        ("fp4", 0, raw, true, Some(true)),
        ("fp4", 1, None, true, None),
        ("fp4", 1, raw, true, Some(false)),
        ("fp4", 1, cuda, true, Some(true)),
        ("nvfp4", 0, None, true, Some(true)),
        ("nvfp4", 1, cuda, true, Some(false)),
    ];
    for row @ (quant_type, prepacked, weights_layout, cuda_shape, along_channels) in table {
        let mixture = Mixture { experts: 2, hidden: 64, inter: 64, bits: 4, block: 0, gating: (2, false), cuda_shape };
        let node = mixture.fp4_node(quant_type).attribute("weights_prepacked", Attribute::Int(prepacked));
        let found = match analyse(&node, &Options { weights_layout, ..Options::default() }) {
            Ok(Some(LayerSpec::Moe(_, _, Projection::Whole(fc2)))) => fc2.values.native().map(|native| native.packing),
            Err(Error::Invalid(reason)) if reason.contains("weights_layout=raw|cuda") => None,
            other => panic!("{row:?}: {other:?}"),
        };
        assert_eq!(found.map(|packing| packing == Packing::AlongChannels), along_channels, "{row:?}");
    }
}

#[test]
fn a_malformed_node_is_invalid_although_it_is_also_unsupported() {
    let mut node = dense(4, 32, 2, 16, false).attribute("weight_prepacked", Attribute::Int(1));
    assert!(matches!(refusal(&node), Error::Unsupported(reason) if reason.contains("2-bit")));
    assert!(!has_unknown_value(&node));
    node.set("scales", HALF, &[4, 1]);
    let expected = "MatMulNBits node 'n': input scales: expected shape [4, 2] or [8], found [4, 1]";
    assert_eq!(refusal(&node), Error::Invalid(expected.into()));
}

#[test]
fn nothing_unknown_is_ignored() {
    let node = Node { name: String::new(), ..dense(4, 32, 4, 16, false) };
    let unsupported = |reason: &str| Error::Unsupported(format!("MatMulNBits node with output 'y': {reason}"));
    assert_eq!(refusal(&node.clone().attribute("k", Attribute::Int(1))), unsupported("attribute k is unknown"));
    assert!(has_unknown_value(&node.clone().attribute("bits", Attribute::Int(5))));
    let longer = node.with_inputs([&node.inputs[..], &node.inputs[..1]].concat());
    assert_eq!(refusal(&longer), unsupported("input 6 is unknown"));
}

#[test]
fn the_accuracy_option_replaces_the_attribute() {
    for (attribute, option, expected) in [(4, None, true), (3, None, false), (4, Some(0), false), (0, Some(4), true)] {
        let node = dense(4, 32, 4, 16, false).attribute("accuracy_level", Attribute::Int(attribute));
        let checked = analyse(&node, &Options { accuracy_level: option, ..Options::default() });
        assert!(matches!(checked, Ok(Some(LayerSpec::Dense(problem, _))) if problem.int8_activations == expected));
    }
}
