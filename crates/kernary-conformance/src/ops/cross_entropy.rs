use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::ops::cross_entropy::*;
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::{for_floats, pick};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, STEP, exact, repeated_sum, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// `L` and the probabilities.
fn softmax(z: &[Approx]) -> (Approx, Vec<Approx>) {
    let top = z.iter().copied().fold(exact(f64::NEG_INFINITY), |a, b| if b.value > a.value { b } else { a });
    let shares: Vec<_> =
        z.iter().map(|&z| if z.value == top.value { exact(1.0) } else { (z - top).exp() }).collect();
    let total = sum(shares.iter().copied());
    let lse = top + total.ln();
    // A kernel may take `exp(z − L)` instead, which inherits the error of `L`.
    let probability =
        |&share: &Approx| (share / total).widened(share.value / total.value * lse.error.min(0.5));
    (lse, shares.iter().map(probability).collect())
}

fn oracle(args: &Args<'_>) -> Expected {
    let logits = if args.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE };
    let ((rows, classes), x, repeats) = (args.rows(logits), args.values(logits), args.repeats(logits, 0));
    let labels: Vec<_> = (0..rows).map(|row| args.array(LABELS).integer(row)).collect();
    let is_ignored = |row: usize| labels[row] == args.integer(IGNORE_INDEX);
    let class =
        |row: usize| usize::try_from(labels[row]).ok().filter(|&class| class < classes && !is_ignored(row));
    let bad_row = (0..rows).find(|&row| class(row).is_none() && !is_ignored(row));

    let weight = args.values_or(CLASS_WEIGHT, 1.0, classes);
    let all_weights = sum(weight.iter().copied().map(exact));
    let kept = || (0..rows).filter_map(class);
    let reduction = args.choice(REDUCTION);
    let inverse = |divisor: Approx| match reduction {
        "mean" if divisor.value == 0.0 => exact(0.0),
        "mean" => exact(1.0) / divisor,
        _ => exact(1.0),
    };
    let count = exact((kept().count() * repeats) as f64);
    let weights =
        if args.has(CLASS_WEIGHT) { repeated_sum(kept().map(|y| exact(weight[y])), repeats) } else { count };
    let smoothing = args.scalar(LABEL_SMOOTHING);
    let (hard, soft) =
        ((exact(1.0) - smoothing) * inverse(weights), smoothing / classes as f64 * inverse(weights));
    let z_loss = args.scalar(Z_LOSS) * inverse(count);
    let (scale, cap, dloss) = (args.scalar(LOGIT_SCALE), args.scalar(SOFTCAP), args.values_or(DLOSS, 1.0, 1));

    let [losses, gradient] = by_row(rows, |row| {
        let Some(y) = class(row) else {
            return [vec![exact(if is_ignored(row) { 0.0 } else { f64::NAN })], vec![exact(0.0); classes]];
        };
        let squash = |&x: &f64| match cap.value.is_finite() {
            true => {
                let tanh = (scale * x / cap).tanh();
                (cap * tanh, scale * (exact(1.0) - tanh * tanh).widened(STEP))
            }
            false => (scale * x, scale),
        };
        let (z, slope): (Vec<_>, Vec<_>) = x[row * classes..][..classes].iter().map(squash).unzip();
        let (lse, probability) = softmax(&z);
        let mut loss = hard * weight[y] * (lse - z[y]) + z_loss * lse * lse;
        if smoothing.value > 0.0 {
            loss = loss + soft * (all_weights * lse - sum((0..classes).map(|j| z[j] * weight[j])));
        }
        let pull = hard * weight[y] + soft * all_weights + z_loss * lse * 2.0;
        let upstream = args.scalar(GRAD_SCALE) * dloss[row % dloss.len()];
        let gradient = |j: usize| {
            let target = if j == y { hard * weight[y] + soft * weight[j] } else { soft * weight[j] };
            (pull * probability[j] - target) * slope[j] * upstream
        };
        [vec![loss], (0..classes).map(gradient).collect()]
    });
    Expected::default()
        .near(LOSS, if reduction == "none" { losses } else { vec![repeated_sum(losses, repeats)] })
        .near(if args.has(LOGITS) { DLOGITS } else { LOGITS_IN_PLACE }, gradient)
        .faults(bad_row.map(|row| Fault::new(FaultKind::Label, row as u64, labels[row], classes as i64)))
}

#[derive(Clone, Copy)]
enum Gradient {
    Apart,
    InPlace,
    Skipped,
}

/// Labels that include the first and last class.
fn case(logits: Spec, labels: DType, gradient: Gradient, reduction: &str) -> Case {
    let shape = logits.layout.shape().to_vec();
    let (&classes, leading) = shape.split_last().expect("logits have classes");
    let labels = tensor(labels, leading).uniform(0.0, classes as f64);
    let rows = 0..labels.layout.len();
    let labels = labels.with(rows.clone().take(1), classes as f64 - 1.0).with(rows.skip(2).take(1), 0.0);
    let loss = tensor(F32, if reduction == "none" { leading } else { &[] });
    let case = Case::new(&OP).tensor(LABELS, labels).tensor(LOSS, loss).choice(REDUCTION, reduction);
    match gradient {
        Gradient::Apart => {
            case.tensor(DLOGITS, Spec::from(logits.layout).offset(logits.offset)).tensor(LOGITS, logits)
        }
        Gradient::InPlace => case.tensor(LOGITS_IN_PLACE, logits),
        Gradient::Skipped => case.tensor(LOGITS, logits),
    }
}

