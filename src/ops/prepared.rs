//! A node whose weights a back end has repacked, and one run of it.
#![allow(unsafe_code, reason = "tensors arrive as addresses, which may be a device's")]

use std::ops::Range;
use std::slice;

use smallvec::SmallVec;

use super::backend::{Backend, MISPLACED, Target};
use super::checked::{Checked, analyse, count_rows, expect_routing, needs_cpu};
use super::node::Named;
use super::shape::{Dims, product, with_width};
use super::summary::summarize;
use super::{Element, Input, Node, Op, Options, Shape, self_check};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::Pointer;
use crate::{cpu, gpu};

/// A tensor of one run, in the host's memory or a device's.
#[derive(Clone)]
pub struct Tensor {
    pub element: Element,
    pub dims: Dims,
    pub address: Pointer,
    pub bytes: usize,
    pub on_host: bool,
}

/// What the runtime gives a node for one run.
///
/// # Safety
/// Each tensor's memory is as it says and outlives the call; on a device, it also outlives the work on the stream,
/// which is that device's. Nothing else touches the output meanwhile.
pub unsafe trait Call: cpu::Threads {
    fn activation(&self, index: usize) -> Result<Option<Tensor>>;
    /// Only for a weight that the runtime still holds.
    fn weight(&self, index: usize) -> Result<Option<Input<'_>>>;
    fn output(&self, index: usize, dims: &[usize]) -> Result<Tensor>;
    fn stream(&self) -> Result<gpu::Stream>;
    fn is_verbose(&self) -> bool;
    fn log(&self, line: &str);
}

pub struct Prepared {
    backend: Backend,
    /// The GPU that holds the tensors of a CPU back end.
    tensors_on: Option<&'static gpu::Device>,
    float: Float,
    input_width: usize,
    output_width: usize,
    experts: usize,
    summary: String,
}

/// Activations whose shapes have been checked.
pub struct Activations {
    pub rows: usize,
    x: Tensor,
    /// For a mixture: the logits, then any router weights.
    routing: SmallVec<[Tensor; 2]>,
}

impl Activations {
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        [&self.x].into_iter().chain(&self.routing)
    }
}

impl Prepared {
    /// `node` has the bytes of all its weights.
    pub fn of_node(node: &Node, options: &Options, target: Target) -> Result<Self> {
        let checked = analyse(node, options)?.expect("weights that have bytes have shapes");
        match target {
            Target::Gpu(device) if needs_cpu(node, options) => {
                Ok(Self { tensors_on: Some(device), ..Self::new(&checked, Target::Cpu, &options.variants)? })
            }
            _ => Self::new(&checked, target, &options.variants),
        }
    }

    pub(super) fn new(checked: &Checked, target: Target, forced: &[String]) -> Result<Self> {
        if let Target::Gpu(device) = target {
            self_check::require(device, checked)?;
        }
        Ok(Self::around(checked, Backend::new(checked, target, forced)?))
    }

    pub(super) fn around(checked: &Checked, backend: Backend) -> Self {
        let (float, input_width, output_width, experts) = match checked {
            Checked::Dense(problem, _) => (problem.float, problem.k, problem.n, 1),
            Checked::Moe(problem, ..) => (problem.float, problem.hidden, problem.hidden, problem.experts),
        };
        Self { backend, tensors_on: None, float, input_width, output_width, experts, summary: summarize(checked) }
    }

    /// For the log: what each of the `nodes` that share these weights has of them.
    pub fn summary(&self, nodes: usize) -> String {
        format!("{} bytes={}", self.summary, self.backend.weight_bytes() / nodes)
    }

