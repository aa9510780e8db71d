//! Lays channels out as the B operand of Intel's DPAS: lines that hold one 32-bit word of each channel of a strip.

use super::Code;
use super::gpu::STRIP;

/// Writes channel `slot` of `strip` from its padded row: codes of these `bits`, or else 16-bit floats.
pub fn write_channel(code: Option<Code>, row: &[u8], slot: usize, strip: &mut [u8]) {
    let lines = strip.as_chunks_mut().0.as_chunks_mut::<STRIP>().0;
    for (line, &word) in lines.iter_mut().zip(row.as_chunks::<4>().0) {
        line[slot] = match code {
            None => word,
            Some(Code::Int8) => [word[0], word[2], word[1], word[3]],
            Some(_) => (even_nibbles_first(u32::from_le_bytes(word)) ^ 0x8888_8888).to_le_bytes(),
        };
    }
}

fn even_nibbles_first(word: u32) -> u32 {
    let exchange = |word: u32, mask: u32, distance: u32| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    exchange(exchange(word, 0x00f0_00f0, 4), 0x0000_ff00, 8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_holds_its_even_depths_and_then_its_odd_ones() {
        let written = |code, word: u32| {
            let mut strip = [0; 128];
            write_channel(code, &(u64::from(word) << 32).to_le_bytes(), 3, &mut strip);
            u32::from_le_bytes(strip.as_chunks().0[STRIP + 3])
        };
        assert_eq!(written(Some(Code::Int4), 0x7654_3210), 0xfdb9_eca8);
        assert_eq!(written(Some(Code::Int8), 0x0302_0100), 0x0301_0200);
        assert_eq!(written(None, 0x1111_0000), 0x1111_0000);
    }
}
