//! Each instruction set's float operations, and the kernels over them, against the portable ones.
#![allow(unsafe_code, reason = "it launches kernels")]

use bytemuck::{cast, cast_slice};
use half::{bf16, f16};
use proptest::prelude::RngExt;

use super::{Pool, assert_close, rng};
use crate::backend::{Pointer, abi, type_code};
use crate::cpu::isa::LANES;
use crate::cpu::variant::{Variant, choose, with_lanes};
use crate::cpu::{kernels, variant_names};
use crate::float::{Float, Floats};

fn variants() -> impl Iterator<Item = &'static Variant> {
    variant_names().into_iter().map(|name| choose(&[name]))
}

#[test]
fn every_16_bit_float_widens_exactly_and_narrows_back() {
    // An odd count leaves a partial vector.
    let bits = Vec::from_iter(1..=u16::MAX);
    type Decode = fn(u16) -> f32;
    let decoders: [(Float, Decode); 2] =
        [(Float::F16, |bits| f16::from_bits(bits).to_f32()), (Float::Bf16, |bits| bf16::from_bits(bits).to_f32())];
    for variant in variants() {
        for (float, decode) in decoders {
            let (mut wide, mut narrow) = (vec![0.0; bits.len()], vec![0; bits.len()]);
            variant.widen(float, cast_slice(&bits), &mut wide);
            variant.narrow(float, &wide, bytemuck::cast_slice_mut(&mut narrow));
            for ((&bits, wide), narrow) in bits.iter().zip(wide).zip(narrow) {
                let stays_nan = decode(bits).is_nan() && wide.is_nan() && decode(narrow).is_nan();
                assert!(stays_nan || (wide == decode(bits) && narrow == bits), "{} at {bits:x}", variant.name);
            }
        }
    }
}

#[test]
fn narrowing_rounds_to_the_nearest_even() {
    let values = Vec::from_iter((0..5000).map(|step| (step as f32 - 2500.0) * 32.125));
    for variant in variants() {
        for float in [Float::F16, Float::Bf16] {
            let mut found = vec![0; 2 * values.len()];
            variant.narrow(float, &values, &mut found);
            assert_eq!(found, float.encode(values.iter().copied()), "{}", variant.name);
        }
    }
}

#[test]
fn lanes_are_summed_in_the_order_of_their_vectors() {
    let vectors: [[f32; LANES]; LANES] =
        std::array::from_fn(|row| std::array::from_fn(|lane| ((row + 1) << lane) as f32));
    for variant in variants() {
        let sums: [f32; LANES] = with_lanes!(variant, v => cast(v.sum_each(&cast(vectors))));
        assert_eq!(sums, vectors.map(|vector| vector.iter().sum()), "{}", variant.name);
    }
}

/// `tests/decoder` holds each variant to a reference, but needs ONNX Runtime. This also runs under an emulator.
#[test]
fn attention_agrees_with_the_portable_kernel() {
    const LENGTH: usize = 300;
    const HEADS: usize = 3;
    for (float, tokens, head_dim, bound) in
        [(Float::F32, 1, 64, 1e-5), (Float::F16, 2, 48, 2e-3), (Float::Bf16, 30, 24, 2e-2), (Float::F32, 40, 64, 1e-5)]
    {
        let rng = &mut rng(0);
        let mut random = |count: usize| float.encode((0..count).map(|_| rng.random_range(-2.0..2.0)));
        let stride = (HEADS + 2) * head_dim;
        let [packed, keys, values, angles] =
            [tokens * stride, LENGTH * head_dim, LENGTH * head_dim, LENGTH * 8].map(&mut random);
        let run = |variant: &Variant| {
            let (mut keys, mut values) = (keys.clone(), values.clone());
            let mut output = vec![0_u8; tokens * HEADS * head_dim * float.bytes()];
            let [keys, values, out] =
                [&mut keys, &mut values, &mut output].map(|array| Pointer::of(&raw mut array[..]));
            let (query, last_positions) = (Pointer::of(&packed[..]), [LENGTH as i32 - 1]);
            let attention = abi::Attention {
                query,
                key: query.at(HEADS * head_dim * float.bytes()),
                value: query.at((HEADS + 1) * head_dim * float.bytes()),
                past_key: keys,
                past_value: values,
                present_key: keys,
                present_value: values,
                last_positions: Pointer::of(&last_positions[..]),
                cosines: Pointer::of(&angles[..]),
                sines: Pointer::of(&angles[..]),
                output: out,
                query_stride: stride as i64,
                key_stride: stride as i64,
                type_: type_code(float),
                batch: 1,
                tokens: tokens as i32,
                heads: HEADS as i32,
                kv_heads: 1,
                head_dim: head_dim as i32,
                value_dim: head_dim as i32,
                past_capacity: LENGTH as i32,
                capacity: LENGTH as i32,
                window: 270,
                rotary_size: 16,
                scale: 0.1,
                ..abi::Attention::default()
            };
            // SAFETY: the arrays have the sizes that the launch states.
            unsafe { kernels::run(&attention, &Pool(2), variant) }.unwrap();
            let output = Floats { kind: float, bytes: &output };
            Vec::from_iter((0..tokens * HEADS * head_dim).map(|index| f64::from(output.get(index))))
        };
        let expected = run(choose(&["portable".into()]));
        variants().for_each(|variant| assert_close(&run(variant), &expected, head_dim, bound, variant.name));
    }
}

/// Otherwise the tests under an emulator could pass without running what they are for.
#[cfg(target_arch = "aarch64")]
#[test]
fn each_arm_feature_brings_its_variant() {
    use std::arch::is_aarch64_feature_detected;
    let has = |name: &str| variant_names().iter().any(|found| found == name);
    assert_eq!(has("neon"), is_aarch64_feature_detected!("dotprod"));
    assert_eq!(has("neon_i8mm"), is_aarch64_feature_detected!("i8mm"));
}
