//! What a device does for a program: it holds memory, packs weights, and runs lists of launches.
#![allow(unsafe_code, reason = "tensors are addresses, which may be a device's")]

pub mod abi;
mod launch;
mod spare;

use std::any::Any;
use std::sync::Arc;

pub use launch::{Kernel, Launch, Work, float_of_code, type_code};
pub use spare::Spare;

use crate::error::Result;
use crate::problem::{self, Finish};
use crate::quant::Projection;

/// An address in a back end's memory, or in the host's.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pointer(pub usize);

impl Pointer {
    pub const NULL: Self = Self(0);

    pub fn of<T>(values: *const [T]) -> Self {
        Self(values.expose_provenance())
    }

    pub const fn at(self, offset: usize) -> Self {
        Self(self.0 + offset)
    }
}

/// A stream's handle; 0 is the default stream.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

/// A thread pool.
pub trait Threads: Sync {
    /// Calls `task` with different indices below `tasks`, at least once. The calls may run one after another, so each
    /// must be able to finish the work without the others.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()>;

    /// If its threads are awake and waiting, about how many there are.
    fn awake(&self) -> Option<usize> {
        None
    }
}

/// The calling thread alone.
pub struct OneThread;

impl Threads for OneThread {
    fn run(&self, _tasks: usize, task: &(dyn Fn(usize) + Sync)) -> Result<()> {
        task(0);
        Ok(())
    }
}

pub type Log<'a> = &'a (dyn Fn(&str) + Sync);

/// What the runtime lends to one run.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub threads: &'a dyn Threads,
    /// May be another provider's.
    pub stream: Stream,
    /// The verbose log, if it is on. It gets one line per choice of kernel.
    pub log: Option<Log<'a>>,
    pub warn: Log<'a>,
}

impl Context<'_> {
    /// With one thread and no log.
    pub const fn on(stream: Stream) -> Self {
        Self { threads: &OneThread, stream, log: None, warn: &|_| {} }
    }
}

/// What operators may ask of a back end.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Whether its tensors are in the host's memory.
    pub host_memory: bool,
    /// Whether it multiplies f32 without rounding it first.
    pub exact_f32: bool,
    pub max_head_dim: usize,
    /// The most logits, or other results of narrow layers, that a norm's own launch should make. For more, a GEMM is faster.
    pub max_fused_logits: usize,
}

/// A problem with views of its weights. A view may be read only if the node had the bytes of every weight.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "one lives for the length of one call")]
pub enum LayerSpec<'a> {
    Dense(problem::Dense, Projection<'a>),
    Moe(problem::Moe, Projection<'a>, Projection<'a>),
}

/// How a layer is to be packed.
#[derive(Clone, Copy)]
pub struct Packing<'a> {
    /// With a gate, a dense layer's weights have twice the problem's channels. A mixture takes only the factor.
    pub finish: Finish,
    /// Whether f32 activations must keep all of their bits, however slow that is.
    pub exact_f32: bool,
    /// The names of the variants that the user has forced.
    pub forced: &'a [String],
}

/// How launches are to be compiled.
#[derive(Clone, Copy, Default)]
pub struct Compiling<'a> {
    /// Whether the back end may record them, to submit them faster the next time.
    pub replay: bool,
    /// As [`Packing::forced`].
    pub forced: &'a [String],
    /// Where to take scratch from, if it can be shared.
    pub spare: Option<&'a Spare>,
}

/// A copy of `bytes`. Either side may be in the host's memory.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub to: Pointer,
    pub from: Pointer,
    pub bytes: usize,
}

pub trait Backend: Send + Sync {
    fn limits(&self) -> Limits;

    /// Fails, with the reason, unless it has working kernels for more than layers.
    fn require_kernels(&self) -> Result<()>;

    fn pack(&self, spec: &LayerSpec, packing: Packing) -> Result<Arc<dyn Layer>>;

    /// Working memory, aligned to 256 bytes.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>>;

    /// A copy of `bytes` that lives as long as a session.
    fn constant(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>>;

    /// As [`Self::constant`], for a table of which a run reads only some rows. It may stay in the host's memory.
    fn table(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>> {
        self.constant(bytes)
    }

    /// Makes the copies after the stream's earlier work, and returns once they are done.
    ///
    /// # Safety
    /// The ranges are valid, and no two sides of a copy overlap.
    unsafe fn transfer(&self, context: &Context, transfers: &[Transfer]) -> Result<()>;

    fn compile(&self, launches: Vec<Launch>, compiling: Compiling) -> Result<Box<dyn Executable>>;

    /// Notes that the work so far leaves a result at `address`, so that reading it need not wait for later work.
    fn publish(&self, _context: &Context, _address: Pointer) -> Result<()> {
        Ok(())
    }

    /// Makes it safe for the next run, in any context, to use the working memory that this one has used.
    fn fence(&self, _context: &Context) -> Result<()> {
        Ok(())
    }
}

/// A back end's memory, until it is dropped.
pub trait Buffer: Send + Sync {
    fn pointer(&self) -> Pointer;
}

/// Those that a layer lacks are null.
#[derive(Clone, Copy)]
pub struct LayerInputs {
    pub x: Pointer,
    pub logits: Pointer,
    pub given_weights: Pointer,
    /// An f32 for each expert that has a logit, which stays the same in all runs.
    pub score_biases: Pointer,
    /// One for each row.
    pub shared_logits: Pointer,
    pub beside: MlpEnds,
}

/// The tensors of the MLP of [`Layer::beside`].
#[derive(Clone, Copy)]
pub struct MlpEnds {
    pub input: Pointer,
    /// If it is null, the result is added to the mixture's.
    pub output: Pointer,
    /// Unless it is null, its sigmoid weighs a result that is added.
    pub logit: Pointer,
}

impl LayerInputs {
    pub const fn of(x: Pointer) -> Self {
        let null = Pointer::NULL;
        let beside = MlpEnds { input: null, output: null, logit: null };
        Self { x, logits: null, given_weights: null, score_biases: null, shared_logits: null, beside }
    }
}

/// Packed weights with their kernels. Any number of threads may run one.
pub trait Layer: Any + Send + Sync {
    fn weight_bytes(&self) -> usize;

    /// A layer that runs this mixture and an MLP of the same type at once, if that is faster. It takes only one row,
    /// with activations that are aligned to 16 bytes.
    fn beside(self: Arc<Self>, _mlp: [Arc<dyn Layer>; 2]) -> Option<Arc<dyn Layer>> {
        None
    }

    /// # Safety
    /// The tensors are in the back end's memory, have `rows` rows of the problem's widths, and outlive the work.
    /// The output overlaps no input.
    unsafe fn launch(&self, context: &Context, rows: usize, inputs: LayerInputs, output: Pointer) -> Result<()>;
}

/// Launches that are ready to run, any number of times.
pub trait Executable: Send {
    /// Says how the launches were run, for the log. A back end with streams does not wait for them.
    ///
    /// # Safety
    /// Every address in the launches is still valid, with the sizes that they state.
    unsafe fn submit(&mut self, context: &Context) -> Result<&'static str>;
}
