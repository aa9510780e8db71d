//! A node whose weights a back end has repacked, and one run of it.
#![allow(unsafe_code, reason = "tensors arrive as addresses, which may be a device's")]

use std::slice;

use super::checked::{Checked, count_rows, expect_routing};
use super::node::Named;
use super::shape::product;
use super::summary::summarize;
use super::{Element, Input, Op, Shape};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::Pointer;
use crate::{cpu, gpu};

#[derive(Clone, Copy)]
pub enum Target {
    Cpu,
    Gpu(&'static gpu::Device),
}

/// A tensor of one run, in the host's memory or a device's.
pub struct Tensor {
    pub element: Element,
    pub dims: Vec<usize>,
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
    fn output(&self, dims: &[usize]) -> Result<Tensor>;
    fn stream(&self) -> Result<gpu::Stream>;
    fn is_verbose(&self) -> bool;
    fn log(&self, line: &str);
}

enum Backend {
    CpuDense(cpu::Dense),
    CpuMoe(cpu::Moe),
    GpuDense(gpu::Dense),
    GpuMoe(gpu::Moe),
}

pub(super) struct Prepared {
    backend: Backend,
    float: Float,
    input_width: usize,
    output_width: usize,
    experts: usize,
    /// For the log.
    pub summary: String,
}

/// Activations whose shapes have been checked.
struct Activations {
    rows: usize,
    x: Tensor,
    /// For a mixture: the logits, then any router weights.
    routing: Vec<Tensor>,
}

impl Prepared {
    pub fn new(checked: &Checked, target: Target, forced: &[String]) -> Result<Self> {
        let backend = match (checked, target) {
            (&Checked::Dense(problem, ref weights), Target::Cpu) => {
                Backend::CpuDense(cpu::Dense::new(problem, weights, forced)?)
            }
            (&Checked::Dense(problem, ref weights), Target::Gpu(device)) => {
                Backend::GpuDense(gpu::Dense::new(device, problem, weights, forced)?)
            }
            (&Checked::Moe(problem, ref fc1, ref fc2), Target::Cpu) => {
                Backend::CpuMoe(cpu::Moe::new(problem, fc1, fc2, forced)?)
            }
            (&Checked::Moe(problem, ref fc1, ref fc2), Target::Gpu(device)) => {
                Backend::GpuMoe(gpu::Moe::new(device, problem, fc1, fc2, forced)?)
            }
        };
        let (float, input_width, output_width, experts) = match checked {
            Checked::Dense(problem, _) => (problem.float, problem.k, problem.n, 1),
            Checked::Moe(problem, ..) => (problem.float, problem.hidden, problem.hidden, problem.experts),
        };
        let bytes = match &backend {
            Backend::CpuDense(dense) => dense.weight_bytes(),
            Backend::CpuMoe(moe) => moe.weight_bytes(),
            Backend::GpuDense(dense) => dense.weight_bytes(),
            Backend::GpuMoe(moe) => moe.weight_bytes(),
        };
        let summary = format!("{} bytes={bytes}", summarize(checked));
        Ok(Self { backend, float, input_width, output_width, experts, summary })
    }

    pub fn run(&self, op: Op, call: &impl Call, log: Option<&dyn Fn(&str)>) -> Result<()> {
        let activations = self.activations(op, call)?;
        let Activations { rows, x, routing } = &activations;
        let dims = [&x.dims[..x.dims.len() - 1], &[self.output_width]].concat();
        let bytes = product("the output", &[*rows, self.output_width, self.float.bytes()])?;
        let y = call.output(&dims)?;
        if *rows == 0 {
            return Ok(());
        }
        if y.element != x.element || y.bytes != bytes {
            return Err(Error::Invalid(format!("output: expected {}, found {}", x.element, y.element)));
        }
        let on_host = matches!(self.backend, Backend::CpuDense(_) | Backend::CpuMoe(_));
        if [x, &y].into_iter().chain(routing).any(|tensor| tensor.on_host != on_host) {
            return Err(Error::Runtime("ONNX Runtime has placed a tensor on another device than the node".into()));
        }
        if [x].into_iter().chain(routing).any(|input| input.overlaps(&y)) {
            return Err(Error::Invalid("the output shares memory with an input".into()));
        }
        // SAFETY: shapes, placement and overlap have just been checked.
        unsafe { self.launch(call, log, &activations, &y) }
    }

    fn activations(&self, op: Op, call: &impl Call) -> Result<Activations> {
        let element = Element::Float(self.float);
        let describe =
            |tensor: &Tensor| Input { element: tensor.element, shape: Some(Shape::of(&tensor.dims)), bytes: None };
        let x = call.activation(0)?.ok_or_else(|| Error::Invalid(format!("input {} is missing", op.inputs()[0])))?;
        let named = Named { name: op.inputs()[0], input: &describe(&x) };
        named.expect_element(element)?;
        let rows = count_rows(named, self.input_width)?;
        let mut routing = Vec::new();
        for &index in &op.activations()[1..] {
            if let Some(tensor) = call.activation(index)? {
                let named = Named { name: op.inputs()[index], input: &describe(&tensor) };
                expect_routing(named, element, rows, self.experts)?;
                routing.push(tensor);
            }
        }
        Ok(Activations { rows: rows.expect("a tensor's shape is known"), x, routing })
    }

    /// # Safety
    /// The tensors are `call`'s, have the problem's sizes and are on the back end's device; `y` overlaps no other.
    unsafe fn launch(
        &self,
        call: &impl Call,
        log: Option<&dyn Fn(&str)>,
        input: &Activations,
        y: &Tensor,
    ) -> Result<()> {
        let &Activations { rows, ref x, ref routing } = input;
        let host = cpu::Context { threads: call, log };
        let device = || call.stream().map(|stream| gpu::Context { stream, log });
        // SAFETY: the caller's promise and that of `Call`.
        unsafe {
            let host_y = || slice::from_raw_parts_mut(y.address.0 as *mut u8, y.bytes);
            match &self.backend {
                Backend::CpuDense(dense) => dense.run(&host, rows, x.host_bytes(), host_y()),
                Backend::CpuMoe(moe) => {
                    let given = routing.get(1).map(|weights| weights.host_bytes());
                    moe.run(&host, rows, x.host_bytes(), routing[0].host_bytes(), given, host_y())
                }
                Backend::GpuDense(dense) => dense.run(&device()?, rows, x.address, y.address),
                Backend::GpuMoe(moe) => {
                    let given = routing.get(1).map(|weights| weights.address);
                    moe.run(&device()?, rows, x.address, routing[0].address, given, y.address)
                }
            }
        }
    }
}

impl Tensor {
    fn overlaps(&self, other: &Self) -> bool {
        self.address.0 < other.address.0 + other.bytes && other.address.0 < self.address.0 + self.bytes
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
