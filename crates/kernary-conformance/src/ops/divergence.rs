//! The Kullback-Leibler and Jensen-Shannon divergences, and the total variation distance.

use kernary_core::DType::{Bf16, F16, F32, I32, I64};
use kernary_core::backend::Slot;
use kernary_core::ops::{jsd, kl_div, tvd};

use super::shapes::{PAST_2_POW_31, Rows, distribution_rows, pick, with_dloss};
use super::{OpSuite, by_rule};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, FLUSH, exact, repeated_sum, round};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::{Place, Spec, tensor};

pub(super) static KL: OpSuite = OpSuite { op: &kl_div::OP, cases: kl_cases, oracle: kl_oracle };
pub(super) static JENSEN_SHANNON: OpSuite = OpSuite { op: &jsd::OP, cases: jsd_cases, oracle: jsd_oracle };
pub(super) static TOTAL_VARIATION: OpSuite = OpSuite { op: &tvd::OP, cases: tvd_cases, oracle: tvd_oracle };

const MASK: f64 = f64::NEG_INFINITY;

/// `probability · value`, which is 0 where the probability is, whatever the value.
pub(super) fn weighted(probability: Approx, value: Approx) -> Approx {
    if round(probability.value, F32) == 0.0 { exact(0.0).widened(FLUSH) } else { probability * value }
}

/// What a mean over `count` multiplies by.
fn share(count: usize) -> Approx {
    if count == 0 { exact(0.0) } else { exact(1.0) / count as f64 }
}

fn kl_oracle(args: &Args<'_>) -> Expected {
    use kl_div::*;
    let ((rows, n), repeats) = (args.rows(X), args.repeats(X, 0));
    let (x, target, dloss) = (args.values(X), args.exact_values(TARGET), args.values_or(DLOSS, 1.0, 1));
    let factor = match args.choice(REDUCTION) {
        "batchmean" => share(rows * repeats),
        "mean" => share(rows * n * repeats),
        _ => exact(1.0),
    };
    let (is_log, upstream) = (args.flag(LOG_TARGET), factor * args.scalar(GRAD_SCALE));
    let [losses, dx] = by_row(rows, |row| {
        let element = |at: usize| {
            let (t, ln_t) = if is_log {
                (target[at].exp(), target[at])
            } else {
                (target[at].widened(FLUSH), target[at].ln())
            };
            (weighted(t, ln_t - x[at]), -t * upstream * dloss[at % dloss.len()])
        };
        <(Vec<_>, Vec<_>)>::into((row * n..(row + 1) * n).map(element).unzip())
    });
    let loss =
        if args.choice(REDUCTION) == "none" { losses } else { vec![repeated_sum(losses, repeats) * factor] };
    Expected::default().near(LOSS, loss).near(DX, dx)
}

/// One element's loss and its derivative by `ln_q`.
pub(super) fn jsd_term(ln_q: Approx, ln_p: Approx, beta: Approx) -> (Approx, Approx) {
    let (q, p, rest) = (ln_q.exp(), ln_p.exp(), exact(1.0) - beta);
    if beta.value == 0.0 {
        return (weighted(p, ln_p - ln_q), -p);
    }
    if beta.value == 1.0 {
        return (weighted(q, ln_q - ln_p), weighted(q, ln_q - ln_p + 1.0));
    }
    let top = ln_q.value.max(ln_p.value);
    // The product allows for a kernel that takes the logarithm of the mixture itself.
    let ln_m = ((beta * (ln_p - top).exp() + rest * (ln_q - top).exp()).ln() + top) * 1.0;
    let student = rest * weighted(q, ln_q - ln_m);
    (beta * weighted(p, ln_p - ln_m) + student, student)
}

