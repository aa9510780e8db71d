//! A prepared `QMoE` or `MoE` whose first places are in the host's memory.

use std::ops::Range;
use std::sync::Arc;

use super::hand_over::{HandOver, Tray};
use super::sharing::Sharing;
use super::{Function, Host};
use crate::backend::{Layer, LayerInputs};
use crate::cpu::{Answer, Experts};
use crate::error::Result;
use crate::gpu::gemm::{Choice, Grouping};
use crate::gpu::mixture::Mixture;
use crate::gpu::pass::{Pass, Sorting};
use crate::gpu::plan::scratch::chunks;
use crate::gpu::rows::{GemmInput, Rows};
use crate::gpu::{Allocation, Context, Pointer, abi, int, lock, weights};
use crate::problem;
use crate::quant::Projection;
use crate::quant::cpu::collected;
use crate::quant::gpu::Layout;

pub struct Split {
    mixture: Mixture,
    /// Of the host's part of FC1 and of FC2.
    host_layouts: [Layout; 2],
    /// An int32 for each expert.
    places: Allocation,
    stream_tokens: usize,
    hand_over: HandOver,
    sharing: Sharing,
    select: Function<abi::Select>,
    pub(super) host: Arc<Host>,
}

impl Split {
    /// The output is multiplied by `factor`. `host_experts` is from 1 to the number of those that have logits.
    pub fn new(
        host: &Arc<Host>,
        problem: problem::Moe,
        [fc1, fc2]: [&Projection; 2],
        factor: f32,
        forced: &[String],
        host_experts: usize,
    ) -> Result<Self> {
        assert!((1..=problem.experts).contains(&host_experts));
        let (device, sources) = (host.device, Mixture::sources(&problem, [fc1, fc2], factor, host_experts));
        let layouts = sources.each_ref().map(|source| source.layout(device.kind(), problem.float));
        let host_layouts = layouts.map(|layout| layout.part(0..host_experts).on_host());
        host_layouts.iter().try_for_each(|layout| lock(&host.ring).admit(layout, 1))?;
        let mixture = Mixture::new(device, problem, sources, forced)?;

        let identity = collected(0..int(problem.all_experts()))?;
        let places = Allocation::new(device, size_of_val(&identity[..]))?;
        places.upload(0, bytemuck::cast_slice(&identity))?;

        let stream_tokens = host.stream_tokens(&problem, &layouts);
        let tray = Tray::new(&problem, stream_tokens.saturating_sub(1).min(mixture.chunk_tokens));
        let experts = Experts::new(problem, [(&host_layouts[0], fc1), (&host_layouts[1], fc2)], forced)?;
        let beside_fetch = Answer::skipping(&problem, host.fetched_share(&problem, &layouts, host_experts));
        let hand_over = HandOver::new(host, experts, tray, beside_fetch)?;
        let host_weights = [0, 1].map(|index| weights::view(&host_layouts[index], hand_over.weights(index)));
        let sharing = Sharing::new(host, &mixture, &layouts, host_weights, beside_fetch.skipped)?;
        Ok(Self {
            mixture,
            host_layouts,
            places,
            stream_tokens,
            hand_over,
            sharing,
            // SAFETY: that is the function's structure.
            select: unsafe { Function::named(device, "select") }?,
            host: Arc::clone(host),
        })
    }

    /// From so many tokens on, the GPU computes the host's experts too.
    pub fn stream_tokens(&self) -> usize {
        self.stream_tokens
    }

    /// How many a run of so many tokens makes, or `None` if it streams.
    pub(super) fn hand_overs(&self, tokens: usize) -> Option<usize> {
        (tokens < self.stream_tokens).then(|| chunks(tokens, self.hand_over.max_tokens()).count())
    }

    fn host_places(&self) -> usize {
        self.host_layouts[0].experts
    }

