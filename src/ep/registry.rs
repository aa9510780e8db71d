//! The kernels that a provider offers.

use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use super::kernel::Kernel;
use super::memcpy::Memcpy;
use super::placer::Placer;
use crate::backend::{Backend, Stream};
use crate::devices::Target;
use crate::error::Result;
use crate::gpu::Device;
use crate::ops::{Op, Options};
use crate::ort::{Api, Owned, c_string, call, export, fetch, function, sys};

/// The only opset of `com.microsoft`, and of the runtime's copy operators.
const OPSET: c_int = Op::OPSET;

/// What the kernels of one provider are made with.
#[derive(Clone)]
pub(super) struct Recipe {
    pub api: Api,
    pub target: Target,
    pub backend: Arc<dyn Backend>,
    pub options: Options,
    /// Whether the runtime will offer each kernel its constant inputs.
    pub prepacking: bool,
    pub placer: Arc<Placer>,
}

impl Recipe {
    /// For a run to which the runtime gives none.
    pub fn default_stream(&self) -> Result<Stream> {
        match self.target {
            Target::Cpu => Ok(Stream(0)),
            Target::Gpu(device) => device.stream(),
        }
    }
}

enum Kind {
    Operator(Op),
    FromHost(&'static Device),
    ToHost(&'static Device),
}

struct Entry {
    kind: Kind,
    recipe: Recipe,
}

pub(super) struct Registry {
    pub kernels: Owned<sys::OrtKernelRegistry>,
    /// The runtime holds pointers to these.
    _entries: Vec<Entry>,
}

impl Registry {
    pub fn new(provider: &CStr, recipe: &Recipe) -> Result<Self> {
        let api = recipe.api;
        let mut kinds = Vec::from(Op::QUANTIZED.map(Kind::Operator));
        if let Target::Gpu(device) = recipe.target {
            kinds.extend([Kind::FromHost(device), Kind::ToHost(device)]);
        }
        let entries: Vec<_> = kinds.into_iter().map(|kind| Entry { kind, recipe: recipe.clone() }).collect();
        // SAFETY: the registry is ours and copies each definition; the entries stay in place as long as it lives.
        unsafe {
            let kernels = Owned::new(fetch!(api, ep.CreateKernelRegistry())?, function!(api, ep.ReleaseKernelRegistry));
            for entry in &entries {
                let (definition, state) = (entry.define(provider)?, (&raw const *entry).cast_mut().cast());
                call!(api, ep.KernelRegistry_AddKernel(kernels.get(), definition.get(), Some(create), state))?;
            }
            Ok(Self { kernels, _entries: entries })
        }
    }
}

impl Entry {
    /// It constrains no type. `ops` checks those, and a constraint would have to be named as in the session's schema,
    /// which a custom-op library can replace.
    fn define(&self, provider: &CStr) -> Result<Owned<sys::OrtKernelDef>> {
        let api = self.recipe.api;
        let (domain, name, host_inputs) = match (&self.kind, self.recipe.target) {
            (Kind::Operator(op), Target::Cpu) => (Op::DOMAIN, op.name(), Vec::new()),
            (Kind::Operator(op), Target::Gpu(_)) => {
                (Op::DOMAIN, op.name(), (0..op.inputs().len()).filter(|&index| op.is_weight(index)).collect())
            }
            (Kind::FromHost(_), _) => ("", "MemcpyFromHost", vec![0]),
            (Kind::ToHost(_), _) => ("", "MemcpyToHost", Vec::new()),
        };
        // SAFETY: the builder is ours and copies the strings.
        unsafe {
            let builder = fetch!(api, ep.CreateKernelDefBuilder())?;
            let _release = Owned::new(builder, function!(api, ep.ReleaseKernelDefBuilder));
            call!(api, ep.KernelDefBuilder_SetDomain(builder, c_string(domain).as_ptr()))?;
            call!(api, ep.KernelDefBuilder_SetOperatorType(builder, c_string(name).as_ptr()))?;
            call!(api, ep.KernelDefBuilder_SetSinceVersion(builder, OPSET, OPSET))?;
            call!(api, ep.KernelDefBuilder_SetExecutionProvider(builder, provider.as_ptr()))?;
            for index in host_inputs {
                call!(api, ep.KernelDefBuilder_SetInputMemType(builder, index, sys::OrtMemTypeCPUInput))?;
            }
            if let Kind::ToHost(_) = self.kind {
                call!(api, ep.KernelDefBuilder_SetOutputMemType(builder, 0, sys::OrtMemTypeCPUOutput))?;
            }
            Ok(Owned::new(fetch!(api, ep.KernelDefBuilder_Build(builder))?, function!(api, ep.ReleaseKernelDef)))
        }
    }
}

unsafe extern "C" fn create(
    entry: *mut c_void,
    info: *const sys::OrtKernelInfo,
    out: *mut *mut sys::OrtKernelImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: `entry` is the one registered with this function, and `info` is the new kernel's own.
    unsafe {
        let Entry { kind, recipe } = &*entry.cast::<Entry>();
        recipe.api.guard(|| {
            *out = match *kind {
                Kind::Operator(op) => export(Kernel::new(recipe, op, info)?),
                Kind::FromHost(device) | Kind::ToHost(device) => export(Memcpy { api: recipe.api, device }),
            };
            Ok(())
        })
    }
}
