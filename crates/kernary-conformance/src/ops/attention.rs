//! Attention, its gradients, and its cache.

use std::ops::Range;

use kernary_core::DType::{self, Bf16, F16, F32, I32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::{attention, attention_backward, families};

use super::OpSuite;
use super::shapes::PAST_2_POW_31;
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, dot, exact, rounding_error, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};
use crate::spec::Place::Ragged;
use crate::spec::{Spec, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &attention::OP, cases: || cases(&attention::OP), oracle: forward };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &attention_backward::OP, cases: || cases(&attention_backward::OP), oracle: backward };

pub(super) fn dims(args: &Args<'_>, slot: Slot) -> [usize; 4] {
    args.array(slot).shape[..].try_into().expect("a tensor of heads")
}

/// How a query weighs one head's keys.
pub(super) struct Scoring {
    dtype: DType,
    scale: Approx,
    softcap: Option<Approx>,
}

impl Scoring {
    pub(super) fn new(args: &Args<'_>, [q, scale, softcap]: [Slot; 3]) -> Self {
        let given = |slot| Some(args.scalar(slot)).filter(|scalar| scalar.value.is_finite());
        let usual = Approx::constant(1.0 / (dims(args, q)[3] as f64).sqrt());
        Self { dtype: args.dtype(q), scale: given(scale).unwrap_or(usual), softcap: given(softcap) }
    }

    /// With the slope of the cap.
    fn score(&self, q: &[impl Into<Approx> + Copy], k: &[f64]) -> [Approx; 2] {
        let product = dot(q, k) * self.scale;
        self.softcap.map_or([product, exact(1.0)], |cap| {
            let squashed = (product / cap).tanh();
            [squashed * cap, exact(1.0) - squashed * squashed]
        })
    }

    /// A weight that may be rounded before it is multiplied.
    fn rounded(&self, weight: Approx) -> Approx {
        weight.widened(rounding_error(weight.value.abs() + weight.error, self.dtype))
    }

    /// The result and its `lse`, given the rows of the keys and values that `q` sees.
    pub(super) fn attend(
        &self,
        q: &[impl Into<Approx> + Copy],
        [k, v]: [&[f64]; 2],
        sink: f64,
    ) -> [Vec<Approx>; 2] {
        let scores = Vec::from_iter(k.chunks_exact(q.len()).map(|k| self.score(q, k)[0]));
        let top = scores.iter().map(|score| score.value).fold(sink, f64::max);
        if top == f64::NEG_INFINITY && scores.is_empty() {
            return [vec![exact(0.0); q.len()], vec![exact(top)]];
        }
        let powers = Vec::from_iter(scores.iter().map(|&score| (score - top).exp()));
        let total =
            sum(powers.iter().copied().chain(sink.is_finite().then(|| (exact(sink) * 1.0 - top).exp())));
        let weights = Vec::from_iter(powers.iter().map(|&power| self.rounded(power / total)));
        let (columns, len) = (transposed(v, weights.len(), q.len()), weights.len());
        [
            (0..q.len()).map(|lane| dot(&weights, &columns[lane * len..][..len])).collect(),
            vec![total.ln() + top],
        ]
    }
}

/// What both passes read.
struct Problem {
    shape: [usize; 4],
    group: usize,
    keys: usize,
    tensors: [Vec<f64>; 3],
    sinks: Vec<f64>,
    /// For each query of each sequence.
    seen: Vec<Range<usize>>,
    scoring: Scoring,
}