fn jsd_oracle(args: &Args<'_>) -> Expected {
    use jsd::*;
    let ((rows, n), repeats, beta) = (args.rows(X), args.repeats(X, 0), args.scalar(BETA));
    let (x, target) = (args.exact_values(X), args.exact_values(LOG_TARGET));
    let is_kept =
        |row: usize| args.list(LABELS).iter().all(|labels| labels.integer(row) != args.integer(IGNORE_INDEX));
    let factor = share((0..rows).filter(|&row| is_kept(row)).count() * repeats);
    let upstream = factor * args.scalar(GRAD_SCALE) * args.single_or(DLOSS, 1.0);
    let [losses, dx] = by_row(rows, |row| {
        if !is_kept(row) {
            return [Vec::new(), vec![exact(0.0); n]];
        }
        let terms = (row * n..(row + 1) * n).map(|at| jsd_term(x[at], target[at], beta));
        <(Vec<_>, Vec<_>)>::into(terms.map(|(loss, slope)| (loss, slope * upstream)).unzip())
    });
    Expected::default().near(LOSS, vec![repeated_sum(losses, repeats) * factor]).near(DX, dx)
}

fn tvd_oracle(args: &Args<'_>) -> Expected {
    use tvd::*;
    let ((rows, n), x, target) = (args.rows(X), args.values(X), args.values(TARGET));
    let labels = args.list(LABELS).first();
    let is_kept = |row: usize| labels.is_none_or(|labels| labels.integer(row) != args.integer(IGNORE_INDEX));
    let (kept, dloss) = ((0..rows).filter(|&row| is_kept(row)).count(), args.values_or(DLOSS, 1.0, 1));
    let factor = match args.choice(REDUCTION) {
        "batchmean" => share(kept),
        "mean" => share(kept * n),
        _ => exact(1.0),
    };
    let element = |at: usize| {
        let gap = if is_kept(at / n) { x[at] - target[at] } else { 0.0 };
        let slope = if gap == 0.0 { 0.0 } else { gap.signum() / 2.0 };
        (exact(gap.abs()) * 0.5, factor * args.scalar(GRAD_SCALE) * slope * dloss[at % dloss.len()])
    };
    let (losses, dx): (Vec<_>, Vec<_>) = (0..rows * n).map(element).unzip();
    let loss = if args.choice(REDUCTION) == "none" { losses } else { vec![repeated_sum(losses, 1) * factor] };
    Expected::default().near(LOSS, loss).near(DX, dx)
}

fn tvd_cases() -> Vec<Case> {
    use tvd::*;
    let reduced = |name, values: fn(Spec) -> Spec| {
        let case =
            by_rule::special(&OP, name, values).choice(REDUCTION, "mean").tensor(LOSS, tensor(F32, &[]));
        with_dloss(case).integer(IGNORE_INDEX, -100)
    };
    let special = [
        reduced("equal-elements", |x| x.with(0..100, 0.25)).map(TARGET, |target| target.with(0..100, 0.25)),
        reduced("ignored-row-of-nan", |x| x.with(256..512, f64::NAN)),
        reduced("pitfall-all-ignored", |x| x).map(LABELS, |labels| labels.values(&[-100.0])),
    ];
    let huge = by_rule::huge(&OP).integer(IGNORE_INDEX, -100).without(&[LABELS]);
    by_rule::cases(&OP).into_iter().chain(special).chain([huge]).collect()
}

/// Log-probabilities in `slot`, of which each row's last is `last`.
fn with_logarithms(case: Case, slot: Slot, rows: &Rows, last: f64) -> Case {
    let level = -(rows.width().max(1) as f64).ln() - 1.0;
    case.map(slot, |spec| spec.normal(level, 1.0).with(rows.row_ends(), last))
}

