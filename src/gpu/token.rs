//! A mixture of small experts for one token, whose blocks each take a slice of an expert through both of its layers.

use std::ptr;
use std::sync::Arc;

use super::gemm::Gemms;
use super::library::KernelFunction;
use super::scratch::Scratch;
use super::{Context, Dense, Device, Moe, Pointer, abi, int};
use crate::backend::{Layer, LayerInputs, MlpEnds};
use crate::error::Result;
use crate::float::Float;
use crate::problem;

const SLICE: usize = abi::SLICE as usize;

pub struct Token {
    device: &'static Device,
    function: KernelFunction,
    /// Without what belongs to a run.
    launch: abi::Token,
    slices: usize,
    scratch: Scratch,
}

impl Token {
    /// `None` unless the kernel takes the mixture, and is faster than its GEMMs.
    pub fn new(device: &'static Device, problem: &problem::Moe, gemms: &Gemms<2>) -> Result<Option<Self>> {
        let (machine, slices) = (device.machine(), problem.ranks() * problem.inter / SLICE);
        // A slice takes a multiprocessor. Much fewer than half of them cannot unpack as fast as the memory delivers.
        let pays = (machine.multiprocessors * 15 / 32..=machine.multiprocessors).contains(&slices);
        let fits =
            machine.has_sm90a && problem.float != Float::F32 && problem.experts <= abi::LONE_TOKEN_EXPERTS as usize;
        let parts = mlp([gemms.unpadded(0), gemms.unpadded(1)]).filter(|_| pays && fits);
        let Some(mlp) = parts else { return Ok(None) };
        let launch = abi::Token { mlps: [mlp, abi::Mlp::default()], width: int(problem.hidden), ..Default::default() };
        let function = device.library.kernel_function("lone_token")?;
        Ok(Some(Self { device, function, launch, slices, scratch: Scratch::default() }))
    }

    /// The same, with these layers as its second MLP, if there are multiprocessors left for them.
    pub fn beside(&self, layers: [&Dense; 2]) -> Option<Self> {
        let mlp = mlp(layers.map(|layer| layer.gemm.unpadded(0)))?;
        let slices = self.slices + mlp.fc2.depth as usize / SLICE;
        let fits = mlp.bits >= self.launch.mlps[0].bits && mlp.fc1.depth == self.launch.width;
        let launch = abi::Token { mlps: [self.launch.mlps[0], mlp], ..self.launch };
        (fits && slices <= self.device.machine().multiprocessors).then(|| Self {
            launch,
            slices,
            scratch: Scratch::default(),
            ..*self
        })
    }

    /// # Safety
    /// As [`Layer::launch`], with one row and inputs that are aligned to 16 bytes.
    pub unsafe fn run(
        &self,
        context: &Context,
        choice: abi::Choice,
        inputs: LayerInputs,
        output: Pointer,
    ) -> Result<()> {
        let Self { device, function, mut launch, slices, .. } = *self;
        if let Some(log) = context.log {
            log(&format!("one token, slices={slices} self-routed"));
        }
        let lease = self.scratch.lease(device, context.stream, slices * launch.width as usize * size_of::<f32>())?;
        (launch.choice, launch.parts) = (choice, lease.pointer());
        let [first, second] = &mut launch.mlps;
        (first.input, first.output) = (inputs.x, output);
        MlpEnds { input: second.input, output: second.output, logit: launch.second_logit } = inputs.beside;
        // SAFETY: the caller's promise, and that is the function's structure.
        device.library.check(unsafe { function(device.queue(context.stream), ptr::from_ref(&launch).cast()) })
    }
}

/// The weights, activation and bits of a GEMM.
pub type Unpadded = (abi::Weights, abi::Activation, i32);

/// `None` unless the two GEMMs keep to the rules of `NibbleMlp`.
fn mlp([first, second]: [Option<Unpadded>; 2]) -> Option<abi::Mlp> {
    let ((fc1, activation, bits), (fc2, last, second_bits)) = (first?, second?);
    let has_sizes = fc1.channels == fc2.depth * (1 + activation.gated) && fc1.depth == fc2.channels;
    let has_groups = fc1.group_shift.min(fc2.group_shift) >= 5 && fc2.depth % (1 << fc2.group_shift) == 0;
    let is_linear = last.function == abi::IDENTITY && last.gated == 0;
    (has_sizes && has_groups && is_linear && bits == second_bits && fc1.depth <= abi::TOKEN_MAX_WIDTH)
        .then(|| abi::Mlp { fc1, fc2, activation, bits, ..Default::default() })
}

/// A mixture and an MLP in the same launches.
pub struct Beside {
    pub token: Token,
    pub moe: Arc<Moe>,
    /// They hold the weights.
    pub _mlp: [Arc<dyn Layer>; 2],
}

impl Layer for Beside {
    fn weight_bytes(&self) -> usize {
        0
    }

    unsafe fn launch(&self, context: &Context, _: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        // SAFETY: the caller's promise, and that of `Layer::beside`.
        unsafe { self.token.run(context, self.moe.mixture.choice(&inputs, &(0..1)), inputs, output) }
    }
}
