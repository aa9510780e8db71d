//! Random valid nodes, of every operator and format, without their values.

use onnxruntime_ep_nibble::float::Float;
use onnxruntime_ep_nibble::ops::{Attribute, Attributes, Element, Input, Node, Op, Shape};

use crate::seeds::Dice;

pub const NAME: &str = "under_test";
pub const FLOATS: [Element; 3] = [Element::Float(Float::F32), Element::Float(Float::F16), Element::Float(Float::Bf16)];
const BLOCKS: [usize; 7] = [16, 32, 32, 64, 128, 256, 1024];

/// A dense node has one expert, `hidden` inputs and `inter` outputs.
#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub rows: usize,
    pub hidden: usize,
    pub inter: usize,
    pub experts: usize,
    pub top_k: usize,
}

impl Sizes {
    pub fn up_to(dice: &mut Dice, rows: usize, width: usize) -> Self {
        let experts = dice.within(1..6);
        let (rows, hidden, inter) = (dice.size(rows), dice.size(width), dice.size(width));
        Self { rows, hidden, inter, experts, top_k: dice.within(1..experts + 1) }
    }
}

struct Builder(Node<'static>);

impl Builder {
    fn new(op: Op) -> Self {
        let (attributes, inputs) = (Attributes::default(), vec![None; op.inputs().len()]);
        Self(Node {
            op,
            name: NAME.into(),
            output: "y".into(),
            attributes,
            inputs,
            outputs: vec![true],
            widened: false,
        })
    }

    fn int(&mut self, name: &str, value: usize) {
        self.0.attributes.0.insert(name.into(), Attribute::Int(value as i64));
    }

    fn text(&mut self, name: &str, value: &str) {
        self.0.attributes.0.insert(name.into(), Attribute::Text(value.into()));
    }

    fn input(&mut self, name: &str, element: Element, dims: &[usize]) {
        let index = self.0.op.inputs().iter().position(|&known| known == name).expect("the operator has that input");
        self.0.inputs[index] = Some(Input { element, shape: Some(Shape::of(dims)), bytes: None });
    }

    fn maybe(&mut self, dice: &mut Dice, name: &str, element: Element, dims: &[usize]) {
        if dice.one_in(2) {
            self.input(name, element, dims);
        }
    }
}

pub fn any(dice: &mut Dice, sizes: Sizes) -> Node<'static> {
    if dice.one_in(2) { dense(dice, sizes) } else { mixture(dice, sizes) }
}

pub fn dense(dice: &mut Dice, Sizes { rows, hidden: mut k, inter: mut n, .. }: Sizes) -> Node<'static> {
    let (mut node, float) = (Builder::new(Op::MatMulNBits), dice.pick(&FLOATS));
    let (bits, block) = (dice.pick(&[2, 4, 4, 8]), dice.pick(&BLOCKS));
    if bits > 2 && dice.one_in(6) {
        (n, k) = (n.next_multiple_of(4), k.next_multiple_of(block.max(64)));
        node.int("weight_prepacked", dice.pick(&[1, 2]));
    }
    for (name, value) in [("N", n), ("K", k), ("bits", bits), ("block_size", block)] {
        node.int(name, value);
    }
    node.int("accuracy_level", dice.pick(&[0, 4]));
    let blocks = k.div_ceil(block);
    node.input("A", float, &[rows, k]);
    node.input("B", Element::U8, &[n, blocks, block * bits / 8]);
    node.input("scales", float, &[n, blocks]);
    match dice.one_in(4) {
        true => node.input("zero_points", float, &[n * blocks]),
        false => node.maybe(dice, "zero_points", Element::U8, &[n, (blocks * bits).div_ceil(8)]),
    }
    if dice.one_in(8) {
        node.input("g_idx", Element::I32, &[k]);
    }
    node.maybe(dice, "bias", float, &[n]);
    node.0
}

