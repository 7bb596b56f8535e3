use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::ops::cross_entropy::*;
use kernary_core::ops::families;
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::{SHARED_WIDTH, for_floats, pick, single, with_dloss};
use super::softmax::softmax;
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, STEP, exact, repeated_sum, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// What both cross-entropies answer.
pub(super) struct Loss {
    /// One for each row, or their sum.
    pub(super) losses: Vec<Approx>,
    pub(super) gradient: Vec<Approx>,
    /// See [`GRADIENT_UNIT`].
    pub(super) unit: Approx,
    pub(super) fault: Option<Fault>,
}

/// The loss of the logits `x`, a row for each of `labels`, which are part of the `batch`.
pub(super) fn loss(args: &Args<'_>, x: &[Approx], classes: usize, labels: &[i64], batch: &[i64]) -> Loss {
    let slots = families::Loss::of(args.case.op);
    let (ignore_index, repeats) = (args.integer(slots.ignore_index), args.repeats(slots.labels, 0));
    let class =
        |label: i64| usize::try_from(label).ok().filter(|&class| class < classes && label != ignore_index);
    let bad_row = batch.iter().position(|&label| class(label).is_none() && label != ignore_index);

    let weight = args.values_or(slots.class_weight, 1.0, classes);
    let all_weights = sum(weight.iter().copied().map(exact));
    let kept = || batch.iter().copied().filter_map(class);
    let reduction = args.choice(slots.reduction);
    let inverse = |own: Approx| {
        let divisor = args.list(slots.divisor).first().map_or(own, |given| exact(given.get(0)));
        match reduction {
            "mean" if divisor.value == 0.0 => exact(0.0),
            "mean" => exact(1.0) / divisor,
            _ => exact(1.0),
        }
    };
    let count = exact((kept().count() * repeats) as f64);
    let is_weighted = args.has(slots.class_weight);
    let share =
        inverse(if is_weighted { repeated_sum(kept().map(|y| exact(weight[y])), repeats) } else { count });
    let [smoothing, z_loss, scale, cap, grad_scale] =
        [slots.label_smoothing, slots.z_loss, slots.logit_scale, slots.softcap, slots.grad_scale]
            .map(|slot| args.scalar(slot));
    let (hard, soft) = ((exact(1.0) - smoothing) * share, smoothing / classes as f64 * share);
    let (z_loss, dloss) = (z_loss * inverse(count), args.values_or(slots.dloss, 1.0, 1));
    let dloss = |row: usize| dloss[row % dloss.len()];

    let [losses, gradient] = by_row(labels.len(), |row| {
        let Some(y) = class(labels[row]) else {
            let loss = if labels[row] == ignore_index { 0.0 } else { f64::NAN };
            return [vec![exact(loss)], vec![exact(0.0); classes]];
        };
        let squash = |&x: &Approx| match cap.value.is_finite() {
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
        let upstream = grad_scale * dloss(row);
        let gradient = |j: usize| {
            let target = if j == y { hard * weight[y] + soft * weight[j] } else { soft * weight[j] };
            (pull * probability[j] - target) * slope[j] * upstream
        };
        [vec![loss], (0..classes).map(gradient).collect()]
    });

    let steepest = largest((0..labels.len()).filter(|&row| class(labels[row]).is_some()).map(dloss));
    let reach = share.abs() * largest(weight.iter().copied()) + z_loss.abs() * 64.0;
    let unit = grad_scale.abs() * scale * steepest * reach / 1024.0;
    Loss {
        losses: if reduction == "none" { losses } else { vec![repeated_sum(losses, repeats)] },
        gradient,
        unit: if (unit.value as f32).is_normal() { unit } else { exact(1.0) },
        fault: bad_row.map(|row| Fault::new(FaultKind::Label, row as u64, batch[row], classes as i64)),
    }
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).fold(0.0, f64::max)
}