impl Problem {
    fn new(args: &Args<'_>) -> Self {
        let slots = families::Attention::of(args.case.op);
        let (shape @ [batch, heads, queries, _], [_, kv_heads, keys, _]) =
            (dims(args, slots.q), dims(args, slots.k));
        let (window, is_causal) = (args.integer(slots.window), args.flag(slots.causal));
        let ranges = args.has(slots.key_ranges).then(|| args.integers(slots.key_ranges));
        let seen = (0..batch * queries).map(|at| {
            let position = (at % queries + keys) as i64 - queries as i64;
            let mut seen = (0..keys).filter(|&key| {
                let key = key as i64;
                (position - key).abs() < window
                    && (!is_causal || key <= position)
                    && ranges
                        .as_ref()
                        .is_none_or(|ranges| (ranges[2 * at]..ranges[2 * at + 1]).contains(&key))
            });
            seen.next().map_or(0..0, |first| first..first + 1 + seen.count())
        });
        Self {
            shape,
            group: heads / kv_heads,
            keys,
            tensors: [slots.q, slots.k, slots.v].map(|slot| args.values(slot)),
            sinks: args.values_or(slots.sinks, f64::NEG_INFINITY, heads),
            seen: seen.collect(),
            scoring: Scoring::new(args, [slots.q, slots.scale, slots.softcap]),
        }
    }

    /// A row of `q`, the keys that it sees, and their rows of `k` and `v`.
    fn row(&self, row: usize) -> (&[f64], Range<usize>, [&[f64]; 2]) {
        let ([_, heads, queries, dim], [q, k, v]) = (self.shape, &self.tensors);
        let seen = self.seen[row / queries / heads * queries + row % queries].clone();
        let first = row / queries / self.group * self.keys + seen.start;
        (&q[row * dim..][..dim], seen.clone(), [k, v].map(|all| &all[first * dim..][..seen.len() * dim]))
    }
}

fn forward(args: &Args<'_>) -> Expected {
    let problem = Problem::new(args);
    let [batch, heads, queries, _] = problem.shape;
    let [y, lse] = by_row(batch * heads * queries, |row| {
        let (q, _, seen) = problem.row(row);
        problem.scoring.attend(q, seen, problem.sinks[row / queries % heads])
    });
    Expected::default().near(attention::Y, y).near(attention::LSE, lse)
}

fn backward(args: &Args<'_>) -> Expected {
    use attention_backward::*;
    let (problem, [y, dy, lse]) = (Problem::new(args), [Y, DY, LSE].map(|slot| args.values(slot)));
    let Problem { shape: [batch, heads, queries, dim], keys, ref scoring, .. } = problem;
    let y_dot_dy = |row: usize| dot(&y[row * dim..][..dim], &dy[row * dim..][..dim]);
    // The first two have an entry for each row and key.
    let [weights, dscores, dq] = by_row(batch * heads * queries, |row| {
        let ((q, seen, [k, v]), y_dot_dy) = (problem.row(row), y_dot_dy(row));
        let (mut weights, mut dscores) = (vec![exact(0.0); keys], vec![exact(0.0); keys]);
        for (key, (k, v)) in seen.clone().zip(k.chunks_exact(dim).zip(v.chunks_exact(dim))) {
            let [score, slope] = scoring.score(q, k);
            let weight = (score - exact(lse[row]) * 1.0).exp();
            weights[key] = scoring.rounded(weight);
            dscores[key] = scoring.rounded(weight * (dot(&dy[row * dim..][..dim], v) - y_dot_dy) * slope);
        }
        let (columns, len) = (transposed(k, seen.len(), dim), seen.len());
        let dq = (0..dim)
            .map(|lane| dot(&dscores[seen.clone()], &columns[lane * len..][..len]) * scoring.scale)
            .collect();
        [weights, dscores, dq]
    });
    let (rows, groups) = (problem.group * queries, batch * heads / problem.group);
    let gradient = |factors: &[Approx], data: &[f64], scale: Approx| {
        let columns =
            Vec::from_iter((0..groups).map(|group| transposed(&data[group * rows * dim..], rows, dim)));
        let [sums] = by_row(groups * keys, |at| {
            let factors =
                Vec::from_iter((0..rows).map(|row| factors[(at / keys * rows + row) * keys + at % keys]));
            [(0..dim).map(|lane| dot(&factors, &columns[at / keys][lane * rows..][..rows]) * scale).collect()]
        });
        sums
    };
    let dsinks = (0..heads).map(|head| {
        let rows = (0..batch * queries).map(|at| (at / queries * heads + head) * queries + at % queries);
        -sum(rows.map(|row| (exact(problem.sinks[head]) * 1.0 - exact(lse[row]) * 1.0).exp() * y_dot_dy(row)))
    });
    let expected =
        Expected::default().near(DQ, dq).near(DK, gradient(&dscores, &problem.tensors[0], scoring.scale));
    expected
        .near(DV, gradient(&weights, &dy, exact(1.0)))
        .near(DSINKS, dsinks.filter(|_| args.has(DSINKS)).collect())
}

