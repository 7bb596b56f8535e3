//! The ops that pick columns from rows.

use kernary_core::DType::{self, Bf16, F16, F32, I32};
use kernary_core::ops::{argmax, sample, top_k};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::PAST_2_POW_31;
use crate::Tier::{Full, Huge};
use crate::approx::{Approx, exact};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Padded, Ragged};
use crate::spec::{Spec, tensor};

pub(super) static TOP_K: OpSuite = OpSuite { op: &top_k::OP, cases: top_k_cases, oracle: top_k_oracle };
pub(super) static ARGMAX: OpSuite = OpSuite { op: &argmax::OP, cases: argmax_cases, oracle: argmax_oracle };
pub(super) static SAMPLE: OpSuite = OpSuite { op: &sample::OP, cases: sample_cases, oracle: sample_oracle };

/// How far off a kernel's sum of weights may be, as a share of their total.
const SLACK: f64 = 2e-5;

/// The columns, by a stable sort.
fn ranked(row: &[f64]) -> Vec<usize> {
    let key = |column: usize| if row[column].is_nan() { (true, 0.0) } else { (false, row[column]) };
    let mut columns = Vec::from_iter(0..row.len());
    columns.sort_by(|&a, &b| key(b).partial_cmp(&key(a)).expect("no key is NaN"));
    columns
}

fn top_k_oracle(args: &Args<'_>) -> Expected {
    use top_k::*;
    let ((rows, n), k, x) = (args.rows(X), args.rows(INDICES).1, args.values(X));
    let [indices, values] = by_row(rows, |row| {
        let best = &ranked(&x[row * n..][..n])[..k];
        [
            best.iter().map(|&at| exact(at as f64)).collect(),
            best.iter().map(|at| exact(x[row * n + at])).collect(),
        ]
    });
    Expected::default().near(INDICES, indices).near(VALUES, values)
}

fn argmax_oracle(args: &Args<'_>) -> Expected {
    let (n, x) = (args.rows(argmax::X).1, args.values(argmax::X));
    Expected::default()
        .near(argmax::INDICES, x.chunks_exact(n).map(|row| exact(ranked(row)[0] as f64)).collect())
}

fn draw(logits: &[f64], temperature: f64, top_k: usize, top_p: f64, share: f64) -> usize {
    let order = ranked(logits);
    let weight = |logit: f64| ((logit - logits[order[0]]) / temperature).exp();
    let total =
        |floor: f64| logits.iter().filter(|&&logit| logit >= floor).map(|&logit| weight(logit)).sum::<f64>();
    let mut floor = logits[order[top_k.min(logits.len()) - 1]];
    let (whole, mut above) = (total(floor), 0.0);
    for logit in order.iter().map(|&column| logits[column]).filter(|_| top_p < 1.0) {
        above += weight(logit);
        if above >= top_p * whole {
            floor = floor.max(logit);
            break;
        }
    }
    let mut left = share * total(floor);
    let mut kept =
        (0..logits.len()).filter(|&column| logits[column] >= floor && weight(logits[column]) > 0.0);
    let last = kept.clone().next_back();
    let passes = |&column: &usize| {
        left -= weight(logits[column]);
        left < 0.0
    };
    kept.find(passes).or(last).expect("the greatest is kept")
}

fn sample_oracle(args: &Args<'_>) -> Expected {
    use sample::*;
    let ((rows, n), logits, counters) = (args.rows(LOGITS), args.values(LOGITS), args.integers(COUNTERS));
    let (temperature, top_p, top_k) =
        (args.scalar(TEMPERATURE).value, args.scalar(TOP_P).value, args.integer(TOP_K) as usize);
    let is_bad = |row: usize| !logits[row * n + ranked(&logits[row * n..][..n])[0]].is_finite();
    let [tokens] = by_row(rows, |row| {
        let (logits, share) =
            (&logits[row * n..][..n], f64::from(uniform(args.integer(SEED), counters[row] as i32, row)));
        if is_bad(row) || temperature == 0.0 {
            return [vec![exact(if is_bad(row) { 0.0 } else { ranked(logits)[0] as f64 })]];
        }
        let cuts = if top_p < 1.0 { [top_p - SLACK, top_p + SLACK] } else { [1.0; 2] };
        let drawn = cuts.map(|top_p| {
            [-SLACK, SLACK].map(|off| draw(logits, temperature, top_k, top_p, share + off) as f64)
        });
        let drawn = drawn.as_flattened().iter().copied();
        [vec![Approx::between(drawn.clone().fold(f64::MAX, f64::min), drawn.fold(0.0, f64::max))]]
    });
    let counters = counters.iter().map(|&counter| exact((counter as i32).wrapping_add(1).into())).collect();
    let faults =
        (0..rows).filter(|&row| is_bad(row)).map(|row| Fault::new(FaultKind::Logits, row as u64, 0, 0));
    Expected::default().near(TOKENS, tokens).near(COUNTERS, counters).faults(faults)
}

fn leading(x: &Spec) -> Vec<usize> {
    x.layout.shape().split_last().map_or_else(Vec::new, |(_, leading)| leading.to_vec())
}