fn oracle(args: &Args<'_>) -> Expected {
    let logits = if args.has(LOGITS) { LOGITS } else { LOGITS_IN_PLACE };
    let (labels, batch) = (args.integers(LABELS), if args.has(BATCH_LABELS) { BATCH_LABELS } else { LABELS });
    let Loss { mut losses, mut gradient, unit, fault } =
        loss(args, &args.exact_values(logits), args.rows(logits).1, &labels, &args.integers(batch));
    if args.has(EARLIER_LOSS) {
        losses[0] = losses[0] + args.single_or(EARLIER_LOSS, 0.0);
    }
    if args.has(GRADIENT_UNIT) {
        gradient.iter_mut().for_each(|g| *g = *g / unit);
    }
    Expected::default()
        .near(LOSS, losses)
        .near(if args.has(LOGITS) { DLOGITS } else { LOGITS_IN_PLACE }, gradient)
        .near(GRADIENT_UNIT, vec![unit])
        .faults(fault)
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

pub(super) fn with_every_option(case: Case, weights: Spec) -> Case {
    let families::Loss { class_weight, label_smoothing, z_loss, softcap, logit_scale, .. } =
        *families::Loss::of(case.op);
    let case = case.tensor(class_weight, weights).scalar(label_smoothing, 0.1).scalar(z_loss, 0.01);
    case.scalar(softcap, 5.0).scalar(logit_scale, 0.7)
}

/// The slots for a call on some rows of a batch.
fn chunk_cases() -> Vec<Case> {
    use Gradient::*;
    let chunk = |dtype, rows, gradient, reduction| {
        case(tensor(dtype, &[rows, 280]).normal(0.0, 3.0), I64, gradient, reduction)
    };
    let batch = |dtype, shape| tensor(dtype, shape).uniform(0.0, 280.0).with([1, 4], -100.0);
    let weights = || tensor(F32, &[280]).uniform(0.1, 2.0).with([279], 3.0);
    let with_unit = |case: Case| case.tensor(GRADIENT_UNIT, tensor(F32, &[]));
    let ignored = |case: Case| case.map(LABELS, |labels| labels.with([1], -100.0));
    vec![
        single(with_every_option(chunk(F32, 5, Apart, "mean"), weights()), DIVISOR, 37.0),
        single(chunk(F32, 3, Apart, "mean"), DIVISOR, 0.0).named("zero-divisor"),
        single(chunk(Bf16, 5, InPlace, "mean").tensor(BATCH_LABELS, batch(I32, &[3, 7])), EARLIER_LOSS, 2.5),
        single(chunk(F32, 0, Apart, "sum"), EARLIER_LOSS, 2.5).named("pitfall-empty"),
        chunk(F32, 3, Apart, "sum")
            .tensor(BATCH_LABELS, batch(I64, &[3000]).with([1700, 2900], 280.0))
            .named("pitfall-bad-label"),
        with_unit(with_every_option(chunk(F16, 5, InPlace, "mean"), weights()))
            .tensor(BATCH_LABELS, batch(I64, &[3000]))
            .scalar(GRAD_SCALE, -3.0),
        with_unit(ignored(chunk(F16, 4, InPlace, "none")))
            .tensor(DLOSS, tensor(F32, &[4]).values(&[1e-6, f64::NAN, -3e-6, 2e-6])),
        with_unit(chunk(F16, 2, InPlace, "mean"))
            .map(LABELS, |labels| labels.with(0..2, -100.0))
            .named("pitfall-all-ignored"),
        with_unit(chunk(F16, 0, InPlace, "mean")).named("pitfall-empty"),
        with_unit(with_dloss(single(chunk(Bf16, 5, Apart, "mean"), DIVISOR, -8.0))).tier(Full),
        with_unit(with_dloss(ignored(chunk(F16, 3000, InPlace, "none")))).tier(Full),
    ]
}

/// A GPU gives each of these rows one thread, and counts so many labels in several blocks.
fn narrow_cases() -> Vec<Case> {
    use Gradient::*;
    let logits = |dtype, rows, classes| tensor(dtype, &[rows, classes]).normal(0.0, 3.0);
    let ignoring = |case: Case| case.map(LABELS, |labels| labels.with([1, 299], -100.0));
    let weights = || tensor(F32, &[21]).uniform(0.1, 2.0);
    let batch = || tensor(I64, &[40_000]).uniform(0.0, 21.0).with([1, 4], -100.0);
    let cases = [
        with_every_option(ignoring(case(logits(Bf16, 300, 21), I64, Apart, "mean")), weights())
            .tensor(BATCH_LABELS, batch()),
        case(logits(F32, 3, 21), I64, Apart, "mean")
            .tensor(BATCH_LABELS, batch().with([39_000, 17_500], 21.0)),
        with_dloss(ignoring(case(logits(F16, 300, 64).placed(Ragged), I32, InPlace, "none"))),
        case(logits(F32, 300, 7).with([8, 9], f64::NEG_INFINITY), I64, Skipped, "sum").scalar(SOFTCAP, 5.0),
        ignoring(case(logits(Bf16, 1300, 151).placed(Shifted), I64, Apart, "sum")).tier(Full),
        ignoring(case(logits(F32, 700, 75).placed(Padded), I64, InPlace, "mean")).tier(Full),
        case(logits(Bf16, 1021, 127), I64, InPlace, "mean")
            .tiled(&[LOGITS_IN_PLACE, LABELS], 16600)
            .tier(Huge),
    ];
    cases.map(|case| case.named("few-classes")).into()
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
        with_every_option(
            case(logits(Bf16, 1, SHARED_WIDTH), I64, Skipped, "sum"),
            tensor(F32, &[SHARED_WIDTH]).uniform(0.1, 2.0),
        )
        .scalar(SOFTCAP, f64::INFINITY)
        .named("shared-row"),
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
        plain(logits(F32, 3, 280), "none").scalar(SOFTCAP, 1e6).named("large-cap"),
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
    sized_cases().chain(chunk_cases()).chain(narrow_cases()).chain(cases).collect()
}
