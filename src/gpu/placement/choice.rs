//! The placement, as a pure function of what a session needs, what the machine has, and the options.

use super::demand::{Demand, LAYER_SLACK, Mixture};
use crate::gpu::Kind;
use crate::gpu::ledger::{Costs, Ledger};
use crate::gpu::offload::Host;
use crate::gpu::plan::scratch::SMALLEST_BLOCK;
use crate::gpu::scratch::MAX_SLACK;
use crate::ops::Placing;

const SLOT_BYTES: [usize; 2] = [32 << 20, 128 << 20];
const MAX_DEFAULT_RESERVE: usize = 2 << 30;
/// A model is refused unless a step of so many tokens has room.
const LEAST_TOKENS: usize = 16;
/// A split layer loses its fastest kernels, which pays only if at least one in so many of its experts leaves.
const LEAST_SHARE: usize = 4;
/// About the most tokens of a recorded step: with no split layer, and with some.
const RECORDED_TOKENS: [usize; 2] = [1024, 128];

/// What the machine has for a session.
#[derive(Debug, Clone, Copy)]
pub struct Supply {
    pub(super) kind: Kind,
    pub(super) costs: Costs,
    pub(super) cap: Option<usize>,
    /// What the process's other sessions hold.
    pub(super) held: usize,
    /// The most that the session may have on the GPU, the driver's share included.
    pub(super) gpu: usize,
    /// That share.
    pub(super) overhead: usize,
    pub(super) host: usize,
}

impl Supply {
    /// Those of a large GPU, whose context is among the largest.
    pub const TYPICAL_MULTIPROCESSORS: usize = 132;

    /// That of a CUDA device which is not at hand, and has `cap` free.
    pub fn imagined(cap: usize, host: usize) -> Self {
        let ledger = Ledger::new(Costs::of_cuda(Self::TYPICAL_MULTIPROCESSORS, 90), cap);
        Self::new(Kind::Cuda, &ledger, Some(cap), usize::MAX, host)
    }

    /// The driver has `free` bytes, now that it has made its context.
    pub(super) fn new(kind: Kind, ledger: &Ledger, cap: Option<usize>, free: usize, host: usize) -> Self {
        let (held, overhead) = (ledger.held(), ledger.overhead(cap));
        let free = free.saturating_add(overhead - ledger.pending(cap));
        let gpu = cap.map_or(free, |cap| free.min(cap.saturating_sub(held)));
        Self { kind, costs: ledger.costs, cap, held, gpu, overhead, host }
    }

    pub(super) fn room(&self) -> usize {
        self.gpu.saturating_sub(self.overhead)
    }

    /// The same with `gpu` bytes, of which the allowance for graphs follows a cap.
    fn grown_to(&self, gpu: usize) -> Self {
        let graphs = |gpu: usize| self.cap.map_or(0, |_| self.costs.graphs(gpu + self.held));
        Self { gpu, overhead: (self.overhead + graphs(gpu)).saturating_sub(graphs(self.gpu)), ..*self }
    }
}

#[derive(Debug, Clone)]
pub struct Placement {
    pub(super) demand: Demand,
    pub(super) supply: Supply,
    pub(super) options: Placing,
    /// For each of the demand's mixtures.
    pub(super) host_experts: Vec<usize>,
    pub(super) tables_on_host: bool,
}

impl Placement {
    /// The first that leaves the reserve, of: all on the GPU, tables on the host, and experts there too. If none does,
    /// the one that leaves the most.
    pub fn new(demand: Demand, supply: Supply, options: Placing) -> Self {
        let forced = |mixture: &Mixture| options.host_share.map_or(0, |share| share_of(share, mixture.problem.experts));
        let host_experts = demand.mixtures.iter().map(forced).collect();
        let first = Self { demand, supply, options, host_experts, tables_on_host: false };
        if first.excess() == 0 || supply.kind != Kind::Cuda {
            return first;
        }
        let second = Self { tables_on_host: first.demand.tables > 0, ..first };
        if second.excess() == 0 || options.host_share.is_some() {
            return second;
        }
        let splitting = |bytes| Self { host_experts: spread(&second.demand.mixtures, bytes), ..second.clone() };
        let mut third = splitting(usize::MAX / LEAST_SHARE);
        // The fewer experts leave, the less is needed for them.
        for _ in 0..3 {
            let fewer = splitting(second.excess() + third.staging_bytes() + third.page_tables() - second.page_tables());
            if fewer.excess() == 0 {
                third = fewer;
            }
        }
        if third.gpu_bytes() < second.gpu_bytes() { third } else { second }
    }

    fn excess(&self) -> usize {
        (self.gpu_bytes() + self.reserve_bytes()).saturating_sub(self.supply.room())
    }

    pub(super) fn split_layers(&self) -> usize {
        self.host_experts.iter().filter(|&&count| count > 0).count()
    }

    pub(super) fn host_expert_bytes(&self) -> usize {
        self.demand.mixtures.iter().zip(&self.host_experts).map(|(mixture, count)| mixture.expert_bytes() * count).sum()
    }

    pub(super) fn gpu_expert_bytes(&self) -> usize {
        self.demand.expert_bytes() - self.host_expert_bytes()
    }

    pub(super) fn host_table_bytes(&self) -> usize {
        if self.tables_on_host { self.demand.tables } else { 0 }
    }

    /// All on the GPU but experts.
    pub(super) fn dense_bytes(&self) -> usize {
        self.demand.dense + self.demand.loose + self.demand.tables - self.host_table_bytes()
    }

