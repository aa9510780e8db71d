//! A prepared `QMoE` or `MoE`: route unless the kernels do, FC1 with its activation, FC2, and the weighted sum.

use super::gemm::{Gemms, Grouping, Source};
use super::rows::Rows;
use super::scratch::Scratch;
use super::{Context, Device, Pointer, abi, int};
use crate::backend::{Layer, LayerInputs, type_code};
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::plan::planner::Variant;
use crate::gpu::plan::scratch::{MoeLayout, chunks, tile_slots};
use crate::problem::{self, Finish, Routing};
use crate::quant::Projection;

pub struct Moe {
    device: &'static Device,
    problem: problem::Moe,
    gemms: Gemms<2>,
    chunk_tokens: usize,
    scratch: Scratch,
}

/// The tensors of the tokens that go through together.
struct Chunk {
    x: Rows,
    logits: Pointer,
    /// Null unless the routing reads them.
    given_weights: Pointer,
    y: Rows,
}

impl Moe {
    /// The output is multiplied by `factor`.
    pub fn new(
        device: &'static Device,
        problem: problem::Moe,
        [fc1, fc2]: [&Projection; 2],
        factor: f32,
        forced: &[String],
    ) -> Result<Self> {
        let sources = [
            Source { label: "fc1", projection: fc1, finish: Finish { activation: problem.activation, ..Finish::NONE } },
            Source { label: "fc2", projection: fc2, finish: Finish { factor, ..Finish::NONE } },
        ];
        let gemms = Gemms::new(device, problem.float, problem.int8_activations, sources, problem.top_k, forced)?;
        Ok(Self {
            device,
            problem,
            gemms,
            chunk_tokens: MoeLayout::chunk_tokens(device.kind(), &problem),
            scratch: Scratch::default(),
        })
    }

    /// Forces other variants on the same weights, for the planner's sweep.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        self.gemms.force(forced)
    }

    /// Enqueues the work, and neither allocates nor waits once it has run with as many tokens on this stream.
    ///
    /// # Safety
    /// The stream is the device's. `x` and `y` are `[tokens, hidden]` on it and the others `[tokens, experts]`, aligned
    /// to their element, until the stream has done the work.
    pub unsafe fn run(
        &self,
        context: &Context,
        tokens: usize,
        x: Pointer,
        logits: Pointer,
        given_weights: Option<Pointer>,
        y: Pointer,
    ) -> Result<()> {
        let problem::Moe { float, hidden, experts, routing, .. } = self.problem;
        for range in chunks(tokens, self.chunk_tokens) {
            let rows = |tensor, width| Rows::of_tensor(tensor, float, width, &range);
            let given_weights = match (routing, given_weights) {
                (Routing::Given { .. }, Some(weights)) => rows(weights, experts).pointer,
                (Routing::Given { .. }, None) => return Err(Error::Invalid("router_weights is missing".into())),
                _ => Pointer::NULL,
            };
            let chunk =
                Chunk { x: rows(x, hidden), logits: rows(logits, experts).pointer, given_weights, y: rows(y, hidden) };
            // SAFETY: the caller's promise, for some of the tokens.
            unsafe { self.run_chunk(context, &chunk) }?;
        }
        Ok(())
    }

    unsafe fn run_chunk(&self, context: &Context, chunk: &Chunk) -> Result<()> {
        let (device, stream, library) = (self.device, context.stream, self.device.library);
        let problem::Moe { float, hidden, inter, experts, top_k, .. } = self.problem;
        let (kind, tokens) = (device.kind(), chunk.x.count);
        let layout = MoeLayout::new(kind, &self.problem, tokens);
        let lease = self.scratch.lease(device, stream, layout.bytes)?;
        let scratch = lease.pointer();

        let [fc1, fc2] = self.gemms.choose(tokens);
        let (choice, variant, precision) = (self.choice(chunk), fc1.variant(), fc1.precision());
        let self_routed = variant.is_self_routed(tokens, experts);
        let route = (!self_routed).then(|| route(choice, scratch, &layout, variant));
        let grouping = grouping(choice, route.as_ref());
        let inner = Rows::padded(kind, scratch.at(layout.inner), float, inter, tokens * top_k);
        // In f32, because one expert's output may pass the f16 range although its weighted share does not.
        let outputs = Rows::padded(kind, scratch.at(layout.outputs), Float::F32, hidden, tokens * top_k);

        // SAFETY: as `run`, and the lease covers the layout.
        unsafe {
            let sort =
                || route.as_ref().map_or(Ok(()), |route| library.check((library.route)(device.queue(stream), route)));
            if kind.stages_routes() {
                sort()?;
                let sorted = (grouping.gather, inner.count);
                let input = chunk.x.stage(device, stream, (scratch, layout.input), precision, sorted)?;
                fc1.launch(context, input, grouping.next(), inner)?;
            } else {
                let input = chunk.x.for_gemm(device, stream, (scratch, layout.input), precision)?;
                sort()?;
                fc1.launch(context, input, grouping, inner)?;
            }
            let input = inner.for_gemm(device, stream, (scratch, layout.staged_inner), precision)?;
            fc2.launch(context, input, grouping.next(), outputs)?;
            library.check((library.combine)(device.queue(stream), &combine(choice, route.as_ref(), outputs, chunk.y)))
        }
    }

    fn choice(&self, chunk: &Chunk) -> abi::Choice {
        let problem::Moe { float, experts, top_k, routing, .. } = self.problem;
        let (mode, normalize) = match routing {
            Routing::Softmax { normalize } => (abi::ROUTE_SOFTMAX, normalize),
            Routing::Given { normalize } => (abi::ROUTE_GIVEN, normalize),
            Routing::SparseMixer => (abi::ROUTE_SPARSE_MIXER, false),
        };
        abi::Choice {
            logits: chunk.logits,
            given_weights: chunk.given_weights,
            type_: type_code(float),
            tokens: int(chunk.x.count),
            experts: int(experts),
            top_k: int(top_k),
            mode,
            normalize: normalize.into(),
        }
    }
}