pub fn mixture(dice: &mut Dice, Sizes { rows, hidden, inter, experts, top_k }: Sizes) -> Node<'static> {
    let (mut node, float) = (Builder::new(if dice.one_in(6) { Op::MoE } else { Op::QMoE }), dice.pick(&FLOATS));
    let format = (node.0.op == Op::QMoE).then(|| Format::choose(dice, &mut node));
    let multiple = format.as_ref().map_or(1, |format| format.multiple);
    let (hidden, inter) = (hidden.next_multiple_of(multiple), inter.next_multiple_of(multiple));
    let activation = dice.pick(&["swiglu", "swiglu", "geglu", "silu", "gelu", "relu", "relu2", "identity"]);
    let fusion = if activation.ends_with("glu") { dice.within(0..3) } else { 0 };
    let has_fc3 = fusion == 0 && (activation.ends_with("glu") || dice.one_in(2));
    node.text("activation_type", activation);
    node.int("swiglu_fusion", fusion);
    node.int("k", top_k);
    node.int("normalize_routing_weights", dice.within(0..2));
    node.input("input", float, &[rows, hidden]);
    node.input("router_probs", float, &[rows, experts]);
    match dice.within(0..4) {
        0 if top_k == 2 => node.int("use_sparse_mixer", 1),
        1 if format.is_some() => node.input("router_weights", float, &[rows, experts]),
        _ => {}
    }
    let matrices = [(1, if fusion == 0 { inter } else { 2 * inter }, hidden), (2, hidden, inter), (3, inter, hidden)];
    for &(fc, n, k) in &matrices[..2 + usize::from(has_fc3)] {
        node.maybe(dice, &format!("fc{fc}_experts_bias"), float, &[experts, n]);
        match &format {
            None => node.input(&format!("fc{fc}_experts_weights"), float, &[experts, n, k]),
            Some(format) => format.add_matrix(dice, &mut node, fc, [experts, n, k]),
        }
    }
    node.0
}

/// Of quantized experts.
struct Format {
    bits: usize,
    block: Option<usize>,
    scales: Element,
    transposed: bool,
    /// What the hidden and intermediate sizes must be a multiple of.
    multiple: usize,
}

impl Format {
    fn choose(dice: &mut Dice, node: &mut Builder) -> Self {
        node.int("accuracy_level", dice.pick(&[0, 4]));
        if dice.one_in(4) {
            let (name, block, scales) = dice.pick(&[("fp4", 32, Element::E8m0), ("nvfp4", 16, Element::E4m3)]);
            node.text("quant_type", name);
            return Self { bits: 4, block: Some(block), scales, transposed: dice.one_in(2), multiple: block };
        }
        let (bits, block) = (dice.pick(&[2, 4, 4, 8]), (!dice.one_in(5)).then(|| dice.pick(&BLOCKS)));
        let prepacked = bits > 2 && dice.one_in(6);
        node.int("expert_weight_bits", bits);
        node.int("block_size", block.unwrap_or(0));
        node.int("weights_prepacked", prepacked.into());
        let multiple = if prepacked { 64 } else { 8 / bits };
        Self { bits, block, scales: dice.pick(&FLOATS), transposed: prepacked, multiple }
    }

    fn add_matrix(&self, dice: &mut Dice, node: &mut Builder, fc: usize, [experts, n, k]: [usize; 3]) {
        let packed = |count: usize| (count * self.bits).div_ceil(8);
        let codes = if self.transposed { [experts, k, packed(n)] } else { [experts, n, packed(k)] };
        let groups = self.block.map_or(1, |block| k.div_ceil(block));
        node.input(&format!("fc{fc}_experts_weights"), Element::U8, &codes);
        node.input(&format!("fc{fc}_scales"), self.scales, &[experts, n, groups]);
        let zeros = format!("fc{fc}_zero_points");
        match (self.scales, self.block) {
            (Element::Float(_), None) => node.maybe(dice, &zeros, Element::U8, &[experts, packed(n)]),
            (Element::Float(_), _) => node.maybe(dice, &zeros, Element::U8, &[experts, n, packed(groups)]),
            _ if fc < 3 => node.input(&format!("fc{fc}_global_scale"), FLOATS[0], &[experts]),
            _ => {}
        }
    }
}
