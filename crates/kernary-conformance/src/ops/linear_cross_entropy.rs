use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::backend::Slot;
use kernary_core::ops::linear_cross_entropy::*;

use super::OpSuite;
use super::cross_entropy::{Loss, loss, with_every_option};
use super::head::{effective_labels, gradients, logits};
use super::shapes::{PAST_2_POW_31, pick, single, sweep, with_dloss};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, rounding_error};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Padded, Ragged};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let (classes, dtype, logits) = (args.rows(WEIGHT).0, args.dtype(X), logits(args, [X, WEIGHT, BIAS]));
    let batch = args.integers(LABELS);
    let (labels, overflow) = effective_labels(args, &batch);
    let Loss { losses, gradient, unit, fault } = loss(args, &logits, classes, &labels, &batch);
    // In f16 the gradient is held in units that depend on the chunk, so only the size of its rounding is known.
    let held = |g: Approx| match dtype == F16 {
        true if g.value == 0.0 => g,
        true => g.widened(rounding_error((g.value.abs() + g.error) / unit.value, F16) * unit.value),
        false => g.rounded(dtype),
    };
    gradients(args, &Vec::from_iter(gradient.into_iter().map(held)))
        .near(LOSS, losses)
        .faults(overflow.or(fault))
}

/// A layer, from which cases are made.
#[derive(Clone, Copy)]
struct Head<'a> {
    dtype: DType,
    tokens: &'a [usize],
    hidden: usize,
    classes: usize,
}

impl Head<'_> {
    fn rows(self) -> usize {
        self.tokens.iter().product()
    }

    /// The rows that [`Self::loss`] does not ignore.
    fn kept(self) -> i64 {
        (self.rows() - (self.rows() + 1) / 3) as i64
    }

    /// No gradient yet. Every third row is ignored, and the first has the last class.
    fn loss(self, reduction: &str) -> Case {
        let Self { dtype, tokens, hidden, classes } = self;
        let labels = tensor(pick(hidden, &[I64, I32]), tokens).uniform(0.0, classes as f64);
        let labels = labels.with((0..self.rows()).take(1), classes as f64 - 1.0);
        Case::new(&OP)
            .tensor(X, tensor(dtype, &[tokens, &[hidden]].concat()))
            .tensor(WEIGHT, tensor(dtype, &[classes, hidden]).normal(0.0, 2.0 / (hidden as f64).sqrt()))
            .tensor(LABELS, labels.with((1..self.rows()).step_by(3), -100.0))
            .tensor(LOSS, tensor(F32, if reduction == "none" { tokens } else { &[] }))
            .choice(REDUCTION, reduction)
    }

    fn with_gradients(self, case: Case, slots: &[Slot], dtype: DType) -> Case {
        slots.iter().fold(case, |case, &slot| {
            let shape = match slot {
                _ if slot == DX => [self.tokens, &[self.hidden]].concat(),
                _ if slot == DWEIGHT => vec![self.classes, self.hidden],
                _ => vec![self.classes],
            };
            case.when(slot == DBIAS, |case| self.with_bias(case))
                .tensor(slot, tensor(dtype, &shape).fill(Fill::Poison))
        })
    }

    fn with_bias(self, case: Case) -> Case {
        case.tensor(BIAS, tensor(self.dtype, &[self.classes]))
    }

    fn trained(self, reduction: &str) -> Case {
        self.with_gradients(self.loss(reduction), &[DX, DWEIGHT], self.dtype)
    }

    /// A budget that holds the logits of one in `chunks` of `rows`, and a little more.
    fn in_chunks(self, case: Case, rows: usize, chunks: usize) -> Case {
        let dx_sum = if self.classes >= 1024 { 4 * self.hidden } else { 0 };
        let per_row = (self.classes.next_multiple_of(64) + self.hidden) * self.dtype.size() + dx_sum;
        let has = |slot| usize::from(case.specs_in(slot).is_some());
        let compacted = if rows < self.rows() { rows * (4 * self.hidden + 32) } else { 0 };
        let budget = 4096 + has(DBIAS) * 4 * self.classes + compacted + per_row * rows.div_ceil(chunks);
        case.integer(SCRATCH_BUDGET, budget as i64)
    }

    fn with_option(self, turn: usize) -> Case {
        let (mean, rows) = (self.trained("mean"), self.rows());
        let weights = |dtype| tensor(dtype, &[self.classes]).uniform(0.1, 2.0);
        match turn % OPTIONS {
            0 => mean,
            1 => self.trained("sum"),
            2 => self.trained("none"),
            3 => with_dloss(self.trained("none")),
            4 => with_dloss(mean),
            5 => mean.scalar(GRAD_SCALE, -1024.0),
            6 => mean.scalar(LABEL_SMOOTHING, 0.1),
            7 => mean.scalar(Z_LOSS, 0.01),
            8 => mean.scalar(SOFTCAP, 3.0),
            9 => mean.scalar(LOGIT_SCALE, 0.125),
            10 => mean.tensor(CLASS_WEIGHT, weights(self.dtype)),
            11 => single(mean, DIVISOR, 1000.0),
            12 => self.with_bias(mean),
            13 => self.with_gradients(mean, &[DBIAS], self.dtype),
            14 => self.with_gradients(mean, &[DX, DWEIGHT, DBIAS], F32),
            15 => accumulating(self.with_gradients(mean, &[DBIAS], self.dtype)),
            16 => accumulating(self.with_gradients(self.loss("mean"), &[DWEIGHT], F32)),
            17 => self.with_gradients(self.loss("mean"), &[DX], self.dtype),
            18 => self.with_gradients(self.loss("sum"), &[DBIAS], F32),
            19 => self.loss("mean"),
            20 => self.with_bias(self.loss("none")),
            21 => mean.map(LABELS, |labels| labels.with((1..rows).step_by(3), 0.0)).integer(IGNORE_INDEX, 0),
            22 => with_dloss(with_every_option(
                self.with_gradients(self.trained("none"), &[DBIAS], F32),
                weights(F32),
            )),
            _ => {
                let case = accumulating(self.with_gradients(mean, &[DWEIGHT, DBIAS], F32));
                single(with_dloss(with_every_option(case, weights(F32))), DIVISOR, 300.0)
                    .scalar(GRAD_SCALE, 64.0)
            }
        }
    }
}

