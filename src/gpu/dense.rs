//! A prepared `MatMulNBits`: stage the input if need be, then one GEMM.

use super::gemm::{Gemms, Grouping, Source};
use super::rows::Rows;
use super::scratch::Scratch;
use super::{Context, Device, Pointer};
use crate::backend::{Layer, LayerInputs};
use crate::error::Result;
use crate::gpu::plan::scratch::{DenseLayout, chunks};
use crate::problem::{self, Finish};
use crate::quant::Projection;

pub struct Dense {
    device: &'static Device,
    problem: problem::Dense,
    pub(super) gemm: Gemms<1>,
    chunk_rows: usize,
    scratch: Scratch,
}

impl Dense {
    pub fn new(
        device: &'static Device,
        problem: problem::Dense,
        weights: &Projection,
        forced: &[String],
    ) -> Result<Self> {
        Self::finished(device, problem, weights, Finish::NONE, forced)
    }

    /// With a gate, `weights` have twice the problem's channels.
    pub fn finished(
        device: &'static Device,
        problem: problem::Dense,
        weights: &Projection,
        finish: Finish,
        forced: &[String],
    ) -> Result<Self> {
        let source = Source { label: "dense", projection: weights, finish, host_experts: 0 };
        let gemm = Gemms::new(device, problem.float, problem.int8_activations, [source], 1, forced)?;
        Ok(Self {
            device,
            problem,
            gemm,
            chunk_rows: DenseLayout::chunk_rows(device.kind(), &problem),
            scratch: Scratch::default(),
        })
    }

    /// Forces other variants on the same weights, for the planner's sweep.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        self.gemm.force(forced)
    }

    /// Enqueues the work, and neither allocates nor waits once it has run with as many rows on this stream.
    ///
    /// # Safety
    /// The stream is the device's. `x` is `[rows, k]` and `y` is `[rows, n]` on it, aligned to their element, until the
    /// stream has done the work.
    pub unsafe fn run(&self, context: &Context, rows: usize, x: Pointer, y: Pointer) -> Result<()> {
        let problem::Dense { float, n, k, .. } = self.problem;
        for chunk in chunks(rows, self.chunk_rows) {
            let (x, y) = (Rows::of_tensor(x, float, k, &chunk), Rows::of_tensor(y, float, n, &chunk));
            // SAFETY: the caller's promise, for some of the rows.
            unsafe { self.run_chunk(context, x, y) }?;
        }
        Ok(())
    }

    unsafe fn run_chunk(&self, context: &Context, x: Rows, y: Rows) -> Result<()> {
        let [gemm] = self.gemm.choose(x.count);
        if let Some(input) = x.in_place(self.device.kind(), gemm.precision()) {
            // SAFETY: as `run`.
            return unsafe { gemm.launch(context, input, Grouping::NONE, y) };
        }
        let layout = DenseLayout::new(self.device.kind(), &self.problem, x.count);
        let lease = self.scratch.lease(self.device, context.stream, layout.bytes)?;
        // SAFETY: as `run`, and the lease covers the layout.
        unsafe {
            let input = x.for_gemm(self.device, context.stream, (lease.pointer(), layout.input), gemm.precision())?;
            gemm.launch(context, input, Grouping::NONE, y)
        }
    }
}

impl Layer for Dense {
    fn weight_bytes(&self) -> usize {
        self.gemm.weight_bytes()
    }

    unsafe fn launch(
        &self,
        context: &Context,
        rows: usize,
        LayerInputs { x, .. }: LayerInputs,
        output: Pointer,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run(context, rows, x, output) }
    }
}
