//! Reads a head of a new token: normalized, then rotated unless it is a value.

use std::f32::consts::LOG2_E;

use super::MAX_HEAD_DIM;
use crate::backend::{Pointer, abi, float_of_code};
use crate::cpu::activation::exp;
use crate::cpu::convert::widen;
use crate::cpu::isa::Lanes;
use crate::cpu::kernels::norm::dot;
use crate::cpu::memory::bytes;
use crate::float::Floats;

/// One of the launch's tokens, and a head.
pub type Place = [usize; 2];

pub struct Heads<'a> {
    a: &'a abi::Attention,
    /// These are empty where the launch has none.
    query_gain: Vec<f32>,
    key_gain: Vec<f32>,
    value_gain: Vec<f32>,
    sinks: Vec<f32>,
}

impl<'a> Heads<'a> {
    pub unsafe fn new(a: &'a abi::Attention) -> Self {
        let kind = float_of_code(a.type_);
        let read = |array: Pointer, count: i32| {
            let mut values = vec![0.0; if array == Pointer::NULL { 0 } else { count as usize }];
            // SAFETY: the caller's promise.
            Floats { kind, bytes: unsafe { bytes(array, values.len() * kind.bytes()) } }.read(0, &mut values);
            values
        };
        Self {
            a,
            query_gain: read(a.query_gain, a.head_dim),
            key_gain: read(a.key_gain, a.head_dim),
            value_gain: read(a.value_gain, a.head_dim),
            sinks: read(a.sinks, a.heads),
        }
    }

    /// In units of log2.
    #[inline(always)]
    pub fn sink(&self, head: usize) -> Option<f32> {
        self.sinks.get(head).map(|sink| sink * LOG2_E).or((self.a.smooth != 0).then_some(0.0))
    }

    /// Scaled, so that its product with a key is a score in units of log2.
    #[inline(always)]
    pub unsafe fn query<V: Lanes>(&self, v: V, place: Place, position: usize, out: &mut [f32]) {
        let a = self.a;
        // SAFETY: the caller's promise.
        unsafe {
            widen(v, float_of_code(a.type_), self.stored(a.query, a.query_stride, place), out);
            normalize(v, out, &self.query_gain, a.query_epsilon);
            self.rotate(v, out, position);
        }
        for value in out {
            *value *= a.scale * LOG2_E;
        }
    }

    #[inline(always)]
    pub unsafe fn key<V: Lanes>(&self, v: V, place: Place, position: usize, out: &mut [f32]) {
        let a = self.a;
        // SAFETY: the caller's promise.
        unsafe {
            widen(v, float_of_code(a.type_), self.stored(a.key, a.key_stride, place), out);
            normalize(v, out, &self.key_gain, a.key_epsilon);
            self.rotate(v, out, position);
        }
    }

    #[inline(always)]
    pub unsafe fn value<V: Lanes>(&self, v: V, place: Place, out: &mut [f32]) {
        let a = self.a;
        // SAFETY: the caller's promise.
        widen(v, float_of_code(a.type_), unsafe { self.stored(a.value, a.value_stride, place) }, out);
        normalize(v, out, &self.value_gain, a.value_epsilon);
    }

    /// Multiplies a head of the output by the sigmoid of its gate, if the launch has one.
    #[inline(always)]
    pub unsafe fn gate<V: Lanes>(&self, v: V, place: Place, output: &mut [f32]) {
        let a = self.a;
        if a.gate == Pointer::NULL {
            return;
        }
        let mut gates = [0.0; MAX_HEAD_DIM];
        // SAFETY: the caller's promise.
        widen(v, float_of_code(a.type_), unsafe { self.stored(a.gate, a.gate_stride, place) }, &mut gates);
        for (value, gate) in output.iter_mut().zip(gates) {
            *value /= 1.0 + exp(-gate);
        }
    }

    #[inline(always)]
    unsafe fn stored(&self, array: Pointer, stride: i64, [token, head]: Place) -> &'a [u8] {
        let (head_dim, size) = (self.a.head_dim as usize, float_of_code(self.a.type_).bytes());
        let first = token * stride as usize + head * head_dim;
        // SAFETY: the caller's promise.
        unsafe { bytes(array.at(first * size), head_dim * size) }
    }

    #[inline(always)]
    unsafe fn rotate<V: Lanes>(&self, v: V, head: &mut [f32], position: usize) {
        let (a, angles) = (self.a, self.a.rotary_size as usize / 2);
        let float = float_of_code(a.type_);
        let row_bytes = angles * float.bytes();
        let (mut cosines, mut sines) = ([0.0; MAX_HEAD_DIM / 2], [0.0; MAX_HEAD_DIM / 2]);
        // SAFETY: the caller's promise, and the operator has checked the position.
        unsafe {
            widen(v, float, bytes(a.cosines.at(position * row_bytes), row_bytes), &mut cosines);
            widen(v, float, bytes(a.sines.at(position * row_bytes), row_bytes), &mut sines);
        }
        let head = &mut head[a.rotary_offset as usize..];
        let turns = cosines[..angles].iter().zip(&sines);
        if a.interleaved != 0 {
            for ([first, second], (cosine, sine)) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
            }
        } else {
            let (firsts, seconds) = head.split_at_mut(angles);
            for ((first, second), (cosine, sine)) in firsts.iter_mut().zip(seconds).zip(turns) {
                (*first, *second) = (*first * cosine - *second * sine, *second * cosine + *first * sine);
            }
        }
    }
}

#[inline(always)]
fn normalize<V: Lanes>(v: V, head: &mut [f32], gain: &[f32], epsilon: f32) {
    if gain.is_empty() {
        return;
    }
    let factor = (dot(v, head, head) / head.len() as f32 + epsilon).sqrt().recip();
    for (value, gain) in head.iter_mut().zip(gain) {
        *value *= factor * gain;
    }
}