/// A tensor of heads that lies as `[batch, seq, heads, dim]`.
pub(crate) fn by_token(spec: Spec) -> Spec {
    let &[_, heads, seq, dim] = spec.layout.shape() else { unreachable!("a tensor of heads") };
    spec.strides(&[seq * heads * dim, dim, heads * dim, 1])
}

pub(crate) fn heads_slots(op: &OpDef) -> impl Iterator<Item = Slot> + use<> {
    let &families::Attention { q, k, v, y, dy, dq, dk, dv, .. } = families::Attention::of(op);
    [q, k, v, y, dy, dq, dk, dv].into_iter().filter(Slot::exists)
}

/// The backward pass gets any `y`, and an `lse` of a likely size: its formula does not ask that they fit the rest.
pub(crate) fn case(
    op: &'static OpDef,
    dtype: DType,
    [batch, heads, kv_heads, queries, keys, dim]: [usize; 6],
) -> Case {
    let slots = families::Attention::of(op);
    let case = heads_slots(op).fold(Case::new(op), |case, slot| {
        let is_of_keys = [slots.k, slots.v, slots.dk, slots.dv].contains(&slot);
        case.tensor(
            slot,
            tensor(
                dtype,
                &if is_of_keys { [batch, kv_heads, keys, dim] } else { [batch, heads, queries, dim] },
            ),
        )
    });
    let lse = tensor(F32, &[batch, heads, queries]);
    let case = case.map(slots.dy, |dy| dy.normal(0.3, 1.0));
    case.tensor(slots.lse, if slots.dy.exists() { lse.uniform(2.0, 5.0) } else { lse })
}

/// `range` gives the two ends for a sequence and a query.
pub(crate) fn with_ranges(case: Case, range: impl Fn(usize, usize) -> [f64; 2]) -> Case {
    let slots = families::Attention::of(case.op);
    let &[batch, _, queries, _] = case.specs_in(slots.q).expect("a required slot")[0].layout.shape() else {
        unreachable!()
    };
    let ends = Vec::from_iter((0..batch * queries).flat_map(|at| range(at / queries, at % queries)));
    case.tensor(slots.key_ranges, tensor(I32, &[batch, queries, 2]).values(&ends))
}

