//! A prepared `QMoE` or `MoE`: route unless the kernels do, FC1 with its activation, FC2, and the weighted sum.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::gemm::{Gemms, Grouping, Source};
use super::rows::Rows;
use super::scratch::Scratch;
use super::token::{Beside, Token};
use super::{Context, Dense, Device, Pointer, abi, int};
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
    token: Option<Box<Token>>,
    chunk_tokens: usize,
    scratch: Scratch,
}

/// The tensors of the tokens that go through together.
struct Chunk {
    x: Rows,
    choice: abi::Choice,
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
        let gemms = Gemms::new(device, problem.float, problem.int8_activations, sources, problem.ranks(), forced)?;
        Ok(Self {
            device,
            problem,
            token: Token::new(device, &problem, &gemms)?.map(Box::new),
            gemms,
            chunk_tokens: MoeLayout::chunk_tokens(device.kind(), &problem),
            scratch: Scratch::default(),
        })
    }

    /// Forces other variants on the same weights, for the planner's sweep.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        self.gemms.force(forced)?;
        self.token = Token::new(self.device, &self.problem, &self.gemms)?.map(Box::new);
        Ok(())
    }

    unsafe fn run_chunk(&self, context: &Context, chunk: &Chunk) -> Result<()> {
        let (device, stream, library) = (self.device, context.stream, self.device.library);
        let problem::Moe { float, hidden, inter, experts, .. } = self.problem;
        let (kind, tokens, routes) = (device.kind(), chunk.x.count, chunk.x.count * self.problem.ranks());
        let layout = MoeLayout::new(kind, &self.problem, tokens);
        let lease = self.scratch.lease(device, stream, layout.bytes)?;
        let scratch = lease.pointer();

        let [fc1, fc2] = self.gemms.choose(tokens);
        let (choice, variant, precision) = (chunk.choice, fc1.variant(), fc1.precision());
        let is_plain = choice.shared == 0 && choice.mode != abi::ROUTE_SIGMOID;
        let self_routed = variant.is_self_routed(tokens, experts) && (is_plain || tokens == 1);
        let route = (!self_routed).then(|| route(choice, scratch, &layout, variant));
        let grouping = grouping(choice, route.as_ref());
        let inner = Rows::padded(kind, scratch.at(layout.inner), float, inter, routes);
        // In f32, because one expert's output may pass the f16 range although its weighted share does not.
        let outputs = Rows::padded(kind, scratch.at(layout.outputs), Float::F32, hidden, routes);

        // SAFETY: as `launch`, and the lease covers the layout.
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

    pub(super) fn choice(&self, inputs: &LayerInputs, tokens: &Range<usize>) -> abi::Choice {
        let problem::Moe { float, experts, routing, shared, .. } = self.problem;
        let rows = |tensor, width| match tensor {
            Pointer::NULL => tensor,
            _ => Rows::of_tensor(tensor, float, width, tokens).pointer,
        };
        let (mode, normalize) = match routing {
            Routing::Softmax { normalize } => (abi::ROUTE_SOFTMAX, normalize),
            Routing::Given { normalize } => (abi::ROUTE_GIVEN, normalize),
            Routing::SparseMixer => (abi::ROUTE_SPARSE_MIXER, false),
            Routing::Sigmoid => (abi::ROUTE_SIGMOID, true),
        };
        abi::Choice {
            logits: rows(inputs.logits, experts),
            given_weights: rows(inputs.given_weights, experts),
            score_biases: inputs.score_biases,
            shared_logits: rows(inputs.shared_logits, 1),
            type_: type_code(float),
            tokens: int(tokens.len()),
            experts: int(experts),
            top_k: int(self.problem.ranks()),
            mode,
            normalize: normalize.into(),
            shared: int(shared.experts),
            shared_weight: shared.weight,
        }
    }
}

impl Layer for Moe {
    fn weight_bytes(&self) -> usize {
        self.gemms.weight_bytes()
    }

    fn beside(self: Arc<Self>, mlp: [Arc<dyn Layer>; 2]) -> Option<Arc<dyn Layer>> {
        let [up, down] = mlp.each_ref().map(|layer| (&**layer as &dyn Any).downcast_ref::<Dense>());
        let token = self.token.as_ref()?.beside([up?, down?])?;
        Some(Arc::new(Beside { token, mixture: self, _mlp: mlp }))
    }

    /// Enqueues the work, and neither allocates nor waits once it has run with as many tokens on this stream.
    unsafe fn launch(&self, context: &Context, tokens: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        let problem::Moe { float, hidden, routing, .. } = self.problem;
        if tokens > 0 && matches!(routing, Routing::Given { .. }) && inputs.given_weights == Pointer::NULL {
            return Err(Error::Invalid("router_weights is missing".into()));
        }
        if let Some(token) = self.token.as_ref().filter(|_| tokens == 1 && inputs.x.0.is_multiple_of(16)) {
            // SAFETY: the caller's promise.
            return unsafe { token.run(context, self.choice(&inputs, &(0..1)), inputs, output) };
        }
        for range in chunks(tokens, self.chunk_tokens) {
            let [x, y] = [inputs.x, output].map(|tensor| Rows::of_tensor(tensor, float, hidden, &range));
            // SAFETY: the caller's promise, for some of the tokens.
            unsafe { self.run_chunk(context, &Chunk { x, choice: self.choice(&inputs, &range), y }) }?;
        }
        Ok(())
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
        tile_slots: int(tile_slots(routes as usize, variant.rows(), (choice.experts + choice.shared) as usize)),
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
            let tile_slots = (choice.experts + choice.shared).min(choice.tokens * choice.top_k) as usize;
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
