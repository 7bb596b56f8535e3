//! Elementary functions of vectors, accurate to a few units in the last place. NaN goes through each.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use super::Vector;

/// A polynomial's value, from its coefficients in rising order of power. Taking them in pairs shortens the
/// chain of dependent instructions, which is what limits the speed of these functions.
#[inline(always)]
fn quintic<V: Vector>(x: V, [a, b, c, d, e, f]: [f32; 6]) -> V {
    let low = x.mul_add(V::splat(b), V::splat(a));
    let middle = x.mul_add(V::splat(d), V::splat(c));
    let high = x.mul_add(V::splat(f), V::splat(e));
    high.mul_add(x * x, middle).mul_add(x * x, low)
}

#[inline(always)]
pub(crate) fn abs<V: Vector>(x: V) -> V {
    x & V::splat(f32::from_bits(!0 >> 1))
}

/// Of (eʳ − 1 − r) / r², for |r| ≤ ½ ln 2.
const EXP_TAYLOR: [f32; 6] = [1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.];

/// eˣ, as 2ⁿ·eʳ with |r| ≤ ½ ln 2. It is 0 below the least normal number. From 2^127.5 on, n stays 127 and r
/// grows, which costs a few more units before the product overflows.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // Adding this rounds to a whole number, and leaves the exponent field of 2ⁿ in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    // Few enough bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let rounded = V::splat(ROUNDER + 127.0).min(x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)));
    let n = rounded - V::splat(ROUNDER);
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    let power = quintic(r, EXP_TAYLOR).mul_add(r * r, r + V::splat(1.0));
    x.if_below(V::splat(-126.0 * LN_2), V::zero(), power * V::from_bits(rounded.to_bits() << 23))
}

/// eˣ − 1.
#[inline(always)]
pub(crate) fn exp_m1<V: Vector>(x: V) -> V {
    abs(x).if_below(V::splat(0.5 * LN_2), quintic(x, EXP_TAYLOR).mul_add(x * x, x), exp(x) - V::splat(1.0))
}

/// n and m − 1, where a positive normal x is 2ⁿ·m with m within a factor of √2 of 1.
#[inline(always)]
fn binade<V: Vector>(x: V) -> (V, V) {
    // Its low bits count in units, so a whole number put there is added to it.
    const UNITS: f32 = (1 << 23) as f32;
    const LEAST: u32 = FRAC_1_SQRT_2.to_bits();

    let bits = x.to_bits() + (1f32.to_bits() - LEAST);
    let n = (V::from_bits(bits >> 23) | V::splat(UNITS)) - V::splat(UNITS + 127.0);
    (n, V::from_bits((bits & (!0 >> 9)) + LEAST) - V::splat(1.0))
}

/// n·ln 2 + ln(1 + excess), for what [`binade`] gives of `x`, or ln(x) where `x` is not positive and finite.
#[inline(always)]
fn logarithm<V: Vector>(x: V, n: V, excess: V) -> V {
    // Of (2·artanh(s) − 2s) / s³, in s².
    const TAYLOR: [f32; 6] = [2. / 3., 2. / 5., 2. / 7., 2. / 9., 2. / 11., 2. / 13.];

    // Twice s, which for the least excess would underflow.
    let double = excess / excess.mul_add(V::splat(0.5), V::splat(1.0));
    let s = double * V::splat(0.5);
    let finite = n.mul_add(V::splat(LN_2), (quintic(s * s, TAYLOR) * (s * s)).mul_add(s, double));
    let not_positive = x.if_below(V::zero(), V::splat(f32::NAN), V::splat(f32::NEG_INFINITY));
    x.if_below(V::splat(f32::INFINITY), V::zero().if_below(x, finite, not_positive), x)
}

/// ln(x).
#[inline(always)]
pub(crate) fn ln<V: Vector>(x: V) -> V {
    let least_normal = V::splat(f32::MIN_POSITIVE);
    let (n, excess) = binade(x.if_below(least_normal, x * V::splat((1 << 24) as f32), x));
    logarithm(x, n - x.if_below(least_normal, V::splat(24.0), V::zero()), excess)
}

/// ln(1 + x). `sum` is 1 + x, which near 0 the caller may know better than x tells. It must not be subnormal.
#[inline(always)]
pub(crate) fn ln_1p<V: Vector>(x: V, sum: V) -> V {
    let (n, excess) = binade(sum);
    logarithm(sum, n, n.if_equal(V::zero(), x, excess))
}

