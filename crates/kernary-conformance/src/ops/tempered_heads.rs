//! The output layers with a temperature: the two passes of the tokens' log-probabilities, and the linear JSD.

use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::backend::{Dims, OpDef, Shape, Slot};
use kernary_core::ops::families::Head;
use kernary_core::ops::{linear_jsd, linear_log_probs, linear_log_probs_backward};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::divergence::{jsd_term, weighted};
use super::head::{effective_labels, gradients, logits, row_bytes};
use super::shapes::{PAST_2_POW_31, pick, sweep};
use super::softmax::softmax;
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, STEP, exact, mean, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::tensor;

pub(super) static LOG_PROBS: OpSuite =
    OpSuite { op: &linear_log_probs::OP, cases: || cases(&linear_log_probs::OP), oracle: forward_oracle };
pub(super) static LOG_PROBS_BACKWARD: OpSuite = OpSuite {
    op: &linear_log_probs_backward::OP,
    cases: || cases(&linear_log_probs_backward::OP),
    oracle: backward_oracle,
};
pub(super) static JSD: OpSuite =
    OpSuite { op: &linear_jsd::OP, cases: || cases(&linear_jsd::OP), oracle: jsd_oracle };

/// One row's distribution.
struct Row {
    z: Vec<Approx>,
    /// Of `z` by the logits.
    slopes: Vec<Approx>,
    p: Vec<Approx>,
    ln_p: Vec<Approx>,
}

impl Row {
    fn new(args: &Args<'_>, logits: &[Approx], [scale, cap]: [Slot; 2]) -> Self {
        let [scale, cap, temperature] =
            [scale, cap, Head::of(args.case.op).temperature].map(|slot| args.scalar(slot));
        let squash = |&logit: &Approx| match cap.value.is_finite() {
            true => {
                let tanh = (scale * logit / cap).tanh();
                (cap * tanh / temperature, scale * (exact(1.0) - tanh * tanh).widened(STEP) / temperature)
            }
            false => (scale * logit / temperature, scale / temperature),
        };
        let (z, slopes): (Vec<_>, Vec<_>) = logits.iter().map(squash).unzip();
        let (lse, p) = softmax(&z);
        Self { ln_p: z.iter().map(|&z| z - lse).collect(), z, slopes, p }
    }

    fn entropy(&self) -> Approx {
        -sum(self.p.iter().zip(&self.ln_p).map(|(&p, &ln_p)| weighted(p, ln_p)))
    }
}

/// Each row's label, or `None` if it is ignored, and the fault of a bound that is too low.
fn kept_labels(args: &Args<'_>) -> (Vec<Option<i64>>, Option<Fault>) {
    let slots = Head::of(args.case.op);
    if !args.has(slots.labels) {
        return (vec![Some(0); args.rows(slots.x).0], None);
    }
    let (labels, fault) = effective_labels(args, &args.integers(slots.labels));
    (
        labels
            .into_iter()
            .map(|label| Some(label).filter(|&it| it != args.integer(slots.ignore_index)))
            .collect(),
        fault,
    )
}

fn class_of(label: i64, classes: usize) -> Option<usize> {
    usize::try_from(label).ok().filter(|&class| class < classes)
}

fn bad_label(args: &Args<'_>) -> Option<Fault> {
    let slots = Head::of(args.case.op);
    let (labels, classes) = (args.integers(slots.labels), args.rows(slots.weight).0);
    let row = labels
        .iter()
        .position(|&it| class_of(it, classes).is_none() && it != args.integer(slots.ignore_index))?;
    Some(Fault::new(FaultKind::Label, row as u64, labels[row], classes as i64))
}