pub(crate) fn with_sinks(case: Case, dtype: DType) -> Case {
    let slots = families::Attention::of(case.op);
    let sinks = tensor(dtype, &case.specs_in(slots.q).expect("a required slot")[0].layout.shape()[1..2]);
    case.tensor(slots.sinks, sinks.clone().normal(2.0, 1.0))
        .when(slots.dsinks.exists(), |case| case.tensor(slots.dsinks, sinks))
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let slots = families::Attention::of(op);
    let plain = |dtype, size| case(op, dtype, size);
    let causal = |dtype, size| plain(dtype, size).flag(slots.causal);
    let laid =
        |case: Case, lay: fn(Spec) -> Spec| heads_slots(op).fold(case, |case, slot| case.map(slot, lay));
    let capped = |case: Case| case.scalar(slots.softcap, 2.5).scalar(slots.scale, 0.3);
    // Sequences of 37 and 150 tokens, in turn, and at the start some padding that sees nothing.
    let packed = |case| {
        with_ranges(case, |sequence, query| {
            let (lap, within) = ((query / 187 * 187) as f64, query % 187);
            if query < 3 * sequence {
                [0.0; 2]
            } else if within < 37 {
                [lap, lap + 37.0]
            } else {
                [lap + 37.0, lap + 187.0]
            }
        })
    };
    let cached = |case| with_ranges(case, |sequence, query| [-4.0, (sequence * 101 + query + 30) as f64]);
    let quick = [
        laid(causal(Bf16, [1, 2, 1, 139, 139, 16]), by_token),
        with_sinks(capped(packed(plain(F16, [2, 1, 1, 70, 70, 8]))), F32),
        with_sinks(cached(plain(Bf16, [2, 4, 1, 1, 260, 16])), Bf16),
        plain(F32, [1, 2, 1, 1, 520, 8]).named("split-keys"),
        laid(causal(F32, [2, 2, 2, 9, 5, 3]), |spec| spec.placed(Ragged)).integer(slots.window, 3),
        plain(Bf16, [1, 1, 1, 64, 3, 136]),
        capped(causal(F16, [1, 2, 2, 5, 5, 8])),
        plain(F32, [1, 1, 1, 5, 5, 8]).scalar(slots.softcap, 1e6).named("large-cap"),
        plain(Bf16, [0, 1, 1, 4, 4, 8]).named("pitfall-empty"),
        plain(Bf16, [1, 2, 1, 0, 4, 8]).named("pitfall-empty"),
        plain(Bf16, [1, 2, 1, 4, 0, 8]).named("pitfall-empty"),
        // Each step's greatest score is far above the last one's.
        plain(Bf16, [1, 1, 1, 64, 300, 8])
            .map(slots.q, |q| q.uniform(1.0, 2.0))
            .map(slots.k, |k| k.values(&Vec::from_iter((0..2400).map(|at| f64::from(at / 8) / 16.0 - 18.0))))
            .named("rising-scores"),
    ];
    let full = [
        laid(causal(Bf16, [2, 4, 2, 300, 300, 128]), by_token),
        causal(F16, [1, 2, 2, 200, 517, 64]),
        causal(Bf16, [1, 2, 1, 333, 150, 64]).named("more-queries-than-keys"),
        plain(F16, [1, 3, 1, 129, 257, 80]),
        causal(Bf16, [1, 2, 1, 260, 260, 256]).integer(slots.window, 100),
        plain(F16, [1, 1, 1, 400, 400, 192]).integer(slots.window, 65),
        capped(causal(Bf16, [1, 2, 2, 200, 200, 128])),
        capped(causal(Bf16, [1, 1, 1, 150, 150, 256])),
        packed(causal(Bf16, [2, 2, 1, 500, 500, 64])),
        with_sinks(packed(plain(F32, [2, 2, 1, 200, 200, 72])), F32),
        cached(plain(F16, [3, 7, 1, 1, 5000, 128])),
        cached(plain(Bf16, [2, 8, 2, 6, 700, 256])),
        causal(Bf16, [1, 6, 1, 9, 2100, 96]),
        causal(Bf16, [70, 3, 3, 130, 130, 8]).named("many-tiles"),
        causal(Bf16, [70, 3, 3, 400, 130, 8]).named("tiles-that-see-nothing"),
        plain(Bf16, [1, 1, 1, 70, 70, 16]).scalar(slots.softcap, 1e24).named("large-cap"),
        causal(F32, [1, 1, 1, 1, 20_000, 4]),
        causal(Bf16, [2, 2, 2, 70, 70, 16]).map(slots.k, |k| k.strides(&[0, 0, 16, 1])),
        causal(F16, [1, 2, 1, 70, 70, 7]).map(slots.v, |v| v.strides(&[0, 0, 1, 70])).may_refuse(),
    ];
    let huge = [causal(Bf16, [3, 2, 2, 64, 64, 32]), cached(plain(Bf16, [3, 1, 1, 1, 64, 64]))].map(|case| {
        let tiled = Vec::from_iter(heads_slots(op).chain([slots.lse, slots.key_ranges]));
        case.tiled(&tiled, PAST_2_POW_31).named("pitfall-32-bit-offset").tier(Huge)
    });
    let quick = quick.into_iter().map(|case| case.tier(Quick));
    quick.chain(full.map(|case| case.tier(Full))).chain(huge).collect()
}
