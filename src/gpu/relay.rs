//! Runs a layer on a device when its tensors are in the host's memory, or the other way round.

use std::sync::Arc;

use super::backend::Pooled;
use super::{Device, Gpu};
use crate::backend::{
    Backend, Buffer, Compiling, Context, Executable, Launch, Layer, LayerInputs, LayerSpec, Limits, Packing, Pointer,
    Transfer,
};
use crate::cpu::Cpu;
use crate::error::{Error, Result};

/// A GPU as the back end of tensors in the host's memory. Each of its layers copies them, and waits.
pub struct Relayed(pub Gpu);

impl Backend for Relayed {
    fn limits(&self) -> Limits {
        Limits { host_memory: true, ..self.0.limits() }
    }

    fn require_kernels(&self) -> Result<()> {
        Err(Error::Unsupported("a GPU with tensors on the host runs only layers".into()))
    }

    fn pack(&self, spec: &LayerSpec, packing: Packing) -> Result<Arc<dyn Layer>> {
        if packing.exact_f32 {
            return Cpu.pack(spec, packing);
        }
        Ok(Arc::new(OnDevice(Relay::new(self.0.device, self.0.pack(spec, packing)?, spec))))
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Buffer>> {
        Cpu.allocate(bytes)
    }

    fn constant(&self, bytes: &[u8]) -> Result<Box<dyn Buffer>> {
        Cpu.constant(bytes)
    }

    unsafe fn transfer(&self, context: &Context, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Cpu.transfer(context, transfers) }
    }

    fn compile(&self, launches: Vec<Launch>, compiling: Compiling) -> Result<Box<dyn Executable>> {
        Cpu.compile(launches, compiling)
    }
}

struct Relay {
    device: &'static Device,
    layer: Arc<dyn Layer>,
    /// Of each input, then of the output.
    row_bytes: [usize; 4],
}

impl Relay {
    fn new(device: &'static Device, layer: Arc<dyn Layer>, spec: &LayerSpec) -> Self {
        let (float, widths) = match spec {
            LayerSpec::Dense(dense, _) => (dense.float, [dense.k, 0, 0, dense.n]),
            LayerSpec::Moe(moe, ..) => (moe.float, [moe.hidden, moe.experts, moe.experts, moe.hidden]),
        };
        Self { device, layer, row_bytes: widths.map(|width| width * float.bytes()) }
    }

    /// Runs the layer on copies of the tensors, in the buffers that `allocate` gives.
    ///
    /// # Safety
    /// As [`Layer::launch`], for tensors on the other side.
    unsafe fn launch(
        &self,
        context: &Context,
        rows: usize,
        inputs: LayerInputs,
        output: Pointer,
        allocate: impl Fn(usize) -> Result<Box<dyn Buffer>>,
    ) -> Result<()> {
        let mut buffers = Vec::new();
        let mut transfers = Vec::new();
        // A lone node has no others.
        let mut copies = inputs;
        let given = [&mut copies.x, &mut copies.logits, &mut copies.given_weights].into_iter().zip(self.row_bytes);
        for (input, row_bytes) in given.filter(|(input, _)| **input != Pointer::NULL) {
            let bytes = rows * row_bytes;
            let buffer = allocate(bytes)?;
            transfers.push(Transfer { to: buffer.pointer(), from: std::mem::replace(input, buffer.pointer()), bytes });
            buffers.push(buffer);
        }
        let bytes = rows * self.row_bytes[3];
        let result = allocate(bytes)?;
        // SAFETY: the caller's promise, and each copy has its tensor's size.
        unsafe {
            self.device.copy_and_wait(context.stream, &transfers)?;
            self.layer.launch(context, rows, copies, result.pointer())?;
            self.device.copy_and_wait(context.stream, &[Transfer { to: output, from: result.pointer(), bytes }])
        }
    }
}

/// A GPU's layer, for tensors on the host.
struct OnDevice(Relay);

impl Layer for OnDevice {
    fn weight_bytes(&self) -> usize {
        self.0.layer.weight_bytes()
    }

    unsafe fn launch(&self, context: &Context, rows: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        let device = self.0.device;
        let context = Context { stream: device.stream()?, ..*context };
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(&context, rows, inputs, output, |bytes| Ok(Box::new(Pooled::new(device, bytes)?))) }
    }
}

/// A CPU's layer, for tensors on a GPU.
pub struct OnHost(Relay);

impl OnHost {
    pub fn new(device: &'static Device, layer: Arc<dyn Layer>, spec: &LayerSpec) -> Self {
        Self(Relay::new(device, layer, spec))
    }
}

impl Layer for OnHost {
    fn weight_bytes(&self) -> usize {
        self.0.layer.weight_bytes()
    }

    unsafe fn launch(&self, context: &Context, rows: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.launch(context, rows, inputs, output, |bytes| Cpu.allocate(bytes)) }
    }
}
