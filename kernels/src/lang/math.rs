//! Elementary functions, built from operations that every target has.

use std::f32::consts::{FRAC_1_PI, LN_2};

use super::{Val, float};

/// Two to the power `x`, within two units in the last place. It is exactly 1 at zero, exactly zero
/// below -127, and stays finite above 127.
pub fn exp2(x: Val) -> Val {
    let x = x.max(-127.0).min(127.0);
    let whole = x.round();
    let series: [f32; 7] = std::array::from_fn(|n| LN_2.powi(n as i32) / factorial(n as u32));
    polynomial(x - whole.to_float(), &series) * ((whole + 127) << 23).bits_to_float()
}

/// The inverse hyperbolic tangent of a number of at most a third.
pub fn small_atanh(x: Val) -> Val {
    polynomial(x * x, &[1.0, 3.0, 5.0, 7.0, 9.0, 11.0, 13.0].map(f32::recip)) * x
}

/// The number whose sigmoid is the normal distribution's share below `x`. The fit keeps GELU within 4e-6.
pub fn normal_logit(x: Val) -> Val {
    polynomial(x * x, &[1.595_655_2, 0.072_939_86, -0.000_250_950_9, -6.093_472e-5, 2.225_283e-6]) * x
}

/// The cosine and sine of an angle of up to a few million radians.
pub fn cos_sin(angle: Val) -> (Val, Val) {
    // Pi in three parts. The first two are short, so that their multiples are exact even where a
    // multiply-add rounds twice.
    const PI: [f32; 3] = [3.140625, 0.000_967_502_6, 1.509_958e-7];
    let half_turns = (angle * FRAC_1_PI).round();
    let rest = PI.iter().fold(angle, |rest, &part| half_turns.to_float().mul_add(-part, rest));
    let series = |first: u32| -> [f32; 7] {
        std::array::from_fn(|n| if n % 2 == 0 { 1.0 } else { -1.0 } / factorial(first + 2 * n as u32))
    };
    let signed = |value: Val| (value.to_bits() ^ (half_turns << 31)).bits_to_float();
    (signed(polynomial(rest * rest, &series(0))), signed(polynomial(rest * rest, &series(1)) * rest))
}

/// The coefficients start with the constant.
fn polynomial(x: Val, coefficients: &[f32]) -> Val {
    let terms = coefficients.iter().rev().map(|&coefficient| float(coefficient));
    terms.reduce(|sum, coefficient| x.mul_add(sum, coefficient)).expect("a polynomial has a term")
}

fn factorial(n: u32) -> f32 {
    (1..=n).map(|factor| factor as f32).product()
}
