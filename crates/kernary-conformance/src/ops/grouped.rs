//! The ops that gather rows: the grouped products, and the weighted sums.

use std::ops::Range;

use kernary_core::DType::{self, Bf16, F16, F32, I32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::Grouped;
use kernary_core::ops::{gather_sum, grouped_gemm, grouped_outer};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, pick, sweep};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{dot, exact, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};
use crate::spec::Place::{Dense, Padded, Ragged};
use crate::spec::{Spec, tensor};

pub(super) static GEMM: OpSuite =
    OpSuite { op: &grouped_gemm::OP, cases: || product_cases(&grouped_gemm::OP), oracle: gemm_oracle };
pub(super) static OUTER: OpSuite =
    OpSuite { op: &grouped_outer::OP, cases: || product_cases(&grouped_outer::OP), oracle: outer_oracle };
pub(super) static SUM: OpSuite = OpSuite { op: &gather_sum::OP, cases: sum_cases, oracle: sum_oracle };

/// The rows that are taken from `matrix`, one after another, and how many they are.
pub(super) fn taken(args: &Args<'_>, matrix: Slot, listed: Slot) -> (Vec<f64>, usize) {
    let ((height, width), values) = (args.rows(matrix), args.values(matrix));
    if !args.has(listed) {
        return (values, height);
    }
    let (rows, whole) = (args.integers(listed), 0..(height * args.repeats(matrix, 0)) as i64);
    let element = |row: i64, column| {
        if whole.contains(&row) { values[row as usize % height * width + column] } else { 0.0 }
    };
    (
        rows.iter()
            .flat_map(|&row| (0..width).map(move |column| (row, column)))
            .map(|(row, column)| element(row, column))
            .collect(),
        rows.len(),
    )
}

pub(super) fn groups(args: &Args<'_>, rows: usize) -> Vec<Range<usize>> {
    let ends = args.integers(Grouped::of(args.case.op).ends);
    let reached =
        |count: usize| ends[..count].iter().fold(0, |top, &end| end.max(top)).min(rows as i64) as usize;
    (0..ends.len()).map(|group| reached(group)..reached(group + 1)).collect()
}

pub(super) fn bad_ends(args: &Args<'_>, rows: usize) -> Vec<Fault> {
    let slots = Grouped::of(args.case.op);
    let (ends, limit) = (args.integers(slots.ends), (rows * args.repeats(slots.c, 0)) as i64 + 1);
    let has_results = args.rows(slots.c).0 * args.rows(slots.c).1 > 0;
    let is_bad = |&at: &usize| !(0..limit).contains(&ends[at]) || ends[at] < ends[at.saturating_sub(1)];
    let bad = (0..ends.len()).filter(is_bad).filter(|_| has_results);
    bad.map(|at| Fault::new(FaultKind::GroupEnd, at as u64, ends[at], limit)).collect()
}

fn gemm_oracle(args: &Args<'_>) -> Expected {
    use grouped_gemm::*;
    let ((a, rows), k, n, b) = (taken(args, A, A_ROWS), args.rows(A).1, args.rows(B).1, args.values(B));
    let groups = groups(args, rows);
    let columns = Vec::from_iter((0..groups.len()).map(|group| transposed(&b[group * k * n..], k, n)));
    let bias = args.values_or(BIAS, 0.0, groups.len() * n);
    let [c] = by_row(rows, |row| match groups.iter().position(|rows| rows.contains(&row)) {
        Some(group) => [(0..n)
            .map(|j| dot(&a[row * k..][..k], &columns[group][j * k..][..k]) + bias[group * n + j])
            .collect()],
        None => [vec![exact(0.0); n]],
    });
    Expected::default().near(C, c).faults(bad_ends(args, rows))
}

fn outer_oracle(args: &Args<'_>) -> Expected {
    use grouped_outer::*;
    let ((a, rows), (b, _), m, n) =
        (taken(args, A, A_ROWS), taken(args, B, B_ROWS), args.rows(A).1, args.rows(B).1);
    let (a, b, groups) = (transposed(&a, rows, m), transposed(&b, rows, n), groups(args, rows));
    let [c] = by_row(groups.len() * m, |line| {
        let (terms, i) = (&groups[line / m], line % m);
        [(0..n).map(|j| dot(&a[i * rows..][terms.clone()], &b[j * rows..][terms.clone()])).collect()]
    });
    Expected::default().near(C, c).faults(bad_ends(args, rows))
}

fn sum_oracle(args: &Args<'_>) -> Expected {
    use gather_sum::*;
    let ((values, len), (sums, terms), n) = (taken(args, TABLE, ROWS), args.rows(ROWS), args.rows(TABLE).1);
    let weights = args.values_or(WEIGHTS, 1.0, len);
    let [y] = by_row(sums, |row| {
        [(0..n)
            .map(|j| sum((row * terms..(row + 1) * terms).map(|at| exact(values[at * n + j]) * weights[at])))
            .collect()]
    });
    Expected::default().near(Y, y)
}

/// Rows of a matrix of this height, and some that it lacks.
pub(crate) fn listed(shape: &[usize], height: usize) -> Spec {
    let len = shape.iter().product();
    tensor(I32, shape)
        .uniform(0.0, height as f64)
        .with((5..len).step_by(61), height as f64)
        .with((9..len).step_by(83), -1.0)
}

/// The last rows of a huge matrix.
pub(super) fn last_rows(rows: Spec) -> Spec {
    rows.uniform(3.0 * PAST_2_POW_31 as f64 - 3.0, 3.0 * PAST_2_POW_31 as f64)
}

/// A stack of matrices that lie as their transposes.
pub(crate) fn by_columns(spec: Spec) -> Spec {
    let &[_, k, n] = spec.layout.shape() else { unreachable!("a stack of matrices") };
    spec.strides(&[k * n, 1, k])
}

