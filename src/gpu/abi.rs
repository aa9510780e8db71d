//! The types of `kernels/include/nibble_kernels.h`, which documents every field.

use super::{Pointer, Stream};
use crate::float::Float;
use crate::problem::{self, Function, Gate, Routing};

pub const VERSION: i32 = 5;

pub type Status = i32;
pub const OK: Status = 0;
pub const OUT_OF_MEMORY: Status = 1;

pub const fn type_code(float: Float) -> i32 {
    match float {
        Float::F32 => 0,
        Float::F16 => 1,
        Float::Bf16 => 2,
    }
}

/// `mode` and `normalize`.
pub const fn route_codes(routing: Routing) -> (i32, i32) {
    match routing {
        Routing::Softmax { normalize } => (0, normalize as i32),
        Routing::Given { normalize } => (1, normalize as i32),
        Routing::SparseMixer => (2, 0),
    }
}

#[repr(C)]
pub struct DeviceInfo {
    pub name: [u8; 256],
    pub memory_bytes: u64,
    pub capability: i32,
    pub multiprocessors: i32,
    pub shared_bytes_per_block: i32,
    pub shared_bytes_per_multiprocessor: i32,
    pub has_kernels: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Queue {
    pub device: i32,
    pub stream: Stream,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Weights {
    pub values: Pointer,
    pub scales: Pointer,
    pub zeros: Pointer,
    pub multipliers: Pointer,
    pub biases: Pointer,
    pub experts: i32,
    pub channels: i32,
    pub depth: i32,
    pub group_shift: i32,
    pub groups: i32,
    pub prescaled: i32,
}

#[repr(C)]
pub struct Stage {
    pub input: Pointer,
    pub output: Pointer,
    pub row_scales: Pointer,
    pub input_type: i32,
    pub rows: i32,
    pub width: i32,
    pub input_stride: i32,
    pub output_stride: i32,
    pub quantize: i32,
    pub gather: Pointer,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Choice {
    pub logits: Pointer,
    pub given_weights: Pointer,
    pub graph_type: i32,
    pub tokens: i32,
    pub experts: i32,
    pub top_k: i32,
    pub mode: i32,
    pub normalize: i32,
}

impl Choice {
    /// For a GEMM that is not self-routed.
    pub const NONE: Self = Self {
        logits: Pointer::NULL,
        given_weights: Pointer::NULL,
        graph_type: 0,
        tokens: 0,
        experts: 0,
        top_k: 0,
        mode: 0,
        normalize: 0,
    };
}

#[repr(C)]
pub struct Route {
    pub choice: Choice,
    pub weights: Pointer,
    pub experts_of_routes: Pointer,
    pub rows_of_routes: Pointer,
    pub tokens_of_rows: Pointer,
    pub tiles: Pointer,
    pub tile_rows: i32,
    pub tile_slots: i32,
    pub even_tiles: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Activation {
    pub function: i32,
    pub gated: i32,
    pub alpha: f32,
    pub gate_limit: f32,
    pub activated_limit: f32,
    pub up_limit: f32,
    pub beta: f32,
}

impl From<problem::Activation> for Activation {
    fn from(activation: problem::Activation) -> Self {
        const NO_LIMIT: f32 = f32::INFINITY;
        let (function, alpha) = match activation.function {
            Function::Identity => (0, 1.0),
            Function::Relu => (1, 1.0),
            Function::Relu2 => (2, 1.0),
            Function::Silu { alpha } => (3, alpha),
            Function::Gelu => (4, 1.0),
        };
        let open = Gate { gate_limit: NO_LIMIT, activated_limit: NO_LIMIT, up_limit: NO_LIMIT, beta: 0.0 };
        let Gate { gate_limit, activated_limit, up_limit, beta } = activation.gate.unwrap_or(open);
        Self { function, gated: activation.gate.is_some().into(), alpha, gate_limit, activated_limit, up_limit, beta }
    }
}

#[repr(C)]
pub struct Gemm {
    pub weights: Weights,
    pub choice: Choice,
    pub input: Pointer,
    pub gather: Pointer,
    pub row_scales: Pointer,
    pub tiles: Pointer,
    pub output: Pointer,
    pub activation: Activation,
    pub rows: i32,
    pub tile_slots: i32,
    pub max_tile_rows: i32,
    pub input_per_token: i32,
    pub tiles_ready: i32,
    pub input_stride: i32,
    pub output_type: i32,
    pub output_stride: i32,
}

#[repr(C)]
pub struct Combine {
    pub choice: Choice,
    pub input: Pointer,
    pub weights: Pointer,
    pub rows_of_routes: Pointer,
    pub output: Pointer,
    pub width: i32,
    pub input_stride: i32,
}
