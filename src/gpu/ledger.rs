//! The process's memory on a device as the driver counts it, and the caps that this must stay under.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::{Device, Pointer, lock};
use crate::error::{Error, Result};

/// What a driver holds beside our allocations. These are fixed upper bounds, so that a placement can be predicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Costs {
    /// From the first call on.
    pub context: usize,
    /// What comes later: the code of kernels, streams, and the self-checks.
    pub growth: usize,
    /// It hands out whole pages, which small allocations share.
    pub page: Option<usize>,
    /// For each launch of a CUDA graph.
    launch: usize,
}

impl Costs {
    pub const NONE: Self = Self { context: 0, growth: 0, page: None, launch: 0 };

    /// A context has a stack of 1 KiB for each thread that can be resident. An H100 with driver 580 took 527 MiB for
    /// it, 12 more later, and for a launch of a decoder's graph 4 KiB, or 8.5 with split layers.
    pub const fn of_cuda(multiprocessors: usize, capability: i32) -> Self {
        let threads = multiprocessors * if matches!(capability, 86..=89 | 120..) { 1536 } else { 2048 };
        Self { context: (270 << 20) + threads * 1024, growth: 32 << 20, page: Some(2 << 20), launch: 10 << 10 }
    }

    /// What is set aside for CUDA graphs, where the process may have `bytes`.
    pub fn graphs(&self, bytes: usize) -> usize {
        if self.launch == 0 { 0 } else { (bytes / 200).clamp(32 << 20, 512 << 20) }
    }

    /// The device's page tables for so many pinned bytes of the host's.
    pub fn page_tables(&self, pinned: usize) -> usize {
        self.page.map_or(0, |page| (pinned / 512).next_multiple_of(page))
    }
}

/// What one session asks of the device for as long as it lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Terms {
    pub cap: Option<usize>,
    /// Whether memory is short, so that it is worth a wait to give some back.
    pub is_tight: bool,
    pub page_tables: usize,
}

pub struct Ledger {
    pub costs: Costs,
    /// The device's.
    memory_bytes: usize,
    terms: Vec<Terms>,
    /// How many allocations touch each page.
    pages: HashMap<usize, usize>,
    allocated: usize,
    graphs: usize,
}

impl Ledger {
    pub fn new(costs: Costs, memory_bytes: usize) -> Self {
        Self { costs, memory_bytes, terms: Vec::new(), pages: HashMap::new(), allocated: 0, graphs: 0 }
    }

    /// The smallest of the live sessions'.
    pub fn cap(&self) -> Option<usize> {
        self.terms.iter().filter_map(|terms| terms.cap).min()
    }

    pub fn is_tight(&self) -> bool {
        self.terms.iter().any(|terms| terms.is_tight)
    }

    /// What sessions hold, as the driver counts it.
    pub fn held(&self) -> usize {
        self.allocated + self.terms.iter().map(|terms| terms.page_tables).sum::<usize>()
    }

    /// What the driver may still take for itself, under `cap`.
    pub fn pending(&self, cap: Option<usize>) -> usize {
        self.costs.growth + self.graph_allowance(cap).saturating_sub(self.graphs)
    }

    /// All that the driver holds for itself or may take, under `cap`.
    pub fn overhead(&self, cap: Option<usize>) -> usize {
        self.costs.context + self.graphs + self.pending(cap)
    }

    fn graph_allowance(&self, cap: Option<usize>) -> usize {
        self.costs.graphs(cap.unwrap_or(usize::MAX).min(self.memory_bytes))
    }

    /// The most that one more allocation may have under the cap, if there is one.
    pub fn room(&self) -> Option<usize> {
        let (cap, page) = (self.cap(), self.costs.page.unwrap_or(1));
        Some(cap?.saturating_sub(self.overhead(cap) + self.held()) / page * page)
    }

    pub fn admit(&self, bytes: usize) -> Result<()> {
        match self.cap().zip(self.room()) {
            Some((cap, room)) if bytes > room => {
                Err(Error::OutOfMemory(format!("gpu_memory is {cap} bytes, and leaves {room}")))
            }
            _ => Ok(()),
        }
    }

