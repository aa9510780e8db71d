//! How the device takes part in a few tokens' routes, where it can give them the host's very bits. Which side computes
//! what is then a matter of speed alone.

use std::sync::Once;

use super::cache::Cache;
use super::fetch::Fetch;
use super::hand_over::HandOver;
use super::{Host, Twin};
use crate::error::{Error, Result};
use crate::gpu::mixture::Mixture;
use crate::gpu::pass::Pass;
use crate::gpu::{Context, Stream, abi, lock, self_check};
use crate::quant::gpu::Layout;

pub enum Sharing {
    Free(Box<Free>),
    /// Each side keeps its experts, and the device runs its usual GEMMs. That is the way of unquantized weights, and of
    /// a device that has failed the self-check, which the first run says.
    Fixed(Option<(Error, Once)>),
}

pub struct Free {
    twin: Twin,
    cache: Option<Cache>,
    fetch: Option<Fetch>,
}

impl Sharing {
    /// `layouts` are of all experts, and `host_weights` the host's part. `fetched` counts channels of FC2.
    pub fn new(
        host: &Host,
        mixture: &Mixture,
        layouts: &[Layout; 2],
        host_weights: [abi::Weights; 2],
        fetched: usize,
    ) -> Result<Self> {
        let (Mixture { device, problem, .. }, host_places) = (mixture, host_weights[0].experts as usize);
        let Some(twin) = Twin::new(device, *problem, layouts, mixture.gemms.weights())? else {
            return Ok(Self::Fixed(None));
        };
        match self_check::require_twin(device, problem, layouts) {
            Ok(()) => {}
            Err(error @ Error::OutOfMemory(_)) => return Err(error),
            Err(error) => {
                let cause = error.within(format!("the self-check failed on {}", device.name()));
                return Ok(Self::Fixed(Some((cause, Once::new()))));
            }
        }
        let caches = host.settings.cache && host_places < problem.experts;
        let cache = caches.then(|| Cache::new(device, &twin, host_weights, problem.experts)).transpose()?;
        let fetch = if fetched > 0 {
            let mut ring = lock(&host.ring);
            ring.admit(&layouts[1], if host.settings.fetch_fc2.is_some() { problem.ranks() } else { 1 })?;
            let room = ring.spare_slot()?;
            Fetch::new(device, &twin, (&layouts[1], host_weights[1], fetched), room, problem.ranks())?
        } else {
            None
        };
        Ok(Self::Free(Free { twin, cache, fetch }.into()))
    }

    pub fn warn(&self, context: &Context) {
        if let Self::Fixed(Some((cause, once))) = self {
            once.call_once(|| {
                (context.warn)(&format!("a mixture keeps its experts in fixed places, which is slower: {cause}"));
            });
        }
    }

    /// For the log.
    pub fn describe(&self, tokens: usize) -> String {
        let free = if let Self::Free(free) = self { Some(free) } else { None };
        let (caches, fetches) = (free.and_then(|free| free.cache.as_ref()), free.and_then(|free| free.fetch(tokens)));
        format!("cache={} fetched_channels={}", caches.is_some(), fetches.map_or(0, Fetch::channels))
    }
}

impl Free {
    fn fetch(&self, tokens: usize) -> Option<&Fetch> {
        self.fetch.as_ref().filter(|fetch| tokens <= fetch.max_tokens)
    }

    /// Fills the outputs of all routes.
    ///
    /// # Safety
    /// As [`HandOver::ask`]. The pass has sorted the routes into tiles of [`abi::TWIN_TILE_ROWS`].
    pub unsafe fn run(&self, stream: Stream, pass: &Pass, hand_over: &HandOver, routes: abi::Routes) -> Result<()> {
        let (route, fetch) = (pass.route.expect("a split layer always sorts"), self.fetch(pass.x.count));
        let abi::Routes { places, host_places, .. } = routes;
        let tiles = abi::PlacedTiles { tiles: route.tiles, places, tile_slots: route.tile_slots, host_places };
        // SAFETY: the caller's promise.
        unsafe {
            let ask = || hand_over.ask(stream, routes, pass.x, fetch.is_some());
            self.cache.as_ref().map_or_else(ask, |cache| cache.update(stream, (route.choice, tiles), ask))?;
            self.twin.launch(stream, (tiles, route.tokens_of_rows), [pass.x, pass.outputs], |inner| {
                let Some(fetch) = fetch else { return Ok(None) };
                let fetched = fetch.launch(stream, tiles)?;
                hand_over.collect_activations(stream, routes, inner).map(|()| Some(fetched))
            })?;
            hand_over.collect_outputs(stream, routes, pass.outputs, fetch.is_some())
        }
    }
}
