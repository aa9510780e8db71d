//! Counts what a session's graphs will hold on a GPU, and places it before the first weight loads.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::backend::{Backend, Limits};
use crate::cpu::Cpu;
use crate::devices::Target;
use crate::error::{Error, Result};
use crate::gpu::offload::Host;
use crate::gpu::placement::{self, Demand, Placement, Supply};
use crate::gpu::{Gpu, Kind};
use crate::ops::{Placing, Setup};
use crate::ort::Logger;
use crate::program::{Graph, Holding, survey};

pub(super) struct Placer {
    provider: String,
    /// `None` for the CPU's provider. That holds nothing on a GPU, and so meets any cap.
    gpu: Option<Arc<Gpu>>,
    kind: Kind,
    options: Placing,
    /// With whether the outermost graph, which comes last, is in it.
    demand: Mutex<(Demand, bool)>,
    /// Why the session must not load. The runtime drops an error that is raised while nodes are claimed, so it is kept
    /// here, and raised as a region is compiled or a kernel is created.
    refusal: OnceLock<Error>,
    outcome: OnceLock<Result<()>>,
}

impl Placer {
    pub fn new(provider: String, target: Target, options: Placing) -> Result<Self> {
        placement::forget_latest();
        let (gpu, kind) = match target {
            Target::Cpu => (None, Kind::Cuda),
            Target::Gpu(device) => (Some(Arc::new(Gpu::new(device))), device.kind()),
        };
        if kind != Kind::Cuda && options.forces_host() {
            return Err(Error::Invalid(
                "Nibble option host_experts: only a CUDA device leaves experts to the host".into(),
            ));
        }
        if gpu.is_none() && options.is_dry_run && options.gpu_memory.is_none() {
            return Err(Error::Invalid("Nibble option placement_only needs a GPU, or the option gpu_memory".into()));
        }
        let (demand, refusal, outcome) = Default::default();
        Ok(Self { provider, gpu, kind, options, demand, refusal, outcome })
    }

    pub fn backend(&self) -> Arc<dyn Backend> {
        self.gpu.clone().map_or(Arc::new(Cpu), |gpu| gpu)
    }

    /// `None` unless the session has experts on the host.
    pub fn host(&self) -> Option<Arc<Host>> {
        self.gpu.as_ref()?.host()
    }

    /// Those of the device that nodes are claimed for. A dry run on the CPU imagines a GPU.
    pub fn limits(&self) -> Limits {
        match self.gpu {
            None if self.options.is_dry_run => Gpu::limits_with(Supply::TYPICAL_MULTIPROCESSORS),
            _ => self.backend().limits(),
        }
    }

    /// Whether the device may be touched. If not, the session will be refused.
    pub fn allows_device(&self) -> bool {
        self.gpu.as_ref().is_none_or(|gpu| !gpu.is_barred_by(self.options.gpu_memory))
    }

    pub fn refuse(&self, error: Error) {
        self.refusal.get_or_init(|| error);
    }

    fn demand(&self) -> MutexGuard<'_, (Demand, bool)> {
        self.demand.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts the `regions` and the `lone` nodes of one graph.
    pub fn count(
        &self,
        graph: &mut Graph,
        (regions, lone): (&[Vec<usize>], &[usize]),
        setup: Setup,
        is_outermost: bool,
    ) {
        if setup.limits.host_memory {
            return;
        }
        let (demand, is_whole) = &mut *self.demand();
        // The runtime offers a model that has functions twice.
        if std::mem::replace(is_whole, is_outermost) {
            *demand = Demand::default();
        }
        let gpu = self.gpu.as_ref().filter(|_| self.allows_device() && !self.options.is_dry_run);
        survey(graph, regions, lone, setup, &mut |holding| {
            if let (Some(gpu), Holding::Layer { spec, .. }) = (gpu, holding) {
                gpu.check_early(spec);
            }
            demand.add(self.kind, holding);
        });
    }

    /// Comes before any weight loads. Only the first call does the work.
    pub fn settle(&self, logger: Logger) -> Result<()> {
        let settle = || {
            let (demand, accept) = (self.demand().0.clone(), |placement: &Placement| self.accept(placement, logger));
            match (&self.gpu, self.options.gpu_memory) {
                (Some(gpu), _) => gpu.place(demand, self.options, accept),
                (None, Some(cap)) if self.options.is_dry_run => {
                    accept(&Placement::new(demand, Supply::imagined(cap, placement::host_free_bytes()), self.options))
                }
                (None, _) => self.refusal.get().cloned().map_or(Ok(()), Err),
            }
        };
        self.outcome.get_or_init(settle).clone()
    }

    fn accept(&self, placement: &Placement, logger: Logger) -> Result<()> {
        placement.remember();
        if let Some(refusal) = placement.refusal().or_else(|| self.refusal.get().cloned()) {
            return Err(refusal);
        }
        let line = format!("{}: {}", self.provider, placement.summary());
        if self.options.is_dry_run {
            return Err(Error::Invalid(format!("the option placement_only has stopped the load; {line}")));
        }
        if placement.is_news() && self.options.warns {
            logger.warning(&line)
        } else {
            logger.info(&line)
        }
        if self.kind == Kind::Xpu && self.options.gpu_memory.is_some() {
            let note = "gpu_memory caps Nibble's own allocations; the driver's own memory comes on top";
            logger.warning(&format!("{}: {note}", self.provider));
        }
        Ok(())
    }
}
