//! A softmax that is built up over ranges of keys. Scores are in units of log2.

use std::f32::consts::LN_2;

use crate::cpu::isa::Lanes;

/// Stands for the largest of no scores. It is finite, so that subtracting it from a masked score gives no NaN.
pub const NO_SCORE: f32 = f32::MIN;

/// For each row: its largest score, the total of the weights relative to that one's, and the weighted sum of values.
pub struct Partials<'a> {
    pub largest: &'a mut [f32],
    pub totals: &'a mut [f32],
    /// `[row][head_dim]`.
    pub sums: &'a mut [f32],
    head_dim: usize,
}

impl<'a> Partials<'a> {
    pub fn floats(rows: usize, head_dim: usize) -> usize {
        rows * (2 + head_dim)
    }

    /// What `floats` hold.
    #[inline(always)]
    pub fn of(floats: &'a mut [f32], rows: usize, head_dim: usize) -> Self {
        let (largest, rest) = floats.split_at_mut(rows);
        let (totals, sums) = rest.split_at_mut(rows);
        Self { largest, totals, sums, head_dim }
    }

    /// For no keys.
    #[inline(always)]
    pub fn new(floats: &'a mut [f32], rows: usize, head_dim: usize) -> Self {
        floats[..rows].fill(NO_SCORE);
        floats[rows..].fill(0.0);
        Self::of(floats, rows, head_dim)
    }

    /// Takes in the `floats` of the same rows over other keys.
    #[inline(always)]
    pub fn add(&mut self, floats: &[f32]) {
        let rows = self.largest.len();
        let sums = self.sums.chunks_mut(self.head_dim).zip(floats[2 * rows..].chunks(self.head_dim));
        for (row, (sums, other_sums)) in sums.enumerate() {
            let largest = self.largest[row].max(floats[row]);
            let (own, other) = ((self.largest[row] - largest).exp2(), (floats[row] - largest).exp2());
            self.largest[row] = largest;
            self.totals[row] = self.totals[row] * own + floats[rows + row] * other;
            for (sum, other_sum) in sums.iter_mut().zip(other_sums) {
                *sum = *sum * own + other_sum * other;
            }
        }
    }

    /// A row's output. A `sink` is one more score, which has no value.
    #[inline(always)]
    pub fn finish(&mut self, row: usize, sink: Option<f32>) -> &mut [f32] {
        let total = self.totals[row] + sink.map_or(0.0, |sink| (sink - self.largest[row]).exp2());
        let factor = total.recip();
        let sums = &mut self.sums[row * self.head_dim..][..self.head_dim];
        for sum in sums.iter_mut() {
            *sum *= factor;
        }
        sums
    }
}

/// Taylor's series of `2^x`, from the highest power down. From -1/2 to 1/2 it is within 3e-7, relatively.
pub const PRECISE: &[f32] = &{
    let (mut series, mut power) = ([1.0; 7], 1);
    while power < 7 {
        series[6 - power] = series[7 - power] * LN_2 / power as f32;
        power += 1;
    }
    series
};
/// The closest cubic, which is within 8e-5: less than rounding to 12 bits loses.
pub const ROUGH: &[f32] = &[0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_06];

/// `2^x` for `x` up to 0, by one of the `series` above. It is zero from about -126.5 down, and keeps a NaN.
#[inline(always)]
pub fn exp2<V: Lanes>(v: V, x: V::Floats, series: &[f32]) -> V::Floats {
    // Adding this leaves the nearest integer, biased as an exponent, in the low bits.
    const ROUND: f32 = ((3 << 22) + 127) as f32;
    let x = v.larger(v.splat(-127.0), x);
    let biased = v.add(x, v.splat(ROUND));
    let fraction = v.sub(x, v.sub(biased, v.splat(ROUND)));
    let mut power = v.splat(series[0]);
    for coefficient in &series[1..] {
        power = v.mul_add(power, fraction, v.splat(*coefficient));
    }
    v.mul(power, v.bits_to_exponent(biased))
}

/// Replaces each score `s` with `softcap * tanh(s / softcap)`, unless `softcap` is 0.
#[inline(always)]
pub fn cap(scores: &mut [f32], softcap: f32) {
    if softcap == 0.0 {
        return;
    }
    for score in scores {
        let x = *score / softcap;
        // Near 0 the closed form would lose digits.
        let series = x * (1.0 + x * x * (-1.0 / 3.0 + x * x * (2.0 / 15.0 - x * x * (17.0 / 315.0))));
        let closed = 1.0 - 2.0 / (crate::cpu::activation::exp(2.0 * x) + 1.0);
        *score = softcap * if x.abs() < 0.2 { series } else { closed };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::isa::Portable;

    #[test]
    fn both_series_keep_their_bounds() {
        for (series, bound) in [(PRECISE, 3e-7), (ROUGH, 8e-5)] {
            let power = |x: f32| exp2(Portable, Portable.splat(x), series)[0];
            for x in (0..120_000).map(|step| step as f32 / -1000.0) {
                assert!((f64::from(power(x)) / f64::from(x).exp2() - 1.0).abs() < bound, "{x}");
            }
            assert!(power(f32::NEG_INFINITY) == 0.0 && power(f32::NAN).is_nan());
        }
    }
}