/// `inner` is K of a product, or M of a sum of outer products. The bits of `form` choose: to gather `a`; to gather `b`, or
/// for it to lie transposed; a result in f32; a bias.
fn product(
    op: &'static OpDef,
    form: usize,
    dtype: DType,
    ends: &[f64],
    [rows, inner, n]: [usize; 3],
) -> Case {
    const HEIGHT: usize = 37;
    let (slots, has) = (Grouped::of(op), |bit: usize| form >> bit & 1 == 1);
    let factor = |case: Case, gathers, [matrix, list]: [Slot; 2], width| {
        case.tensor(matrix, tensor(dtype, &[if gathers { HEIGHT } else { rows }, width]))
            .when(gathers, |case| case.tensor(list, listed(&[rows], HEIGHT)))
    };
    let case = factor(Case::new(op), has(0), [slots.a, slots.a_rows], inner)
        .tensor(slots.ends, tensor(I32, &[ends.len()]).values(ends));
    let (result, stacked) = (if has(2) { F32 } else { dtype }, [ends.len(), inner, n]);
    if *op == grouped_outer::OP {
        return factor(case, has(1), [slots.b, slots.b_rows], n).tensor(slots.c, tensor(result, &stacked));
    }
    (case.tensor(slots.b, tensor(dtype, &stacked)).tensor(slots.c, tensor(result, &[rows, n])))
        .when(has(1), |case| case.map(slots.b, by_columns))
        .when(has(3), |case| case.tensor(slots.bias, tensor(dtype, &[ends.len(), n])))
}

fn product_cases(op: &'static OpDef) -> Vec<Case> {
    let slots = Grouped::of(op);
    // Some groups are empty, one has one row, one crosses a tile, and the last rows are in none.
    const ENDS: &[f64] = &[0.0, 150.0, 150.0, 151.0, 215.0];
    let small = |form, dtype| product(op, form, dtype, ENDS, [230, 72, 40]);
    let forms = (0..16).filter(|&form| form < 8 || slots.bias.exists()).map(|form| {
        small(form, pick(form / 2 + form, &[Bf16, F16])).tier(if [1, 2, 4, 11].contains(&form) {
            Quick
        } else {
            Full
        })
    });
    let many = Vec::from_iter((1..=150).map(|group| f64::from(group * group / 16)));
    let sizes: &[(_, (&[f64], _))] = &[
        (Quick, (&[3.0, 4.0, 70.0], [70, 7, 67])),
        (Full, (&[1.0], [1, 1, 1])),
        (Full, (&[130.0, 131.0, 1300.0, 1364.0], [1400, 456, 520])),
        (Full, (&many, [1410, 136, 264])),
    ];
    let sized = sweep(sizes)
        .map(|(turn, dtype, tier, &(ends, size))| product(op, turn * 5 % 16, dtype, ends, size).tier(tier));
    let placed = |case: Case, place| {
        [slots.a, slots.b, slots.c]
            .into_iter()
            .fold(case, |case, slot| case.map(slot, |spec| spec.placed(place)))
    };
    let special = [
        small(0, Bf16)
            .map(slots.ends, |ends| ends.values(&[-5.0, 100.0, 40.0, 2e9, 7.0]))
            .named("ends-out-of-order"),
        small(0, F16)
            .map(slots.a, |a| a.with([150 * 72, 216 * 72], f64::NAN))
            .named("nan-stays-in-its-group"),
        small(1, Bf16).map(slots.c, |c| c.placed(Ragged)),
        placed(small(9, F16), Padded).tier(Full),
        placed(small(1, Bf16), Ragged).tier(Full),
        product(op, 8, F16, &[0.0, 0.0], [0, 8, 8]).named("pitfall-empty"),
        product(op, 9, Bf16, &[], [5, 8, 8]).named("pitfall-empty").tier(Full),
        product(op, 8, F32, &[2.0, 4.0], [5, 0, 8]).named("pitfall-empty").tier(Full),
        (product(op, 1, Bf16, &[3.0, 8.0], [8, 4096, 8])
            .tensor(slots.a, tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)))
        .map(slots.a_rows, last_rows)
        .named("pitfall-32-bit-offset")
        .tier(Huge),
    ];
    forms.chain(sized).chain(special).collect()
}

fn sum_cases() -> Vec<Case> {
    use gather_sum::*;
    let case = |dtype, [height, n, sums, terms]: [usize; 4], place| {
        (Case::new(&OP)
            .tensor(TABLE, tensor(dtype, &[height, n]).placed(place))
            .tensor(ROWS, listed(&[sums, terms], height)))
        .tensor(Y, tensor(dtype, &[sums, n]).placed(place))
    };
    let sizes = [
        (Quick, ([11, 7, 40, 1], Ragged)),
        (Quick, ([50, 136, 9, 6], Padded)),
        (Quick, ([20, 8, 300, 8], Dense)),
        (Full, ([9, 4100, 3, 33], Dense)),
        (Full, ([70000, 1, 70000, 1], Dense)),
    ];
    let sized = sweep(&sizes).map(|(turn, dtype, tier, &(size, place))| {
        case(dtype, size, place)
            .when(turn % 3 > 0, |case| case.tensor(WEIGHTS, tensor(F32, &size[2..])))
            .tier(tier)
    });
    let special = [
        case(F32, [4, 8, 3, 0], Dense).named("pitfall-empty"),
        case(F16, [0, 8, 3, 2], Dense).named("pitfall-empty"),
        (case(Bf16, [3, 4096, 4, 2], Dense).map(TABLE, |table| table.tiled(PAST_2_POW_31)))
            .map(ROWS, last_rows)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    sized.chain(special).collect()
}