    pub fn run(&self, op: Op, call: &impl Call, log: Option<&dyn Fn(&str)>) -> Result<()> {
        let activations = self.activations(op, |index| call.activation(index))?;
        let Activations { rows, x, .. } = &activations;
        let bytes = product("the output", &[*rows, self.output_width, self.float.bytes()])?;
        let y = call.output(0, &self.output_for(&activations).1)?;
        if *rows == 0 {
            return Ok(());
        }
        if y.element != x.element || y.bytes != bytes {
            return Err(Error::Invalid(format!("output: expected {}, found {}", x.element, y.element)));
        }
        if activations.tensors().any(|input| input.on_host != y.on_host) {
            return Err(Error::Runtime(MISPLACED.into()));
        }
        if activations.tensors().any(|input| input.overlaps(&y.span())) {
            return Err(Error::Invalid("the output shares memory with an input".into()));
        }
        // SAFETY: shapes, placement and overlap have just been checked.
        unsafe { self.launch(call, log, &activations, &y) }
    }

    /// The output's type and sizes.
    pub fn output_for(&self, Activations { x, .. }: &Activations) -> (Float, Dims) {
        (self.float, with_width(&x.dims, self.output_width))
    }

    /// Checks the tensors that `input` gives by their places in the node.
    pub fn activations(&self, op: Op, input: impl Fn(usize) -> Result<Option<Tensor>>) -> Result<Activations> {
        let element = Element::Float(self.float);
        let describe =
            |tensor: &Tensor| Input { element: tensor.element, shape: Some(Shape::of(&tensor.dims)), bytes: None };
        let x = input(0)?.ok_or_else(|| Error::Invalid(format!("input {} is missing", op.inputs()[0])))?;
        let named = Named { name: op.inputs()[0], input: &describe(&x) };
        named.expect_element(element)?;
        let rows = count_rows(named, self.input_width)?;
        let mut routing = SmallVec::new();
        for &index in &op.activations()[1..] {
            if let Some(tensor) = input(index)? {
                let named = Named { name: op.inputs()[index], input: &describe(&tensor) };
                expect_routing(named, element, rows, self.experts)?;
                routing.push(tensor);
            }
        }
        Ok(Activations { rows: rows.expect("a tensor's shape is known"), x, routing })
    }

    /// # Safety
    /// The tensors are `call`'s, have the problem's sizes and are all on one device; `y` overlaps no other.
    unsafe fn launch(
        &self,
        call: &impl Call,
        log: Option<&dyn Fn(&str)>,
        input: &Activations,
        y: &Tensor,
    ) -> Result<()> {
        let (&Activations { rows, ref x, ref routing }, inputs) = (input, input.tensors());
        // SAFETY: the caller's promise and that of `Call`.
        unsafe {
            if y.on_host {
                let output = slice::from_raw_parts_mut(y.address.0 as *mut u8, y.bytes);
                let inputs = Vec::from_iter(inputs.map(|input| input.host_bytes()));
                return self.backend.run_on_host(&cpu::Context { threads: call, log }, rows, &inputs, output);
            }
            if let Some(device) = self.tensors_on {
                let inputs = inputs.map(|input| (input.address, input.bytes));
                return gpu::relay_to_host(device, call.stream()?, inputs, (y.address, y.bytes), |inputs, output| {
                    self.backend.run_on_host(&cpu::Context { threads: call, log }, rows, inputs, output)
                });
            }
            let mut addresses = [x.address; 3];
            addresses.iter_mut().zip(inputs).for_each(|(address, input)| *address = input.address);
            let context = gpu::Context { stream: call.stream()?, log };
            self.enqueue(&context, rows, &addresses[..1 + routing.len()], y.address)
        }
    }

    /// # Safety
    /// `inputs` are the addresses of checked activations and `y` that of their output, on the back end's GPU.
    pub unsafe fn enqueue(&self, context: &gpu::Context, rows: usize, inputs: &[Pointer], y: Pointer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.backend.enqueue(context, rows, inputs, y) }
    }
}

impl Tensor {
    pub fn span(&self) -> Range<usize> {
        self.address.0..self.address.0 + self.bytes
    }

    pub fn overlaps(&self, other: &Range<usize>) -> bool {
        self.address.0 < other.end && other.start < self.address.0 + self.bytes
    }

    /// # Safety
    /// The tensor is in the host's memory, and stays there unchanged for `'a`.
    pub unsafe fn host_bytes<'a>(&self) -> &'a [u8] {
        if self.bytes == 0 {
            return &[];
        }
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.address.0 as *const u8, self.bytes) }
    }
}