/// Any class that rounding could make the first of the greatest.
fn top_token(logits: &[Approx]) -> Approx {
    let (mut floor, mut candidates) = (f64::NEG_INFINITY, Vec::new());
    for (class, logit) in logits.iter().enumerate() {
        let (low, high) = logit.bounds(F32);
        candidates.extend((high > floor || class == 0).then_some((class as f64, high)));
        floor = floor.max(low);
    }
    candidates.retain(|&(_, high)| high >= floor);
    Approx::between(candidates[0].0, candidates[candidates.len() - 1].0)
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use linear_log_probs::*;
    let (classes, logits, (labels, overflow)) =
        (args.rows(WEIGHT).0, logits(args, [X, WEIGHT, BIAS]), kept_labels(args));
    let scores = by_row(labels.len(), |row| {
        let Some(label) = labels[row] else {
            return [0.0, 0.0, -1.0, 0.0, 0.0].map(|value| vec![exact(value)]);
        };
        let logits = &logits[row * classes..][..classes];
        let row = Row::new(args, logits, [LOGIT_SCALE, SOFTCAP]);
        let log_prob = class_of(label, classes).map_or(exact(f64::NAN), |class| row.ln_p[class]);
        let collision = sum(row.p.iter().map(|&p| p * p));
        [log_prob, row.entropy(), top_token(logits), mean(row.z.iter().copied()), collision.ln()]
            .map(|score| vec![score])
    });
    let outputs = [LOG_PROBS, ENTROPY, TOP_TOKEN, MEAN_LOGIT, LOG_COLLISION].into_iter().zip(scores);
    outputs
        .fold(gradients(args, &[]), |all, (slot, values)| all.near(slot, values))
        .faults(overflow.or(bad_label(args)))
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use linear_log_probs_backward::*;
    let (classes, logits, (labels, overflow)) =
        (args.rows(WEIGHT).0, logits(args, [X, WEIGHT, BIAS]), kept_labels(args));
    let (dlog_probs, dentropy) = (args.values(DLOG_PROBS), args.values_or(DENTROPY, 0.0, labels.len()));
    let [g] = by_row(labels.len(), |at| {
        let Some(label) = labels[at].and_then(|label| class_of(label, classes)) else {
            return [vec![exact(0.0); classes]];
        };
        let row = Row::new(args, &logits[at * classes..][..classes], [LOGIT_SCALE, SOFTCAP]);
        let (entropy, dtype) = (row.entropy(), args.dtype(X));
        let element = |j: usize| {
            let of_log_prob = (exact(f64::from(j == label)) - row.p[j]) * dlog_probs[at];
            ((of_log_prob - weighted(row.p[j], row.ln_p[j] + entropy) * dentropy[at]) * row.slopes[j])
                .rounded(dtype)
        };
        [(0..classes).map(element).collect()]
    });
    gradients(args, &g).faults(overflow.or(bad_label(args)))
}

fn jsd_oracle(args: &Args<'_>) -> Expected {
    use linear_jsd::*;
    let (classes, (labels, overflow), beta) = (args.rows(WEIGHT).0, kept_labels(args), args.scalar(BETA));
    let (student, teacher) =
        (logits(args, [X, WEIGHT, BIAS]), logits(args, [TEACHER_X, TEACHER_WEIGHT, TEACHER_BIAS]));
    let (dloss, dtype) = (args.values_or(DLOSS, 1.0, labels.len()), args.dtype(X));
    let [losses, entropies, g] = by_row(labels.len(), |at| {
        if labels[at].is_none() {
            return [1, 1, classes].map(|len| vec![exact(0.0); len]);
        }
        let q = Row::new(args, &student[at * classes..][..classes], [LOGIT_SCALE, SOFTCAP]);
        let p = Row::new(args, &teacher[at * classes..][..classes], [TEACHER_LOGIT_SCALE, TEACHER_SOFTCAP]);
        let (terms, slopes): (Vec<_>, Vec<_>) =
            (0..classes).map(|j| jsd_term(q.ln_p[j], p.ln_p[j], beta)).unzip();
        let pull = sum(slopes.iter().copied());
        let element = |j: usize| ((slopes[j] - q.p[j] * pull) * q.slopes[j] * dloss[at]).rounded(dtype);
        [vec![sum(terms)], vec![q.entropy()], (0..classes).map(element).collect()]
    });
    gradients(args, &g).near(LOSS, losses).near(ENTROPY, entropies).faults(overflow)
}

/// With every tensor set. Every third row is ignored, and the teacher is narrower than the student.
pub(crate) fn full_case(
    op: &'static OpDef,
    dtype: DType,
    tokens: &[usize],
    hidden: usize,
    classes: usize,
) -> Case {
    let (slots, rows) = (Head::of(op), tokens.iter().product());
    let layer = |case: Case, [x, weight, bias]: [Slot; 3], hidden: usize| {
        (case.tensor(x, tensor(dtype, &[tokens, &[hidden]].concat())).tensor(bias, tensor(dtype, &[classes])))
            .tensor(weight, tensor(dtype, &[classes, hidden]).normal(0.0, 2.0 / (hidden as f64).sqrt()))
    };
    let is_per_token =
        |slot: &&Slot| op.rule(**slot).declared_shape().0 == Shape::Of(Dims::Leading(slots.x), None);
    let case = op
        .slots()
        .iter()
        .filter(is_per_token)
        .fold(Case::new(op), |case, &slot| case.tensor(slot, tensor(F32, tokens)));
    let labels = tensor(pick(hidden, &[I64, I32]), tokens).uniform(0.0, classes as f64);
    let case = layer(case, [slots.x, slots.weight, slots.bias], hidden)
        .tensor(slots.labels, labels.with((1..rows).step_by(3), -100.0));
    let case = case.when(slots.teacher_x.exists(), |case| {
        layer(case, [slots.teacher_x, slots.teacher_weight, slots.teacher_bias], hidden.div_ceil(2))
    });
    let gradients = [(slots.x, slots.dx), (slots.weight, slots.dweight), (slots.bias, slots.dbias)];
    gradients.into_iter().filter(|(_, gradient)| gradient.exists()).fold(case, |case, (slot, gradient)| {
        let layout = case.specs_in(slot).expect("it was just set")[0].layout;
        case.tensor(gradient, layout.into())
    })
}

