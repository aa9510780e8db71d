//! Carries a session's placement out as its weights load.

use std::sync::{Arc, Mutex};

use super::choice::share_of;
use super::demand::Mixture;
use super::{Demand, Placement, Supply, host_free_bytes, report};
use crate::backend::{Layer, LayerSpec, Packing};
use crate::error::Result;
use crate::gpu::ledger::{Agreement, Terms};
use crate::gpu::offload::{Host, HostSettings, Split};
use crate::gpu::slabs::Stock;
use crate::gpu::{Device, Gpu, Kind, lock};
use crate::ops::Placing;

pub struct Placed {
    pub tables_on_host: bool,
    /// Where memory is short, all weights on the GPU share it.
    pub stock: Option<Arc<Stock>>,
    host_share: Option<f64>,
    /// The mixtures that have not loaded yet, each with its number of experts for the host. They go by their sizes,
    /// since the runtime renames a node's outputs.
    waiting: Mutex<Vec<(Mixture, usize)>>,
    settings: HostSettings,
    /// From the first split layer on.
    host: Mutex<Option<Arc<Host>>>,
    _agreement: Agreement,
}

impl Gpu {
    /// Whether the device's context alone would pass `cap`, so that the device must not be touched.
    pub fn is_barred_by(&self, cap: Option<usize>) -> bool {
        cap.is_some_and(|cap| cap < lock(&self.device.pool).ledger.overhead(Some(cap)))
    }

    /// Places a session in what the device has now. If `accept` agrees, later weights load accordingly.
    pub fn place(&self, demand: Demand, options: Placing, accept: impl Fn(&Placement) -> Result<()>) -> Result<()> {
        // Two sessions must not count on the same bytes.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = lock(&TURN);
        let placement = Placement::new(demand, self.supply(options.gpu_memory)?, options);
        accept(&placement)?;
        let placed = Placed::new(self.device, &placement)?;
        self.placed.get_or_init(|| placed);
        Ok(())
    }

    /// `None` unless the session has experts on the host.
    pub fn host(&self) -> Option<Arc<Host>> {
        lock(&self.placed.get()?.host).clone()
    }

    fn supply(&self, own_cap: Option<usize>) -> Result<Supply> {
        let device = self.device;
        let cap = own_cap.into_iter().chain(device.cap()).min();
        if cap.is_some() {
            device.trim();
        }
        let can_ask = device.kind() == Kind::Cuda && !self.is_barred_by(cap);
        let free = if can_ask { device.uncapped_free_bytes()? } else { isize::MAX as usize };
        Ok(Supply::new(device.kind(), &lock(&device.pool).ledger, cap, free, host_free_bytes()))
    }
}

impl Placed {
    fn new(device: &'static Device, placement: &Placement) -> Result<Self> {
        let Placement { demand, options, host_experts, tables_on_host, .. } = placement;
        let is_tight = placement.is_tight();
        let terms = Terms {
            cap: options.gpu_memory,
            is_tight: is_tight || options.gpu_memory.is_some(),
            page_tables: placement.page_tables(),
        };
        let _agreement = Agreement::new(device, terms);
        let bytes = placement.dense_bytes() - demand.loose + placement.gpu_expert_bytes();
        // An Intel GPU limits the size of one allocation.
        let has_stock = is_tight && bytes > 0 && device.kind() == Kind::Cuda;
        Ok(Self {
            tables_on_host: *tables_on_host,
            stock: has_stock.then(|| Stock::new(device, bytes)).transpose()?,
            host_share: options.host_share,
            waiting: Mutex::new(demand.mixtures.iter().copied().zip(host_experts.iter().copied()).collect()),
            settings: HostSettings {
                threads: options.host_threads,
                stream_tokens: options.stream_tokens,
                cache: options.expert_cache,
                fetch_fc2: options.fetch_fc2,
                slot_bytes: placement.slot_bytes(),
            },
            host: Mutex::default(),
            _agreement,
        })
    }

    /// `None` unless the layer is a mixture with experts for the host.
    pub fn split(&self, device: &'static Device, spec: &LayerSpec, packing: Packing) -> Result<Option<Arc<dyn Layer>>> {
        let LayerSpec::Moe(problem, fc1, fc2) = spec else { return Ok(None) };
        let is_this = |Mixture { problem: other, format, .. }: &Mixture| {
            [other.experts, other.hidden, other.inter] == [problem.experts, problem.hidden, problem.inter]
                && other.activation == problem.activation
                && *format == fc1.format()
        };
        let count = self.host_share.map(|share| share_of(share, problem.experts)).unwrap_or_else(|| {
            let mut waiting = lock(&self.waiting);
            waiting.iter().position(|(mixture, _)| is_this(mixture)).map_or(0, |index| waiting.remove(index).1)
        });
        if count == 0 {
            return Ok(None);
        }
        let split =
            Split::new(&self.host(device)?, *problem, [fc1, fc2], packing.finish.factor, packing.forced, count)?;
        report::note_stream_tokens(split.stream_tokens());
        Ok(Some(Arc::new(split)))
    }

    fn host(&self, device: &'static Device) -> Result<Arc<Host>> {
        let mut slot = lock(&self.host);
        let host = slot.take().map_or_else(|| Host::new(device, self.settings), Ok)?;
        Ok(Arc::clone(slot.insert(host)))
    }
}
