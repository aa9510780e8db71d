//! The launches of `nibble_decoder.h` and `nibble_attention.h` in `kernels/include`, which document every field.

pub use super::abi::type_code;
use super::{Device, Pointer, Stream};
use crate::error::Result;

pub const CAST: i32 = 0;
pub const SIGMOID: i32 = 1;
pub const ADD: i32 = 2;
pub const SUB: i32 = 3;
pub const MUL: i32 = 4;
pub const MAP_RANK: usize = 6;
pub const MAX_HEAD_DIM: usize = 128;
pub const MAX_POSITIONS: usize = 1 << 29;
pub const PARTIAL_EXTRA: usize = 4;

#[repr(C)]
#[derive(PartialEq)]
pub struct Map {
    pub left: Pointer,
    pub right: Pointer,
    pub output: Pointer,
    pub sizes: [i64; MAP_RANK],
    pub left_strides: [i64; MAP_RANK],
    pub right_strides: [i64; MAP_RANK],
    pub rank: i32,
    pub function: i32,
    pub input_type: i32,
    pub output_type: i32,
}

#[repr(C)]
#[derive(PartialEq)]
pub struct Norm {
    pub input: Pointer,
    pub skip: Pointer,
    pub bias: Pointer,
    pub gain: Pointer,
    pub output: Pointer,
    pub sum: Pointer,
    pub router: Pointer,
    pub logits: Pointer,
    pub rows: i64,
    pub skip_rows: i64,
    pub width: i32,
    pub graph_type: i32,
    pub input_scale: f32,
    pub skip_scale: f32,
    pub epsilon: f32,
    pub experts: i32,
}

#[repr(C)]
#[derive(PartialEq)]
pub struct Gather {
    pub table: Pointer,
    pub scales: Pointer,
    pub zeros: Pointer,
    pub indices: Pointer,
    pub output: Pointer,
    pub outer: i64,
    pub entries: i64,
    pub count: i64,
    pub width: i64,
    pub graph_type: i32,
    pub bits: i32,
    pub line: i32,
    pub block: i32,
}

#[repr(C)]
#[derive(PartialEq)]
pub struct Attention {
    pub query: Pointer,
    pub key: Pointer,
    pub value: Pointer,
    pub past_key: Pointer,
    pub past_value: Pointer,
    pub present_key: Pointer,
    pub present_value: Pointer,
    pub last_positions: Pointer,
    pub cosines: Pointer,
    pub sines: Pointer,
    pub query_gain: Pointer,
    pub key_gain: Pointer,
    pub sinks: Pointer,
    pub output: Pointer,
    pub staged: Pointer,
    pub partials: Pointer,
    pub query_stride: i64,
    pub key_stride: i64,
    pub graph_type: i32,
    pub batch: i32,
    pub tokens: i32,
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub past_capacity: i32,
    pub capacity: i32,
    pub window: i32,
    pub window_cache: i32,
    pub rotary_size: i32,
    pub interleaved: i32,
    pub smooth: i32,
    pub tile_rows: i32,
    pub splits: i32,
    pub scale: f32,
    pub softcap: f32,
    pub query_epsilon: f32,
    pub key_epsilon: f32,
    pub reserved: i32,
}

/// One launch with all of its arguments.
#[derive(PartialEq)]
pub enum Kernel {
    Map(Map),
    Norm(Norm),
    Gather(Gather),
    Attention(Attention),
    /// Within the device.
    Copy {
        to: Pointer,
        from: Pointer,
        bytes: usize,
    },
}

impl Kernel {
    /// # Safety
    /// The stream and the arrays are the device's, and the arrays have the sizes that the header gives them.
    pub unsafe fn enqueue(&self, device: &Device, stream: Stream) -> Result<()> {
        let (library, queue) = (device.library.decoder()?, device.queue(stream));
        // SAFETY: the caller's promise.
        device.library.check(unsafe {
            match self {
                Self::Map(map) => (library.map)(queue, map),
                Self::Norm(norm) => (library.norm)(queue, norm),
                Self::Gather(gather) => (library.gather)(queue, gather),
                Self::Attention(attention) => (library.attention)(queue, attention),
                &Self::Copy { to, from, bytes } => (device.library.copy)(queue, to, from, bytes),
            }
        })
    }
}
