//! The provider of one session on one device: it decides which nodes are ours.

use std::ffi::{CStr, c_char};
use std::sync::{Arc, Once};

use super::placer::Placer;
use super::region::Region;
use super::registry::{Recipe, Registry};
use crate::devices::{self, Target};
use crate::error::{Error, Result};
use crate::ops::{self, Node, SESSION_PREFIX, Setup, layer};
use crate::ort::{
    self, Api, Exported, GraphReader, Logger, Pairs, ReplacedInitializers, call, export, fetch, method, sys,
};
use crate::program::{self, Claims, Graph, Reach, Vertex};

pub(super) struct Provider {
    name: &'static CStr,
    recipe: Recipe,
    registry: Registry,
    logger: Logger,
    /// Whether the runtime's CPU provider may take what we decline.
    fallback: bool,
    /// A session that is to be saved with its compiled nodes gets no region, since a region cannot be saved.
    saves_context: bool,
    replaced: ReplacedInitializers,
    cpu_warning: Once,
}

impl Provider {
    /// # Safety
    /// `session` is live.
    pub unsafe fn new(
        api: Api,
        name: &'static CStr,
        target: Target,
        session: *const sys::OrtSessionOptions,
        logger: Logger,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and the map is a copy that is ours.
        let config = unsafe { Pairs::adopt(api, fetch!(api, GetSessionOptionsConfigEntries(session))?) }.entries();
        let is_set = |name: &str| config.iter().any(|(key, value)| key == name && value == "1");
        // The runtime files provider options among the session's entries.
        let own_prefix = format!("ep.{}.", name.to_string_lossy().to_lowercase());
        let options = devices::parse_options(&config, &[SESSION_PREFIX, &own_prefix])?;
        if options.intel_gpu.is_some() {
            return Err(Error::Invalid("Nibble option device is for the custom ops: a provider has its own".into()));
        }
        let prepacking = !is_set("session.disable_prepacking");
        let placer = Arc::new(Placer::new(name.to_string_lossy().into(), target, options.placing)?);
        let recipe = Recipe { api, target, backend: placer.backend(), options, prepacking, placer };
        Ok(Self {
            name,
            registry: Registry::new(name, &recipe)?,
            recipe,
            logger,
            fallback: !is_set("session.disable_cpu_ep_fallback"),
            saves_context: is_set("ep.context_enable"),
            // SAFETY: the caller's promise.
            replaced: unsafe { ReplacedInitializers::of(api, session) }?,
            cpu_warning: Once::new(),
        })
    }

    fn is_gpu(&self) -> bool {
        matches!(self.recipe.target, Target::Gpu(_))
    }

