//! Moves the bits of FP4 codes to where CUDA's kernels unpack them fastest; `nibble_kernels.h` has the table.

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