/// The standard normal distribution function and its density, each accurate when it is tiny.
#[inline(always)]
pub(crate) fn normal<V: Vector>(x: V) -> (V, V) {
    // Of ½·erfc(a / √2)·exp(a² / 2)·(a + 4), in (a − 4) / (a + 4): interpolated at Chebyshev nodes up to a = 14.5.
    const LOW: [f32; 6] =
        [7.5528514e-1, -6.078966e-1, 3.8713738e-1, -1.8652183e-1, 6.0397122e-2, -7.54026e-3];
    const HIGH: [f32; 6] =
        [-3.4838885e-3, 1.6290199e-3, 1.4690949e-4, -2.1938037e-4, -1.748631e-5, 1.4258604e-5];
    const PEAK: f32 = 0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

    let size = V::splat(14.5).min(abs(x));
    // The exponential magnifies the rounding of the square, so that is found from exact products and undone.
    let (square, head) = (size * size, size & V::splat(f32::from_bits(!0 << 12)));
    let lost = (size - head).mul_add(size + head, head * head - square);
    let bell = exp(square * V::splat(-0.5));
    let bell = (bell * lost).mul_add(V::splat(-0.5), bell);

    let inverse = V::splat(1.0) / (size + V::splat(4.0));
    let s = (size - V::splat(4.0)) * inverse;
    let cube = s * s * s;
    let tail = quintic(s, HIGH).mul_add(cube * cube, quintic(s, LOW)) * inverse * bell;
    (x.if_below(V::zero(), tail, V::splat(1.0) - tail), bell * V::splat(PEAK))
}

/// σ(x) and 1 − σ(x), each accurate when it is tiny.
#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> (V, V) {
    let decay = exp(x | V::splat(-0.0));
    let greater = V::splat(1.0) / (V::splat(1.0) + decay);
    let lesser = decay * greater;
    (x.if_below(V::zero(), lesser, greater), x.if_below(V::zero(), greater, lesser))
}

/// tanh(x) and its slope 1 − tanh²(x), each accurate when it is tiny.
#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> (V, V) {
    // Of (tanh(x) − x) / x³, in x².
    const TAYLOR: [f32; 6] =
        [-1. / 3., 2. / 15., -17. / 315., 62. / 2835., -1382. / 155925., 21844. / 6081075.];

    let size = abs(x);
    let (greater, lesser) = sigmoid(size + size);
    // Near 0 the difference of the two cancels, and the series takes over.
    let series = (quintic(size * size, TAYLOR) * size * size).mul_add(size, size);
    let magnitude = size.if_below(V::splat(0.45), series, V::splat(1.0) - (lesser + lesser));
    (magnitude | (x & V::splat(-0.0)), V::splat(4.0) * greater * lesser)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Isa, vectorized};

    vectorized! {
        fn evaluate(x: &[f32], results: [&mut [f32]; 10]) {
            V::each([x], results, |[x], results| {
                *results = [exp(x), sigmoid(x).0, sigmoid(x).1, tanh(x).0, tanh(x).1,
                    exp_m1(x), ln(x), ln_1p(x, x + V::splat(1.0)), normal(x).0, normal(x).1];
            });
        }
    }

    fn density(x: f64) -> f64 {
        (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt()
    }

    /// By the series about 0, and by Laplace's continued fraction in the tails.
    fn normal_below(x: f64) -> f64 {
        if x.abs() < 3.0 {
            return 0.5 + density(x) * (1..60).rev().fold(x, |sum, n| x + sum * x * x / f64::from(2 * n + 1));
        }
        let tail = density(x) / (1..60).rev().fold(x.abs(), |rest, n| x.abs() + f64::from(n) / rest);
        if x < 0.0 { tail } else { 1.0 - tail }
    }

    #[test]
    fn errors_are_a_few_units_in_the_last_place() {
        let exact: [fn(f64) -> f64; 10] = [
            f64::exp,
            |x| 1.0 / (1.0 + (-x).exp()),
            |x| 1.0 / (1.0 + x.exp()),
            f64::tanh,
            |x| x.cosh().powi(-2),
            f64::exp_m1,
            f64::ln,
            f64::ln_1p,
            normal_below,
            density,
        ];
        let ends = [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.3, 88.7, 88.8, -87.3, -103.0];
        let x: Vec<_> = (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(ends).collect();
        for isa in Isa::all() {
            let mut results = [(); 10].map(|()| vec![0.0; x.len()]);
            evaluate(isa, &x, results.each_mut().map(|result| &mut result[..]));
            for (function, (exact, results)) in exact.iter().zip(&results).enumerate() {
                for (&x, &found) in x.iter().zip(results) {
                    let needed = exact(x.into());
                    let flushed = if needed.abs() < 5e-38 { needed.abs() } else { 0.0 };
                    // The normal distribution is a product of an exponential, a quotient and a polynomial.
                    let units = if function == 8 || needed > 127.5f64.exp2() { 6.0 } else { 3.0 };
                    let bound = units * f64::from(f32::EPSILON) * needed.abs() + flushed;
                    let close = found == needed as f32 || (f64::from(found) - needed).abs() < bound;
                    assert!(
                        close || (found.is_nan() && needed.is_nan()),
                        "{isa:?}: function {function} of {x:e} is {found:e}, not {needed:e}"
                    );
                }
            }
        }
    }
}