    /// Both sides compute their own routes, at the same time.
    ///
    /// # Safety
    /// As [`Pass::sort`], and the worker expects a hand-over.
    unsafe fn share(&self, context: &Context, pass: &Pass) -> Result<()> {
        let route = pass.route.expect("a split layer always sorts");
        let routes = abi::Routes {
            experts_of_routes: route.experts_of_routes,
            rows_of_routes: route.rows_of_routes,
            places: self.places.pointer(),
            tokens: route.choice.tokens,
            top_k: route.choice.top_k,
            host_places: int(self.host_places()),
        };
        // SAFETY: the caller's promise.
        unsafe {
            pass.sort()?;
            if let Sharing::Free(free) = &self.sharing {
                return free.run(context.stream, pass, &self.hand_over, routes);
            }
            self.hand_over.ask(context.stream, routes, pass.x, false)?;
            if self.host_places() < self.mixture.problem.all_experts() {
                pass.multiply(&|| Ok(()), &|_, gemm, input, grouping, to| {
                    self.multiply_own(context, gemm, (input, grouping, to))
                })?;
            }
            self.hand_over.collect_outputs(context.stream, routes, pass.outputs, false)
        }
    }

    /// The GPU computes all routes, those of the host's experts as these arrive.
    ///
    /// # Safety
    /// As [`Pass::sort`].
    unsafe fn stream(&self, context: &Context, pass: &Pass) -> Result<()> {
        // SAFETY: the caller's promise, and the ring has admitted the layouts.
        unsafe {
            pass.multiply(&|| pass.sort(), &|index, gemm, input, grouping, to| {
                self.multiply_own(context, gemm, (input, grouping, to))?;
                let source = (&self.host_layouts[index], self.hand_over.weights(index));
                lock(&self.host.ring).stream(context.stream, source, |places, weights| {
                    self.multiply(context, gemm.with(weights), places, (input, grouping, to))
                })
            })
        }
    }

    /// As [`Self::multiply`], for the device's places.
    unsafe fn multiply_own(&self, context: &Context, gemm: Choice, rows: (GemmInput, Grouping, Rows)) -> Result<()> {
        let places = self.host_places()..self.mixture.problem.all_experts();
        // SAFETY: the caller's promise.
        if places.is_empty() { Ok(()) } else { unsafe { self.multiply(context, gemm, places, rows) } }
    }

    /// Runs `gemm`, whose weights are those at `places`, on the rows of their experts.
    ///
    /// # Safety
    /// As [`Choice::launch`].
    unsafe fn multiply(
        &self,
        context: &Context,
        gemm: Choice,
        places: Range<usize>,
        (input, grouping, output): (GemmInput, Grouping, Rows),
    ) -> Result<()> {
        let select = abi::Select {
            tiles: grouping.tiles,
            selected: self.host.selected_tiles(),
            places: self.places.pointer(),
            tile_slots: int(grouping.tile_slots),
            first_place: int(places.start),
            place_count: int(places.len()),
        };
        // SAFETY: the caller's promise, and no launch has more tiles than routes.
        unsafe {
            self.select.launch(context.stream, &select)?;
            gemm.launch(context, input, Grouping { tiles: select.selected, ready: false, ..grouping }, output)
        }
    }
}

impl Layer for Split {
    fn weight_bytes(&self) -> usize {
        self.mixture.gemms.weight_bytes() + self.host_layouts.iter().map(Layout::bytes).sum::<usize>()
    }

    /// Only within a [`Turn`](super::Turn), which a GPU's executable takes for it.
    unsafe fn launch(&self, context: &Context, tokens: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        self.mixture.expect_inputs(tokens, &inputs)?;
        let streams = tokens >= self.stream_tokens;
        if let Some(log) = context.log {
            let how = if streams { "streamed" } else { "computed there" };
            let (places, sharing, routes) =
                (self.host_places(), self.sharing.describe(tokens), self.hand_over.routes());
            log(&format!("{places} experts on the host, {how}: tokens={tokens} {sharing} host_routes={routes}"));
        }
        self.sharing.warn(context);
        let has_twin = matches!(self.sharing, Sharing::Free(_));
        let sorting = if has_twin && !streams { Sorting::ForTwin } else { Sorting::Always };
        for range in chunks(tokens, if streams { self.mixture.chunk_tokens } else { self.hand_over.max_tokens() }) {
            let pass = Pass::new(&self.mixture, context, (&inputs, output), &range, sorting)?;
            // SAFETY: the caller's promise, for some of the tokens. The turn has announced the hand-overs.
            unsafe {
                if streams { self.stream(context, &pass) } else { self.share(context, &pass) }?;
                pass.combine()?;
            }
        }
        Ok(())
    }
}

/// The device may still need the layer's answers, and the threads its weights.
impl Drop for Split {
    fn drop(&mut self) {
        let _turn = lock(&self.host.turn);
        self.host.drain();
    }
}