/// How many cases [`Head::with_option`] has.
const OPTIONS: usize = 24;
const SMALL: Head<'static> = Head { dtype: F32, tokens: &[96], hidden: 24, classes: 280 };

fn small(dtype: DType) -> Head<'static> {
    Head { dtype, ..SMALL }
}

fn accumulating(case: Case) -> Case {
    [DWEIGHT, DBIAS]
        .into_iter()
        .fold(case, |case, slot| case.map(slot, |held| held.normal(0.0, 0.02)))
        .flag(ACCUMULATE)
}

/// Each option in one chunk, in several, and with compaction, in each dtype in turn.
fn option_cases() -> impl Iterator<Item = Case> {
    (0..OPTIONS).flat_map(|option| {
        (0..3).map(move |manner| {
            let head = small(pick(option + manner, DType::FLOATS));
            let (case, bound) = (head.with_option(option), head.kept() + pick(option, &[0, 5]));
            let case = match manner {
                0 => case,
                1 => head.in_chunks(case, head.rows(), pick(option, &[3, 8])),
                _ => head.in_chunks(
                    case.integer(MAX_KEPT_ROWS, bound),
                    bound as usize,
                    pick(option / 2, &[1, 3]),
                ),
            };
            let quick = [(1, 2), (17, 0), (19, 0), (21, 0), (15, 1), (22, 2), (23, 1), (23, 2)];
            case.tier(if quick.contains(&(option, manner)) { Quick } else { Full })
        })
    })
}

fn sized_cases() -> Vec<Case> {
    // The tokens, hidden size, classes and chunks.
    let sizes: &[(_, (&[usize], _, _, _))] = &[
        (Quick, (&[2, 3, 5], 7, 275, 1)),
        (Full, (&[], 33, 5, 1)),
        (Full, (&[1], 1, 1, 1)),
        (Full, (&[3, 67], 129, 1031, 3)),
        (Full, (&[300], 64, 4096, 5)),
        (Full, (&[9], 16, 50257, 4)),
        (Full, (&[5], 8, 128_256, 5)),
        (Full, (&[24], 2048, 256, 1)),
    ];
    let case = |(turn, dtype, tier, &(tokens, hidden, classes, chunks)): (usize, _, _, &(_, _, _, usize))| {
        let head = Head { dtype, tokens, hidden, classes };
        let case = head.with_option(pick(turn, &[22, 0, 14, 3, 23]));
        case.when(chunks > 1, |case| head.in_chunks(case, head.rows(), chunks)).tier(tier)
    };
    sweep(sizes).map(case).collect()
}