    /// With a little for the threads and for the host's page tables.
    pub(super) fn host_bytes(&self) -> usize {
        let split = self.demand.mixtures.iter().zip(&self.host_experts).filter(|(_, count)| **count > 0);
        let requests = split.map(|(mixture, _)| Host::pinned_bytes(&mixture.problem)).max().unwrap_or(0);
        let weights = self.host_expert_bytes() + self.host_table_bytes();
        weights + weights / 128 + requests
    }

    pub(super) fn page_tables(&self) -> usize {
        self.supply.costs.page_tables(self.host_expert_bytes() + self.host_table_bytes())
    }

    /// The ring has no use for more than half of a layer's part on the host in a slot. Nor may it take most of what a
    /// small model saves.
    pub(super) fn slot_bytes(&self) -> usize {
        let is_split = self.split_layers() > 0;
        let layers = || self.demand.mixtures.iter().zip(&self.host_experts);
        let half = |(mixture, &count): (&Mixture, &usize)| {
            if is_split { count } else { mixture.problem.experts }.div_ceil(2) * mixture.larger_part()
        };
        let useful = layers().map(half).max().unwrap_or(0).min(self.demand.expert_bytes() / 32);
        let one_expert = layers().map(|(mixture, _)| mixture.larger_part()).max().unwrap_or(0);
        (self.supply.room() / 400).clamp(SLOT_BYTES[0], SLOT_BYTES[1]).min(useful).max(one_expert) + LAYER_SLACK
    }

    /// What the GPU holds for the host's experts, if there are any.
    pub(super) fn staging_bytes(&self) -> usize {
        Host::device_bytes(self.slot_bytes()) + 2 * self.supply.costs.page.unwrap_or(0)
    }

    /// What a load takes of the room.
    pub(super) fn gpu_bytes(&self) -> usize {
        let staging = if self.split_layers() > 0 { self.staging_bytes() } else { 0 };
        let last_page = self.supply.costs.page.unwrap_or(0);
        self.dense_bytes() + self.gpu_expert_bytes() + staging + self.page_tables() + last_page
    }

    /// The working memory of a step, without caches and logits: a fixed part, and one for each token.
    ///
    /// The first is for the scratch of recorded steps, whose outgrown blocks stay, and for small plans and attention.
    pub(super) fn work_bytes(&self) -> [usize; 2] {
        let (scratch, tensors) = (self.demand.scratch_per_token(), self.demand.tensors_per_token());
        let recorded = RECORDED_TOKENS[usize::from(self.split_layers() > 0)];
        let slack = MAX_SLACK.min(512 * scratch) + 2 * SMALLEST_BLOCK + 8 * self.supply.costs.page.unwrap_or(0);
        [3 * recorded * scratch + 512 * tensors + slack, scratch + tensors]
    }

    pub(super) fn reserve_bytes(&self) -> usize {
        let usual = (self.supply.room() / 8).min(MAX_DEFAULT_RESERVE);
        self.options.gpu_reserve.unwrap_or(usual.max(self.least_reserve()))
    }

    /// Without a cap of the session's own, weights that fit are given their chance.
    pub(super) fn least_reserve(&self) -> usize {
        let step = LEAST_TOKENS * self.work_bytes()[1] + 2 * SMALLEST_BLOCK + 4 * self.supply.costs.page.unwrap_or(0);
        self.options.gpu_reserve.unwrap_or(if self.options.gpu_memory.is_some() { step } else { 0 })
    }

    pub(super) fn fits_gpu(&self) -> bool {
        self.supply.overhead + self.gpu_bytes() + self.least_reserve() <= self.supply.gpu
    }

    /// The placement on the smallest GPU that takes the model.
    pub(super) fn least(&self) -> Self {
        let mut gpu = 0;
        loop {
            let least = Self::new(self.demand.clone(), self.supply.grown_to(gpu), self.options);
            if least.fits_gpu() {
                return least;
            }
            gpu = least.supply.overhead + least.gpu_bytes() + least.least_reserve();
        }
    }

    /// Whether the waste of separate allocations could eat into the reserve.
    pub(super) fn is_tight(&self) -> bool {
        let waste = self.gpu_bytes() / 8 + 128 * self.supply.costs.page.unwrap_or(0);
        self.gpu_bytes() + waste + self.reserve_bytes() > self.supply.room()
    }
}

/// Only a share of 0 gives none.
pub(super) fn share_of(share: f64, experts: usize) -> usize {
    ((share * experts as f64).round() as usize).max(usize::from(share > 0.0))
}

/// How many experts of each mixture make up `bytes`, or all. The split layers are evenly spaced, and have equal shares.
fn spread(mixtures: &[Mixture], mut bytes: usize) -> Vec<usize> {
    let all = mixtures.len();
    let chosen = |layers: usize| (0..all).filter(move |index| index * layers % all < layers);
    let size = |layers: usize| chosen(layers).map(|index| mixtures[index].bytes()).sum::<usize>();
    let most = (1..=all).rev().find(|&layers| size(layers) <= LEAST_SHARE * bytes).unwrap_or(1);
    let layers = (most..=all).find(|&layers| size(layers) >= bytes).unwrap_or(all);
    let (mut counts, mut left) = (vec![0; all], size(layers));
    for index in chosen(layers) {
        let mixture = &mixtures[index];
        let experts = mixture.problem.experts;
        counts[index] = (bytes as u128 * experts as u128).div_ceil(left as u128).min(experts as u128) as usize;
        bytes = bytes.saturating_sub(counts[index] * mixture.expert_bytes());
        left -= mixture.bytes();
    }
    counts
}
