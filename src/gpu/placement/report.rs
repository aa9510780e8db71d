//! A placement in words for the user, and in numbers for the Python package.

use std::cell::RefCell;

use super::Placement;
use crate::error::Error;
use crate::gpu::Kind;

thread_local!(static LATEST: RefCell<Option<(Placement, Option<usize>)>> = RefCell::default());

/// The latest placement that this thread has made, as JSON.
pub fn latest() -> Option<String> {
    LATEST.with_borrow(|latest| latest.as_ref().map(|(placement, stream_tokens)| placement.json(*stream_tokens)))
}

pub fn forget_latest() {
    LATEST.set(None);
}

/// It is known only once a split layer has loaded.
pub(super) fn note_stream_tokens(tokens: usize) {
    LATEST.with_borrow_mut(|latest| latest.iter_mut().for_each(|(_, known)| *known = known.or(Some(tokens))));
}

/// To three digits or more, as `round` takes it.
fn rounded(bytes: usize, round: fn(f64) -> f64) -> String {
    let (unit, size) =
        [("GB", 1e9), ("MB", 1e6)].into_iter().find(|unit| bytes as f64 >= unit.1).unwrap_or(("kB", 1e3));
    let steps = if bytes as f64 >= 100.0 * size { 1.0 } else { 100.0 };
    format!("{} {unit}", round(bytes as f64 / (size / steps)) / steps)
}

fn size(bytes: usize) -> String {
    rounded(bytes, f64::round)
}

impl Placement {
    pub fn remember(&self) {
        LATEST.set(Some((self.clone(), None)));
    }

    /// Whether experts are on the host although nobody asked for that.
    pub fn is_news(&self) -> bool {
        self.split_layers() > 0 && self.options.host_share.is_none()
    }

    fn experts(&self) -> [usize; 2] {
        [self.demand.mixtures.iter().map(|mixture| mixture.problem.experts).sum(), self.host_experts.iter().sum()]
    }

    fn spare_bytes(&self) -> usize {
        self.supply.room().saturating_sub(self.gpu_bytes())
    }

    fn is_held_by_cap(&self) -> bool {
        self.supply.cap.is_some_and(|cap| cap.saturating_sub(self.supply.held) == self.supply.gpu)
    }

    /// What bounds the session on the GPU.
    fn bound(&self) -> String {
        let gpu = rounded(self.supply.gpu, f64::floor);
        match self.supply.cap.filter(|_| self.is_held_by_cap()) {
            None if self.supply.kind == Kind::Xpu => "no cap is set".into(),
            None => format!("{gpu} is free"),
            Some(_) if self.supply.held == 0 => format!("gpu_memory allows {gpu}"),
            Some(cap) => format!("gpu_memory allows {} and the process holds {}", size(cap), size(self.supply.held)),
        }
    }

    pub fn summary(&self) -> String {
        let ([experts, on_host], bound, dense) = (self.experts(), self.bound(), size(self.dense_bytes()));
        let (gpu, host) = (size(self.gpu_expert_bytes()), size(self.host_expert_bytes()));
        let mut line = match on_host {
            _ if experts == 0 => format!("{dense} of weights are on the GPU"),
            0 => format!("all {experts} experts ({gpu}) and {dense} of other weights are on the GPU"),
            _ => format!(
                "{on_host} of {experts} experts ({host}, in {} of {} layers) are in the host's memory; \
                 {} experts ({gpu}) and {dense} of other weights are on the GPU",
                self.split_layers(),
                self.host_experts.len(),
                experts - on_host
            ),
        };
        if self.tables_on_host {
            line += &format!("; embeddings ({}) are in the host's memory", size(self.host_table_bytes()));
        }
        if self.supply.cap.is_none() && self.supply.kind == Kind::Xpu {
            return line;
        }
        format!("{line}; {bound}, which leaves {} for caches and working memory", size(self.spare_bytes()))
    }

    /// Why the model cannot load, with the sizes needed and free on both sides.
    pub fn refusal(&self) -> Option<Error> {
        let host = |placed: &Self| {
            let (needed, free) = (rounded(placed.host_bytes(), f64::ceil), rounded(self.supply.host, f64::floor));
            format!("{needed} of the host's memory, where {free} is free")
        };
        let weights = |placed: &Self| placed.dense_bytes() + placed.gpu_expert_bytes();
        let cause = if !self.fits_gpu() {
            let least = self.least();
            let (needed, reserve) = (least.supply.gpu, least.least_reserve());
            format!(
                "the model does not fit: it needs {} on the GPU ({} of weights, {} for caches and working memory, {} for \
                 the driver and for copies), where {}, and {}",
                rounded(needed, f64::ceil),
                size(weights(&least)),
                size(reserve),
                size(needed - weights(&least) - reserve),
                self.bound(),
                host(&least)
            )
        } else if self.host_bytes() > self.supply.host {
            format!(
                "the model fits in neither memory: the GPU takes {} of its weights, where {}, and the rest needs {}",
                size(weights(self)),
                self.bound(),
                host(self)
            )
        } else {
            return None;
        };
        let note = match self.options.host_share {
            _ if self.supply.kind != Kind::Cuda => "; only a CUDA device can leave experts to the host",
            Some(_) => "; the option host_experts fixes where the experts are",
            None => "",
        };
        Some(Error::OutOfMemory(format!("out of memory: {cause}{note}")))
    }

    fn json(&self, stream_tokens: Option<usize>) -> String {
        let ([experts, host_experts], [work, work_per_token]) = (self.experts(), self.work_bytes());
        let numbers = [
            ("gpu_bytes", self.supply.gpu),
            ("overhead_bytes", self.supply.overhead),
            ("room_bytes", self.supply.room()),
            ("needed_bytes", self.least().supply.gpu),
            ("dense_bytes", self.dense_bytes()),
            ("gpu_expert_bytes", self.gpu_expert_bytes()),
            ("staging_bytes", self.staging_bytes()),
            ("reserve_bytes", self.reserve_bytes()),
            ("spare_bytes", self.spare_bytes()),
            ("work_bytes", work),
            ("work_bytes_per_token", work_per_token),
            ("host_expert_bytes", self.host_expert_bytes()),
            ("host_table_bytes", self.host_table_bytes()),
            ("host_needed_bytes", self.host_bytes()),
            ("host_free_bytes", self.supply.host),
            ("experts", experts),
            ("host_experts", host_experts),
            ("layers", self.host_experts.len()),
            ("split_layers", self.split_layers()),
        ];
        // The texts have nothing that JSON would escape.
        let others = [
            ("cap", self.supply.cap.map(|cap| cap.to_string())),
            ("stream_tokens", stream_tokens.map(|tokens| tokens.to_string())),
            ("summary", Some(format!("\"{}\"", self.summary()))),
            ("refusal", self.refusal().map(|error| format!("\"{error}\""))),
        ];
        let entries = numbers.into_iter().map(|(key, number)| (key, Some(number.to_string()))).chain(others);
        let entries = entries.map(|(key, value)| format!("\"{key}\": {}", value.as_deref().unwrap_or("null")));
        format!("{{{}}}", Vec::from_iter(entries).join(", "))
    }
}
