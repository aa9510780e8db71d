//! Enqueues a plan's launches. From its second run on, the device gets them in one call, as a recording.

use std::ptr;
use std::sync::Arc;

use super::library::KernelFunction;
use super::offload::Turn;
use super::recording::Recording;
use super::{Device, Gpu, attention, overlap, recurrent};
use crate::backend::{Buffer, Compiling, Context, Executable, Launch, Spare, Transfer, Work};
use crate::error::Result;

/// With more, launching takes little of the time, and a recording would keep its own large scratch.
const MAX_RECORDED_ROWS: usize = 1024;

/// Gives scratch of so many bytes, which holds anything when a launch starts.
pub type Take<'a> = &'a dyn Fn(usize) -> Result<Arc<dyn Buffer>>;

enum Replay {
    Never,
    NotYetRun,
    RunOnce,
    Recorded(Recording),
}

pub struct GpuExecutable {
    device: &'static Device,
    replay: Replay,
    /// Each with its function, if it is a kernel.
    launches: Vec<(Launch, Option<KernelFunction>)>,
    /// If some of its layers have experts on the host.
    turn: Option<Turn>,
    _scratch: Vec<Arc<dyn Buffer>>,
}

impl GpuExecutable {
    pub fn new(gpu: &Gpu, mut launches: Vec<Launch>, Compiling { replay, spare, .. }: Compiling) -> Result<Self> {
        let (device, own) = (gpu.device, Spare::default());
        let take = |bytes| spare.unwrap_or(&own).take(gpu, bytes);
        overlap::mark(&mut launches);
        let mut _scratch = Vec::from_iter(attention::complete(device, &mut launches, &take)?);
        _scratch.extend(recurrent::complete(device, &mut launches, &take)?.into_iter().flatten());
        let is_large = |launch: &Launch| matches!(launch.work, Work::Layer { rows, .. } if rows > MAX_RECORDED_ROWS);
        let turn = Turn::of(&launches);
        let streams = turn.as_ref().is_some_and(|turn| turn.streams);
        let replay = replay && !launches.is_empty() && !launches.iter().any(is_large) && !streams;
        let with_function = |launch: Launch| match &launch.work {
            Work::Kernel(kernel) => device.library.kernel_function(kernel.name()).map(|found| (launch, Some(found))),
            _ => Ok((launch, None)),
        };
        let launches = launches.into_iter().map(with_function).collect::<Result<_>>()?;
        Ok(Self { device, replay: if replay { Replay::NotYetRun } else { Replay::Never }, launches, turn, _scratch })
    }

    /// # Safety
    /// As [`Executable::submit`].
    unsafe fn enqueue(&self, context: &Context) -> Result<()> {
        let device = self.device;
        self.launches.iter().try_for_each(|(launch, function)| {
            // SAFETY: the caller's promise, and that of `Kernel`.
            launch.labelled(context, |context| unsafe {
                match &launch.work {
                    Work::Layer { layer, rows, inputs, output } => layer.launch(context, *rows, *inputs, *output),
                    Work::Kernel(kernel) => {
                        let function = function.expect("every kernel was looked up");
                        device.library.check(function(device.queue(context.stream), ptr::from_ref(&**kernel).cast()))
                    }
                    &Work::Copy(Transfer { to, from, bytes }) => device.copy(context.stream, to, from, bytes),
                }
            })
        })
    }

    /// # Safety
    /// As [`Executable::submit`].
    unsafe fn replay_or_enqueue(&mut self, context: &Context) -> Result<&'static str> {
        // SAFETY: the caller's promise. A recording has the same addresses, and its layers live as long as it does.
        unsafe {
            match &self.replay {
                Replay::Never => {}
                _ if context.stream != self.device.stream()? => {}
                Replay::NotYetRun => self.replay = Replay::RunOnce,
                Replay::RunOnce => {
                    match Recording::of(self.device, self.launches.len(), |stream| {
                        self.enqueue(&Context { stream, ..*context })
                    }) {
                        Ok(recording) => {
                            if recording.replay()? {
                                self.replay = Replay::Recorded(recording);
                                return Ok("recorded");
                            }
                        }
                        Err(error) => {
                            (context.warn)(&format!(
                                "Nibble cannot record a CUDA graph, so runs of this shape are slower: {error}"
                            ));
                            self.replay = Replay::Never;
                        }
                    }
                }
                Replay::Recorded(recording) if recording.replay()? => return Ok("replayed"),
                Replay::Recorded(_) => self.replay = Replay::NotYetRun,
            }
            self.enqueue(context).map(|()| "direct")
        }
    }
}

impl Executable for GpuExecutable {
    unsafe fn submit(&mut self, context: &Context) -> Result<&'static str> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.turn.clone() {
                Some(turn) => turn.take(context.stream, || self.replay_or_enqueue(context)),
                None => self.replay_or_enqueue(context),
            }
        }
    }
}
