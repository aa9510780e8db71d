use proptest::prelude::*;

use super::weights::{Array, Weights, any_float, any_format};
use super::{Pool, assert_close, output, rng, seeded, tolerance};
use crate::backend::Stream;
use crate::cpu::{Context, Dense, variant_names};
use crate::error::Error;
use crate::float::Float;
use crate::problem;
use crate::quant::cpu::{Packed, zeroed};
use crate::quant::{Code, Format, IntFormat, Projection};

fn int(code: Code, block: Option<usize>, has_zeros: bool) -> Format {
    Format::Int(IntFormat { code, block, scale_type: Float::F16, has_zeros })
}

fn prepare(weights: &Weights, float: Float, int8_activations: bool, forced: &[String]) -> Dense {
    let [_, n, k] = weights.sizes;
    Dense::new(problem::Dense { float, n, k, int8_activations }, &Projection::Whole(weights.matrix()), forced).unwrap()
}

/// Each variant's name and result.
fn results(weights: &Weights, x: &Array, int8: bool) -> Vec<(String, Vec<f64>)> {
    let [_, n, k] = weights.sizes;
    let rows = x.bytes.len() / x.kind.bytes() / k;
    let result = |variant: String| {
        let dense = prepare(weights, x.kind, int8, std::slice::from_ref(&variant));
        let bytes = output(rows * n * x.kind.bytes(), |context, y| dense.run(context, rows, &x.bytes, y));
        (variant, Array { kind: x.kind, bytes }.values())
    };
    variant_names().into_iter().map(result).collect()
}

fn check(weights: &Weights, x: &Array, int8: bool, tolerance: f64) {
    let expected = Vec::from_iter(x.values().chunks(weights.sizes[2]).flat_map(|row| weights.apply(0, row)));
    for (variant, got) in results(weights, x, int8) {
        assert_close(&got, &expected, weights.sizes[1], tolerance, &variant);
    }
}

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn matches_f64(
        (format, float) in (any_format(), any_float()),
        (rows, n, k) in (prop_oneof![0..8usize, 8..48usize], 1..90usize, prop_oneof![1..70usize, 70..300usize]),
        (bias, int8, seed) in any::<(bool, bool, u8)>(),
    ) {
        let rng = &mut rng(seed);
        let weights = Weights::random(rng, format, [1, n, k], bias);
        check(&weights, &Array::random(rng, float, rows * k, 0.0, 1.0), int8, tolerance(float, int8));
    }

    #[test]
    fn the_repack_keeps_every_weight(format in any_format(), n in 1..40usize, k in 1..80usize, seed: u8) {
        let weights = Weights::random(&mut rng(seed), format, [1, n, k], false);
        let identity = Array::new(Float::F32, (0..k * k).map(|at| f32::from(at / k == at % k)));
        let expected = Vec::from_iter((0..k * n).map(|at| f64::from(weights.weight(at % n, at / n) as f32)));
        for (variant, got) in results(&weights, &identity, false) {
            prop_assert_eq!(&got, &expected, "{}", variant);
        }
    }
}

#[test]
fn many_rows_take_several_passes_and_many_channels_several_repack_batches() {
    let rng = &mut rng(0);
    for (rows, n, k) in [(1100, 17, 20), (1, 1100, 1024)] {
        let weights = Weights::random(rng, int(Code::Int8, Some(32), true), [1, n, k], true);
        check(&weights, &Array::random(rng, Float::F32, rows * k, 0.0, 1.0), false, 2e-5);
    }
}

#[test]
fn deep_weights_take_several_slices() {
    let rng = &mut rng(0);
    for (block, int8) in [(Some(16), true), (Some(512), true), (Some(512), false), (None, false)] {
        let weights = Weights::random(rng, int(Code::Int4, block, true), [1, 72, 1100], true);
        check(&weights, &Array::random(rng, Float::F32, 37 * 1100, 0.0, 1.0), int8, tolerance(Float::F32, int8));
    }
}

/// With f32 activations, many rows take kernels that round in another order.
#[test]
fn a_row_has_the_same_bits_beside_others() {
    let rng = &mut rng(0);
    for (code, block, has_zeros) in
        [(Code::Int4, Some(32), false), (Code::Int4, None, true), (Code::Int8, Some(16), true)]
    {
        let weights = Weights::random(rng, int(code, block, has_zeros), [1, 40, 1100], true);
        for (rows, int8) in [(2, false), (3, false), (12, false), (3, true), (8, true), (37, true)] {
            let x = Array::random(rng, Float::F32, rows * 1100, 0.0, 1.0);
            let first = Array { kind: x.kind, bytes: x.bytes[..x.bytes.len() / rows].into() };
            for ((variant, alone), (_, all)) in results(&weights, &first, int8).iter().zip(results(&weights, &x, int8))
            {
                assert_eq!(alone, &all[..40], "{variant} at {rows} rows");
            }
        }
    }
}

#[test]
fn a_large_mean_costs_no_precision() {
    let rng = &mut rng(0);
    for (code, rows) in [(Code::Int4, 1), (Code::Int8, 1), (Code::Int8, 40)] {
        let mut weights = Weights::random(rng, int(code, None, false), [1, 16, 8192], false);
        // Weights of -1, 0 and 1 are small beside their zero point.
        let near = if code == Code::Int4 { [0x79, 0x88, 0x97] } else { [127, 128, 129] };
        weights.codes.iter_mut().for_each(|code| *code = near[usize::from(*code) % 3]);
        check(&weights, &Array::random(rng, Float::F32, rows * 8192, 1e5, 1e3), false, 2e-5);
    }
}

