//! One run of one node: its tensors, its stream and the session's threads.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::value::weight;
use super::{Api, Logger, call, contain, fetch, sys, tensor};
use crate::backend::{Context, Stream, Threads};
use crate::error::{Error, Result};
use crate::ops::{Dims, Input, Tensor};
use crate::program::Call;

pub struct KernelContext {
    api: Api,
    context: *mut sys::OrtKernelContext,
    logger: Logger,
    /// For when the runtime gives the node none.
    default_stream: Stream,
}

// SAFETY: other threads reach it only as `Threads` and to log, and the runtime takes both from any thread.
unsafe impl Sync for KernelContext {}

impl KernelContext {
    /// # Safety
    /// `context` outlives this value, and `default_stream` is a stream of the node's device.
    pub unsafe fn new(api: Api, context: *mut sys::OrtKernelContext, default_stream: Stream) -> Result<Self> {
        // SAFETY: the caller's promise.
        let logger = unsafe { Logger::new(api, fetch!(api, KernelContext_GetLogger(context))?) };
        Ok(Self { api, context, logger, default_stream })
    }

    pub fn stream(&self) -> Result<Stream> {
        // SAFETY: the context is live.
        let handle = unsafe { fetch!(self.api, KernelContext_GetGPUComputeStream(self.context)) }?;
        Ok(if handle.is_null() { self.default_stream } else { Stream(handle.expose_provenance()) })
    }

    /// Gives `run` the tensors, and all that a back end needs.
    pub fn lend(&self, run: impl FnOnce(&dyn Call, &Context) -> Result<()>) -> Result<()> {
        let log = |line: &str| self.logger().verbose(line);
        let warn = |line: &str| self.logger().warning(line);
        let log = self.logger.is_verbose().then_some(&log as _);
        run(self, &Context { threads: self, stream: self.stream()?, log, warn: &warn })
    }

    fn logger(&self) -> Logger {
        self.logger
    }

    /// `None` for an input that is omitted, or that the kernel took over at load.
    fn value(&self, index: usize) -> Result<Option<*const sys::OrtValue>> {
        let Self { api, context, .. } = *self;
        // SAFETY: the context is live, and the index is checked.
        unsafe {
            if index >= fetch!(api, KernelContext_GetInputCount(context))? {
                return Ok(None);
            }
            let value = fetch!(api, KernelContext_GetInput(context, index))?;
            Ok((!value.is_null() && fetch!(api, HasValue(value))? != 0).then_some(value))
        }
    }
}

// SAFETY: the runtime keeps a node's tensors for its run, and reuses device memory only in stream order.
unsafe impl Call for KernelContext {
    fn activation(&self, index: usize) -> Result<Option<Tensor>> {
        // SAFETY: the value holds something.
        self.value(index)?.map(|value| unsafe { tensor(self.api, value) }).transpose()
    }

    fn weight(&self, index: usize) -> Result<Option<Input<'_>>> {
        // SAFETY: the value holds something, and lives as long as the context.
        self.value(index)?.map(|value| unsafe { weight(self.api, value) }).transpose()
    }

    fn output(&self, index: usize, dims: &[usize]) -> Result<Tensor> {
        let dims: Dims<_> = dims.iter().map(|&dim| dim as i64).collect();
        // SAFETY: the context is live.
        unsafe {
            let value = fetch!(self.api, KernelContext_GetOutput(self.context, index, dims.as_ptr(), dims.len()))?;
            if value.is_null() {
                return Err(Error::Invalid("the output is missing".into()));
            }
            tensor(self.api, value)
        }
    }
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    /// The first panic, which must not unwind through the pool.
    failure: OnceLock<Error>,
}

impl Threads for KernelContext {
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        unsafe extern "C" fn run_one(job: *mut c_void, index: usize) {
            // SAFETY: it is the job below, which outlives the loop.
            let job = unsafe { &*job.cast::<Job>() };
            if let Err(error) = contain(|| (job.task)(index)) {
                job.failure.get_or_init(|| error);
            }
        }
        let job = Job { task, failure: OnceLock::new() };
        let data = (&raw const job).cast_mut().cast();
        // SAFETY: the context is live, and the call returns only once every task has.
        unsafe { call!(self.api, KernelContext_ParallelFor(self.context, Some(run_one), tasks, 0, data)) }?;
        job.failure.into_inner().map_or(Ok(()), Err)
    }
}
