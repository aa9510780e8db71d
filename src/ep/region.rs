//! The kernel of one region that the runtime has fused into a node.

use std::ffi::c_void;
use std::sync::Arc;

use super::registry::Recipe;
use crate::backend::Stream;
use crate::error::Result;
use crate::ort::{Api, Exported, GraphReader, KernelContext, Logger, MappedFiles, method, sys};
use crate::program::Program;

pub(super) struct Region {
    api: Api,
    program: Program,
    default_stream: Stream,
}

impl Region {
    /// # Safety
    /// `graph` and `node` are live, and are one region's.
    pub unsafe fn new(
        recipe: &Recipe,
        logger: Logger,
        (graph, node): (*const sys::OrtGraph, *const sys::OrtNode),
    ) -> Result<Self> {
        // SAFETY: the caller's promise; the program keeps nothing of the graph's. A constant in a mapping that is new
        // was mapped by the runtime for the reader, and nobody writes to it.
        let program = unsafe {
            let mut reader = GraphReader::new(recipe.api, true);
            let earlier = MappedFiles::list();
            reader.read(graph, |_| true)?;
            let weight_files = MappedFiles::list().since(&earlier);
            let ends = reader.ends_of(node)?;
            let log = |line: &str| logger.verbose(line);
            Program::new(reader.graph, ends, &recipe.options, Arc::clone(&recipe.backend), &log, &weight_files)?
        };
        Ok(Self { api: recipe.api, program, default_stream: recipe.default_stream()? })
    }
}

impl Exported for Region {
    type Table = sys::OrtNodeComputeInfo;

    fn api(&self) -> Api {
        self.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtNodeComputeInfo {
            ort_version_supported: self.api.version,
            CreateState: Some(create_no_state),
            Compute: Some(compute),
            ReleaseState: Some(release_no_state),
        }
    }
}

extern "C" fn create_no_state(
    _: *mut sys::OrtNodeComputeInfo,
    _: *mut sys::OrtNodeComputeContext,
    _: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    std::ptr::null_mut()
}

extern "C" fn release_no_state(_: *mut sys::OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(
    this: *mut sys::OrtNodeComputeInfo,
    _state: *mut c_void,
    context: *mut sys::OrtKernelContext,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |region: &Region| {
            let context = KernelContext::new(region.api, context, region.default_stream)?;
            context.lend(|call, context| region.program.run(call, context))
        })
    }
}