#[test]
fn sums_that_cancel_leave_the_bias() {
    let mut weights = Weights::random(&mut rng(0), int(Code::Int4, Some(32), false), [1, 16, 4096], true);
    weights.floats = Array::new(Float::F16, [4.0; 16 * 128]);
    weights.codes.chunks_mut(1024).enumerate().for_each(|(half, codes)| codes.fill([0xff, 0x11][half % 2]));
    for rows in [1, 40] {
        check(&weights, &Array::new(Float::F32, vec![16.0; rows * 4096]), false, 0.0);
    }
}

#[test]
fn extreme_codes_do_not_saturate_int8_sums() {
    for (code, has_zeros) in [(Code::Int4, false), (Code::Int4, true), (Code::Int8, false), (Code::Int8, true)] {
        for (byte, x, rows) in [(0, 1.0, 1), (0xff, 1.0, 20), (0, -1.0, 20), (0xff, -1.0, 1)] {
            let mut weights = Weights::random(&mut rng(0), int(code, Some(128), has_zeros), [1, 16, 128], false);
            weights.codes.fill(byte);
            weights.zeros.fill(!byte);
            check(&weights, &Array::new(Float::F32, vec![x; rows * 128]), true, 1e-6);
        }
    }
}

#[test]
fn values_that_are_not_finite_reach_their_own_row_only() {
    let weights = Weights::random(&mut rng(0), int(Code::Int4, Some(32), false), [1, 20, 70], false);
    for (bad, int8) in [(f32::NAN, false), (f32::NAN, true), (f32::INFINITY, false), (f32::NEG_INFINITY, true)] {
        let x = Array::new(Float::F32, (0..3 * 70).map(|at| if at == 70 + 69 { bad } else { 1.0 }));
        for (variant, got) in results(&weights, &x, int8) {
            assert!(got.iter().enumerate().all(|(at, y)| y.is_finite() == (at / 20 != 1)), "{variant}: {bad}");
        }
    }
}

#[test]
fn the_resident_copy_is_close_to_the_file() {
    for (block, has_zeros) in [(16, true), (32, true), (32, false)] {
        let weights = Weights::random(&mut rng(0), int(Code::Int4, Some(block), has_zeros), [2, 32, 256], false);
        let file = weights.codes.len() + weights.floats.bytes.len() + usize::from(has_zeros) * weights.zeros.len();
        assert!(Packed::new(&Projection::Whole(weights.matrix())).unwrap().bytes() * 100 <= file * 105);
    }
}

#[test]
fn f32_scales_are_halved_only_if_every_one_is_exact() {
    let rng = &mut rng(0);
    let format = Format::Int(IntFormat { code: Code::Int4, block: Some(32), scale_type: Float::F32, has_zeros: false });
    let mut weights = Weights::random(rng, format, [1, 32, 64], false);
    let identity = Array::new(Float::F32, (0..64 * 64).map(|at| f32::from(at / 64 == at % 64)));
    let (bf16_only, f16_only) = (2f32.powi(-40), 1.0 + 2f32.powi(-10));
    for (usual, last, scale_bytes) in
        [(0.5, bf16_only, 2), (-0.5, f16_only, 2), (bf16_only, f16_only, 4), (0.5, 0.1, 4), (f16_only, 65536.0, 4)]
    {
        weights.floats = Array::new(Float::F32, [usual; 63].into_iter().chain([last]));
        let bytes = Packed::new(&Projection::Whole(weights.matrix())).unwrap().bytes();
        assert_eq!(bytes, weights.codes.len() + 64 * scale_bytes, "{usual} and {last}");
        let expected = Vec::from_iter((0..64 * 32).map(|at| f64::from(weights.weight(at % 32, at / 32) as f32)));
        for (variant, got) in results(&weights, &identity, false) {
            assert_eq!(got, expected, "{variant} with {usual} and {last}");
        }
    }
}

#[test]
fn a_forced_variant_is_used_and_logged() {
    let weights = Weights::random(&mut rng(0), int(Code::Int4, Some(32), false), [1, 1, 1], false);
    for variant in variant_names() {
        let dense = prepare(&weights, Float::F32, false, &["quant_other".into(), variant.clone()]);
        let lines = std::sync::Mutex::new(String::new());
        let log = |line: &str| lines.lock().unwrap().push_str(line);
        dense
            .run(&Context { threads: &Pool(1), log: Some(&log), ..Context::on(Stream(0)) }, 1, &[0; 4], &mut [0; 4])
            .unwrap();
        assert!(lines.lock().unwrap().contains(&format!("variant={variant} ")));
    }
}

#[test]
fn bad_sizes_are_errors() {
    let weights = Weights::random(&mut rng(0), int(Code::Int4, Some(32), false), [1, 1, 1], false);
    let context = Context { threads: &Pool(1), ..Context::on(Stream(0)) };
    let result = prepare(&weights, Float::F32, false, &[]).run(&context, usize::MAX, &[0; 4], &mut [0; 4]);
    assert!(matches!(result, Err(Error::Invalid(_))));
    assert!(matches!(zeroed::<f32>(usize::MAX / 16), Err(Error::OutOfMemory(_))));
}
