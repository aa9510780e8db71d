//! Presents each [native format](super::native) as a plain [`Format`] with the same weights, a channel at a time.
//!
//! | In the file | Reads as |
//! |---|---|
//! | 2 bits | 4 bits |
//! | E2M1 | 8 bits that hold twice the value, with f32 scales that include the global one |
//! | float zero points that are all whole and in range | integer ones |
//! | other float zero points, or a `g_idx` that is not trivial | unquantized f32 |

use super::cpu::zeroed;
use super::native::{Code, DOUBLED_E2M1, NativeChannel, NativeValues, NativeZeros, Packing, ScaleType};
use super::{Format, IntFormat, IntValues, Projection, Values};
use crate::error::Result;
use crate::float::{Float, Floats};

/// Native values, and the format that they read as.
#[derive(Debug, Clone, Copy)]
pub struct Widened<'a> {
    pub(super) native: NativeValues<'a>,
    pub(super) format: Format,
}

impl<'a> Values<'a> {
    /// Plain integers where `native` is no more than that, else a widened view of it.
    pub fn quantized(mut native: NativeValues<'a>) -> Self {
        native.groups = native.groups.filter(|groups| !groups.is_trivial(native.block.unwrap_or(usize::MAX)));
        plain(&native).map_or_else(|| Self::Widened(Widened { native, format: widened_format(&native) }), Self::Int)
    }
}

fn plain<'a>(native: &NativeValues<'a>) -> Option<IntValues<'a>> {
    let NativeValues {
        packing: Packing::AlongDepth { order, row_bytes },
        scale_type: ScaleType::Float(kind),
        global_scales: None,
        groups: None,
        block,
        codes,
        ..
    } = *native
    else {
        return None;
    };
    let zeros = match native.zeros {
        NativeZeros::None => None,
        NativeZeros::Packed(zeros) => Some(zeros),
        NativeZeros::Float(_) => return None,
    };
    let scales = Floats { kind, bytes: native.scales };
    native.code.is_plain().then_some(IntValues { code: native.code, order, block, row_bytes, codes, scales, zeros })
}

fn widened_format(native: &NativeValues) -> Format {
    let (code, offset) = (widened_code(native.code), f32::from(offset(native.code)));
    let fits = |zero: f32| zero.fract() == 0.0 && (0.0..f32::from(code.midpoint()) * 2.0).contains(&(zero + offset));
    let has_integer_zeros = match native.zeros {
        NativeZeros::Float(zeros) => (0..zeros.bytes.len() / zeros.kind.bytes()).all(|index| fits(zeros.get(index))),
        NativeZeros::None | NativeZeros::Packed(_) => true,
    };
    if native.groups.is_some() || !has_integer_zeros {
        return Format::Float(Float::F32);
    }
    let scale_type = match native.scale_type {
        ScaleType::Float(kind) => kind,
        ScaleType::E8m0 | ScaleType::E4m3 => Float::F32,
    };
    let has_zeros = !matches!(native.zeros, NativeZeros::None);
    Format::Int(IntFormat { code, block: native.block, scale_type, has_zeros })
}

const fn widened_code(code: Code) -> Code {
    match code {
        Code::Int2 | Code::Int4 => Code::Int4,
        Code::Int8 | Code::E2m1 => Code::Int8,
    }
}

/// What is added to codes and zero points alike, so that weights which store no zero points still need none.
const fn offset(code: Code) -> u8 {
    widened_code(code).midpoint() - code.midpoint()
}

pub(super) fn codes<'a>(channel: NativeChannel<'a>, buffer: &'a mut Vec<u8>) -> &'a [u8] {
    let (code, depth) = (channel.values.code, channel.depth());
    match code {
        Code::Int4 | Code::Int8 => return channel.codes(buffer),
        Code::Int2 => {
            let mut unused = Vec::new();
            let stored = &channel.codes(&mut unused)[..depth.div_ceil(4)];
            let pair = |codes: u8| (codes & 3 | (codes >> 2 & 3) << 4) + offset(code) * 0x11;
            buffer.clear();
            buffer.extend(stored.iter().flat_map(|&byte| [pair(byte), pair(byte >> 4)]));
        }
        Code::E2m1 => {
            let (run, table) = (channel.code_run(), DOUBLED_E2M1.map(|value| offset(code).wrapping_add_signed(value)));
            buffer.clear();
            buffer.extend((0..depth).map(|k| table[usize::from(run.get(k))]));
        }
    }
    buffer
}

pub(super) fn read_scales(channel: NativeChannel, out: &mut [f32]) {
    if channel.values.code != Code::E2m1 {
        return channel.read_scales(out);
    }
    channel.read_used_scales(out);
    let factor = f64::from(channel.global_scale()) / 2.0;
    out.iter_mut().for_each(|scale| *scale = (f64::from(*scale) * factor) as f32);
}

pub(super) fn read_zeros(channel: NativeChannel, out: &mut [u8]) {
    let offset = f32::from(offset(channel.values.code));
    out.iter_mut().enumerate().for_each(|(group, zero)| *zero = (channel.zero(group) + offset) as u8);
}

/// Room to compute one channel's unquantized weights in. It is empty for a projection that stores them, or has none.
pub struct FloatBuffer {
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<f32>,
    weights: Vec<[u8; 4]>,
}

impl FloatBuffer {
    pub fn new(projection: &Projection) -> Result<Self> {
        let (depth, groups) = match (projection.native(), projection.format()) {
            (Some(native), Format::Float(_)) => (projection.depth(), native.groups(projection.depth())),
            _ => (0, 0),
        };
        Ok(Self { codes: zeroed(depth)?, scales: zeroed(groups)?, zeros: zeroed(groups)?, weights: zeroed(depth)? })
    }
}

pub(super) fn floats<'a>(channel: NativeChannel, buffer: &'a mut FloatBuffer) -> Floats<'a> {
    let (values, FloatBuffer { codes, scales, zeros, weights }) = (channel.values, buffer);
    zeros.iter_mut().enumerate().for_each(|(group, zero)| *zero = channel.zero(group));
    channel.read_scales(scales);
    let (codes, block) = (channel.codes(codes), values.block.unwrap_or(channel.depth()));
    let weight = |k: usize, group: usize| {
        ((values.code.value(values.code.unpack(codes, k)) - zeros[group]) * scales[group]).to_le_bytes()
    };
    let outputs = weights.iter_mut().enumerate();
    match values.groups {
        Some(groups) => outputs.zip(groups.iter()).for_each(|((k, out), group)| *out = weight(k, group)),
        None => outputs.for_each(|(k, out)| *out = weight(k, k / block)),
    }
    Floats { kind: Float::F32, bytes: weights.as_flattened() }
}
