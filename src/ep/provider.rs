//! The provider of one session on one device: it decides which nodes are ours.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use super::registry::{OPSET, Recipe, Registry};
use super::stream::SyncStream;
use crate::error::{Error, Result};
use crate::gpu::Tenancy;
use crate::ops::{self, Node, Options, SESSION_PREFIX, Target};
use crate::ort::{self, Api, Exported, GraphNode, Logger, call, method, sys};

pub(super) struct Provider {
    name: &'static CStr,
    recipe: Recipe,
    registry: Registry,
    logger: Logger,
    /// Whether the runtime's CPU provider may take what we decline.
    fallback: bool,
    _tenancy: Option<Arc<Tenancy>>,
}

impl Provider {
    pub fn new(
        api: Api,
        name: &'static CStr,
        target: Target,
        config: &[(String, String)],
        logger: Logger,
    ) -> Result<Self> {
        let is_set = |name: &str| config.iter().any(|(key, value)| key == name && value == "1");
        // The runtime files provider options among the session's entries.
        let own_prefix = format!("ep.{}.", name.to_string_lossy().to_lowercase());
        let options = Options::parse(config, &[SESSION_PREFIX, &own_prefix])?;
        if options.intel_gpu.is_some() {
            return Err(Error::Invalid("Nibble option device is for the custom ops: a provider has its own".into()));
        }
        let recipe = Recipe { api, target, options, prepacking: !is_set("session.disable_prepacking") };
        let tenancy = match target {
            Target::Cpu => None,
            Target::Gpu(device) => Some(Tenancy::of(device)),
        };
        let (registry, fallback) = (Registry::new(name, &recipe)?, !is_set("session.disable_cpu_ep_fallback"));
        Ok(Self { name, recipe, registry, logger, fallback, _tenancy: tenancy })
    }

    /// The runtime drops an error that is raised here, so a node that must fail is claimed, and fails as its kernel
    /// is created.
    fn claims(&self, node: &Node, opset: i32) -> bool {
        let (reason, must_fail) = match ops::check(node, &self.recipe.options) {
            _ if opset != OPSET => (format!("{node}: opset {opset} is unknown"), false),
            // With no fallback nothing could take such a node, and the runtime's own error would not say why.
            Err(Error::Unsupported(reason)) => (reason, !self.fallback && ops::has_unknown_value(node)),
            _ => return true,
        };
        self.logger.warning(&format!("{} declines {reason}", self.name.to_string_lossy()));
        must_fail
    }

    fn synchronize(&self) -> Result<()> {
        match self.recipe.target {
            Target::Cpu => Ok(()),
            Target::Gpu(device) => SyncStream::new(self.recipe.api, device)?.synchronize(),
        }
    }
}

impl Exported for Provider {
    type Table = sys::OrtEp;

    fn api(&self) -> Api {
        self.recipe.api
    }

    fn table(&self) -> Self::Table {
        sys::OrtEp {
            ort_version_supported: self.recipe.api.version,
            GetName: Some(name),
            GetCapability: Some(claim_nodes),
            GetKernelRegistry: Some(registry),
            Sync: Some(synchronize),
            ..Default::default()
        }
    }
}

unsafe extern "C" fn name(this: *const sys::OrtEp) -> *const c_char {
    // SAFETY: the table's contract.
    unsafe { ort::state::<Provider>(this) }.name.as_ptr()
}

unsafe extern "C" fn claim_nodes(
    this: *mut sys::OrtEp,
    graph: *const sys::OrtGraph,
    claims: *mut sys::OrtEpGraphSupportInfo,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |provider: &Provider| {
            let api = provider.api();
            for candidate in GraphNode::unclaimed(api, graph)? {
                if let Some(node) = candidate.read()?
                    && provider.claims(&node, candidate.since_version()?)
                {
                    call!(api, ep.EpGraphSupportInfo_AddSingleNode(claims, candidate.node))?;
                }
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn registry(this: *mut sys::OrtEp, out: *mut *const sys::OrtKernelRegistry) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { *out = ort::state::<Provider>(this).registry.kernels.get() };
    std::ptr::null_mut()
}

unsafe extern "C" fn synchronize(this: *mut sys::OrtEp) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { method(this, Provider::synchronize) }
}