    pub fn add(&mut self, pointer: Pointer, bytes: usize) {
        let Some(page) = self.costs.page else { return self.allocated += bytes };
        pages(pointer, bytes, page).for_each(|index| *self.pages.entry(index).or_default() += 1);
        self.allocated = self.pages.len() * page;
    }

    pub fn remove(&mut self, pointer: Pointer, bytes: usize) {
        let Some(page) = self.costs.page else { return self.allocated -= bytes };
        for index in pages(pointer, bytes, page) {
            if let Some(users @ 2..) = self.pages.remove(&index) {
                self.pages.insert(index, users - 1);
            }
        }
        self.allocated = self.pages.len() * page;
    }

    /// Under a cap, graphs keep to their allowance, so that they never take what a run needs.
    pub fn add_graph(&mut self, launches: usize) -> Result<()> {
        let graphs = self.graphs + launches * self.costs.launch;
        if self.cap().is_some() && graphs > self.graph_allowance(self.cap()) {
            return Err(Error::OutOfMemory("gpu_memory leaves no room for it".into()));
        }
        self.graphs = graphs;
        Ok(())
    }

    pub fn remove_graph(&mut self, launches: usize) {
        self.graphs -= launches * self.costs.launch;
    }
}

fn pages(pointer: Pointer, bytes: usize, page: usize) -> RangeInclusive<usize> {
    pointer.0 / page..=(pointer.0 + bytes.max(1) - 1) / page
}

/// Holds a device to some terms until it is dropped.
pub struct Agreement(&'static Device, Terms);

impl Agreement {
    pub fn new(device: &'static Device, terms: Terms) -> Self {
        lock(&device.pool).ledger.terms.push(terms);
        Self(device, terms)
    }
}

impl Drop for Agreement {
    fn drop(&mut self) {
        if self.1.is_tight {
            self.0.scratch_blocks.release();
        }
        let all = &mut lock(&self.0.pool).ledger.terms;
        all.swap_remove(all.iter().position(|terms| *terms == self.1).expect("it was added"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn capped(cap: usize) -> Ledger {
        let terms = [2 * cap, cap].map(|cap| Terms { cap: Some(cap), is_tight: true, page_tables: 0 });
        Ledger { terms: terms.into(), ..Ledger::new(Costs::of_cuda(132, 90), 80 << 30) }
    }

    #[test]
    fn an_allocation_costs_the_pages_that_it_is_the_first_to_touch() {
        let mut ledger = capped(4 << 30);
        let room = ledger.room().unwrap();
        assert!(room + ledger.costs.context < 4 << 30);
        let blocks = [(Pointer(8 * MIB), 100), (Pointer(8 * MIB + 512), 100), (Pointer(16 * MIB), 2 * MIB + 1)];
        blocks.iter().for_each(|&(pointer, bytes)| ledger.add(pointer, bytes));
        ledger.remove(blocks[0].0, blocks[0].1);
        assert_eq!(ledger.room(), Some(room - 6 * MIB));
        assert!(ledger.admit(room - 6 * MIB).is_ok() && ledger.admit(room - 6 * MIB + 1).is_err());
        blocks[1..].iter().for_each(|&(pointer, bytes)| ledger.remove(pointer, bytes));
        assert_eq!(ledger.room(), Some(room));
    }

    #[test]
    fn graphs_keep_to_their_allowance_and_take_no_room_from_runs() {
        let mut ledger = capped(4 << 30);
        let (room, recorded) = (ledger.room(), (0..100_000).take_while(|_| ledger.add_graph(300).is_ok()).count());
        assert_eq!(recorded, ledger.costs.graphs(4 << 30) / (300 * ledger.costs.launch));
        assert_eq!(ledger.room(), room);
        ledger.remove_graph(300);
        assert!(ledger.add_graph(300).is_ok());
    }
}
