//! Elementary functions of vectors, accurate to a few units in the last place. NaN goes through each.

use std::f32::consts::{LN_2, LOG2_E};

use super::Vector;

/// Adding this rounds a small number to an integer, which is left in the low bits of the sum.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

/// A polynomial's value, from its coefficients in falling order of power.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut value = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, V::splat(coefficient));
    }
    value
}

/// 2ⁿ for a whole `n` from −126 to 127.
#[inline(always)]
fn power_of_two<V: Vector>(n: V) -> V {
    (n + V::splat(ROUNDER + 127.0)).shift_left(23)
}

#[inline(always)]
pub(crate) fn abs<V: Vector>(x: V) -> V {
    x & V::splat(f32::from_bits(!0 >> 1))
}

/// eˣ, as 2ⁿ·eʳ with |r| ≤ ½ ln 2.
#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    // Few enough bits that its product with n is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 8] = [1. / 5040., 1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1., 1.];

    let vanishes_below = V::splat(-150.0 * LN_2);
    // Lanes that vanish skip the arithmetic, since underflow is very slow on some processors.
    let bounded = x.if_below(vanishes_below, V::zero(), V::splat(89.0).min(x));
    let n = bounded.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)) - V::splat(ROUNDER);
    let r = n.mul_add(V::splat(-LN_2_LOW), n.mul_add(V::splat(-LN_2_HIGH), bounded));
    // Two factors, because 2ⁿ itself may lie outside the normal range.
    let half = n.mul_add(V::splat(0.5), V::splat(ROUNDER)) - V::splat(ROUNDER);
    x.if_below(vanishes_below, V::zero(), polynomial(r, TAYLOR) * power_of_two(half) * power_of_two(n - half))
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
    const TAYLOR: [f32; 6] =
        [21844. / 6081075., -1382. / 155925., 62. / 2835., -17. / 315., 2. / 15., -1. / 3.];

    let size = abs(x);
    let (greater, lesser) = sigmoid(size + size);
    // Near 0 the difference of the two cancels, and the series takes over.
    let series = (polynomial(size * size, TAYLOR) * size * size).mul_add(size, size);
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
            f64::exp,
            |x| 1.0 / (1.0 + (-x).exp()),
            |x| 1.0 / (1.0 + x.exp()),
            f64::tanh,
            |x| x.cosh().powi(-2),
        ];
        let ends = [0.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.7, 88.8, -87.5, -103.0];
        let x: Vec<_> = (0..=u32::MAX).step_by(9973).map(f32::from_bits).chain(ends).collect();
        for isa in [Isa::best(), Isa::PORTABLE] {
            let mut results = [(); 5].map(|()| vec![0.0; x.len()]);
            evaluate(isa, &x, results.each_mut().map(|result| &mut result[..]));
            for (function, (exact, results)) in exact.iter().zip(&results).enumerate() {
                for (&x, &found) in x.iter().zip(results) {
                    let needed = exact(x.into());
                    let bound = 3.0 * f64::from(f32::EPSILON) * needed.abs().max(f32::MIN_POSITIVE.into());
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
