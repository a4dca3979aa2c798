//! Arithmetic on words of two half floats, with a single rounding.
//!
//! A difference may round to a float first, which has over twice the precision. A multiply-add is
//! done in a double, and then cut to a float with the lost bits gathered in its last one.

use half::f16;

type Functions = (
    unsafe extern "C" fn(f32, f32) -> u32,
    unsafe extern "C" fn(u32, u32) -> u32,
    unsafe extern "C" fn(u32, u32, u32) -> u32,
);

const LARGEST: f32 = f16::MAX.to_f32_const();

/// The bits that a double has and a float lacks.
const EXCESS: u64 = (1 << 29) - 1;

/// The fastest packing, subtraction and multiply-add that this processor can run.
pub(crate) fn functions() -> Functions {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        return (f16c::pack, f16c::sub, f16c::mul_add);
    }
    (pack, sub, mul_add)
}

extern "C" fn pack(low: f32, high: f32) -> u32 {
    narrow([low, high].map(|value| value.clamp(-LARGEST, LARGEST)))
}

extern "C" fn sub(a: u32, b: u32) -> u32 {
    narrow([0, 1].map(|half| widen(a)[half] - widen(b)[half]))
}

extern "C" fn mul_add(a: u32, b: u32, c: u32) -> u32 {
    narrow([0, 1].map(|half| {
        let sum = (f64::from(widen(a)[half] * widen(b)[half]) + f64::from(widen(c)[half])).to_bits();
        f64::from_bits((sum | ((sum & EXCESS) + EXCESS)) & !EXCESS) as f32
    }))
}

fn widen(word: u32) -> [f32; 2] {
    [word as u16, (word >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32())
}

fn narrow(values: [f32; 2]) -> u32 {
    let [low, high] = values.map(|value| u32::from(f16::from_f32(value).to_bits()));
    low | high << 16
}

/// Kernels call these once for every two weights, which makes them worth a second version.
#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use super::{EXCESS, LARGEST};

    #[target_feature(enable = "f16c")]
    pub extern "C" fn pack(low: f32, high: f32) -> u32 {
        // Both pass on their second operand if it is a NaN.
        let values = _mm_min_ps(_mm_set1_ps(LARGEST), _mm_setr_ps(low, high, 0.0, 0.0));
        narrow(_mm_max_ps(_mm_set1_ps(-LARGEST), values))
    }

    #[target_feature(enable = "f16c")]
    pub extern "C" fn sub(a: u32, b: u32) -> u32 {
        narrow(_mm_sub_ps(widen(a), widen(b)))
    }

    #[target_feature(enable = "f16c")]
    pub extern "C" fn mul_add(a: u32, b: u32, c: u32) -> u32 {
        let product = _mm_cvtps_pd(_mm_mul_ps(widen(a), widen(b)));
        let sum = _mm_castpd_si128(_mm_add_pd(product, _mm_cvtps_pd(widen(c))));
        let excess = _mm_set1_epi64x(EXCESS as i64);
        let gathered = _mm_or_si128(sum, _mm_add_epi64(_mm_and_si128(sum, excess), excess));
        narrow(_mm_cvtpd_ps(_mm_castsi128_pd(_mm_andnot_si128(excess, gathered))))
    }

    #[target_feature(enable = "f16c")]
    fn widen(word: u32) -> __m128 {
        _mm_cvtph_ps(_mm_cvtsi32_si128(word as i32))
    }

    #[target_feature(enable = "f16c")]
    fn narrow(values: __m128) -> u32 {
        _mm_cvtsi128_si32(_mm_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values)) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_multiply_add_rounds_once() {
        // 3 * 683 = 2049 is a tie between 2048 and 2050, which an addend too small for a float breaks.
        let tiny = f16::from_bits(1).to_f32();
        let (a, b, c) = (narrow([3.0; 2]), narrow([683.0; 2]), narrow([tiny, -tiny]));
        assert_eq!(widen(mul_add(a, b, c)), [2050.0, 2048.0]);
        // SAFETY: `functions` gives only what the processor can run.
        assert_eq!(widen(unsafe { functions().2(a, b, c) }), [2050.0, 2048.0]);
    }

    #[test]
    fn the_fast_versions_agree_with_the_portable_ones() {
        let (fast_pack, fast_sub, fast_mul_add) = functions();
        let canonical = |word| widen(word).map(|value| if value.is_nan() { 1 } else { value.to_bits() });
        let mut state = 1u64;
        for _ in 0..200_000 {
            let [a, b, c] = [(); 3].map(|()| {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                (state >> 32) as u32
            });
            let (x, y) = (f32::from_bits(a), widen(b)[0] * widen(c)[0]);
            // SAFETY: `functions` gives only what the processor can run.
            let fast = unsafe { [fast_pack(x, y), fast_sub(a, b), fast_mul_add(a, b, c)] };
            assert_eq!(fast.map(canonical), [pack(x, y), sub(a, b), mul_add(a, b, c)].map(canonical));
        }
    }
}
