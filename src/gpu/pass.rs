//! The launches of a mixture's tokens that go through together: route unless the kernels do, FC1 with its activation,
//! FC2, and the weighted sum.

use std::ops::Range;

use super::gemm::{Choice, Grouping};
use super::mixture::Mixture;
use super::rows::{GemmInput, Rows};
use super::scratch::Lease;
use super::{Context, Device, Pointer, Stream, abi, int};
use crate::backend::LayerInputs;
use crate::error::Result;
use crate::float::Float;
use crate::gpu::plan::scratch::{MoeLayout, tile_slots};
use crate::problem;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sorting {
    /// The kernels route themselves where they can.
    IfNeeded,
    Always,
    /// Likewise, but into the tiles of a split layer's twin.
    ForTwin,
}

/// Enqueues FC1, whose number is 0, or FC2, as [`Choice::launch`] does.
pub type Multiply<'a> = &'a dyn Fn(usize, Choice, GemmInput, Grouping, Rows) -> Result<()>;

pub struct Pass<'a> {
    pub x: Rows,
    /// `None` if the kernels route themselves.
    pub route: Option<abi::Route>,
    /// FC2's, in f32, because one expert's output may pass the f16 range although its weighted share does not.
    pub outputs: Rows,
    device: &'static Device,
    stream: Stream,
    choice: abi::Choice,
    gemms: [Choice<'a>; 2],
    inner: Rows,
    y: Rows,
    layout: MoeLayout,
    lease: Lease,
}

impl<'a> Pass<'a> {
    pub fn new(
        mixture: &'a Mixture,
        &Context { stream, .. }: &Context,
        (inputs, output): (&LayerInputs, Pointer),
        range: &Range<usize>,
        sorting: Sorting,
    ) -> Result<Self> {
        let (device, problem::Moe { float, hidden, inter, experts, .. }) = (mixture.device, mixture.problem);
        let (kind, tokens, routes) = (device.kind(), range.len(), range.len() * mixture.problem.ranks());
        let layout = MoeLayout::new(kind, &mixture.problem, tokens);
        let lease = mixture.scratch.lease(device, stream, layout.bytes)?;
        let scratch = lease.pointer();

        let (choice, gemms) = (mixture.choice(inputs, range), mixture.gemms.choose(tokens));
        let variant = gemms[0].variant();
        let is_plain = choice.shared == 0 && choice.mode != abi::ROUTE_SIGMOID;
        let may_route_itself = variant.is_self_routed(tokens, experts) && (is_plain || tokens == 1);
        let tiling = match sorting {
            Sorting::ForTwin => (abi::TWIN_TILE_ROWS as usize, false),
            _ => (variant.rows(), variant.has_even_tiles()),
        };
        let route =
            (sorting != Sorting::IfNeeded || !may_route_itself).then(|| route(choice, scratch, &layout, tiling));
        let [x, y] = [inputs.x, output].map(|tensor| Rows::of_tensor(tensor, float, hidden, range));
        let inner = Rows::padded(kind, scratch.at(layout.inner), float, inter, routes);
        let outputs = Rows::padded(kind, scratch.at(layout.outputs), Float::F32, hidden, routes);
        Ok(Self { x, route, outputs, device, stream, choice, gemms, inner, y, layout, lease })
    }

    /// # Safety
    /// That of [`Layer::launch`](crate::backend::Layer::launch), for what [`Self::new`] was given.
    pub unsafe fn sort(&self) -> Result<()> {
        let (library, queue) = (self.device.library, self.device.queue(self.stream));
        // SAFETY: the caller's promise, and the lease covers the layout.
        self.route.as_ref().map_or(Ok(()), |route| library.check(unsafe { (library.route)(queue, route) }))
    }

    /// Fills the outputs. It calls `sort` just before the routes are needed.
    ///
    /// # Safety
    /// As [`Self::sort`].
    pub unsafe fn multiply(&self, sort: &dyn Fn() -> Result<()>, multiply: Multiply) -> Result<()> {
        let Self { device, stream, x, inner, layout, gemms: [fc1, fc2], .. } = *self;
        let (scratch, precision) = (self.lease.pointer(), fc1.precision());
        let grouping = grouping(self.choice, self.route.as_ref());
        // SAFETY: the caller's promise, and the lease covers the layout.
        unsafe {
            if device.kind().stages_routes() {
                sort()?;
                let input =
                    x.stage(device, stream, (scratch, layout.input), precision, (grouping.gather, inner.count))?;
                multiply(0, fc1, input, grouping.next(), inner)?;
            } else {
                let input = x.for_gemm(device, stream, (scratch, layout.input), precision)?;
                sort()?;
                multiply(0, fc1, input, grouping, inner)?;
            }
            let input = inner.for_gemm(device, stream, (scratch, layout.staged_inner), precision)?;
            multiply(1, fc2, input, grouping.next(), self.outputs)
        }
    }

    /// # Safety
    /// As [`Self::sort`].
    pub unsafe fn combine(&self) -> Result<()> {
        let Self { device, choice, route, outputs, y, .. } = *self;
        let combine = abi::Combine {
            choice,
            input: outputs.pointer,
            weights: route.map_or(Pointer::NULL, |route| route.weights),
            rows_of_routes: route.map_or(Pointer::NULL, |route| route.rows_of_routes),
            output: y.pointer,
            width: int(y.width),
            input_stride: int(outputs.stride),
        };
        // SAFETY: the caller's promise, and the lease covers the layout.
        device.library.check(unsafe { (device.library.combine)(device.queue(self.stream), &combine) })
    }
}

fn route(choice: abi::Choice, scratch: Pointer, layout: &MoeLayout, (tile_rows, is_even): (usize, bool)) -> abi::Route {
    let routes = choice.tokens * choice.top_k;
    abi::Route {
        choice,
        weights: scratch.at(layout.weights),
        experts_of_routes: scratch.at(layout.experts_of_routes),
        rows_of_routes: scratch.at(layout.rows_of_routes),
        tokens_of_rows: scratch.at(layout.tokens_of_rows),
        tiles: scratch.at(layout.tiles),
        tile_rows: int(tile_rows),
        tile_slots: int(tile_slots(routes as usize, tile_rows, (choice.experts + choice.shared) as usize)),
        even_tiles: is_even.into(),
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