/// A budget that holds one in `chunks` of `rows`, and a little more.
pub(crate) fn in_chunks(case: Case, rows: usize, chunks: usize) -> Case {
    let slots = Head::of(case.op);
    let &[classes, hidden] = case.specs_in(slots.weight).expect("it is required")[0].layout.shape() else {
        unreachable!("a matrix")
    };
    let budget =
        8192 + 4 * classes + rows * (4 * hidden + 48) + row_bytes(&case) * rows.div_ceil(chunks).max(1);
    case.integer(slots.scratch_budget, budget as i64)
}

fn with_options(case: Case) -> Case {
    let (slots, is_jsd) = (Head::of(case.op), *case.op == linear_jsd::OP);
    (case.scalar(slots.logit_scale, 0.7).scalar(slots.softcap, 3.0).scalar(slots.temperature, 1.5)).when(
        is_jsd,
        |case| {
            case.scalar(linear_jsd::BETA, 0.3)
                .scalar(linear_jsd::TEACHER_LOGIT_SCALE, 2.0)
                .scalar(linear_jsd::TEACHER_SOFTCAP, 5.0)
        },
    )
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let slots = Head::of(op);
    let bare = |case: Case| {
        let optional = op.slots().iter().copied().filter(|slot| !slot.is_required() && *slot != slots.dx);
        case.without(&Vec::from_iter(optional))
    };
    // The tokens, hidden size, classes and chunks.
    let sizes: &[(_, (&[usize], _, _, _))] = &[
        (Quick, (&[2, 3, 5], 7, 275, 1)),
        (Full, (&[], 33, 5, 1)),
        (Quick, (&[24], 24, 280, 3)),
        (Full, (&[1], 1, 1, 1)),
        (Full, (&[3, 67], 129, 1031, 3)),
        (Full, (&[300], 64, 4096, 8)),
        (Full, (&[5], 8, 151_936, 2)),
        (Full, (&[2], 8, 262_208, 1)),
    ];
    let sized = sweep(sizes).map(|(turn, dtype, tier, &(tokens, hidden, classes, chunks))| {
        let case = pick::<fn(Case) -> Case>(turn, &[with_options, std::convert::identity])(full_case(
            op, dtype, tokens, hidden, classes,
        ));
        // Each class adds the difference of two nearly equal probabilities, so the bound is 0.3% of the result.
        let cancels = *op == linear_jsd::OP && dtype == F32 && classes > 256;
        (case.when(turn % 3 == 2, bare).when(cancels, |case| case.named("gradient-cancels")))
            .when(chunks > 1, |case| in_chunks(case, tokens.iter().product(), chunks))
            .tier(tier)
    });

    let small = |dtype| full_case(op, dtype, &[24], 8, 40);
    let labelled =
        |case: Case, rows, label| case.map(slots.labels, |labels| labels.with(Vec::clone(&rows), label));
    let per_token = Vec::from_iter(
        small(F32).specs().filter(|(.., spec)| spec.layout.shape() == [24]).map(|(slot, ..)| slot),
    );
    let huge = bare(full_case(op, Bf16, &[3], 4096, 16));
    let special = [
        in_chunks(labelled(small(Bf16), Vec::from_iter((1..24).step_by(3)), 0.0), 24, 3)
            .integer(slots.ignore_index, 0)
            .integer(slots.max_kept_rows, 17),
        small(F32).integer(slots.max_kept_rows, 10).named("low-bound").tier(Full),
        labelled(small(F16), Vec::from_iter(0..24), -100.0)
            .integer(slots.max_kept_rows, 0)
            .named("pitfall-all-ignored")
            .tier(Full),
        labelled(small(Bf16), vec![5, 9], 40.0).named("pitfall-bad-label"),
        small(Bf16)
            .map(slots.bias, |bias| bias.with([0, 7], f64::NEG_INFINITY))
            .map(slots.labels, |labels| labels.uniform(8.0, 40.0))
            .named("masked-classes"),
        small(Bf16)
            .map(slots.weight, |it| it.values(&[0.0]))
            .map(slots.bias, |it| it.with([7, 9, 33], 8.0))
            .named("tied-logits"),
        full_case(op, F16, &[0], 8, 40).named("pitfall-empty"),
        huge.tiled(&[&per_token[..], &[slots.x, slots.teacher_x, slots.dx]].concat(), PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    let of_jsd = (*op == linear_jsd::OP).then(|| {
        let retyped =
            |case: Case, slot| case.map(slot, |spec| tensor(Bf16, spec.layout.shape()).normal(0.0, 0.7));
        let mixed =
            [slots.teacher_x, slots.teacher_weight, slots.teacher_bias].into_iter().fold(small(F32), retyped);
        let scored = bare(small(F16)).without(&[slots.dx]);
        [small(F32).scalar(linear_jsd::BETA, 0.0), mixed.scalar(linear_jsd::BETA, 1.0), scored.tier(Full)]
    });
    sized.chain(special).chain(of_jsd.into_iter().flatten()).collect()
}
