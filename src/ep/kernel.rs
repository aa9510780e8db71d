//! The kernel of one claimed node.

use std::ffi::c_int;
use std::sync::Arc;

use super::registry::Recipe;
use crate::backend::Stream;
use crate::error::Result;
use crate::ops::Op;
use crate::ort::{self, Api, Exported, KernelContext, KernelInfo, method, sys};
use crate::program::Single;

pub(super) struct Kernel {
    api: Api,
    op: Op,
    program: Single,
    default_stream: Stream,
    /// Until the weights are repacked. That waits for the runtime to offer the first of them, since it then frees
    /// each node's before the next node's are repacked; at creation, every weight would be held twice.
    pending: Option<KernelInfo>,
}

impl Kernel {
    /// # Safety
    /// `info` is that of a kernel being created, which it outlives.
    pub unsafe fn new(recipe: &Recipe, op: Op, info: *const sys::OrtKernelInfo) -> Result<Self> {
        let Recipe { api, prepacking, .. } = *recipe;
        // SAFETY: the caller's promise.
        let info = unsafe { KernelInfo::new(api, info) };
        recipe.placer.settle(info.logger()?)?;
        // SAFETY: the kernel has taken no weight yet.
        let program = Single::new(&unsafe { info.node(op) }?, recipe.options.clone(), Arc::clone(&recipe.backend))?;
        let mut kernel = Self { api, op, program, default_stream: recipe.default_stream()?, pending: Some(info) };
        if !prepacking {
            kernel.prepare()?;
        }
        Ok(kernel)
    }

    fn prepare(&mut self) -> Result<()> {
        let Some(info) = self.pending.take() else { return Ok(()) };
        let logger = info.logger()?;
        // SAFETY: the kernel takes no weight while `pending` is set.
        self.program.prepare(&unsafe { info.node(self.op) }?, |line| logger.verbose(line))
    }
}

impl Exported for Kernel {
    type Table = sys::OrtKernelImpl;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtKernelImpl { PrePackWeight: Some(offer_constant), ..table(self, compute) }
    }
}

type Compute = unsafe extern "C" fn(*mut sys::OrtKernelImpl, *mut sys::OrtKernelContext) -> sys::OrtStatusPtr;

/// The callbacks that every kernel has.
pub(super) fn table<T: Exported<Table = sys::OrtKernelImpl>>(kernel: &T, compute: Compute) -> sys::OrtKernelImpl {
    sys::OrtKernelImpl {
        ort_version_supported: kernel.api().version,
        Compute: Some(compute),
        Release: Some(ort::release::<T>),
        ..Default::default()
    }
}

unsafe extern "C" fn offer_constant(
    this: *mut sys::OrtKernelImpl,
    _value: *const sys::OrtValue,
    index: c_int,
    _allocator: *mut sys::OrtAllocator,
    _cache: *mut sys::OrtSharedPrePackedWeightCache,
    is_taken: *mut bool,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract; a session that is loading calls a kernel from one thread.
    unsafe {
        let kernel = ort::state_mut::<Kernel>(this);
        kernel.api.guard(|| {
            kernel.prepare()?;
            kernel.program.mark_constant(index as usize);
            *is_taken = kernel.program.has_taken(index as usize);
            Ok(())
        })
    }
}

unsafe extern "C" fn compute(this: *mut sys::OrtKernelImpl, context: *mut sys::OrtKernelContext) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |kernel: &Kernel| {
            let context = KernelContext::new(kernel.api, context, kernel.default_stream)?;
            context.lend(|call, context| kernel.program.run(call, context))
        })
    }
}