fn with_dloss(case: Case) -> Case {
    let layout = case.specs_in(LOSS).expect("every case has a loss")[0].layout;
    case.tensor(DLOSS, layout.into())
}

fn with_every_option(case: Case, weights: Spec) -> Case {
    let case = case.tensor(CLASS_WEIGHT, weights).scalar(LABEL_SMOOTHING, 0.1).scalar(Z_LOSS, 0.01);
    case.scalar(SOFTCAP, 5.0).scalar(LOGIT_SCALE, 0.7)
}

fn sized_cases() -> impl Iterator<Item = Case> {
    use Gradient::*;
    let sizes: &[(_, &[usize], _)] = &[
        (Quick, &[5, 2], Dense),
        (Quick, &[4, 3], Ragged),
        (Quick, &[2, 3, 280], Dense),
        (Quick, &[5, 280], Padded),
        (Quick, &[4, 4099], Shifted),
        (Quick, &[3, 50257], Dense),
        (Full, &[1500, 256], Dense),
        (Full, &[300, 4099], Ragged),
        (Full, &[4, 16384], Dense),
        (Full, &[5, 32000], Dense),
        (Full, &[4, 32000], Ragged),
        (Full, &[4, 50257], Padded),
        (Full, &[5, 128_256], Dense),
        (Full, &[3, 128_256], Shifted),
        (Full, &[4, 128_256], Padded),
        (Full, &[3, 262_144], Dense),
        (Full, &[3, 262_144], Ragged),
        (Full, &[3, 600_001], Dense),
        (Full, &[3, 600_001], Padded),
    ];
    for_floats(sizes).map(|(turn, dtype, &(tier, shape, place))| {
        let classes = shape[shape.len() - 1];
        let gradient = pick(turn, &[Apart, InPlace, Apart, InPlace, Skipped]);
        let logits = tensor(dtype, shape).placed(place).normal(pick(turn, &[0.0, -20.0]), 3.0);
        let case =
            case(logits, pick(turn, &[I64, I32]), gradient, pick(turn, &["mean", "none", "sum"])).tier(tier);
        let case = case.when(turn % 4 != 3, |case| case.map(LABELS, |labels| labels.with([1], -100.0)));
        let weights = |dtype| tensor(dtype, &[classes]).uniform(0.1, 2.0).offset(turn % 2);
        let case = match turn % 7 {
            1 => case.scalar(LABEL_SMOOTHING, 0.1),
            2 => case.tensor(CLASS_WEIGHT, weights(dtype)).scalar(Z_LOSS, 1e-3),
            4 => with_every_option(case, weights(pick(turn, &[F32, dtype]))),
            5 => case.scalar(SOFTCAP, 30.0),
            6 => case
                .tensor(CLASS_WEIGHT, weights(F32))
                .scalar(LABEL_SMOOTHING, 0.3)
                .scalar(LOGIT_SCALE, 0.125),
            _ => case,
        };
        match (gradient, turn % 10) {
            (Apart, 2) => case.map(DLOGITS, |dlogits| dlogits.offset(2)),
            (Apart, 5) | (InPlace, 1) => with_dloss(case).scalar(GRAD_SCALE, 1024.0),
            (InPlace, 3) => with_dloss(case),
            _ => case,
        }
    })
}

