//! Shuffles the codes of two neighbouring channels into tensor-core A fragments.

use super::Code;

/// Bytes of one channel that go into one part.
pub const RUN_BYTES: usize = 32;
/// What the four lanes that hold a pair of channels take of one part.
const PAIR_BYTES: usize = 2 * RUN_BYTES;
const PART_BYTES: usize = 512;

/// Writes channels `2 * pair` and `2 * pair + 1` of `strip` from their padded codes `c` and `d`.
pub fn write_pair(code: Code, c: &[u8], d: &[u8], pair: usize, strip: &mut [u8]) {
    let runs = c.as_chunks().0.iter().zip(d.as_chunks().0);
    for ((c, d), part) in runs.zip(strip.as_chunks_mut::<PART_BYTES>().0) {
        let words = match code {
            Code::Int4 => four_bit_words(c, d),
            _ => eight_bit_words(c, d),
        };
        let lanes = &mut part.as_chunks_mut::<PAIR_BYTES>().0[pair];
        for (bytes, word) in lanes.as_chunks_mut().0.iter_mut().zip(words.as_flattened()) {
            *bytes = word.to_le_bytes();
        }
    }
}

/// Indexed by lane, then word.
type Words = [[u32; 4]; 4];

/// A lane's word takes one byte from each half of a step's even depths, then the same of its odd depths. That is a
/// 4 x 4 transpose of bytes, done by exchanging bytes and then byte pairs.
fn four_bit_words(c: &[u8; RUN_BYTES], d: &[u8; RUN_BYTES]) -> Words {
    const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
    const EVEN_BYTES: u32 = 0x00ff_00ff;
    let halves =
        |run: &[u8; RUN_BYTES], step: usize| [0, 1].map(|half| u32::from_le_bytes(run.as_chunks().0[2 * step + half]));
    let zip_bytes = |[a, b]: [u32; 2]| [a & EVEN_BYTES | (b & EVEN_BYTES) << 8, a >> 8 & EVEN_BYTES | b & !EVEN_BYTES];
    let steps: [[u32; 4]; 4] = std::array::from_fn(|step| {
        let (c, d) = (halves(c, step), halves(d, step));
        let even = zip_bytes([0, 1].map(|half| c[half] & LOW_NIBBLES | (d[half] & LOW_NIBBLES) << 4));
        let odd = zip_bytes([0, 1].map(|half| c[half] >> 4 & LOW_NIBBLES | d[half] & !LOW_NIBBLES));
        let (low, high) = (|i: usize| even[i] & 0xffff | odd[i] << 16, |i: usize| even[i] >> 16 | odd[i] & 0xffff_0000);
        [low(0), low(1), high(0), high(1)]
    });
    std::array::from_fn(|lane| steps.map(|step| step[lane]))
}

fn eight_bit_words(c: &[u8; RUN_BYTES], d: &[u8; RUN_BYTES]) -> Words {
    let two_codes = |run: &[u8; RUN_BYTES], index: usize| u32::from(u16::from_le_bytes(run.as_chunks().0[index]));
    std::array::from_fn(|lane| {
        std::array::from_fn(|word| two_codes(c, 4 * word + lane) | two_codes(d, 4 * word + lane) << 16)
    })
}