    fn setup(&self) -> Setup<'_> {
        Setup { options: &self.recipe.options, limits: self.recipe.placer.limits() }
    }

    /// For a node that is to run alone.
    fn check(&self, graph: &Graph, vertex: &Vertex, node: &Node) -> Result<()> {
        node.op.expect_version(vertex.version).map_err(|error| error.within(node))?;
        ops::check(node, self.setup())?;
        let places = (0..vertex.inputs.len()).filter(|&place| self.is_gpu() && !node.op.is_weight(place));
        graph.expect_unreplaced(places.filter_map(|place| vertex.input(place))).map_err(|error| error.within(node))
    }

    /// The runtime drops an error that is raised here, so a node that must fail is claimed, and fails as its kernel
    /// is created.
    fn claims(&self, graph: &Graph, vertex: &Vertex) -> bool {
        let Some(node) = graph.node(vertex).filter(|node| node.op.is_quantized()) else { return false };
        let (name, options) = (self.name.to_string_lossy(), &self.recipe.options);
        let Err(Error::Unsupported(reason)) = self.check(graph, vertex, &node) else {
            if self.is_gpu() && layer::needs_exact_f32(&node, options) {
                self.cpu_warning.call_once(|| self.logger.warning(&format!("{name}: {}", devices::ON_CPU)));
            }
            return true;
        };
        self.logger.warning(&format!("{name} declines {reason}"));
        let refusal = match layer::misread(&node, options) {
            Some(fault) => format!("{reason}; and ONNX Runtime's own kernel {fault}"),
            // With no fallback nothing could take such a node, and the runtime's own error would not say why.
            None if !self.fallback && layer::has_unknown_value(&node) => reason,
            None => return false,
        };
        self.recipe.placer.refuse(Error::Unsupported(refusal));
        true
    }

    fn reach(&self, is_outermost: bool) -> Reach {
        match self.recipe.target {
            // Such a body may have constants of an outer graph, which a region cannot take over.
            _ if !is_outermost => Reach::Nothing("the body of an If or a Loop gets no region"),
            _ if !self.recipe.options.all_operators => Reach::Nothing("they need a region, and operators is quantized"),
            _ if self.saves_context => Reach::Nothing("they need a region, which ep.context_enable could not save"),
            Target::Gpu(device) if !device.runs_decoders() => Reach::Products,
            _ => Reach::Decoders { fallback: self.fallback },
        }
    }

    /// The nodes of each region that is to be compiled.
    fn regions(&self, graph: &Graph, reach: Reach) -> Vec<Vec<usize>> {
        let name = self.name.to_string_lossy();
        let Claims { regions, declined, declined_loudly } = program::partition(graph, self.setup(), reach);
        declined.iter().for_each(|reason| self.logger.info(&format!("{name} declines {reason}")));
        if !regions.is_empty()
            && reach != Reach::Products
            && self.recipe.placer.allows_device()
            && let Err(error) = self.recipe.backend.require_kernels()
        {
            if matches!(error, Error::OutOfMemory(_)) {
                self.recipe.placer.refuse(error);
                return regions;
            }
            self.logger.warning(&format!("{name} takes only the quantized operators: {error}"));
            return self.regions(graph, Reach::Products);
        }
        declined_loudly.iter().for_each(|reason| self.logger.warning(&format!("{name} declines {reason}")));
        regions
    }

    /// # Safety
    /// Both are live.
    unsafe fn claim(&self, graph: *const sys::OrtGraph, claims: *mut sys::OrtEpGraphSupportInfo) -> Result<()> {
        let (api, mut reader) = (self.api(), GraphReader::new(self.api(), false));
        let fusion = sys::OrtNodeFusionOptions { ort_version_supported: api.version, drop_constant_initializers: true };
        // SAFETY: the caller's promise; the nodes are the graph's.
        unsafe {
            let is_outermost = fetch!(api, Graph_GetParentNode(graph))?.is_null();
            let reach = self.reach(is_outermost);
            let forms_regions = !matches!(reach, Reach::Nothing(_));
            reader.read(graph, if forms_regions { |vertex| vertex.op().is_some() } else { Vertex::is_quantized })?;
            if forms_regions || self.is_gpu() {
                self.replaced.mark(&mut reader.graph)?;
            }
            let GraphReader { graph, nodes, .. } = &mut reader;
            let mut is_left = Vec::from_iter(graph.vertices.iter().map(|node| !node.is_taken));
            let regions = self.regions(graph, reach);
            for region in &regions {
                let handles = Vec::from_iter(region.iter().map(|&index| nodes[index]));
                call!(api, ep.EpGraphSupportInfo_AddNodesToFuse(claims, handles.as_ptr(), handles.len(), &fusion))?;
                region.iter().for_each(|&index| is_left[index] = false);
            }
            let is_claimed = |&index: &usize| is_left[index] && self.claims(graph, &graph.vertices[index]);
            let lone = Vec::from_iter((0..nodes.len()).filter(is_claimed));
            lone.iter().try_for_each(|&index| call!(api, ep.EpGraphSupportInfo_AddSingleNode(claims, nodes[index])))?;
            self.recipe.placer.count(graph, (&regions, &lone), self.setup(), is_outermost);
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        match self.recipe.target {
            Target::Cpu => Ok(()),
            Target::Gpu(device) => device.finish(),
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
            Compile: Some(compile),
            ReleaseNodeComputeInfos: Some(release_regions),
            GetKernelRegistry: Some(registry),
            OnRunStart: Some(begin_run),
            OnRunEnd: Some(end_run),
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
    unsafe { method(this, |provider: &Provider| provider.claim(graph, claims)) }
}

unsafe extern "C" fn compile(
    this: *mut sys::OrtEp,
    graphs: *mut *const sys::OrtGraph,
    nodes: *mut *const sys::OrtNode,
    count: usize,
    out: *mut *mut sys::OrtNodeComputeInfo,
    _context_nodes: *mut *mut sys::OrtNode,
) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |provider: &Provider| {
            provider.recipe.placer.settle(provider.logger)?;
            let compile =
                |index| Region::new(&provider.recipe, provider.logger, (*graphs.add(index), *nodes.add(index)));
            let regions: Vec<_> = (0..count).map(compile).collect::<Result<_>>()?;
            regions.into_iter().enumerate().for_each(|(index, region)| *out.add(index) = export(region));
            Ok(())
        })
    }
}

unsafe extern "C" fn release_regions(_: *mut sys::OrtEp, regions: *mut *mut sys::OrtNodeComputeInfo, count: usize) {
    // SAFETY: the table's contract.
    (0..count).for_each(|index| unsafe { ort::release::<Region>(*regions.add(index)) });
}

unsafe extern "C" fn registry(this: *mut sys::OrtEp, out: *mut *const sys::OrtKernelRegistry) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { *out = ort::state::<Provider>(this).registry.kernels.get() };
    std::ptr::null_mut()
}

unsafe extern "C" fn begin_run(this: *mut sys::OrtEp, _: *const sys::OrtRunOptions) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |provider: &Provider| {
            provider.recipe.placer.host().inspect(|host| host.begin_run());
            Ok(())
        })
    }
}

/// The runtime only logs an error from a stream's flush, so a failure of the host's threads must fail the run here.
unsafe extern "C" fn end_run(this: *mut sys::OrtEp, _: *const sys::OrtRunOptions, waits: bool) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe {
        method(this, |provider: &Provider| {
            provider.recipe.placer.host().filter(|_| waits).map_or(Ok(()), |host| host.finish_run())
        })
    }
}

unsafe extern "C" fn synchronize(this: *mut sys::OrtEp) -> sys::OrtStatusPtr {
    // SAFETY: the table's contract.
    unsafe { method(this, Provider::synchronize) }
}
