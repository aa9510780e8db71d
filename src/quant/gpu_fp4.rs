//! Moves the bits of FP4 codes to where CUDA's kernels unpack them fastest; `nibble_kernels.h` has the table.

use super::gpu::STRIP;
use super::native::Nibbles;
use crate::float::Float;

/// The exponent of the factor by which a code is too small once it is unpacked as `element`.
pub fn unit(element: Float) -> i32 {
    if element == Float::Bf16 { -126 } else { -14 }
}

/// Rearranges `values`, which are laid out as int4 codes are.
pub fn spread(values: &mut [u8], element: Float) {
    // Each code's sign, and the lowest bit of its magnitude.
    let places =
        if element == Float::Bf16 { [(15, 6), (12, 3), (13, 9), (14, 0)] } else { [(15, 9), (7, 1), (8, 12), (0, 4)] };
    for half in values.as_chunks_mut().0 {
        let codes = u16::from_le_bytes(*half);
        let placed = places.iter().enumerate().map(|(index, (sign, magnitude))| {
            let code = codes >> (4 * index);
            (code >> 3 & 1) << sign | (code & 7) << magnitude
        });
        *half = placed.sum::<u16>().to_le_bytes();
    }
}

/// Whether the strip that runs from channel `first` to `last` has eight bytes of its own at each depth.
pub fn lies_across(first: &Nibbles, last: &Nibbles) -> bool {
    let starts_at_a_byte = first.first.is_multiple_of(2) && first.step.is_multiple_of(2);
    std::ptr::eq(first.bytes, last.bytes) && last.first == first.first + STRIP - 1 && starts_at_a_byte
}

/// Turns such a strip into `rows`, one for each channel, which are padded with zeros.
pub fn transpose(first: &Nibbles, depth: usize, rows: &mut [u8]) {
    let words = rows.as_chunks_mut::<8>().0;
    let row_words = words.len() / STRIP;
    for word in 0..row_words {
        let mut square: [u64; STRIP] = std::array::from_fn(|index| {
            let k = STRIP * word + index;
            let bytes = (k < depth).then(|| &first.bytes[(first.first + k * first.step) / 2..]);
            bytes.and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_le_bytes(*bytes))
        });
        swap_corners::<8>(&mut square, 0x0000_0000_ffff_ffff);
        swap_corners::<4>(&mut square, 0x0000_ffff_0000_ffff);
        swap_corners::<2>(&mut square, 0x00ff_00ff_00ff_00ff);
        swap_corners::<1>(&mut square, 0x0f0f_0f0f_0f0f_0f0f);
        for (channel, codes) in square.into_iter().enumerate() {
            words[channel * row_words + word] = codes.to_le_bytes();
        }
    }
}

/// In every square of `2 * SIDE` codes, the two quarters off the diagonal change places. `left` masks the left halves.
fn swap_corners<const SIDE: usize>(square: &mut [u64; STRIP], left: u64) {
    for rows in square.chunks_exact_mut(2 * SIDE) {
        let (upper, lower) = rows.split_at_mut(SIDE);
        for (upper, lower) in upper.iter_mut().zip(lower) {
            let difference = (*upper >> (4 * SIDE) ^ *lower) & left;
            *upper ^= difference << (4 * SIDE);
            *lower ^= difference;
        }
    }
}
