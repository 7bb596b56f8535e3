//! Elementary functions of vectors, accurate to a few units in the last place. NaN goes through each.

use std::f32::consts::{LN_2, LOG2_E};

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

/// eˣ, as 2ⁿ·eʳ with |r| ≤ ½ ln 2. It is 0 below the least normal number, and infinite from 2^127.5 on.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // Adding this rounds to a whole number, and leaves the exponent field of 2ⁿ in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    // Few enough bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    // Of (eʳ − 1 − r) / r².
    const TAYLOR: [f32; 6] = [1. / 2., 1. / 6., 1. / 24., 1. / 120., 1. / 720., 1. / 5040.];

    let x = V::splat(89.0).min(x);
    let rounded = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER));
    let n = rounded - V::splat(ROUNDER);
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), x));
    let power = quintic(r, TAYLOR).mul_add(r * r, r + V::splat(1.0));
    x.if_below(V::splat(-126.0 * LN_2), V::zero(), power * rounded.shift_left(23))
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
        fn evaluate(x: &[f32], results: [&mut [f32]; 5]) {
            V::each([x], results, |[x], results| {
                *results = [exp(x), sigmoid(x).0, sigmoid(x).1, tanh(x).0, tanh(x).1];
            });
        }
    }

    #[test]
    fn errors_are_a_few_units_in_the_last_place() {
        let exact: [fn(f64) -> f64; 5] = [
            |x| if x.exp() < 127.5f64.exp2() { x.exp() } else { x * f64::INFINITY },
            |x| 1.0 / (1.0 + (-x).exp()),
            |x| 1.0 / (1.0 + x.exp()),
            f64::tanh,
            |x| x.cosh().powi(-2),
        ];
        let ends = [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.3, 88.8, -87.3, -103.0];
        let x: Vec<_> = (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(ends).collect();
        for isa in [Isa::best(), Isa::PORTABLE] {
            let mut results = [(); 5].map(|()| vec![0.0; x.len()]);
            evaluate(isa, &x, results.each_mut().map(|result| &mut result[..]));
            for (function, (exact, results)) in exact.iter().zip(&results).enumerate() {
                for (&x, &found) in x.iter().zip(results) {
                    let needed = exact(x.into());
                    let flushed = if needed.abs() < 5e-38 { needed.abs() } else { 0.0 };
                    let bound = 3.0 * f64::from(f32::EPSILON) * needed.abs() + flushed;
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
