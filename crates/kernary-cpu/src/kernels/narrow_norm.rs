//! The norms of short rows, in [panels](crate::panels). Each lane works out one row, so nothing is reduced across
//! lanes but the gradients of the weight and bias.

use std::ops::Range;

use super::norm::{Norm, Statistics};
use crate::blocks::{Buffer, Reader, ZEROS};
use crate::operands::{Matrix, Tile};
use crate::panels::{Column, NARROW, Panels};
use crate::simd::{LANES, Vector, vectorized};

/// `x` holds just the rows of `y`.
pub(super) fn normalize_band(norm: &Norm<'_>, x: Matrix<'_>, bias: Option<Matrix<'_>>, mut y: Tile<'_>) {
    let (isa, width, first) = (norm.isa, x.width(), y.rows().start);
    let (mut weight, mut bias) = (norm.weights(), Reader::or(isa, bias, &ZEROS));
    let affine = [weight.get(0, 0..width), bias.get(0, 0..width)];
    let (mut panels, mut buffer) = (Panels::new(isa, width), Buffer::default());
    for rows in Panels::cut(y.rows(), width) {
        let Range { start, end } = rows;
        normalize(isa, norm, affine, panels.read(x, start - first..end - first, &mut buffer));
        panels.write(&mut y, rows, &mut buffer);
    }
}

#[inline(always)]
fn statistics<V: Vector>(norm: &Norm<'_>, group: &[Column]) -> Statistics<V> {
    let (share, mut mean) = (V::splat(1.0 / group.len() as f32), V::zero());
    if norm.centred {
        for x in group {
            mean = mean + V::from_array(*x);
        }
        mean = mean * share;
    }
    let (mut first, mut second) = (V::zero(), V::zero());
    for x in group {
        let distance = V::from_array(*x) - mean;
        (first, second) = (first + distance, distance.mul_add(distance, second));
    }
    let mean_residue = if norm.centred { first * share } else { V::zero() };
    let variance = V::zero().max(second * share - mean_residue * mean_residue);
    let inverse_deviation = V::splat(1.0) / (variance + V::splat(norm.eps as f32)).sqrt();
    Statistics { mean, mean_residue, inverse_deviation }
}

vectorized! {
    fn normalize(norm: &Norm<'_>, affine: [&[f32]; 2], panel: &mut [Column]) {
        let [weight, bias] = affine;
        for group in panel.chunks_exact_mut(weight.len()) {
            let statistics = statistics::<V>(norm, group);
            for ((x, &weight), &bias) in group.iter_mut().zip(weight).zip(bias) {
                let normalized = statistics.normalize(V::from_array(*x)).round_to(norm.rounding);
                *x = normalized.mul_add(V::splat(weight + norm.offset), V::splat(bias)).to_array();
            }
        }
    }

    /// Turns a panel of `dy` into `dx`, and gives the terms of `dweight` and `dbias` from its first `rows`.
    pub(super) fn differentiate(
        norm: &Norm<'_>,
        weight: &[f32],
        rows: usize,
        x: &[Column],
        gradient: &mut [Column],
    ) -> [[f32; NARROW]; 2] {
        let (width, zero) = (weight.len(), V::zero());
        let (share, mut sums) = (V::splat(1.0 / width as f32), [[zero; 2]; NARROW]);
        for (index, (x, gradient)) in x.chunks_exact(width).zip(gradient.chunks_exact_mut(width)).enumerate() {
            let (statistics, lanes) = (statistics::<V>(norm, x), rows - index * LANES);
            let (mut plain, mut along_x) = (zero, zero);
            for (((x, dy), &weight), [dweight, dbias]) in x.iter().zip(&*gradient).zip(weight).zip(&mut sums) {
                let (normalized, dy) = (statistics.normalize(V::from_array(*x)), V::from_array(*dy));
                let a = dy * V::splat(weight + norm.offset);
                (plain, along_x) = (plain + a, a.mul_add(normalized, along_x));
                *dweight = *dweight + (dy * normalized.round_to(norm.rounding)).first(lanes, zero);
                *dbias = *dbias + dy.first(lanes, zero);
            }
            let means = [if norm.centred { plain * share } else { zero }, along_x * share];
            for ((x, gradient), &weight) in x.iter().zip(gradient).zip(weight) {
                let a = V::from_array(*gradient) * V::splat(weight + norm.offset);
                *gradient = statistics.input_gradient(statistics.normalize(V::from_array(*x)), a, means).to_array();
            }
        }
        let mut totals = [[0.0; NARROW]; 2];
        for (col, [dweight, dbias]) in sums[..width].iter().enumerate() {
            (totals[0][col], totals[1][col]) = (dweight.reduce(|a, b| a + b), dbias.reduce(|a, b| a + b));
        }
        totals
    }
}
