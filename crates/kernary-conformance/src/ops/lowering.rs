//! An op that is declared outside core, as a user's is, with what no built-in formula has: each kind of reduction, and
//! passes over a matrix, its rows, its columns and one element.

use kernary_core as kernary;

use super::{OpSuite, by_rule};
use crate::approx::{Approx, exact, sum};
use crate::oracle::{Args, Expected, transposed};

pub(crate) static SUITE: OpSuite = OpSuite { op: &OP, cases: || by_rule::cases(&OP), oracle };

#[kernary::op("lowering", formula)]
#[allow(dead_code, reason = "cases set its slots by their constants")]
struct Lowering {
    #[slot(rows)]
    x: Input,
    #[slot(labels(x))]
    labels: Input,
    #[slot(per_row(x))]
    row_weight: Input,
    #[slot(per_column(x))]
    column_weight: Input,
    #[slot(like(x))]
    y: Output,
    #[slot(per_row(x))]
    picks: Option<Output>,
    #[slot(per_column(x))]
    peaks: Option<Output>,
    #[slot(vector(2), dtype_of(x))]
    summary: Option<Output>,
    #[slot(default(1.0, Positive))]
    gain: f64,
}

fn formula(op: Terms<'_>) {
    let is_picked = op.labels.one_hot() & !op.labels.equals(0);
    let picks = is_picked.select(op.x, 0.0).row_sum() * op.row_weight;
    let peaks = op.x.abs().column_max().at_least(0.0);
    let is_extreme = op.x.greater(op.gain) | op.x.less(-1.0);
    op.y.set(is_extreme.select(op.x / (peaks + 1.0), peaks.greatest().sqrt() * op.row_weight));
    op.picks.set(picks);
    op.peaks.set(peaks * op.column_weight);
    op.summary[0].set(picks.total() * op.gain.sqrt() + op.row_weight.total());
    op.summary[1].set(op.x.greatest().at_least(-1.0));
}

fn oracle(args: &Args<'_>) -> Expected {
    let ((rows, n), x, labels) = (args.rows(X), args.values(X), args.integers(LABELS));
    let (row_weight, gain) = (args.exact_values(ROW_WEIGHT), args.scalar(GAIN));
    let pick = |row: usize| match usize::try_from(labels[row]) {
        Ok(label) if (1..n).contains(&label) => row_weight[row] * x[row * n + label],
        _ => exact(0.0),
    };
    let (picks, columns) = (Vec::from_iter((0..rows).map(pick)), transposed(&x, rows, n));
    let largest = |values: &[f64]| values.iter().fold(0.0, |top: f64, value| top.max(value.abs()));
    let peaks = Vec::from_iter((0..n).map(|j| largest(&columns[j * rows..][..rows])));
    let root = exact(largest(&peaks)).sqrt();
    let y = |at: usize| match x[at] > f64::from(gain.value as f32) || x[at] < -1.0 {
        true => exact(x[at]) / (exact(peaks[at % n]) + 1.0),
        false => root * row_weight[at / n],
    };
    let summary: [Approx; 2] = [
        sum(picks.iter().copied()) * gain.sqrt() + sum(row_weight.iter().copied()),
        exact(x.iter().copied().fold(-1.0, f64::max)),
    ];
    (Expected::default().near(Y, (0..rows * n).map(y).collect()).near(PICKS, picks))
        .near(
            PEAKS,
            args.exact_values(COLUMN_WEIGHT).into_iter().zip(&peaks).map(|(w, &peak)| w * peak).collect(),
        )
        .near(SUMMARY, summary.into())
}
