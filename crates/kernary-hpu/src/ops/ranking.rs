//! Picking columns from rows, by maxima and bisection.

use kernary_core::backend::Problem;
use kernary_core::ops::{sample, top_k};
use kernary_core::{FaultKind, Refusal};

use super::{OpGraph, countable, noise};
use crate::graph::{Float, Int, Mask};
use crate::program::Step;

/// Each value that is taken has its own nodes.
const MOST_TAKEN: usize = 1024;
/// Below every key.
const TAKEN: i32 = -i32::MAX;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        OpGraph::new("top_k/elementary", &top_k::OP, top_k::OP.slots_through(top_k::VALUES), rank)
            .only_if(takes_few),
        OpGraph::new("sample/elementary", &sample::OP, sample::OP.slots_through(sample::SEED), draw)
            .only_if(|p| countable(sample::TOKENS, "elements", p.layout(sample::TOKENS).len())),
    ]
}

fn takes_few(p: &Problem) -> Result<(), Refusal> {
    countable(top_k::X, "elements", p.layout(top_k::X).len())?;
    match p.layout(top_k::INDICES).shape().last() {
        Some(&k) if k > MOST_TAKEN => {
            Err(Refusal::new(format!("takes up to {MOST_TAKEN} values of a row, got {k}")))
        }
        _ => Ok(()),
    }
}

/// Integers in the order of the values, with NaN last.
fn keys(x: Float<'_>) -> Int<'_> {
    let magnitude = (x.to_bits() & i32::MAX).at_most(f32::NAN.to_bits() as i32);
    let is_nan = magnitude.greater(f32::INFINITY.to_bits() as i32);
    is_nan.select(i32::MAX, x.to_bits().less(0).select(magnitude * -1, magnitude))
}

/// In each row, the last column that `holds`, or −1.
fn last<'g>(holds: Mask<'g>, columns: Int<'g>) -> Int<'g> {
    holds.select(columns, -1).max(&[1])
}

fn first_greatest<'g>(keys: Int<'g>, columns: Int<'g>) -> Int<'g> {
    keys.equals(keys.max(&[1])).select(columns * -1, TAKEN).max(&[1]) * -1
}

fn rank(s: &Step<'_>) {
    use top_k::*;
    let (shape @ [rows, width], [_, k]) = (s.matrix_shape(X), s.matrix_shape(INDICES));
    if rows * k == 0 {
        return;
    }
    let (x, columns) = (s.load(&s.region(X), &shape), s.range(width).reshape(&[1, width]));
    let mut left = keys(x.float());
    let taken = (0..k).map(|_| {
        let column = first_greatest(left, columns);
        left = columns.equals(column).select(TAKEN, left);
        column
    });
    let indices = Int::concat(1, &Vec::from_iter(taken));
    s.put(&s.region(INDICES), indices.raw());
    if s.p.has(VALUES) {
        s.put(&s.region(VALUES), x.flat().gather((s.range(rows).column() * width as i32 + indices).flat()));
    }
}

/// Which of `keys` are at least the greatest from which on `weights` add up to `amount`.
fn cut<'g>(keys: Int<'g>, weights: Float<'g>, amount: Float<'g>) -> Mask<'g> {
    let reaches =
        |floor: Int<'g>| amount.less_or_equal(floor.less_or_equal(keys).select(weights, 0.0).sum(&[1]));
    let sign = reaches(keys.zeros(&[1, 1])).select(keys.zeros(&[1, 1]), i32::MIN);
    let floor =
        (0..31).rev().fold(sign, |floor, bit| reaches(floor | (1 << bit)).select(floor | (1 << bit), floor));
    floor.less_or_equal(keys)
}

fn draw(s: &Step<'_>) {
    use sample::*;
    let ([rows, width], logits, top_k) = (s.matrix_shape(LOGITS), s.matrix(LOGITS), s.p.integer(TOP_K));
    let (keys, columns, counters) =
        (keys(logits), s.range(width).reshape(&[1, width]), s.integers(COUNTERS).low);
    let (top, greatest) = (logits.max(&[1]), keys.max(&[1]));
    let infinity = f32::INFINITY.to_bits() as i32;
    let is_good = greatest.less(infinity) & greatest.greater(-infinity);
    s.report_value(FaultKind::Logits, !is_good.flat(), counters.zeros(&[rows]).into(), 0);

    let temperature = s.epsilon(TEMPERATURE);
    let mut weights = keys.equals(greatest).select(1.0, (logits - top).over(temperature).exp());
    if top_k < width as i64 {
        weights = cut(keys, s.filled(1.0, &[1, 1]), s.constant(top_k as f32)).select(weights, 0.0);
    }
    if s.p.has(TOP_P) {
        weights =
            cut(keys, weights, (weights.sum(&[1]) * s.scalar(TOP_P)).at_least(1.0)).select(weights, 0.0);
    }
    let noise = noise::keys(s.p.integer(SEED), counters, s.range(rows)).field(8, 24).float().column();
    let share = noise * 2f32.powi(-24) * weights.sum(&[1]);
    // The last column before which no more than the share lies.
    let bound =
        (0..width.next_power_of_two().ilog2()).rev().fold(counters.zeros(&[rows, 1]), |bound, bit| {
            let further = bound | (1 << bit);
            columns.less(further).select(weights, 0.0).sum(&[1]).less_or_equal(share).select(further, bound)
        });
    let drawn = last(columns.less_or_equal(bound) & weights.greater(0.0), columns);
    let token = temperature.greater(0.0).select(drawn, first_greatest(keys, columns));
    s.put(&s.region(TOKENS), is_good.select(token, 0).raw());
    #[allow(clippy::erasing_op, reason = "an update in place must follow from every node that reads it")]
    let next =
        counters.equals(i32::MAX).select(i32::MIN, counters.at_most(i32::MAX - 1) + 1) + (token.flat() & 0);
    s.put(&s.region(COUNTERS), next.raw());
}
