//! One head of one sequence: its arrays, and its inputs for a token.

use super::sequence::Sequence;
use super::{Array, sigmoid, softplus};
use crate::backend::{Pointer, abi};
use crate::cpu::activation::exp;
use crate::cpu::isa::{LANES, Lanes, Level, prefetch};

pub const MAX_KEY_SIZE: usize = abi::MAX_KEY_SIZE as usize;

/// A query or a key. It is zero past the key size.
#[derive(Clone, Copy, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Key(pub [f32; MAX_KEY_SIZE]);

impl Key {
    #[inline(always)]
    pub fn vectors<V: Lanes>(&self, count: usize) -> &[V::Floats] {
        &bytemuck::cast_slice(&self.0)[..count]
    }

    /// The lanes of their dot product, over `count` vectors.
    #[inline(always)]
    pub fn products<V: Lanes>(&self, v: V, other: &Self, count: usize) -> V::Floats {
        let mut sum = v.splat(0.0);
        for (&left, &right) in self.vectors::<V>(count).iter().zip(other.vectors::<V>(count)) {
            sum = v.mul_add(left, right, sum);
        }
        sum
    }
}

pub struct Head<'a> {
    r: &'a abi::Recurrence,
    head: usize,
    first_row: usize,
    pub tokens: usize,
    /// Its parts of them.
    pub past: Option<Array>,
    pub present: Option<Array>,
    /// Of the query, the key and the value.
    columns: [usize; 3],
    decay_scale: f32,
    bias: f32,
    pub skip: f32,
}

/// Each method that is unsafe needs the launch's arrays to have the sizes that it states.
impl<'a> Head<'a> {
    /// `index` counts the heads of all `sequences`.
    pub unsafe fn new(r: &'a abi::Recurrence, sequences: &[Sequence], index: usize) -> Self {
        let (sequence, head) = (sequences[index / r.heads as usize], index % r.heads as usize);
        let state = |array: Pointer, slot: Option<usize>| {
            let first = (slot? * r.heads as usize + head) * r.key_size as usize * r.value_size as usize;
            Some(Array::optional(array, r.state_type)?.skip(first))
        };
        // SAFETY: the caller's promise.
        let own =
            |array: Pointer, code: i32| Array::optional(array, code).map_or(0.0, |array| unsafe { array.get(head) });
        let shared = |heads: i32| head / (r.heads / heads) as usize * r.key_size as usize;
        let scale = own(r.scales, abi::F32);
        Self {
            r,
            head,
            first_row: sequence.first_row,
            tokens: sequence.tokens,
            past: state(r.past, sequence.source),
            present: state(r.present, sequence.target),
            columns: [shared(r.query_heads), shared(r.key_heads), head * r.value_size as usize],
            decay_scale: if r.decay_form == abi::DECAY_LOG_SCALED { -exp(scale) } else { scale },
            bias: own(r.biases, abi::F32),
            skip: own(r.skips, r.type_),
        }
    }

    /// The query, the key or the value, by that order.
    #[inline(always)]
    fn input(&self, which: usize, token: usize) -> Array {
        let array = [self.r.query, self.r.key, self.r.value][which];
        Array::new(array.data, self.r.type_)
            .skip((self.first_row + token) * array.stride as usize + self.columns[which])
    }

    #[inline(always)]
    pub fn value(&self, token: usize) -> Array {
        self.input(2, token)
    }

    #[inline(always)]
    pub fn output(&self, token: usize) -> Array {
        let width = (self.r.heads * self.r.value_size) as usize;
        Array::new(self.r.output, self.r.type_).skip((self.first_row + token) * width + self.columns[2])
    }

    /// A token's rows are too short and too far apart for the processor to foresee.
    #[inline(always)]
    pub fn prefetch(&self, token: usize) {
        let (keys, values) = (self.r.key_size as usize, self.r.value_size as usize);
        let inputs = [(self.input(0, token), keys), (self.input(1, token), keys), (self.value(token), values)];
        for (array, size) in inputs.into_iter().chain([(self.output(token), values)]) {
            for offset in (0..array.bytes_of(size)).step_by(64) {
                prefetch(std::ptr::without_provenance(array.address.0 + offset), Level::Second);
            }
        }
    }

    /// Reads the query and the key, with their norms and scales.
    #[inline(always)]
    pub unsafe fn read_keys<V: Lanes>(&self, v: V, token: usize, keys: [&mut Key; 2]) {
        let (r, size) = (self.r, self.r.key_size as usize);
        for (which, key) in keys.into_iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe { self.input(which, token).read(v, 1, &mut key.0[..size]) };
            let factor = match r.epsilon > 0.0 {
                true => {
                    [r.scale, r.key_scale][which]
                        / (v.total(key.products(v, key, size.div_ceil(LANES))) + r.epsilon).sqrt()
                }
                false => [r.scale, 1.0][which],
            };
            key.0[..size].iter_mut().for_each(|value| *value *= factor);
        }
    }

    /// The decay and the rate.
    pub unsafe fn gates(&self, token: usize) -> [f32; 2] {
        let r = self.r;
        let input = |array, column| {
            // SAFETY: the caller's promise.
            Array::row(array, r.gate_type, self.first_row + token).map(|row| unsafe { row.get(column) })
        };
        let decay = input(r.decay, self.head).map_or(1.0, |x| match r.decay_form {
            abi::DECAY_GIVEN => exp(x),
            _ => exp(self.decay_scale * softplus(x + self.bias)),
        });
        let rate = input(r.rate, if r.shares_rate != 0 { 0 } else { self.head }).map_or(1.0, |x| match r.rate_form {
            abi::RATE_GIVEN => x,
            abi::RATE_SIGMOID => sigmoid(x),
            _ => softplus(x + self.bias),
        });
        [decay, rate]
    }
}