impl Layer for Moe {
    fn weight_bytes(&self) -> usize {
        self.gemms.weight_bytes()
    }

    unsafe fn launch(&self, context: &Context, rows: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        let [x, logits, given_weights] = inputs;
        // SAFETY: the caller's promise.
        unsafe { self.run(context, rows, x, logits, (given_weights != Pointer::NULL).then_some(given_weights), output) }
    }
}

fn route(choice: abi::Choice, scratch: Pointer, layout: &MoeLayout, variant: Variant) -> abi::Route {
    let routes = choice.tokens * choice.top_k;
    abi::Route {
        choice,
        weights: scratch.at(layout.weights),
        experts_of_routes: scratch.at(layout.experts_of_routes),
        rows_of_routes: scratch.at(layout.rows_of_routes),
        tokens_of_rows: scratch.at(layout.tokens_of_rows),
        tiles: scratch.at(layout.tiles),
        tile_rows: int(variant.rows()),
        tile_slots: int(tile_slots(routes as usize, variant.rows(), choice.experts as usize)),
        even_tiles: variant.has_even_tiles().into(),
    }
}

/// FC1's. A layer without a `route` is self-routed, here and below.
fn grouping(choice: abi::Choice, route: Option<&abi::Route>) -> Grouping {
    let pending = Grouping { ready: false, ..Grouping::NONE };
    match route {
        Some(route) => Grouping {
            tiles: route.tiles,
            tile_slots: route.tile_slots as usize,
            gather: route.tokens_of_rows,
            ..pending
        },
        None => {
            let tile_slots = choice.experts.min(choice.tokens * choice.top_k) as usize;
            Grouping { choice, tile_slots, input_per_token: true, ..pending }
        }
    }
}

fn combine(choice: abi::Choice, route: Option<&abi::Route>, outputs: Rows, y: Rows) -> abi::Combine {
    abi::Combine {
        choice,
        input: outputs.pointer,
        weights: route.map_or(Pointer::NULL, |route| route.weights),
        rows_of_routes: route.map_or(Pointer::NULL, |route| route.rows_of_routes),
        output: y.pointer,
        width: int(y.width),
        input_stride: int(outputs.stride),
    }
}
