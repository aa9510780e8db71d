//! Rotates heads by their tokens' positions.

use crate::backend::{Threads, abi, float_of_code};
use crate::cpu::isa::Lanes;
use crate::cpu::memory::{bytes, load, store};
use crate::cpu::schedule::{self, ELEMENT_COST, Grid};
use crate::cpu::variant::{Variant, with_lanes};
use crate::error::Result;
use crate::float::Floats;
use crate::quant::zeroed;

/// A unit of work is a token, whose heads share their angles.
pub unsafe fn run(rotary: &abi::Rotary, threads: &dyn Threads, variant: &Variant) -> Result<()> {
    let [batch, tokens, heads, head_dim, pairs] =
        [rotary.batch, rotary.tokens, rotary.heads, rotary.head_dim, rotary.pairs].map(|size| size as usize);
    let grid = Grid::of_units(batch * tokens, batch * tokens * heads * head_dim * ELEMENT_COST);
    let buffers = || Ok((zeroed(pairs)?, zeroed(head_dim)?));
    schedule::run(threads, grid, buffers, |(angles, values), _, units| {
        with_lanes!(variant, v => for token in units {
            // SAFETY: the caller's promise, and each token is one thread's.
            unsafe {
                read_angles(rotary, token, angles);
                for head in 0..heads {
                    let by_head = (token / tokens * heads + head) * tokens + token % tokens;
                    rotate(v, rotary, if rotary.heads_first == 0 { token * heads + head } else { by_head }, angles, values);
                }
            }
        });
    })
}

/// Each pair's cosine and sine.
unsafe fn read_angles(rotary: &abi::Rotary, token: usize, angles: &mut [[f32; 2]]) {
    let (kind, tokens) = (float_of_code(rotary.type_), rotary.tokens as usize);
    let [first, second, third] = rotary.sections.map(|size| size as usize);
    for (pair, angle) in angles.iter_mut().enumerate() {
        let stream = match rotary.take_turns {
            0 => usize::from(pair >= first) + usize::from(pair >= first + second),
            _ if pair / 3 < [0, second, third][pair % 3] => pair % 3,
            _ => 0,
        };
        let (index, offset) = match rotary.is_offset {
            0 => (stream * rotary.batch as usize * tokens + token, 0),
            _ => (0, token % tokens),
        };
        // SAFETY: the caller's promise.
        unsafe {
            let position = bytemuck::pod_read_unaligned::<u32>(bytes(rotary.positions.at(index * 4), 4)) as usize;
            let at = ((position + offset) * rotary.columns as usize + pair) * kind.bytes();
            *angle = [rotary.cosines, rotary.sines]
                .map(|table| Floats { kind, bytes: bytes(table.at(at), kind.bytes()) }.get(0));
        }
    }
}

#[inline(always)]
unsafe fn rotate<V: Lanes>(v: V, rotary: &abi::Rotary, row: usize, angles: &[[f32; 2]], values: &mut [f32]) {
    let float = float_of_code(rotary.type_);
    // SAFETY: the caller's promise.
    unsafe { load(v, float, rotary.input, row * values.len(), values) };
    let (step, apart) = if rotary.interleaved == 0 { (1, angles.len()) } else { (2, 1) };
    for (pair, [cosine, sine]) in angles.iter().enumerate() {
        let (x, y) = (values[pair * step], values[pair * step + apart]);
        (values[pair * step], values[pair * step + apart]) = (x * cosine - y * sine, y * cosine + x * sine);
    }
    // SAFETY: the caller's promise.
    unsafe { store(v, float, values, rotary.output, row * values.len()) };
}