fn top_k_case(x: Spec, k: usize) -> Case {
    let (shape, dtype) = ([leading(&x), vec![k]].concat(), x.layout.dtype());
    (Case::new(&top_k::OP).tensor(top_k::X, x))
        .tensor(top_k::INDICES, tensor(I32, &shape))
        .tensor(top_k::VALUES, tensor(dtype, &shape))
}

fn argmax_case(x: Spec) -> Case {
    Case::new(&argmax::OP).tensor(argmax::INDICES, tensor(I32, &leading(&x))).tensor(argmax::X, x)
}

fn sample_case(logits: Spec) -> Case {
    use sample::*;
    let per_row = tensor(I32, &leading(&logits));
    Case::new(&OP)
        .tensor(LOGITS, logits)
        .tensor(COUNTERS, per_row.clone().uniform(-9.0, 1e6))
        .tensor(TOKENS, per_row)
}

fn special(dtype: DType) -> Spec {
    let values = [-0.0, 0.0, f64::NEG_INFINITY, f64::NAN, -2.0, f64::INFINITY, -f64::NAN, -2.0, 0.0];
    tensor(dtype, &[5, 7]).values(&values)
}

fn top_k_cases() -> Vec<Case> {
    use top_k::*;
    vec![
        top_k_case(tensor(Bf16, &[2, 3, 300]), 9),
        top_k_case(tensor(F32, &[2, 2100]).placed(Ragged), 3).without(&[VALUES]),
        top_k_case(special(F32), 7).named("ties-and-nans"),
        top_k_case(tensor(Bf16, &[2, 0]), 0).named("pitfall-empty"),
        top_k_case(tensor(Bf16, &[2, 5]), 0).named("pitfall-empty"),
        top_k_case(special(F16), 2).named("ties-and-nans").tier(Full),
        top_k_case(tensor(Bf16, &[2, 150_001]), 50).tier(Full),
        top_k_case(tensor(F16, &[3000, 64]), 8).map(INDICES, |indices| indices.placed(Padded)).tier(Full),
        top_k_case(tensor(Bf16, &[3, 4096]), 2)
            .tiled(OP.slots(), PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ]
}

fn argmax_cases() -> Vec<Case> {
    let huge = argmax_case(tensor(Bf16, &[3, 4096])).tiled(argmax::OP.slots(), PAST_2_POW_31);
    vec![
        argmax_case(tensor(Bf16, &[2, 3, 300])),
        argmax_case(tensor(F32, &[1])),
        argmax_case(special(F32)).named("ties-and-nans"),
        argmax_case(tensor(Bf16, &[2, 150_001]).with([149_000, 70_000, 300_001], 9.0))
            .named("ties-across-blocks")
            .tier(Full),
        argmax_case(tensor(F16, &[0, 4])).named("pitfall-empty"),
        huge.named("pitfall-32-bit-offset").tier(Huge),
    ]
}

fn sample_cases() -> Vec<Case> {
    use sample::*;
    let logits = |dtype, shape: &[usize]| tensor(dtype, shape).normal(-1.0, 3.0);
    let huge =
        sample_case(logits(Bf16, &[3, 4096])).scalar(TEMPERATURE, 0.0).tiled(OP.slots(), PAST_2_POW_31);
    vec![
        sample_case(logits(Bf16, &[4, 5, 70]).with((0..1400).step_by(3), f64::NEG_INFINITY)),
        sample_case(logits(F32, &[9, 40]).placed(Ragged))
            .scalar(TEMPERATURE, 3.0)
            .scalar(TOP_P, 0.6)
            .integer(TOP_K, 7)
            .integer(SEED, -5),
        sample_case(logits(Bf16, &[2, 2100])).scalar(TOP_P, 0.9).integer(SEED, 1 << 40),
        sample_case(logits(Bf16, &[3, 70])).scalar(TEMPERATURE, 0.0),
        sample_case(logits(Bf16, &[3, 70])).scalar(TOP_P, 0.0),
        sample_case(tensor(F32, &[30, 6]).values(&[1.0, -0.0, 0.0, 1.0, -3.0, 0.0]))
            .integer(TOP_K, 3)
            .named("ties"),
        sample_case(logits(F32, &[3, 4]).with([5], f64::NAN)).named("no-distribution"),
        sample_case(logits(F32, &[3, 4]).with(8..12, f64::NEG_INFINITY)).named("no-distribution"),
        sample_case(logits(F32, &[0, 4])).named("pitfall-empty"),
        sample_case(logits(F16, &[40, 300])).scalar(TEMPERATURE, 1e-30).tier(Full),
        sample_case(logits(F16, &[40, 300])).scalar(TEMPERATURE, 0.7).scalar(TOP_P, 0.5).tier(Full),
        sample_case(logits(Bf16, &[3, 262_144])).scalar(TOP_P, 0.95).integer(TOP_K, 1000).tier(Full),
        huge.named("pitfall-32-bit-offset").tier(Huge),
    ]
}