fn cases() -> Vec<Case> {
    use Gradient::*;
    let logits = |dtype, rows, classes| tensor(dtype, &[rows, classes]).normal(0.0, 3.0);
    let plain = |logits, reduction| case(logits, I64, Apart, reduction);
    let labelled = |labels: &[f64], reduction| {
        plain(logits(F32, labels.len(), 3), reduction)
            .tensor(LABELS, tensor(I64, &[labels.len()]).values(labels))
    };
    let weights = || tensor(F32, &[280]).uniform(0.1, 2.0);
    // Whole vectors, warps and blocks are masked, so that a running maximum starts at −∞.
    let masked = |dtype, classes: usize, mask| {
        let logits = logits(dtype, 2, classes)
            .with((0..classes - 9).chain((classes..2 * classes - 1).step_by(3)), mask);
        plain(logits, "none").tensor(LABELS, tensor(I64, &[2]).values(&[classes as f64 - 1.0]))
    };
    let ignored_nan = logits(Bf16, 3, 280).with(280..400, f64::NAN).with(400..560, f64::INFINITY);
    let mut cases = vec![
        plain(logits(Bf16, 3, 32000), "mean").named("pitfall-wave-width"),
        plain(logits(F32, 3, 280), "mean").named("pitfall-inputs-kept"),
        plain(logits(F32, 0, 8), "mean").named("pitfall-empty"),
        plain(logits(F16, 0, 8), "none").named("pitfall-empty"),
        plain(logits(F32, 2, 0), "sum")
            .tensor(LABELS, tensor(I64, &[2]).values(&[-100.0]))
            .named("pitfall-empty"),
        labelled(&[-100.0, -100.0], "mean").scalar(Z_LOSS, 0.1).named("pitfall-all-ignored"),
        labelled(&[0.0, 1000.0], "mean").named("pitfall-bad-label"),
        labelled(&[3.0, 1.0], "none").named("pitfall-bad-label"),
        labelled(&[2.0, -1.0, 0.0, 7.0], "sum").named("pitfall-bad-label"),
        labelled(&[1.0, (1u64 << 32) as f64, i64::MIN as f64], "none").named("label-beyond-32-bits"),
        labelled(&[0.0, 1.0, 2.0], "mean").integer(IGNORE_INDEX, 1).named("ignored-class"),
        labelled(&[0.0, -100.0], "none").integer(IGNORE_INDEX, -1).named("pitfall-bad-label"),
        labelled(&[1.0, 1.0], "mean")
            .tensor(CLASS_WEIGHT, tensor(F32, &[3]).values(&[1.0, 0.0]))
            .named("zero-divisor"),
        case(logits(F16, 3000, 5), I32, InPlace, "mean")
            .map(LABELS, |labels| labels.with(1700..3000, 5.0))
            .tensor(CLASS_WEIGHT, tensor(F32, &[5]).uniform(0.1, 2.0))
            .named("lowest-bad-row"),
        with_dloss(with_every_option(plain(logits(F32, 5, 280), "mean"), weights())).scalar(GRAD_SCALE, -3.0),
        with_dloss(with_every_option(plain(logits(F32, 5, 280), "none"), weights())),
        with_every_option(plain(ignored_nan, "mean"), weights())
            .map(LABELS, |labels| labels.with([1], -100.0))
            .named("ignored-row-of-nan"),
        plain(logits(F32, 3, 280).with([300], f64::NAN), "none").named("nan-stays-in-its-row"),
        plain(logits(F32, 3, 280), "mean").scalar(LABEL_SMOOTHING, 1.0),
        plain(logits(F32, 3, 1), "mean").named("one-class"),
        masked(F32, 280, f64::NEG_INFINITY).scalar(Z_LOSS, 0.01).named("masked"),
        masked(Bf16, 4099, f64::NEG_INFINITY).named("masked"),
        masked(F16, 128_256, f64::NEG_INFINITY).named("masked").tier(Full),
        masked(F32, 280, f32::MIN.into()).named("masked"),
        masked(F32, 280, f64::NEG_INFINITY).scalar(SOFTCAP, 5.0).named("masked"),
        masked(F32, 280, f64::NEG_INFINITY).scalar(LABEL_SMOOTHING, 0.1).named("masked"),
        plain(logits(F16, 3, 280).with([5, 559], 65504.0).with([7], -65504.0), "none").named("large-logits"),
        plain(logits(Bf16, 3, 280).with([5, 559], 1e30), "none").named("large-logits"),
        plain(logits(F32, 3, 275).normal(-1000.0, 3.0), "none").named("padding-lanes"),
        plain(logits(F32, 3, 280).normal(0.0, 1000.0), "none").scalar(SOFTCAP, 5.0).named("saturation"),
        plain(logits(Bf16, 3, 4099), "sum").map(DLOGITS, |dlogits| dlogits.placed(Ragged)),
        plain(logits(Bf16, 3, 128_256), "mean").map(DLOGITS, |dlogits| dlogits.offset(1)).tier(Full),
        plain(logits(F32, 3, 280), "mean").map(LOGITS, |logits| logits.strides(&[1, 3])).may_refuse(),
        plain(logits(F32, 3, 280), "mean").map(LABELS, |labels| labels.strides(&[2])).may_refuse(),
        with_dloss(plain(logits(F32, 3, 280), "none"))
            .map(DLOSS, |dloss| dloss.strides(&[0]))
            .named("pitfall-strided-gradient")
            .may_refuse(),
        plain(logits(F32, 1 << 20, 2), "sum").named("pitfall-same-bits").tier(Full),
        case(logits(F16, 2, 32000).values(&[0.0]), I64, InPlace, "mean")
            .tiled(&[LOGITS_IN_PLACE, LABELS], 4096)
            .scalar(GRAD_SCALE, 65536.0)
            .named("pitfall-f16-underflow")
            .tier(Full),
    ];
    for (gradient, reduction) in [(InPlace, "mean"), (Apart, "none")] {
        let case = case(logits(Bf16, 3, 128_256), I64, gradient, reduction);
        let case = case.tiled(&[LOGITS, LOGITS_IN_PLACE, DLOGITS, LABELS], 5600);
        let case = case.when(reduction == "none", |case| case.tiled(&[LOSS], 5600));
        cases.push(case.named("pitfall-32-bit-offset").tier(Huge));
    }
    sized_cases().chain(cases).collect()
}