/// Flat logits, whose gradient off the target is 1 / (8192 · 32000): below the least f16.
fn underflow_cases() -> Vec<Case> {
    let head = Head { dtype: F16, tokens: &[2], hidden: 8, classes: 32000 };
    let flat = |dtype, grad_scale| {
        (head.with_gradients(head.loss("mean"), &[DX, DWEIGHT], dtype))
            .map(X, |x| x.values(&[0.5, 0.0]))
            .map(WEIGHT, |weight| weight.values(&[0.0, 1.0]))
            .tensor(LABELS, tensor(I64, &[2]).values(&[31999.0, 7.0]))
            .scalar(GRAD_SCALE, grad_scale)
            .named("pitfall-f16-underflow")
    };
    vec![
        single(flat(F16, 65536.0), DIVISOR, 8192.0),
        single(flat(F32, 1.0), DIVISOR, 8192.0),
        flat(F16, 65536.0).tiled(&[X, LABELS, DX], 4096).tier(Full),
    ]
}

fn cases() -> Vec<Case> {
    let (f32, f16, bf16) = (small(F32), small(F16), small(Bf16));
    let chunked = |head: Head<'_>, reduction| head.in_chunks(head.trained(reduction), head.rows(), 3);
    let bounded = |head: Head<'_>, option, bound| head.with_option(option).integer(MAX_KEPT_ROWS, bound);
    let ignored =
        |case: Case| case.map(LABELS, |labels| labels.with(0..96, -100.0)).named("pitfall-all-ignored");
    let bad = |case: Case| {
        case.map(LABELS, |labels| labels.with([71], 280.0).with([90], -1.0)).named("pitfall-bad-label")
    };
    let strided = |case: Case, place| {
        [X, WEIGHT, DX, DWEIGHT]
            .into_iter()
            .fold(case, |case, slot| case.map(slot, |spec| spec.placed(place)))
    };
    let long = |dtype, option| {
        let head = Head { dtype, tokens: &[2000], hidden: 8, classes: 64 };
        head.in_chunks(head.with_option(option), head.rows(), 30).named("f32-accumulator")
    };
    // Some labels are among the classes past the last whole vector.
    let odd_vocabulary = |dtype, option| {
        let case = Head { dtype, tokens: &[6], hidden: 8, classes: 1027 }.with_option(option);
        case.map(LABELS, |labels| labels.with([0], 1026.0).with([3], 1024.0)).named("odd-vocabulary")
    };
    let no_rows =
        |dtype, option| Head { dtype, tokens: &[0], ..SMALL }.with_option(option).named("pitfall-empty");
    let mut cases = vec![
        (Head { dtype: Bf16, tokens: &[3], hidden: 4096, classes: 16 }.trained("mean"))
            .tiled(&[X, LABELS, DX], PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
        long(Bf16, 0),
        long(F16, 15).tier(Full),
        odd_vocabulary(Bf16, 0),
        odd_vocabulary(F16, 14).tier(Full),
        odd_vocabulary(F32, 22).tier(Full),
        bounded(bf16, 0, 96).named("loose-bound").tier(Full),
        bounded(f32, 0, 1000).named("loose-bound").tier(Full),
        bounded(f32, 0, f32.kept() - 1).named("low-bound"),
        bounded(f16, 3, 10).named("low-bound"),
        bounded(bf16, 15, 10).named("low-bound").tier(Full),
        bounded(f32, 0, 0).named("low-bound").tier(Full),
        ignored(chunked(f16, "mean")),
        ignored(bounded(f32, 14, 0)),
        ignored(bounded(f16, 3, 0)).tier(Full),
        ignored(bounded(bf16, 15, 8)).tier(Full),
        bad(chunked(f32, "mean")),
        bad(chunked(bf16, "none")).tier(Full),
        bad(bounded(f16, 2, 70)).tier(Full),
        no_rows(F16, 14),
        no_rows(Bf16, 15).tier(Full),
        no_rows(F32, 3).tier(Full),
        Head { hidden: 0, ..SMALL }.with_option(13).named("pitfall-empty").tier(Full),
        strided(chunked(bf16, "mean"), Padded),
        strided(bounded(f16, 3, 70), Ragged).tier(Full),
        strided(chunked(f32, "sum"), Ragged).tier(Full),
        f32.trained("mean").map(WEIGHT, |weight| weight.strides(&[1, 280])).tier(Full),
        f32.trained("mean").map(X, |x| x.strides(&[1, 96])).may_refuse(),
        f32.with_option(3)
            .map(DLOSS, |dloss| dloss.strides(&[0]))
            .named("pitfall-strided-gradient")
            .may_refuse(),
    ];
    cases.extend([f32, f16, bf16].map(|head| chunked(head, "mean").named("gemm-and-loss-alone")));
    option_cases().chain(sized_cases()).chain(underflow_cases()).chain(cases).collect()
}