fn kl_cases() -> Vec<Case> {
    use kl_div::*;
    let case = |rows: Rows| {
        let (turn, even) = (rows.turn, 1.0 / rows.width().max(1) as f64);
        let reduction = pick(turn, &["batchmean", "none", "mean", "sum"]);
        let loss = tensor(F32, if reduction == "none" { rows.data.layout.shape() } else { &[] });
        let case = rows.case(&OP, X, if turn % 7 == 3 { &[TARGET] } else { &[TARGET, DX] });
        let case = with_logarithms(case, X, &rows, -2.0).tensor(LOSS, loss).choice(REDUCTION, reduction);
        let case = match turn % 3 {
            2 => with_logarithms(case, TARGET, &rows, -0.7).flag(LOG_TARGET),
            _ => case.map(TARGET, |target| target.uniform(0.0, even).with(rows.row_ends(), 0.5)),
        };
        case.when(matches!(turn % 7, 1 | 2 | 6), |case| with_dloss(case).scalar(GRAD_SCALE, 1024.0))
    };
    let plain = |turn, dtype| case(Rows::new(turn, tensor(dtype, &[3, 280])));
    let masked = |case: Case, zero| {
        case.map(X, |x| x.with(0..200, MASK).with([300], f64::NAN)).map(TARGET, |t| t.with(0..500, zero))
    };
    let special = [
        masked(plain(0, F32), 0.0).named("masked"),
        masked(plain(5, Bf16), MASK).named("masked"),
        plain(0, F32).map(X, |x| x.with([279], MASK)).named("infinite-loss"),
        plain(0, F32).map(TARGET, |target| target.with(0..100, 1e-40)).named("subnormal-target"),
        plain(0, F16).map(TARGET, |target| target.placed(Place::Ragged)).tier(Full),
        plain(0, Bf16).map(DX, |dx| dx.offset(1)).tier(Full),
        plain(1, F16).map(LOSS, |loss| loss.offset(1)).tier(Full),
        plain(1, F32)
            .map(DLOSS, |dloss| dloss.strides(&[0, 0]))
            .named("pitfall-strided-gradient")
            .may_refuse(),
        case(Rows::named("pitfall-empty", Quick, tensor(F32, &[2, 0]))).choice(REDUCTION, "mean"),
    ];
    distribution_rows().into_iter().map(case).chain(special).collect()
}

fn jsd_cases() -> Vec<Case> {
    use jsd::*;
    let case = |rows: Rows| {
        let (turn, shape) = (rows.turn, rows.data.layout.shape());
        let case = rows.case(&OP, X, if turn % 7 == 3 { &[LOG_TARGET] } else { &[LOG_TARGET, DX] });
        let case = with_logarithms(with_logarithms(case, X, &rows, -2.0), LOG_TARGET, &rows, -0.7);
        let case = case.tensor(LOSS, tensor(F32, &[])).scalar(BETA, pick(turn, &[0.5, 0.3, 0.0, 0.9, 1.0]));
        let labels =
            |dtype| tensor(dtype, &shape[..shape.len() - 1]).values(&[7.0, -100.0, -1.0, 1e9, -100.0]);
        let case = match turn % 4 {
            1 => case.tensor(LABELS, labels(I64)),
            2 => case.tensor(LABELS, labels(I32)).integer(IGNORE_INDEX, -1),
            _ => case,
        };
        case.when(matches!(turn % 7, 1 | 4), |case| with_dloss(case).scalar(GRAD_SCALE, 1024.0))
    };
    let plain = |turn, dtype| case(Rows::new(turn, tensor(dtype, &[3, 280])));
    let masked = |student: usize, teacher: usize, mask| {
        let case = plain(0, F32).map(X, |x| x.with(0..student, mask).with(400..500, mask));
        case.map(LOG_TARGET, |target| target.with(100..100 + teacher, mask).with(400..500, mask))
            .named("masked")
    };
    let special = [
        plain(1, Bf16).map(X, |x| x.offset(1)).named("pitfall-misaligned"),
        (case(Rows::new(1, tensor(Bf16, &[3, 4096]))).tiled(&[X, LOG_TARGET, DX, LABELS], PAST_2_POW_31))
            .named("pitfall-32-bit-offset")
            .tier(Huge),
        masked(200, 200, MASK),
        masked(200, 200, -95.0).scalar(BETA, 0.1).tier(Full),
        masked(200, 200, f32::MIN.into()).tier(Full),
        masked(0, 200, MASK).scalar(BETA, 0.0).tier(Full),
        masked(200, 0, MASK).scalar(BETA, 1.0).tier(Full),
        plain(1, F32).map(X, |x| x.with(280..560, f64::NAN)).named("ignored-row-of-nan"),
        plain(1, F32).map(LABELS, |labels| labels.values(&[-100.0])).named("pitfall-all-ignored"),
        plain(0, F16).map(LOG_TARGET, |target| target.placed(Place::Ragged)).tier(Full),
        plain(0, Bf16).map(DX, |dx| dx.offset(1)).tier(Full),
    ];
    distribution_rows().into_iter().map(case).chain(special).collect()
}
