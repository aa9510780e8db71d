//! What every operator has: a schema, a check, and the [`Operator`] that the check makes.

use std::any::Any;
use std::ops::RangeInclusive;

use super::planner::{Id, Planner};
use super::{Element, Node, Op, Options, Shape};
use crate::backend::{Backend, Limits};
use crate::error::{Error, Result};
use crate::float::Float;

/// A checked node, or several that were fused.
pub trait Operator: Any + Send + Sync {
    /// Takes in the weights of `nodes`, which have their bytes.
    fn load(&mut self, _nodes: &[Node], _loader: &Loader) -> Result<()> {
        Ok(())
    }

    /// Moves the task's inputs from the node's places to the operator's own, where those differ.
    fn arrange(&self, _inputs: &mut Vec<Option<Id>>) {}

    /// Whether the integers at `place` could stay in the back end's memory, unchecked.
    fn may_leave_on_device(&self, _place: usize) -> bool {
        false
    }

    /// Whether it reads the floats at `place` through [`Planner::rows`] or [`Planner::strided`]. Otherwise it gets a
    /// dense copy of a tensor whose rows lie apart.
    fn reads_rows(&self, _place: usize) -> bool {
        false
    }

    /// Makes the outputs and asks for launches. It sees shapes and addresses, and no floats.
    fn plan(&self, planner: &mut Planner) -> Result<()>;
}

/// What a check may depend on, beside the node.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub options: &'a Options,
    pub limits: Limits,
}

impl Setup<'_> {
    /// Declines a node with products of `float` if the back end would round more than the options allow.
    pub(super) fn expect_precision(self, float: Float) -> Result<()> {
        if float == Float::F32 && self.options.asks_for_f32() && !self.limits.exact_f32 {
            return Err(Error::Unsupported("the device's kernels round f32, which accuracy_level=1 forbids".into()));
        }
        Ok(())
    }
}

pub struct Loader<'a> {
    pub options: &'a Options,
    pub backend: &'a dyn Backend,
    /// The verbose log.
    pub log: &'a dyn Fn(&str),
}

pub type Checked = Result<Box<dyn Operator>>;

/// What the runtime is told about an output of an operator of our own.
#[derive(Clone, Copy)]
pub enum Output {
    /// Of this type, and of a shape that only the graph states.
    Of(Element),
    /// Of the type and the shape of the input at this place.
    Like(usize),
    /// Of the float type of the input at this place. A size that both leave unknown, but for the last, is that input's.
    Shaped(usize, fn(&Node) -> Option<Shape>),
}

pub struct Schema {
    pub domain: &'static str,
    /// The opsets in which the schema changed. A later one may mean something else.
    pub versions: RangeInclusive<i32>,
    pub inputs: &'static [&'static str],
    /// If the operator has weights, the places of its other inputs. Weights are read once, on the host.
    pub activations: Option<&'static [usize]>,
    pub attributes: &'static [&'static [&'static str]],
    /// Only in [`Op::OWN_DOMAIN`]: the runtime knows those of the others.
    pub outputs: &'static [Output],
    pub check: fn(&Node, Setup) -> Checked,
}

impl Schema {
    pub const fn onnx(
        versions: RangeInclusive<i32>,
        inputs: &'static [&str],
        check: fn(&Node, Setup) -> Checked,
    ) -> Self {
        Self { domain: "", versions, inputs, activations: None, attributes: &[], outputs: &[], check }
    }

    pub const fn microsoft(inputs: &'static [&str], check: fn(&Node, Setup) -> Checked) -> Self {
        Self { domain: Op::DOMAIN, ..Self::onnx(Op::OPSET..=Op::OPSET, inputs, check) }
    }

    pub const fn own(inputs: &'static [&str], outputs: &'static [Output], check: fn(&Node, Setup) -> Checked) -> Self {
        Self { domain: Op::OWN_DOMAIN, outputs, ..Self::microsoft(inputs, check) }
    }
}

/// Defines [`Op`], with a variant for each schema.
macro_rules! operators {
    ($($name:ident => $schema:path,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Op {
            $($name,)*
        }

        impl Op {
            const ALL: &[Self] = &[$(Self::$name,)*];

            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$name => stringify!($name),)*
                }
            }

            const fn schema(self) -> &'static schema::Schema {
                match self {
                    $(Self::$name => &$schema,)*
                }
            }
        }
    };
}
pub(super) use operators;

impl Op {
    /// These also run alone, and as custom ops.
    pub const QUANTIZED: [Self; 3] = [Self::MatMulNBits, Self::QMoE, Self::MoE];
    /// That of ONNX Runtime's own operators.
    pub const DOMAIN: &str = "com.microsoft";
    /// That of our own. Every runtime knows it from the start: a new domain would be added to a global table with no
    /// lock, and of two sessions that open at once, one could fail.
    pub const OWN_DOMAIN: &str = "com.microsoft.experimental";
    /// The only one of either domain.
    pub const OPSET: i32 = 1;

    pub fn find(domain: &str, name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|op| op.schema().domain == domain && op.name() == name)
    }

    /// Those whose schemas the runtime gets from us.
    pub fn own() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|op| op.is_own())
    }

    pub fn is_own(self) -> bool {
        self.schema().domain == Self::OWN_DOMAIN
    }

    pub fn is_quantized(self) -> bool {
        Self::QUANTIZED.contains(&self)
    }

    /// The inputs' names, in order.
    pub const fn inputs(self) -> &'static [&'static str] {
        self.schema().inputs
    }

    pub const fn outputs(self) -> &'static [Output] {
        self.schema().outputs
    }

    pub fn attributes(self) -> impl Iterator<Item = &'static str> {
        self.schema().attributes.iter().copied().flatten().copied()
    }

    /// Whether an input is read on the host and repacked, rather than read by a kernel.
    pub fn is_weight(self, place: usize) -> bool {
        self.schema().activations.is_some_and(|activations| !activations.contains(&place))
    }

    pub fn expect_version(self, version: i32) -> Result<()> {
        if !self.schema().versions.contains(&version) {
            return Err(Error::Unsupported(format!("its schema of opset {version} is not supported")));
        }
        Ok(())
    }
}

/// Checks all that is known about `node`, and names it in an error. One that is both malformed and unsupported is
/// `Invalid`.
pub fn check(node: &Node, setup: Setup) -> Checked {
    node.expect_known_names().and_then(|()| (node.op.schema().check)(node, setup)).map_err(|error| error.within(node))
}
