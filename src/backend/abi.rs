//! The types of `kernels/include`, which documents them. Made by `generate.sh` from headers b7a781e496433f52.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]
use super::{Pointer, Stream};
use core::ffi;
pub const ABI_VERSION: i32 = 7;
pub const INT8_GROUP: i32 = 128;
pub const SELF_ROUTED_TOKENS: i32 = 16;
pub const SELF_ROUTED_EXPERTS: i32 = 128;
pub const LONE_TOKEN_EXPERTS: i32 = 1024;
pub const MAX_HEAD_DIM: i32 = 576;
pub const MAX_POSITIONS: i32 = 536870912;
pub const PARTIAL_EXTRA: i32 = 8;
pub const MAX_SPLITS: i32 = 64;
pub const TALL_TILE_BYTES: i32 = 512;
pub const HOPPER_TILE: i32 = 128;
pub const MIN_PAGE_SIZE: i32 = 16;
pub const LISTED_TILE_BYTES: i32 = 32;
pub const MAP_RANK: i32 = 6;
pub const MAP_INPUTS: i32 = 4;
pub const MAP_STEPS: i32 = 16;
pub const MAP_DEPTH: i32 = 4;
pub const HEAD_PADDING: i32 = 64;
pub const TWIN_TILE_ROWS: i32 = 4;
pub const TWIN_ATOM_BYTES: i32 = 144;
pub const UPLOAD_ALIGNMENT: i32 = 16;
pub const NORM_OUTPUTS: i32 = 3;
pub const NORM_PROJECTIONS: i32 = 2;
pub const MAX_TAPS: i32 = 4;
pub const MAX_KEY_SIZE: i32 = 128;
pub const CHUNK_TOKENS: i32 = 32;
pub const CHUNK_FLOATS: i32 = 1408;
pub const COUNTERS_PER_KEY_HEAD: i32 = 8;
pub const TOKEN_BITS: i32 = 22;
pub const MAX_ALTERNATIVES: i32 = 20;
pub const SAMPLE_CHUNK: i32 = 1024;
pub const SUMMARY_BYTES: i32 = 32;
pub const SLICE: i32 = 64;
pub const TOKEN_MAX_WIDTH: i32 = 8192;
pub type Status = i32;
pub const OK: i32 = 0;
pub const OUT_OF_MEMORY: i32 = 1;
pub const FAILED: i32 = 2;
pub const F32: i32 = 0;
pub const F16: i32 = 1;
pub const BF16: i32 = 2;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct DeviceInfo {
    pub name: [ffi::c_char; 256usize],
    pub memory_bytes: u64,
    pub capability: i32,
    pub multiprocessors: i32,
    pub shared_bytes_per_block: i32,
    pub shared_bytes_per_multiprocessor: i32,
    pub has_kernels: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of DeviceInfo"][::core::mem::size_of::<DeviceInfo>() - 288usize];
    ["Alignment of DeviceInfo"][::core::mem::align_of::<DeviceInfo>() - 8usize];
    ["Offset of field: DeviceInfo::name"][::core::mem::offset_of!(DeviceInfo, name) - 0usize];
    ["Offset of field: DeviceInfo::memory_bytes"][::core::mem::offset_of!(DeviceInfo, memory_bytes) - 256usize];
    ["Offset of field: DeviceInfo::capability"][::core::mem::offset_of!(DeviceInfo, capability) - 264usize];
    ["Offset of field: DeviceInfo::multiprocessors"][::core::mem::offset_of!(DeviceInfo, multiprocessors) - 268usize];
    ["Offset of field: DeviceInfo::shared_bytes_per_block"]
        [::core::mem::offset_of!(DeviceInfo, shared_bytes_per_block) - 272usize];
    ["Offset of field: DeviceInfo::shared_bytes_per_multiprocessor"]
        [::core::mem::offset_of!(DeviceInfo, shared_bytes_per_multiprocessor) - 276usize];
    ["Offset of field: DeviceInfo::has_kernels"][::core::mem::offset_of!(DeviceInfo, has_kernels) - 280usize];
};
impl Default for DeviceInfo {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Queue {
    pub device: i32,
    pub stream: Stream,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Queue"][::core::mem::size_of::<Queue>() - 16usize];
    ["Alignment of Queue"][::core::mem::align_of::<Queue>() - 8usize];
    ["Offset of field: Queue::device"][::core::mem::offset_of!(Queue, device) - 0usize];
    ["Offset of field: Queue::stream"][::core::mem::offset_of!(Queue, stream) - 8usize];
};
impl Default for Queue {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Weights"][::core::mem::size_of::<Weights>() - 64usize];
    ["Alignment of Weights"][::core::mem::align_of::<Weights>() - 8usize];
    ["Offset of field: Weights::values"][::core::mem::offset_of!(Weights, values) - 0usize];
    ["Offset of field: Weights::scales"][::core::mem::offset_of!(Weights, scales) - 8usize];
    ["Offset of field: Weights::zeros"][::core::mem::offset_of!(Weights, zeros) - 16usize];
    ["Offset of field: Weights::multipliers"][::core::mem::offset_of!(Weights, multipliers) - 24usize];
    ["Offset of field: Weights::biases"][::core::mem::offset_of!(Weights, biases) - 32usize];
    ["Offset of field: Weights::experts"][::core::mem::offset_of!(Weights, experts) - 40usize];
    ["Offset of field: Weights::channels"][::core::mem::offset_of!(Weights, channels) - 44usize];
    ["Offset of field: Weights::depth"][::core::mem::offset_of!(Weights, depth) - 48usize];
    ["Offset of field: Weights::group_shift"][::core::mem::offset_of!(Weights, group_shift) - 52usize];
    ["Offset of field: Weights::groups"][::core::mem::offset_of!(Weights, groups) - 56usize];
    ["Offset of field: Weights::prescaled"][::core::mem::offset_of!(Weights, prescaled) - 60usize];
};
impl Default for Weights {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Stage"][::core::mem::size_of::<Stage>() - 56usize];
    ["Alignment of Stage"][::core::mem::align_of::<Stage>() - 8usize];
    ["Offset of field: Stage::input"][::core::mem::offset_of!(Stage, input) - 0usize];
    ["Offset of field: Stage::output"][::core::mem::offset_of!(Stage, output) - 8usize];
    ["Offset of field: Stage::row_scales"][::core::mem::offset_of!(Stage, row_scales) - 16usize];
    ["Offset of field: Stage::input_type"][::core::mem::offset_of!(Stage, input_type) - 24usize];
    ["Offset of field: Stage::rows"][::core::mem::offset_of!(Stage, rows) - 28usize];
    ["Offset of field: Stage::width"][::core::mem::offset_of!(Stage, width) - 32usize];
    ["Offset of field: Stage::input_stride"][::core::mem::offset_of!(Stage, input_stride) - 36usize];
    ["Offset of field: Stage::output_stride"][::core::mem::offset_of!(Stage, output_stride) - 40usize];
    ["Offset of field: Stage::quantize"][::core::mem::offset_of!(Stage, quantize) - 44usize];
    ["Offset of field: Stage::gather"][::core::mem::offset_of!(Stage, gather) - 48usize];
};
impl Default for Stage {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Tile {
    pub expert: i32,
    pub first_row: i32,
    pub rows: i32,
    pub reserved: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Tile"][::core::mem::size_of::<Tile>() - 16usize];
    ["Alignment of Tile"][::core::mem::align_of::<Tile>() - 4usize];
    ["Offset of field: Tile::expert"][::core::mem::offset_of!(Tile, expert) - 0usize];
    ["Offset of field: Tile::first_row"][::core::mem::offset_of!(Tile, first_row) - 4usize];
    ["Offset of field: Tile::rows"][::core::mem::offset_of!(Tile, rows) - 8usize];
    ["Offset of field: Tile::reserved"][::core::mem::offset_of!(Tile, reserved) - 12usize];
};
pub const ROUTE_SOFTMAX: i32 = 0;
pub const ROUTE_GIVEN: i32 = 1;
pub const ROUTE_SPARSE_MIXER: i32 = 2;
pub const ROUTE_SIGMOID: i32 = 3;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Choice {
    pub logits: Pointer,
    pub given_weights: Pointer,
    pub score_biases: Pointer,
    pub shared_logits: Pointer,
    pub type_: i32,
    pub tokens: i32,
    pub experts: i32,
    pub top_k: i32,
    pub mode: i32,
    pub normalize: i32,
    pub shared: i32,
    pub shared_weight: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Choice"][::core::mem::size_of::<Choice>() - 64usize];
    ["Alignment of Choice"][::core::mem::align_of::<Choice>() - 8usize];
    ["Offset of field: Choice::logits"][::core::mem::offset_of!(Choice, logits) - 0usize];
    ["Offset of field: Choice::given_weights"][::core::mem::offset_of!(Choice, given_weights) - 8usize];
    ["Offset of field: Choice::score_biases"][::core::mem::offset_of!(Choice, score_biases) - 16usize];
    ["Offset of field: Choice::shared_logits"][::core::mem::offset_of!(Choice, shared_logits) - 24usize];
    ["Offset of field: Choice::type_"][::core::mem::offset_of!(Choice, type_) - 32usize];
    ["Offset of field: Choice::tokens"][::core::mem::offset_of!(Choice, tokens) - 36usize];
    ["Offset of field: Choice::experts"][::core::mem::offset_of!(Choice, experts) - 40usize];
    ["Offset of field: Choice::top_k"][::core::mem::offset_of!(Choice, top_k) - 44usize];
    ["Offset of field: Choice::mode"][::core::mem::offset_of!(Choice, mode) - 48usize];
    ["Offset of field: Choice::normalize"][::core::mem::offset_of!(Choice, normalize) - 52usize];
    ["Offset of field: Choice::shared"][::core::mem::offset_of!(Choice, shared) - 56usize];
    ["Offset of field: Choice::shared_weight"][::core::mem::offset_of!(Choice, shared_weight) - 60usize];
};
impl Default for Choice {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Route"][::core::mem::size_of::<Route>() - 120usize];
    ["Alignment of Route"][::core::mem::align_of::<Route>() - 8usize];
    ["Offset of field: Route::choice"][::core::mem::offset_of!(Route, choice) - 0usize];
    ["Offset of field: Route::weights"][::core::mem::offset_of!(Route, weights) - 64usize];
    ["Offset of field: Route::experts_of_routes"][::core::mem::offset_of!(Route, experts_of_routes) - 72usize];
    ["Offset of field: Route::rows_of_routes"][::core::mem::offset_of!(Route, rows_of_routes) - 80usize];
    ["Offset of field: Route::tokens_of_rows"][::core::mem::offset_of!(Route, tokens_of_rows) - 88usize];
    ["Offset of field: Route::tiles"][::core::mem::offset_of!(Route, tiles) - 96usize];
    ["Offset of field: Route::tile_rows"][::core::mem::offset_of!(Route, tile_rows) - 104usize];
    ["Offset of field: Route::tile_slots"][::core::mem::offset_of!(Route, tile_slots) - 108usize];
    ["Offset of field: Route::even_tiles"][::core::mem::offset_of!(Route, even_tiles) - 112usize];
};
impl Default for Route {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const IDENTITY: i32 = 0;
pub const RELU: i32 = 1;
pub const RELU2: i32 = 2;
pub const SILU: i32 = 3;
pub const GELU: i32 = 4;
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Activation {
    pub function: i32,
    pub gated: i32,
    pub alpha: f32,
    pub gate_limit: f32,
    pub activated_limit: f32,
    pub up_limit: f32,
    pub beta: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Activation"][::core::mem::size_of::<Activation>() - 28usize];
    ["Alignment of Activation"][::core::mem::align_of::<Activation>() - 4usize];
    ["Offset of field: Activation::function"][::core::mem::offset_of!(Activation, function) - 0usize];
    ["Offset of field: Activation::gated"][::core::mem::offset_of!(Activation, gated) - 4usize];
    ["Offset of field: Activation::alpha"][::core::mem::offset_of!(Activation, alpha) - 8usize];
    ["Offset of field: Activation::gate_limit"][::core::mem::offset_of!(Activation, gate_limit) - 12usize];
    ["Offset of field: Activation::activated_limit"][::core::mem::offset_of!(Activation, activated_limit) - 16usize];
    ["Offset of field: Activation::up_limit"][::core::mem::offset_of!(Activation, up_limit) - 20usize];
    ["Offset of field: Activation::beta"][::core::mem::offset_of!(Activation, beta) - 24usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Gemm"][::core::mem::size_of::<Gemm>() - 232usize];
    ["Alignment of Gemm"][::core::mem::align_of::<Gemm>() - 8usize];
    ["Offset of field: Gemm::weights"][::core::mem::offset_of!(Gemm, weights) - 0usize];
    ["Offset of field: Gemm::choice"][::core::mem::offset_of!(Gemm, choice) - 64usize];
    ["Offset of field: Gemm::input"][::core::mem::offset_of!(Gemm, input) - 128usize];
    ["Offset of field: Gemm::gather"][::core::mem::offset_of!(Gemm, gather) - 136usize];
    ["Offset of field: Gemm::row_scales"][::core::mem::offset_of!(Gemm, row_scales) - 144usize];
    ["Offset of field: Gemm::tiles"][::core::mem::offset_of!(Gemm, tiles) - 152usize];
    ["Offset of field: Gemm::output"][::core::mem::offset_of!(Gemm, output) - 160usize];
    ["Offset of field: Gemm::activation"][::core::mem::offset_of!(Gemm, activation) - 168usize];
    ["Offset of field: Gemm::rows"][::core::mem::offset_of!(Gemm, rows) - 196usize];
    ["Offset of field: Gemm::tile_slots"][::core::mem::offset_of!(Gemm, tile_slots) - 200usize];
    ["Offset of field: Gemm::max_tile_rows"][::core::mem::offset_of!(Gemm, max_tile_rows) - 204usize];
    ["Offset of field: Gemm::input_per_token"][::core::mem::offset_of!(Gemm, input_per_token) - 208usize];
    ["Offset of field: Gemm::tiles_ready"][::core::mem::offset_of!(Gemm, tiles_ready) - 212usize];
    ["Offset of field: Gemm::input_stride"][::core::mem::offset_of!(Gemm, input_stride) - 216usize];
    ["Offset of field: Gemm::output_type"][::core::mem::offset_of!(Gemm, output_type) - 220usize];
    ["Offset of field: Gemm::output_stride"][::core::mem::offset_of!(Gemm, output_stride) - 224usize];
};
impl Default for Gemm {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Combine {
    pub choice: Choice,
    pub input: Pointer,
    pub weights: Pointer,
    pub rows_of_routes: Pointer,
    pub output: Pointer,
    pub width: i32,
    pub input_stride: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Combine"][::core::mem::size_of::<Combine>() - 104usize];
    ["Alignment of Combine"][::core::mem::align_of::<Combine>() - 8usize];
    ["Offset of field: Combine::choice"][::core::mem::offset_of!(Combine, choice) - 0usize];
    ["Offset of field: Combine::input"][::core::mem::offset_of!(Combine, input) - 64usize];
    ["Offset of field: Combine::weights"][::core::mem::offset_of!(Combine, weights) - 72usize];
    ["Offset of field: Combine::rows_of_routes"][::core::mem::offset_of!(Combine, rows_of_routes) - 80usize];
    ["Offset of field: Combine::output"][::core::mem::offset_of!(Combine, output) - 88usize];
    ["Offset of field: Combine::width"][::core::mem::offset_of!(Combine, width) - 96usize];
    ["Offset of field: Combine::input_stride"][::core::mem::offset_of!(Combine, input_stride) - 100usize];
};
impl Default for Combine {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Pages {
    pub cumulative: Pointer,
    pub past_lengths: Pointer,
    pub table: Pointer,
    pub slots: Pointer,
    pub count: i32,
    pub size: i32,
    pub table_width: i32,
    pub heads_first: i32,
    pub packed_decode: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Pages"][::core::mem::size_of::<Pages>() - 56usize];
    ["Alignment of Pages"][::core::mem::align_of::<Pages>() - 8usize];
    ["Offset of field: Pages::cumulative"][::core::mem::offset_of!(Pages, cumulative) - 0usize];
    ["Offset of field: Pages::past_lengths"][::core::mem::offset_of!(Pages, past_lengths) - 8usize];
    ["Offset of field: Pages::table"][::core::mem::offset_of!(Pages, table) - 16usize];
    ["Offset of field: Pages::slots"][::core::mem::offset_of!(Pages, slots) - 24usize];
    ["Offset of field: Pages::count"][::core::mem::offset_of!(Pages, count) - 32usize];
    ["Offset of field: Pages::size"][::core::mem::offset_of!(Pages, size) - 36usize];
    ["Offset of field: Pages::table_width"][::core::mem::offset_of!(Pages, table_width) - 40usize];
    ["Offset of field: Pages::heads_first"][::core::mem::offset_of!(Pages, heads_first) - 44usize];
    ["Offset of field: Pages::packed_decode"][::core::mem::offset_of!(Pages, packed_decode) - 48usize];
};
impl Default for Pages {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
    pub value_gain: Pointer,
    pub sinks: Pointer,
    pub gate: Pointer,
    pub output: Pointer,
    pub pages: Pages,
    pub staged: Pointer,
    pub partials: Pointer,
    pub query_stride: i64,
    pub key_stride: i64,
    pub value_stride: i64,
    pub gate_stride: i64,
    pub type_: i32,
    pub batch: i32,
    pub tokens: i32,
    pub heads: i32,
    pub kv_heads: i32,
    pub head_dim: i32,
    pub value_dim: i32,
    pub past_capacity: i32,
    pub capacity: i32,
    pub max_length: i32,
    pub window: i32,
    pub window_cache: i32,
    pub rotary_size: i32,
    pub rotary_offset: i32,
    pub interleaved: i32,
    pub smooth: i32,
    pub tile_rows: i32,
    pub splits: i32,
    pub split_keys: i32,
    pub past_is_older: i32,
    pub is_aligned: i32,
    pub scale: f32,
    pub softcap: f32,
    pub query_epsilon: f32,
    pub key_epsilon: f32,
    pub value_epsilon: f32,
    pub rounds_products: i32,
    pub single_splits: i32,
    pub single_split_keys: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Attention"][::core::mem::size_of::<Attention>() - 352usize];
    ["Alignment of Attention"][::core::mem::align_of::<Attention>() - 8usize];
    ["Offset of field: Attention::query"][::core::mem::offset_of!(Attention, query) - 0usize];
    ["Offset of field: Attention::key"][::core::mem::offset_of!(Attention, key) - 8usize];
    ["Offset of field: Attention::value"][::core::mem::offset_of!(Attention, value) - 16usize];
    ["Offset of field: Attention::past_key"][::core::mem::offset_of!(Attention, past_key) - 24usize];
    ["Offset of field: Attention::past_value"][::core::mem::offset_of!(Attention, past_value) - 32usize];
    ["Offset of field: Attention::present_key"][::core::mem::offset_of!(Attention, present_key) - 40usize];
    ["Offset of field: Attention::present_value"][::core::mem::offset_of!(Attention, present_value) - 48usize];
    ["Offset of field: Attention::last_positions"][::core::mem::offset_of!(Attention, last_positions) - 56usize];
    ["Offset of field: Attention::cosines"][::core::mem::offset_of!(Attention, cosines) - 64usize];
    ["Offset of field: Attention::sines"][::core::mem::offset_of!(Attention, sines) - 72usize];
    ["Offset of field: Attention::query_gain"][::core::mem::offset_of!(Attention, query_gain) - 80usize];
    ["Offset of field: Attention::key_gain"][::core::mem::offset_of!(Attention, key_gain) - 88usize];
    ["Offset of field: Attention::value_gain"][::core::mem::offset_of!(Attention, value_gain) - 96usize];
    ["Offset of field: Attention::sinks"][::core::mem::offset_of!(Attention, sinks) - 104usize];
    ["Offset of field: Attention::gate"][::core::mem::offset_of!(Attention, gate) - 112usize];
    ["Offset of field: Attention::output"][::core::mem::offset_of!(Attention, output) - 120usize];
    ["Offset of field: Attention::pages"][::core::mem::offset_of!(Attention, pages) - 128usize];
    ["Offset of field: Attention::staged"][::core::mem::offset_of!(Attention, staged) - 184usize];
    ["Offset of field: Attention::partials"][::core::mem::offset_of!(Attention, partials) - 192usize];
    ["Offset of field: Attention::query_stride"][::core::mem::offset_of!(Attention, query_stride) - 200usize];
    ["Offset of field: Attention::key_stride"][::core::mem::offset_of!(Attention, key_stride) - 208usize];
    ["Offset of field: Attention::value_stride"][::core::mem::offset_of!(Attention, value_stride) - 216usize];
    ["Offset of field: Attention::gate_stride"][::core::mem::offset_of!(Attention, gate_stride) - 224usize];
    ["Offset of field: Attention::type_"][::core::mem::offset_of!(Attention, type_) - 232usize];
    ["Offset of field: Attention::batch"][::core::mem::offset_of!(Attention, batch) - 236usize];
    ["Offset of field: Attention::tokens"][::core::mem::offset_of!(Attention, tokens) - 240usize];
    ["Offset of field: Attention::heads"][::core::mem::offset_of!(Attention, heads) - 244usize];
    ["Offset of field: Attention::kv_heads"][::core::mem::offset_of!(Attention, kv_heads) - 248usize];
    ["Offset of field: Attention::head_dim"][::core::mem::offset_of!(Attention, head_dim) - 252usize];
    ["Offset of field: Attention::value_dim"][::core::mem::offset_of!(Attention, value_dim) - 256usize];
    ["Offset of field: Attention::past_capacity"][::core::mem::offset_of!(Attention, past_capacity) - 260usize];
    ["Offset of field: Attention::capacity"][::core::mem::offset_of!(Attention, capacity) - 264usize];
    ["Offset of field: Attention::max_length"][::core::mem::offset_of!(Attention, max_length) - 268usize];
    ["Offset of field: Attention::window"][::core::mem::offset_of!(Attention, window) - 272usize];
    ["Offset of field: Attention::window_cache"][::core::mem::offset_of!(Attention, window_cache) - 276usize];
    ["Offset of field: Attention::rotary_size"][::core::mem::offset_of!(Attention, rotary_size) - 280usize];
    ["Offset of field: Attention::rotary_offset"][::core::mem::offset_of!(Attention, rotary_offset) - 284usize];
    ["Offset of field: Attention::interleaved"][::core::mem::offset_of!(Attention, interleaved) - 288usize];
    ["Offset of field: Attention::smooth"][::core::mem::offset_of!(Attention, smooth) - 292usize];
    ["Offset of field: Attention::tile_rows"][::core::mem::offset_of!(Attention, tile_rows) - 296usize];
    ["Offset of field: Attention::splits"][::core::mem::offset_of!(Attention, splits) - 300usize];
    ["Offset of field: Attention::split_keys"][::core::mem::offset_of!(Attention, split_keys) - 304usize];
    ["Offset of field: Attention::past_is_older"][::core::mem::offset_of!(Attention, past_is_older) - 308usize];
    ["Offset of field: Attention::is_aligned"][::core::mem::offset_of!(Attention, is_aligned) - 312usize];
    ["Offset of field: Attention::scale"][::core::mem::offset_of!(Attention, scale) - 316usize];
    ["Offset of field: Attention::softcap"][::core::mem::offset_of!(Attention, softcap) - 320usize];
    ["Offset of field: Attention::query_epsilon"][::core::mem::offset_of!(Attention, query_epsilon) - 324usize];
    ["Offset of field: Attention::key_epsilon"][::core::mem::offset_of!(Attention, key_epsilon) - 328usize];
    ["Offset of field: Attention::value_epsilon"][::core::mem::offset_of!(Attention, value_epsilon) - 332usize];
    ["Offset of field: Attention::rounds_products"][::core::mem::offset_of!(Attention, rounds_products) - 336usize];
    ["Offset of field: Attention::single_splits"][::core::mem::offset_of!(Attention, single_splits) - 340usize];
    ["Offset of field: Attention::single_split_keys"][::core::mem::offset_of!(Attention, single_split_keys) - 344usize];
};
impl Default for Attention {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const MAP_NEG: i32 = 4;
pub const MAP_RECIPROCAL: i32 = 5;
pub const MAP_EXP: i32 = 6;
pub const MAP_LOG: i32 = 7;
pub const MAP_RELU: i32 = 8;
pub const MAP_SIGMOID: i32 = 9;
pub const MAP_SOFTPLUS: i32 = 10;
pub const MAP_TANH: i32 = 11;
pub const MAP_GELU: i32 = 12;
pub const MAP_ADD: i32 = 13;
pub const MAP_SUB: i32 = 14;
pub const MAP_MUL: i32 = 15;
pub const MAP_DIV: i32 = 16;
pub const MAP_AT_LEAST: i32 = 17;
pub const MAP_AT_MOST: i32 = 18;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct MapInput {
    pub array: Pointer,
    pub strides: [i64; 6usize],
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of MapInput"][::core::mem::size_of::<MapInput>() - 64usize];
    ["Alignment of MapInput"][::core::mem::align_of::<MapInput>() - 8usize];
    ["Offset of field: MapInput::array"][::core::mem::offset_of!(MapInput, array) - 0usize];
    ["Offset of field: MapInput::strides"][::core::mem::offset_of!(MapInput, strides) - 8usize];
    ["Offset of field: MapInput::type_"][::core::mem::offset_of!(MapInput, type_) - 56usize];
};
impl Default for MapInput {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Map {
    pub inputs: [MapInput; 4usize],
    pub output: Pointer,
    pub sizes: [i64; 6usize],
    pub output_stride: i64,
    pub steps: [i32; 16usize],
    pub step_count: i32,
    pub rank: i32,
    pub output_type: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Map"][::core::mem::size_of::<Map>() - 400usize];
    ["Alignment of Map"][::core::mem::align_of::<Map>() - 8usize];
    ["Offset of field: Map::inputs"][::core::mem::offset_of!(Map, inputs) - 0usize];
    ["Offset of field: Map::output"][::core::mem::offset_of!(Map, output) - 256usize];
    ["Offset of field: Map::sizes"][::core::mem::offset_of!(Map, sizes) - 264usize];
    ["Offset of field: Map::output_stride"][::core::mem::offset_of!(Map, output_stride) - 312usize];
    ["Offset of field: Map::steps"][::core::mem::offset_of!(Map, steps) - 320usize];
    ["Offset of field: Map::step_count"][::core::mem::offset_of!(Map, step_count) - 384usize];
    ["Offset of field: Map::rank"][::core::mem::offset_of!(Map, rank) - 388usize];
    ["Offset of field: Map::output_type"][::core::mem::offset_of!(Map, output_type) - 392usize];
};
impl Default for Map {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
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
    pub type_: i32,
    pub bits: i32,
    pub line: i32,
    pub block: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Gather"][::core::mem::size_of::<Gather>() - 88usize];
    ["Alignment of Gather"][::core::mem::align_of::<Gather>() - 8usize];
    ["Offset of field: Gather::table"][::core::mem::offset_of!(Gather, table) - 0usize];
    ["Offset of field: Gather::scales"][::core::mem::offset_of!(Gather, scales) - 8usize];
    ["Offset of field: Gather::zeros"][::core::mem::offset_of!(Gather, zeros) - 16usize];
    ["Offset of field: Gather::indices"][::core::mem::offset_of!(Gather, indices) - 24usize];
    ["Offset of field: Gather::output"][::core::mem::offset_of!(Gather, output) - 32usize];
    ["Offset of field: Gather::outer"][::core::mem::offset_of!(Gather, outer) - 40usize];
    ["Offset of field: Gather::entries"][::core::mem::offset_of!(Gather, entries) - 48usize];
    ["Offset of field: Gather::count"][::core::mem::offset_of!(Gather, count) - 56usize];
    ["Offset of field: Gather::width"][::core::mem::offset_of!(Gather, width) - 64usize];
    ["Offset of field: Gather::type_"][::core::mem::offset_of!(Gather, type_) - 72usize];
    ["Offset of field: Gather::bits"][::core::mem::offset_of!(Gather, bits) - 76usize];
    ["Offset of field: Gather::line"][::core::mem::offset_of!(Gather, line) - 80usize];
    ["Offset of field: Gather::block"][::core::mem::offset_of!(Gather, block) - 84usize];
};
impl Default for Gather {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const ROW_SOFTMAX: i32 = 0;
pub const ROW_UNIT: i32 = 1;
pub const ROW_SUM: i32 = 2;
pub const ROW_TOP: i32 = 3;
pub const ROW_GATHER: i32 = 4;
pub const ROW_SCATTER: i32 = 5;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Rowwise {
    pub input: Pointer,
    pub indices: Pointer,
    pub updates: Pointer,
    pub output: Pointer,
    pub positions: Pointer,
    pub rows: i64,
    pub index_rows: i64,
    pub input_stride: i64,
    pub width: i32,
    pub count: i32,
    pub index_step: i32,
    pub function: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Rowwise"][::core::mem::size_of::<Rowwise>() - 88usize];
    ["Alignment of Rowwise"][::core::mem::align_of::<Rowwise>() - 8usize];
    ["Offset of field: Rowwise::input"][::core::mem::offset_of!(Rowwise, input) - 0usize];
    ["Offset of field: Rowwise::indices"][::core::mem::offset_of!(Rowwise, indices) - 8usize];
    ["Offset of field: Rowwise::updates"][::core::mem::offset_of!(Rowwise, updates) - 16usize];
    ["Offset of field: Rowwise::output"][::core::mem::offset_of!(Rowwise, output) - 24usize];
    ["Offset of field: Rowwise::positions"][::core::mem::offset_of!(Rowwise, positions) - 32usize];
    ["Offset of field: Rowwise::rows"][::core::mem::offset_of!(Rowwise, rows) - 40usize];
    ["Offset of field: Rowwise::index_rows"][::core::mem::offset_of!(Rowwise, index_rows) - 48usize];
    ["Offset of field: Rowwise::input_stride"][::core::mem::offset_of!(Rowwise, input_stride) - 56usize];
    ["Offset of field: Rowwise::width"][::core::mem::offset_of!(Rowwise, width) - 64usize];
    ["Offset of field: Rowwise::count"][::core::mem::offset_of!(Rowwise, count) - 68usize];
    ["Offset of field: Rowwise::index_step"][::core::mem::offset_of!(Rowwise, index_step) - 72usize];
    ["Offset of field: Rowwise::function"][::core::mem::offset_of!(Rowwise, function) - 76usize];
    ["Offset of field: Rowwise::type_"][::core::mem::offset_of!(Rowwise, type_) - 80usize];
};
impl Default for Rowwise {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Rotary {
    pub input: Pointer,
    pub positions: Pointer,
    pub cosines: Pointer,
    pub sines: Pointer,
    pub output: Pointer,
    pub batch: i32,
    pub tokens: i32,
    pub heads: i32,
    pub head_dim: i32,
    pub pairs: i32,
    pub columns: i32,
    pub sections: [i32; 3usize],
    pub take_turns: i32,
    pub interleaved: i32,
    pub heads_first: i32,
    pub is_offset: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Rotary"][::core::mem::size_of::<Rotary>() - 96usize];
    ["Alignment of Rotary"][::core::mem::align_of::<Rotary>() - 8usize];
    ["Offset of field: Rotary::input"][::core::mem::offset_of!(Rotary, input) - 0usize];
    ["Offset of field: Rotary::positions"][::core::mem::offset_of!(Rotary, positions) - 8usize];
    ["Offset of field: Rotary::cosines"][::core::mem::offset_of!(Rotary, cosines) - 16usize];
    ["Offset of field: Rotary::sines"][::core::mem::offset_of!(Rotary, sines) - 24usize];
    ["Offset of field: Rotary::output"][::core::mem::offset_of!(Rotary, output) - 32usize];
    ["Offset of field: Rotary::batch"][::core::mem::offset_of!(Rotary, batch) - 40usize];
    ["Offset of field: Rotary::tokens"][::core::mem::offset_of!(Rotary, tokens) - 44usize];
    ["Offset of field: Rotary::heads"][::core::mem::offset_of!(Rotary, heads) - 48usize];
    ["Offset of field: Rotary::head_dim"][::core::mem::offset_of!(Rotary, head_dim) - 52usize];
    ["Offset of field: Rotary::pairs"][::core::mem::offset_of!(Rotary, pairs) - 56usize];
    ["Offset of field: Rotary::columns"][::core::mem::offset_of!(Rotary, columns) - 60usize];
    ["Offset of field: Rotary::sections"][::core::mem::offset_of!(Rotary, sections) - 64usize];
    ["Offset of field: Rotary::take_turns"][::core::mem::offset_of!(Rotary, take_turns) - 76usize];
    ["Offset of field: Rotary::interleaved"][::core::mem::offset_of!(Rotary, interleaved) - 80usize];
    ["Offset of field: Rotary::heads_first"][::core::mem::offset_of!(Rotary, heads_first) - 84usize];
    ["Offset of field: Rotary::is_offset"][::core::mem::offset_of!(Rotary, is_offset) - 88usize];
    ["Offset of field: Rotary::type_"][::core::mem::offset_of!(Rotary, type_) - 92usize];
};
impl Default for Rotary {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct HeadProduct {
    pub input: Pointer,
    pub weights: Pointer,
    pub output: Pointer,
    pub input_stride: i64,
    pub tokens: i32,
    pub heads: i32,
    pub depth: i32,
    pub width: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of HeadProduct"][::core::mem::size_of::<HeadProduct>() - 56usize];
    ["Alignment of HeadProduct"][::core::mem::align_of::<HeadProduct>() - 8usize];
    ["Offset of field: HeadProduct::input"][::core::mem::offset_of!(HeadProduct, input) - 0usize];
    ["Offset of field: HeadProduct::weights"][::core::mem::offset_of!(HeadProduct, weights) - 8usize];
    ["Offset of field: HeadProduct::output"][::core::mem::offset_of!(HeadProduct, output) - 16usize];
    ["Offset of field: HeadProduct::input_stride"][::core::mem::offset_of!(HeadProduct, input_stride) - 24usize];
    ["Offset of field: HeadProduct::tokens"][::core::mem::offset_of!(HeadProduct, tokens) - 32usize];
    ["Offset of field: HeadProduct::heads"][::core::mem::offset_of!(HeadProduct, heads) - 36usize];
    ["Offset of field: HeadProduct::depth"][::core::mem::offset_of!(HeadProduct, depth) - 40usize];
    ["Offset of field: HeadProduct::width"][::core::mem::offset_of!(HeadProduct, width) - 44usize];
    ["Offset of field: HeadProduct::type_"][::core::mem::offset_of!(HeadProduct, type_) - 48usize];
};
impl Default for HeadProduct {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct PlacedTiles {
    pub tiles: Pointer,
    pub places: Pointer,
    pub tile_slots: i32,
    pub host_places: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of PlacedTiles"][::core::mem::size_of::<PlacedTiles>() - 24usize];
    ["Alignment of PlacedTiles"][::core::mem::align_of::<PlacedTiles>() - 8usize];
    ["Offset of field: PlacedTiles::tiles"][::core::mem::offset_of!(PlacedTiles, tiles) - 0usize];
    ["Offset of field: PlacedTiles::places"][::core::mem::offset_of!(PlacedTiles, places) - 8usize];
    ["Offset of field: PlacedTiles::tile_slots"][::core::mem::offset_of!(PlacedTiles, tile_slots) - 16usize];
    ["Offset of field: PlacedTiles::host_places"][::core::mem::offset_of!(PlacedTiles, host_places) - 20usize];
};
impl Default for PlacedTiles {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Swap {
    pub host: i32,
    pub device: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Swap"][::core::mem::size_of::<Swap>() - 8usize];
    ["Alignment of Swap"][::core::mem::align_of::<Swap>() - 4usize];
    ["Offset of field: Swap::host"][::core::mem::offset_of!(Swap, host) - 0usize];
    ["Offset of field: Swap::device"][::core::mem::offset_of!(Swap, device) - 4usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Promote {
    pub tiles: PlacedTiles,
    pub scores: Pointer,
    pub swap: Pointer,
    pub experts: i32,
    pub decay: f32,
    pub margin: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Promote"][::core::mem::size_of::<Promote>() - 56usize];
    ["Alignment of Promote"][::core::mem::align_of::<Promote>() - 8usize];
    ["Offset of field: Promote::tiles"][::core::mem::offset_of!(Promote, tiles) - 0usize];
    ["Offset of field: Promote::scores"][::core::mem::offset_of!(Promote, scores) - 24usize];
    ["Offset of field: Promote::swap"][::core::mem::offset_of!(Promote, swap) - 32usize];
    ["Offset of field: Promote::experts"][::core::mem::offset_of!(Promote, experts) - 40usize];
    ["Offset of field: Promote::decay"][::core::mem::offset_of!(Promote, decay) - 44usize];
    ["Offset of field: Promote::margin"][::core::mem::offset_of!(Promote, margin) - 48usize];
};
impl Default for Promote {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Coding {
    pub bits: i32,
    pub is_fp4: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Coding"][::core::mem::size_of::<Coding>() - 12usize];
    ["Alignment of Coding"][::core::mem::align_of::<Coding>() - 4usize];
    ["Offset of field: Coding::bits"][::core::mem::offset_of!(Coding, bits) - 0usize];
    ["Offset of field: Coding::is_fp4"][::core::mem::offset_of!(Coding, is_fp4) - 4usize];
    ["Offset of field: Coding::type_"][::core::mem::offset_of!(Coding, type_) - 8usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Exchange {
    pub host: [Weights; 2usize],
    pub device: [Weights; 2usize],
    pub swap: Pointer,
    pub codings: [Coding; 2usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Exchange"][::core::mem::size_of::<Exchange>() - 288usize];
    ["Alignment of Exchange"][::core::mem::align_of::<Exchange>() - 8usize];
    ["Offset of field: Exchange::host"][::core::mem::offset_of!(Exchange, host) - 0usize];
    ["Offset of field: Exchange::device"][::core::mem::offset_of!(Exchange, device) - 128usize];
    ["Offset of field: Exchange::swap"][::core::mem::offset_of!(Exchange, swap) - 256usize];
    ["Offset of field: Exchange::codings"][::core::mem::offset_of!(Exchange, codings) - 264usize];
};
impl Default for Exchange {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Fetch {
    pub host: Weights,
    pub device: Weights,
    pub tiles: PlacedTiles,
    pub coding: Coding,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Fetch"][::core::mem::size_of::<Fetch>() - 168usize];
    ["Alignment of Fetch"][::core::mem::align_of::<Fetch>() - 8usize];
    ["Offset of field: Fetch::host"][::core::mem::offset_of!(Fetch, host) - 0usize];
    ["Offset of field: Fetch::device"][::core::mem::offset_of!(Fetch, device) - 64usize];
    ["Offset of field: Fetch::tiles"][::core::mem::offset_of!(Fetch, tiles) - 128usize];
    ["Offset of field: Fetch::coding"][::core::mem::offset_of!(Fetch, coding) - 152usize];
};
impl Default for Fetch {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Twin {
    pub weights: Weights,
    pub fetched: Weights,
    pub tiles: PlacedTiles,
    pub input: Pointer,
    pub gather: Pointer,
    pub scratch: Pointer,
    pub output: Pointer,
    pub activation: Activation,
    pub coding: Coding,
    pub input_type: i32,
    pub input_rows: i32,
    pub input_width: i32,
    pub input_stride: i32,
    pub is_coarse: i32,
    pub output_width: i32,
    pub output_stride: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Twin"][::core::mem::size_of::<Twin>() - 256usize];
    ["Alignment of Twin"][::core::mem::align_of::<Twin>() - 8usize];
    ["Offset of field: Twin::weights"][::core::mem::offset_of!(Twin, weights) - 0usize];
    ["Offset of field: Twin::fetched"][::core::mem::offset_of!(Twin, fetched) - 64usize];
    ["Offset of field: Twin::tiles"][::core::mem::offset_of!(Twin, tiles) - 128usize];
    ["Offset of field: Twin::input"][::core::mem::offset_of!(Twin, input) - 152usize];
    ["Offset of field: Twin::gather"][::core::mem::offset_of!(Twin, gather) - 160usize];
    ["Offset of field: Twin::scratch"][::core::mem::offset_of!(Twin, scratch) - 168usize];
    ["Offset of field: Twin::output"][::core::mem::offset_of!(Twin, output) - 176usize];
    ["Offset of field: Twin::activation"][::core::mem::offset_of!(Twin, activation) - 184usize];
    ["Offset of field: Twin::coding"][::core::mem::offset_of!(Twin, coding) - 212usize];
    ["Offset of field: Twin::input_type"][::core::mem::offset_of!(Twin, input_type) - 224usize];
    ["Offset of field: Twin::input_rows"][::core::mem::offset_of!(Twin, input_rows) - 228usize];
    ["Offset of field: Twin::input_width"][::core::mem::offset_of!(Twin, input_width) - 232usize];
    ["Offset of field: Twin::input_stride"][::core::mem::offset_of!(Twin, input_stride) - 236usize];
    ["Offset of field: Twin::is_coarse"][::core::mem::offset_of!(Twin, is_coarse) - 240usize];
    ["Offset of field: Twin::output_width"][::core::mem::offset_of!(Twin, output_width) - 244usize];
    ["Offset of field: Twin::output_stride"][::core::mem::offset_of!(Twin, output_stride) - 248usize];
};
impl Default for Twin {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Mailbox {
    pub is_asking: u32,
    pub hand_overs: u32,
    pub layer: i32,
    pub tokens: i32,
    pub is_activating: u32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Mailbox"][::core::mem::size_of::<Mailbox>() - 20usize];
    ["Alignment of Mailbox"][::core::mem::align_of::<Mailbox>() - 4usize];
    ["Offset of field: Mailbox::is_asking"][::core::mem::offset_of!(Mailbox, is_asking) - 0usize];
    ["Offset of field: Mailbox::hand_overs"][::core::mem::offset_of!(Mailbox, hand_overs) - 4usize];
    ["Offset of field: Mailbox::layer"][::core::mem::offset_of!(Mailbox, layer) - 8usize];
    ["Offset of field: Mailbox::tokens"][::core::mem::offset_of!(Mailbox, tokens) - 12usize];
    ["Offset of field: Mailbox::is_activating"][::core::mem::offset_of!(Mailbox, is_activating) - 16usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Routes {
    pub experts_of_routes: Pointer,
    pub rows_of_routes: Pointer,
    pub places: Pointer,
    pub tokens: i32,
    pub top_k: i32,
    pub host_places: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Routes"][::core::mem::size_of::<Routes>() - 40usize];
    ["Alignment of Routes"][::core::mem::align_of::<Routes>() - 8usize];
    ["Offset of field: Routes::experts_of_routes"][::core::mem::offset_of!(Routes, experts_of_routes) - 0usize];
    ["Offset of field: Routes::rows_of_routes"][::core::mem::offset_of!(Routes, rows_of_routes) - 8usize];
    ["Offset of field: Routes::places"][::core::mem::offset_of!(Routes, places) - 16usize];
    ["Offset of field: Routes::tokens"][::core::mem::offset_of!(Routes, tokens) - 24usize];
    ["Offset of field: Routes::top_k"][::core::mem::offset_of!(Routes, top_k) - 28usize];
    ["Offset of field: Routes::host_places"][::core::mem::offset_of!(Routes, host_places) - 32usize];
};
impl Default for Routes {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct HandOver {
    pub routes: Routes,
    pub input: Pointer,
    pub sent_input: Pointer,
    pub places_of_routes: Pointer,
    pub mailbox: Pointer,
    pub hand_overs: Pointer,
    pub layer: i32,
    pub row_bytes: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of HandOver"][::core::mem::size_of::<HandOver>() - 88usize];
    ["Alignment of HandOver"][::core::mem::align_of::<HandOver>() - 8usize];
    ["Offset of field: HandOver::routes"][::core::mem::offset_of!(HandOver, routes) - 0usize];
    ["Offset of field: HandOver::input"][::core::mem::offset_of!(HandOver, input) - 40usize];
    ["Offset of field: HandOver::sent_input"][::core::mem::offset_of!(HandOver, sent_input) - 48usize];
    ["Offset of field: HandOver::places_of_routes"][::core::mem::offset_of!(HandOver, places_of_routes) - 56usize];
    ["Offset of field: HandOver::mailbox"][::core::mem::offset_of!(HandOver, mailbox) - 64usize];
    ["Offset of field: HandOver::hand_overs"][::core::mem::offset_of!(HandOver, hand_overs) - 72usize];
    ["Offset of field: HandOver::layer"][::core::mem::offset_of!(HandOver, layer) - 80usize];
    ["Offset of field: HandOver::row_bytes"][::core::mem::offset_of!(HandOver, row_bytes) - 84usize];
};
impl Default for HandOver {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Collect {
    pub routes: Routes,
    pub flag: Pointer,
    pub answers: Pointer,
    pub output: Pointer,
    pub width: i32,
    pub stride: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Collect"][::core::mem::size_of::<Collect>() - 72usize];
    ["Alignment of Collect"][::core::mem::align_of::<Collect>() - 8usize];
    ["Offset of field: Collect::routes"][::core::mem::offset_of!(Collect, routes) - 0usize];
    ["Offset of field: Collect::flag"][::core::mem::offset_of!(Collect, flag) - 40usize];
    ["Offset of field: Collect::answers"][::core::mem::offset_of!(Collect, answers) - 48usize];
    ["Offset of field: Collect::output"][::core::mem::offset_of!(Collect, output) - 56usize];
    ["Offset of field: Collect::width"][::core::mem::offset_of!(Collect, width) - 64usize];
    ["Offset of field: Collect::stride"][::core::mem::offset_of!(Collect, stride) - 68usize];
};
impl Default for Collect {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Select {
    pub tiles: Pointer,
    pub selected: Pointer,
    pub places: Pointer,
    pub tile_slots: i32,
    pub first_place: i32,
    pub place_count: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Select"][::core::mem::size_of::<Select>() - 40usize];
    ["Alignment of Select"][::core::mem::align_of::<Select>() - 8usize];
    ["Offset of field: Select::tiles"][::core::mem::offset_of!(Select, tiles) - 0usize];
    ["Offset of field: Select::selected"][::core::mem::offset_of!(Select, selected) - 8usize];
    ["Offset of field: Select::places"][::core::mem::offset_of!(Select, places) - 16usize];
    ["Offset of field: Select::tile_slots"][::core::mem::offset_of!(Select, tile_slots) - 24usize];
    ["Offset of field: Select::first_place"][::core::mem::offset_of!(Select, first_place) - 28usize];
    ["Offset of field: Select::place_count"][::core::mem::offset_of!(Select, place_count) - 32usize];
};
impl Default for Select {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Arrange {
    pub from: Pointer,
    pub to: Pointer,
    pub strips: i32,
    pub depth: i32,
    pub bits: i32,
    pub is_fp4: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Arrange"][::core::mem::size_of::<Arrange>() - 40usize];
    ["Alignment of Arrange"][::core::mem::align_of::<Arrange>() - 8usize];
    ["Offset of field: Arrange::from"][::core::mem::offset_of!(Arrange, from) - 0usize];
    ["Offset of field: Arrange::to"][::core::mem::offset_of!(Arrange, to) - 8usize];
    ["Offset of field: Arrange::strips"][::core::mem::offset_of!(Arrange, strips) - 16usize];
    ["Offset of field: Arrange::depth"][::core::mem::offset_of!(Arrange, depth) - 20usize];
    ["Offset of field: Arrange::bits"][::core::mem::offset_of!(Arrange, bits) - 24usize];
    ["Offset of field: Arrange::is_fp4"][::core::mem::offset_of!(Arrange, is_fp4) - 28usize];
    ["Offset of field: Arrange::type_"][::core::mem::offset_of!(Arrange, type_) - 32usize];
};
impl Default for Arrange {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Upload {
    pub to: Pointer,
    pub from: Pointer,
    pub bytes: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Upload"][::core::mem::size_of::<Upload>() - 24usize];
    ["Alignment of Upload"][::core::mem::align_of::<Upload>() - 8usize];
    ["Offset of field: Upload::to"][::core::mem::offset_of!(Upload, to) - 0usize];
    ["Offset of field: Upload::from"][::core::mem::offset_of!(Upload, from) - 8usize];
    ["Offset of field: Upload::bytes"][::core::mem::offset_of!(Upload, bytes) - 16usize];
};
impl Default for Upload {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Scaling {
    pub gain: Pointer,
    pub epsilon: f32,
    pub factor: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Scaling"][::core::mem::size_of::<Scaling>() - 16usize];
    ["Alignment of Scaling"][::core::mem::align_of::<Scaling>() - 8usize];
    ["Offset of field: Scaling::gain"][::core::mem::offset_of!(Scaling, gain) - 0usize];
    ["Offset of field: Scaling::epsilon"][::core::mem::offset_of!(Scaling, epsilon) - 8usize];
    ["Offset of field: Scaling::factor"][::core::mem::offset_of!(Scaling, factor) - 12usize];
};
impl Default for Scaling {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Term {
    pub values: Pointer,
    pub rows: i64,
    pub stride: i64,
    pub scaling: Scaling,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Term"][::core::mem::size_of::<Term>() - 40usize];
    ["Alignment of Term"][::core::mem::align_of::<Term>() - 8usize];
    ["Offset of field: Term::values"][::core::mem::offset_of!(Term, values) - 0usize];
    ["Offset of field: Term::rows"][::core::mem::offset_of!(Term, rows) - 8usize];
    ["Offset of field: Term::stride"][::core::mem::offset_of!(Term, stride) - 16usize];
    ["Offset of field: Term::scaling"][::core::mem::offset_of!(Term, scaling) - 24usize];
};
impl Default for Term {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Norm {
    pub terms: [Term; 3usize],
    pub inner: Scaling,
    pub bias: Pointer,
    pub sum: Pointer,
    pub gains: [Pointer; 3usize],
    pub outputs: [Pointer; 3usize],
    pub weights: Pointer,
    pub biases: Pointer,
    pub projections: [Pointer; 2usize],
    pub channels: [i32; 2usize],
    pub rows: i64,
    pub width: i32,
    pub type_: i32,
    pub weight_type: i32,
    pub epsilon: f32,
    pub precedes_layer: i32,
    pub projects_apart: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Norm"][::core::mem::size_of::<Norm>() - 272usize];
    ["Alignment of Norm"][::core::mem::align_of::<Norm>() - 8usize];
    ["Offset of field: Norm::terms"][::core::mem::offset_of!(Norm, terms) - 0usize];
    ["Offset of field: Norm::inner"][::core::mem::offset_of!(Norm, inner) - 120usize];
    ["Offset of field: Norm::bias"][::core::mem::offset_of!(Norm, bias) - 136usize];
    ["Offset of field: Norm::sum"][::core::mem::offset_of!(Norm, sum) - 144usize];
    ["Offset of field: Norm::gains"][::core::mem::offset_of!(Norm, gains) - 152usize];
    ["Offset of field: Norm::outputs"][::core::mem::offset_of!(Norm, outputs) - 176usize];
    ["Offset of field: Norm::weights"][::core::mem::offset_of!(Norm, weights) - 200usize];
    ["Offset of field: Norm::biases"][::core::mem::offset_of!(Norm, biases) - 208usize];
    ["Offset of field: Norm::projections"][::core::mem::offset_of!(Norm, projections) - 216usize];
    ["Offset of field: Norm::channels"][::core::mem::offset_of!(Norm, channels) - 232usize];
    ["Offset of field: Norm::rows"][::core::mem::offset_of!(Norm, rows) - 240usize];
    ["Offset of field: Norm::width"][::core::mem::offset_of!(Norm, width) - 248usize];
    ["Offset of field: Norm::type_"][::core::mem::offset_of!(Norm, type_) - 252usize];
    ["Offset of field: Norm::weight_type"][::core::mem::offset_of!(Norm, weight_type) - 256usize];
    ["Offset of field: Norm::epsilon"][::core::mem::offset_of!(Norm, epsilon) - 260usize];
    ["Offset of field: Norm::precedes_layer"][::core::mem::offset_of!(Norm, precedes_layer) - 264usize];
    ["Offset of field: Norm::projects_apart"][::core::mem::offset_of!(Norm, projects_apart) - 268usize];
};
impl Default for Norm {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct GroupRouter {
    pub logits: Pointer,
    pub biases: Pointer,
    pub output: Pointer,
    pub rows: i64,
    pub type_: i32,
    pub experts: i32,
    pub groups: i32,
    pub group_top_k: i32,
    pub top_groups: i32,
    pub top_k: i32,
    pub sentinel: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of GroupRouter"][::core::mem::size_of::<GroupRouter>() - 64usize];
    ["Alignment of GroupRouter"][::core::mem::align_of::<GroupRouter>() - 8usize];
    ["Offset of field: GroupRouter::logits"][::core::mem::offset_of!(GroupRouter, logits) - 0usize];
    ["Offset of field: GroupRouter::biases"][::core::mem::offset_of!(GroupRouter, biases) - 8usize];
    ["Offset of field: GroupRouter::output"][::core::mem::offset_of!(GroupRouter, output) - 16usize];
    ["Offset of field: GroupRouter::rows"][::core::mem::offset_of!(GroupRouter, rows) - 24usize];
    ["Offset of field: GroupRouter::type_"][::core::mem::offset_of!(GroupRouter, type_) - 32usize];
    ["Offset of field: GroupRouter::experts"][::core::mem::offset_of!(GroupRouter, experts) - 36usize];
    ["Offset of field: GroupRouter::groups"][::core::mem::offset_of!(GroupRouter, groups) - 40usize];
    ["Offset of field: GroupRouter::group_top_k"][::core::mem::offset_of!(GroupRouter, group_top_k) - 44usize];
    ["Offset of field: GroupRouter::top_groups"][::core::mem::offset_of!(GroupRouter, top_groups) - 48usize];
    ["Offset of field: GroupRouter::top_k"][::core::mem::offset_of!(GroupRouter, top_k) - 52usize];
    ["Offset of field: GroupRouter::sentinel"][::core::mem::offset_of!(GroupRouter, sentinel) - 56usize];
};
impl Default for GroupRouter {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct ByToken {
    pub data: Pointer,
    pub stride: i64,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of ByToken"][::core::mem::size_of::<ByToken>() - 16usize];
    ["Alignment of ByToken"][::core::mem::align_of::<ByToken>() - 8usize];
    ["Offset of field: ByToken::data"][::core::mem::offset_of!(ByToken, data) - 0usize];
    ["Offset of field: ByToken::stride"][::core::mem::offset_of!(ByToken, stride) - 8usize];
};
impl Default for ByToken {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Packing {
    pub cumulative: Pointer,
    pub states: Pointer,
    pub slots: i32,
    pub is_decode: i32,
    pub is_older: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Packing"][::core::mem::size_of::<Packing>() - 32usize];
    ["Alignment of Packing"][::core::mem::align_of::<Packing>() - 8usize];
    ["Offset of field: Packing::cumulative"][::core::mem::offset_of!(Packing, cumulative) - 0usize];
    ["Offset of field: Packing::states"][::core::mem::offset_of!(Packing, states) - 8usize];
    ["Offset of field: Packing::slots"][::core::mem::offset_of!(Packing, slots) - 16usize];
    ["Offset of field: Packing::is_decode"][::core::mem::offset_of!(Packing, is_decode) - 20usize];
    ["Offset of field: Packing::is_older"][::core::mem::offset_of!(Packing, is_older) - 24usize];
};
impl Default for Packing {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Convolution {
    pub packing: Packing,
    pub input: ByToken,
    pub factor: ByToken,
    pub gate: ByToken,
    pub table: Pointer,
    pub past: Pointer,
    pub present: Pointer,
    pub output: Pointer,
    pub type_: i32,
    pub batch: i32,
    pub tokens: i32,
    pub channels: i32,
    pub taps: i32,
    pub channels_last: i32,
    pub state_channels_last: i32,
    pub silu: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Convolution"][::core::mem::size_of::<Convolution>() - 144usize];
    ["Alignment of Convolution"][::core::mem::align_of::<Convolution>() - 8usize];
    ["Offset of field: Convolution::packing"][::core::mem::offset_of!(Convolution, packing) - 0usize];
    ["Offset of field: Convolution::input"][::core::mem::offset_of!(Convolution, input) - 32usize];
    ["Offset of field: Convolution::factor"][::core::mem::offset_of!(Convolution, factor) - 48usize];
    ["Offset of field: Convolution::gate"][::core::mem::offset_of!(Convolution, gate) - 64usize];
    ["Offset of field: Convolution::table"][::core::mem::offset_of!(Convolution, table) - 80usize];
    ["Offset of field: Convolution::past"][::core::mem::offset_of!(Convolution, past) - 88usize];
    ["Offset of field: Convolution::present"][::core::mem::offset_of!(Convolution, present) - 96usize];
    ["Offset of field: Convolution::output"][::core::mem::offset_of!(Convolution, output) - 104usize];
    ["Offset of field: Convolution::type_"][::core::mem::offset_of!(Convolution, type_) - 112usize];
    ["Offset of field: Convolution::batch"][::core::mem::offset_of!(Convolution, batch) - 116usize];
    ["Offset of field: Convolution::tokens"][::core::mem::offset_of!(Convolution, tokens) - 120usize];
    ["Offset of field: Convolution::channels"][::core::mem::offset_of!(Convolution, channels) - 124usize];
    ["Offset of field: Convolution::taps"][::core::mem::offset_of!(Convolution, taps) - 128usize];
    ["Offset of field: Convolution::channels_last"][::core::mem::offset_of!(Convolution, channels_last) - 132usize];
    ["Offset of field: Convolution::state_channels_last"]
        [::core::mem::offset_of!(Convolution, state_channels_last) - 136usize];
    ["Offset of field: Convolution::silu"][::core::mem::offset_of!(Convolution, silu) - 140usize];
};
impl Default for Convolution {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct GatedNorm {
    pub input: Pointer,
    pub gate: ByToken,
    pub gain: Pointer,
    pub output: Pointer,
    pub rows: i64,
    pub groups: i32,
    pub width: i32,
    pub type_: i32,
    pub sigmoid: i32,
    pub epsilon: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of GatedNorm"][::core::mem::size_of::<GatedNorm>() - 72usize];
    ["Alignment of GatedNorm"][::core::mem::align_of::<GatedNorm>() - 8usize];
    ["Offset of field: GatedNorm::input"][::core::mem::offset_of!(GatedNorm, input) - 0usize];
    ["Offset of field: GatedNorm::gate"][::core::mem::offset_of!(GatedNorm, gate) - 8usize];
    ["Offset of field: GatedNorm::gain"][::core::mem::offset_of!(GatedNorm, gain) - 24usize];
    ["Offset of field: GatedNorm::output"][::core::mem::offset_of!(GatedNorm, output) - 32usize];
    ["Offset of field: GatedNorm::rows"][::core::mem::offset_of!(GatedNorm, rows) - 40usize];
    ["Offset of field: GatedNorm::groups"][::core::mem::offset_of!(GatedNorm, groups) - 48usize];
    ["Offset of field: GatedNorm::width"][::core::mem::offset_of!(GatedNorm, width) - 52usize];
    ["Offset of field: GatedNorm::type_"][::core::mem::offset_of!(GatedNorm, type_) - 56usize];
    ["Offset of field: GatedNorm::sigmoid"][::core::mem::offset_of!(GatedNorm, sigmoid) - 60usize];
    ["Offset of field: GatedNorm::epsilon"][::core::mem::offset_of!(GatedNorm, epsilon) - 64usize];
};
impl Default for GatedNorm {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct DecayGate {
    pub decay_input: Pointer,
    pub rate_input: Pointer,
    pub biases: Pointer,
    pub scales: Pointer,
    pub decay: Pointer,
    pub rate: Pointer,
    pub rows: i64,
    pub heads: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of DecayGate"][::core::mem::size_of::<DecayGate>() - 64usize];
    ["Alignment of DecayGate"][::core::mem::align_of::<DecayGate>() - 8usize];
    ["Offset of field: DecayGate::decay_input"][::core::mem::offset_of!(DecayGate, decay_input) - 0usize];
    ["Offset of field: DecayGate::rate_input"][::core::mem::offset_of!(DecayGate, rate_input) - 8usize];
    ["Offset of field: DecayGate::biases"][::core::mem::offset_of!(DecayGate, biases) - 16usize];
    ["Offset of field: DecayGate::scales"][::core::mem::offset_of!(DecayGate, scales) - 24usize];
    ["Offset of field: DecayGate::decay"][::core::mem::offset_of!(DecayGate, decay) - 32usize];
    ["Offset of field: DecayGate::rate"][::core::mem::offset_of!(DecayGate, rate) - 40usize];
    ["Offset of field: DecayGate::rows"][::core::mem::offset_of!(DecayGate, rows) - 48usize];
    ["Offset of field: DecayGate::heads"][::core::mem::offset_of!(DecayGate, heads) - 56usize];
    ["Offset of field: DecayGate::type_"][::core::mem::offset_of!(DecayGate, type_) - 60usize];
};
impl Default for DecayGate {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
pub const DECAY_GIVEN: i32 = 0;
pub const DECAY_SCALED: i32 = 1;
pub const DECAY_LOG_SCALED: i32 = 2;
pub const RATE_GIVEN: i32 = 0;
pub const RATE_SIGMOID: i32 = 1;
pub const RATE_SOFTPLUS: i32 = 2;
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Recurrence {
    pub packing: Packing,
    pub convolution: Convolution,
    pub norm: GatedNorm,
    pub query: ByToken,
    pub key: ByToken,
    pub value: ByToken,
    pub decay: ByToken,
    pub rate: ByToken,
    pub scales: Pointer,
    pub biases: Pointer,
    pub skips: Pointer,
    pub past: Pointer,
    pub present: Pointer,
    pub output: Pointer,
    pub records: Pointer,
    pub counters: Pointer,
    pub type_: i32,
    pub gate_type: i32,
    pub state_type: i32,
    pub batch: i32,
    pub tokens: i32,
    pub heads: i32,
    pub query_heads: i32,
    pub key_heads: i32,
    pub key_size: i32,
    pub value_size: i32,
    pub key_major: i32,
    pub corrects: i32,
    pub decay_form: i32,
    pub rate_form: i32,
    pub shares_rate: i32,
    pub past_is_older: i32,
    pub epsilon: f32,
    pub key_scale: f32,
    pub scale: f32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Recurrence"][::core::mem::size_of::<Recurrence>() - 472usize];
    ["Alignment of Recurrence"][::core::mem::align_of::<Recurrence>() - 8usize];
    ["Offset of field: Recurrence::packing"][::core::mem::offset_of!(Recurrence, packing) - 0usize];
    ["Offset of field: Recurrence::convolution"][::core::mem::offset_of!(Recurrence, convolution) - 32usize];
    ["Offset of field: Recurrence::norm"][::core::mem::offset_of!(Recurrence, norm) - 176usize];
    ["Offset of field: Recurrence::query"][::core::mem::offset_of!(Recurrence, query) - 248usize];
    ["Offset of field: Recurrence::key"][::core::mem::offset_of!(Recurrence, key) - 264usize];
    ["Offset of field: Recurrence::value"][::core::mem::offset_of!(Recurrence, value) - 280usize];
    ["Offset of field: Recurrence::decay"][::core::mem::offset_of!(Recurrence, decay) - 296usize];
    ["Offset of field: Recurrence::rate"][::core::mem::offset_of!(Recurrence, rate) - 312usize];
    ["Offset of field: Recurrence::scales"][::core::mem::offset_of!(Recurrence, scales) - 328usize];
    ["Offset of field: Recurrence::biases"][::core::mem::offset_of!(Recurrence, biases) - 336usize];
    ["Offset of field: Recurrence::skips"][::core::mem::offset_of!(Recurrence, skips) - 344usize];
    ["Offset of field: Recurrence::past"][::core::mem::offset_of!(Recurrence, past) - 352usize];
    ["Offset of field: Recurrence::present"][::core::mem::offset_of!(Recurrence, present) - 360usize];
    ["Offset of field: Recurrence::output"][::core::mem::offset_of!(Recurrence, output) - 368usize];
    ["Offset of field: Recurrence::records"][::core::mem::offset_of!(Recurrence, records) - 376usize];
    ["Offset of field: Recurrence::counters"][::core::mem::offset_of!(Recurrence, counters) - 384usize];
    ["Offset of field: Recurrence::type_"][::core::mem::offset_of!(Recurrence, type_) - 392usize];
    ["Offset of field: Recurrence::gate_type"][::core::mem::offset_of!(Recurrence, gate_type) - 396usize];
    ["Offset of field: Recurrence::state_type"][::core::mem::offset_of!(Recurrence, state_type) - 400usize];
    ["Offset of field: Recurrence::batch"][::core::mem::offset_of!(Recurrence, batch) - 404usize];
    ["Offset of field: Recurrence::tokens"][::core::mem::offset_of!(Recurrence, tokens) - 408usize];
    ["Offset of field: Recurrence::heads"][::core::mem::offset_of!(Recurrence, heads) - 412usize];
    ["Offset of field: Recurrence::query_heads"][::core::mem::offset_of!(Recurrence, query_heads) - 416usize];
    ["Offset of field: Recurrence::key_heads"][::core::mem::offset_of!(Recurrence, key_heads) - 420usize];
    ["Offset of field: Recurrence::key_size"][::core::mem::offset_of!(Recurrence, key_size) - 424usize];
    ["Offset of field: Recurrence::value_size"][::core::mem::offset_of!(Recurrence, value_size) - 428usize];
    ["Offset of field: Recurrence::key_major"][::core::mem::offset_of!(Recurrence, key_major) - 432usize];
    ["Offset of field: Recurrence::corrects"][::core::mem::offset_of!(Recurrence, corrects) - 436usize];
    ["Offset of field: Recurrence::decay_form"][::core::mem::offset_of!(Recurrence, decay_form) - 440usize];
    ["Offset of field: Recurrence::rate_form"][::core::mem::offset_of!(Recurrence, rate_form) - 444usize];
    ["Offset of field: Recurrence::shares_rate"][::core::mem::offset_of!(Recurrence, shares_rate) - 448usize];
    ["Offset of field: Recurrence::past_is_older"][::core::mem::offset_of!(Recurrence, past_is_older) - 452usize];
    ["Offset of field: Recurrence::epsilon"][::core::mem::offset_of!(Recurrence, epsilon) - 456usize];
    ["Offset of field: Recurrence::key_scale"][::core::mem::offset_of!(Recurrence, key_scale) - 460usize];
    ["Offset of field: Recurrence::scale"][::core::mem::offset_of!(Recurrence, scale) - 464usize];
};
impl Default for Recurrence {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Settings {
    pub temperature: f32,
    pub top_k: i32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub alternatives: i32,
    pub adjustments: i32,
    pub seed: [u32; 2usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Settings"][::core::mem::size_of::<Settings>() - 44usize];
    ["Alignment of Settings"][::core::mem::align_of::<Settings>() - 4usize];
    ["Offset of field: Settings::temperature"][::core::mem::offset_of!(Settings, temperature) - 0usize];
    ["Offset of field: Settings::top_k"][::core::mem::offset_of!(Settings, top_k) - 4usize];
    ["Offset of field: Settings::top_p"][::core::mem::offset_of!(Settings, top_p) - 8usize];
    ["Offset of field: Settings::min_p"][::core::mem::offset_of!(Settings, min_p) - 12usize];
    ["Offset of field: Settings::repetition_penalty"][::core::mem::offset_of!(Settings, repetition_penalty) - 16usize];
    ["Offset of field: Settings::presence_penalty"][::core::mem::offset_of!(Settings, presence_penalty) - 20usize];
    ["Offset of field: Settings::frequency_penalty"][::core::mem::offset_of!(Settings, frequency_penalty) - 24usize];
    ["Offset of field: Settings::alternatives"][::core::mem::offset_of!(Settings, alternatives) - 28usize];
    ["Offset of field: Settings::adjustments"][::core::mem::offset_of!(Settings, adjustments) - 32usize];
    ["Offset of field: Settings::seed"][::core::mem::offset_of!(Settings, seed) - 36usize];
};
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Adjustment {
    pub bias: f32,
    pub occurrences: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Adjustment"][::core::mem::size_of::<Adjustment>() - 8usize];
    ["Alignment of Adjustment"][::core::mem::align_of::<Adjustment>() - 4usize];
    ["Offset of field: Adjustment::bias"][::core::mem::offset_of!(Adjustment, bias) - 0usize];
    ["Offset of field: Adjustment::occurrences"][::core::mem::offset_of!(Adjustment, occurrences) - 4usize];
};
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Ask {
    pub settings: Settings,
    pub row: i32,
    pub position: i32,
    pub destination: i32,
    pub given: i32,
    pub mask: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Ask"][::core::mem::size_of::<Ask>() - 64usize];
    ["Alignment of Ask"][::core::mem::align_of::<Ask>() - 4usize];
    ["Offset of field: Ask::settings"][::core::mem::offset_of!(Ask, settings) - 0usize];
    ["Offset of field: Ask::row"][::core::mem::offset_of!(Ask, row) - 44usize];
    ["Offset of field: Ask::position"][::core::mem::offset_of!(Ask, position) - 48usize];
    ["Offset of field: Ask::destination"][::core::mem::offset_of!(Ask, destination) - 52usize];
    ["Offset of field: Ask::given"][::core::mem::offset_of!(Ask, given) - 56usize];
    ["Offset of field: Ask::mask"][::core::mem::offset_of!(Ask, mask) - 60usize];
};
#[repr(C)]
#[derive(Debug, Default, Copy, Clone)]
pub struct Draw {
    pub token: i32,
    pub logprob: f32,
    pub alternatives: [i32; 20usize],
    pub logprobs: [f32; 20usize],
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Draw"][::core::mem::size_of::<Draw>() - 168usize];
    ["Alignment of Draw"][::core::mem::align_of::<Draw>() - 4usize];
    ["Offset of field: Draw::token"][::core::mem::offset_of!(Draw, token) - 0usize];
    ["Offset of field: Draw::logprob"][::core::mem::offset_of!(Draw, logprob) - 4usize];
    ["Offset of field: Draw::alternatives"][::core::mem::offset_of!(Draw, alternatives) - 8usize];
    ["Offset of field: Draw::logprobs"][::core::mem::offset_of!(Draw, logprobs) - 88usize];
};
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Sample {
    pub logits: Pointer,
    pub asks: Pointer,
    pub masks: Pointer,
    pub adjustments: Pointer,
    pub tokens: Pointer,
    pub draws: Pointer,
    pub summaries: Pointer,
    pub count: i32,
    pub rows: i32,
    pub mask_rows: i32,
    pub adjustment_rows: i32,
    pub destinations: i32,
    pub vocabulary: i32,
    pub type_: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Sample"][::core::mem::size_of::<Sample>() - 88usize];
    ["Alignment of Sample"][::core::mem::align_of::<Sample>() - 8usize];
    ["Offset of field: Sample::logits"][::core::mem::offset_of!(Sample, logits) - 0usize];
    ["Offset of field: Sample::asks"][::core::mem::offset_of!(Sample, asks) - 8usize];
    ["Offset of field: Sample::masks"][::core::mem::offset_of!(Sample, masks) - 16usize];
    ["Offset of field: Sample::adjustments"][::core::mem::offset_of!(Sample, adjustments) - 24usize];
    ["Offset of field: Sample::tokens"][::core::mem::offset_of!(Sample, tokens) - 32usize];
    ["Offset of field: Sample::draws"][::core::mem::offset_of!(Sample, draws) - 40usize];
    ["Offset of field: Sample::summaries"][::core::mem::offset_of!(Sample, summaries) - 48usize];
    ["Offset of field: Sample::count"][::core::mem::offset_of!(Sample, count) - 56usize];
    ["Offset of field: Sample::rows"][::core::mem::offset_of!(Sample, rows) - 60usize];
    ["Offset of field: Sample::mask_rows"][::core::mem::offset_of!(Sample, mask_rows) - 64usize];
    ["Offset of field: Sample::adjustment_rows"][::core::mem::offset_of!(Sample, adjustment_rows) - 68usize];
    ["Offset of field: Sample::destinations"][::core::mem::offset_of!(Sample, destinations) - 72usize];
    ["Offset of field: Sample::vocabulary"][::core::mem::offset_of!(Sample, vocabulary) - 76usize];
    ["Offset of field: Sample::type_"][::core::mem::offset_of!(Sample, type_) - 80usize];
};
impl Default for Sample {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Mlp {
    pub fc1: Weights,
    pub fc2: Weights,
    pub activation: Activation,
    pub input: Pointer,
    pub output: Pointer,
    pub bits: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Mlp"][::core::mem::size_of::<Mlp>() - 184usize];
    ["Alignment of Mlp"][::core::mem::align_of::<Mlp>() - 8usize];
    ["Offset of field: Mlp::fc1"][::core::mem::offset_of!(Mlp, fc1) - 0usize];
    ["Offset of field: Mlp::fc2"][::core::mem::offset_of!(Mlp, fc2) - 64usize];
    ["Offset of field: Mlp::activation"][::core::mem::offset_of!(Mlp, activation) - 128usize];
    ["Offset of field: Mlp::input"][::core::mem::offset_of!(Mlp, input) - 160usize];
    ["Offset of field: Mlp::output"][::core::mem::offset_of!(Mlp, output) - 168usize];
    ["Offset of field: Mlp::bits"][::core::mem::offset_of!(Mlp, bits) - 176usize];
};
impl Default for Mlp {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
#[repr(C)]
#[derive(Debug, Copy, Clone)]
pub struct Token {
    pub choice: Choice,
    pub mlps: [Mlp; 2usize],
    pub second_logit: Pointer,
    pub parts: Pointer,
    pub width: i32,
}
#[allow(clippy::unnecessary_operation, clippy::identity_op)]
const _: () = {
    ["Size of Token"][::core::mem::size_of::<Token>() - 456usize];
    ["Alignment of Token"][::core::mem::align_of::<Token>() - 8usize];
    ["Offset of field: Token::choice"][::core::mem::offset_of!(Token, choice) - 0usize];
    ["Offset of field: Token::mlps"][::core::mem::offset_of!(Token, mlps) - 64usize];
    ["Offset of field: Token::second_logit"][::core::mem::offset_of!(Token, second_logit) - 432usize];
    ["Offset of field: Token::parts"][::core::mem::offset_of!(Token, parts) - 440usize];
    ["Offset of field: Token::width"][::core::mem::offset_of!(Token, width) - 448usize];
};
impl Default for Token {
    fn default() -> Self {
        let mut s = ::core::mem::MaybeUninit::<Self>::uninit();
        unsafe {
            ::core::ptr::write_bytes(s.as_mut_ptr(), 0, 1);
            s.assume_init()
        }
    }
}
