//! A mixture of experts, and its steps. Tokens choose evenly and at random.

use kernary::DType::{E2m3, F32, I32};
use kernary::ops::{
    ExpertRouting, Experts, ExpertsBackward, Fp6Experts, Fp6GroupedGemm, GatherSum, Gemm, GroupedGemm,
    GroupedOuter,
};
use kernary::{Result, Tensor, View};

use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("moe.fwd", &LAYERS, NATIVE, |w| layer(w, false)).multiplying(),
    Benchmark::new("moe.fwd+bwd", &LAYERS, NATIVE, |w| layer(w, true)).multiplying(),
    Benchmark::new("expert_routing", &LAYERS, NATIVE, routing),
    Benchmark::new("grouped_gemm", &LAYERS, NATIVE, |w| product(w, false)).multiplying(),
    Benchmark::new("grouped_outer", &LAYERS, NATIVE, |w| product(w, true)).multiplying(),
    Benchmark::new("gather_sum", &LAYERS, NATIVE, sum),
    Benchmark::new("experts", &STEPS, NATIVE, |w| generating(w, false)).multiplying(),
    Benchmark::new("fp6_experts", &STEPS, NATIVE, |w| generating(w, true)).multiplying(),
    Benchmark::new("fp6_grouped_gemm", &STEPS, NATIVE, fp6_product).multiplying(),
];

const LAYERS: Shapes = Shapes {
    forms: &["{tokens}x{hidden}x{inner}x{experts}x{chosen}"],
    accelerator: &[&["8192x2048x768x128x8"]],
    cpu: &[&["256x512x256x16x4"]],
};

/// Those of generating with Qwen3-30B-A3B.
const STEPS: Shapes = Shapes {
    accelerator: &[&["1", "16", "512"], &["x2048x768x128x8"]],
    cpu: &[&["1", "16"], &["x512x256x16x4"]],
    ..LAYERS
};

/// MXFP6 takes 6.25 bits.
const FP6_BYTES: f64 = 6.25 / 8.0;

/// The weights flush the cache, so there is one set of inputs.
const REPEATS: usize = 4;

fn choices<'a>(w: &mut Workload<'a>) -> Result<View<'a>> {
    let [tokens, _, _, experts, chosen] = w.dims();
    w.indices(tokens * chosen, experts)?.reshape(&[tokens, chosen])
}

fn weights<'a>(w: &mut Workload<'a>, shape: &[usize]) -> Result<View<'a>> {
    w.input_from(&w.distribution(|z| 0.02 * z)?, shape)
}

/// The ends, choices, tokens and places.
fn routed<'a>(w: &mut Workload<'a>, is_timed: bool) -> Result<[View<'a>; 4]> {
    let ([tokens, _, _, experts, chosen], index) = (w.dims(), choices(w)?);
    let (ends, choices) = (w.tensor(I32, &[experts])?, w.tensor(I32, &[tokens * chosen])?);
    let (sources, places) = (w.tensor(I32, &[tokens * chosen])?, w.tensor(I32, &[tokens, chosen])?);
    let call = ExpertRouting::new(index, &mut *ends, &mut *choices, &mut *sources, &mut *places);
    if is_timed { w.call(call) } else { w.prepare(call) }?;
    Ok([ends, choices, sources, places].map(|list| Tensor::view(list)))
}

fn routing(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, _, _, _, chosen] = w.dims();
    w.repeat(REPEATS, |w, _| routed(w, true).map(drop))?;
    moves((tokens * chosen * (size_of::<i64>() + 3 * size_of::<i32>())) as f64)
}

/// The first layer's product, or the gradient of its weights.
fn product(w: &mut Workload<'_>, is_gradient: bool) -> Result<Cost> {
    let ([tokens, hidden, inner, experts, chosen], [ends, _, sources, _]) = (w.dims(), routed(w, false)?);
    let (rows, stack, x) =
        ([tokens * chosen, 2 * inner], [experts, 2 * inner, hidden], w.input(&[tokens, hidden])?);
    let (given, mut c) = if is_gradient {
        (w.input(&rows)?, w.output(&stack)?)
    } else {
        (weights(w, &stack)?, w.output(&rows)?)
    };
    w.repeat(REPEATS, |w, _| match is_gradient {
        true => w.call(GroupedOuter::new(given, x, ends, c.view_mut()).b_rows(sources)),
        false => w.call(GroupedGemm::new(x, given.transpose(1, 2)?, ends, c.view_mut()).a_rows(sources)),
    })?;
    let bytes = w.bytes(&rows) + w.bytes(&stack) + w.bytes(&[tokens, hidden]);
    Ok(Cost { bytes, flops: 2.0 * rows[0] as f64 * rows[1] as f64 * hidden as f64 })
}

/// Of matrices of `[n, k]` with elements of so many `bytes`, for the experts that can be expected to be chosen.
fn cost_of_chosen(w: &Workload<'_>, [n, k]: [usize; 2], bytes: f64) -> Cost {
    let [tokens, _, _, experts, chosen] = w.dims().map(|len| len as f64);
    let (rows, elements) = (tokens * chosen, n as f64 * k as f64);
    let reached = experts * (1.0 - (1.0 - 1.0 / experts).powf(rows));
    Cost { bytes: reached * elements * bytes, flops: 2.0 * rows * elements }
}

fn fp6_weight<'a>(w: &mut Workload<'a>, [experts, n, k]: [usize; 3]) -> Result<View<'a>> {
    Ok(w.fp6_weights(E2m3, true, [experts.saturating_mul(n), k], 1)?.0[0])
}

/// The first layer's product. A few experts would stay in the cache, so each repeat has its own choices.
fn fp6_product(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, hidden, inner, experts, chosen] = w.dims();
    let (x, mut c) = (w.input(&[tokens, hidden])?, w.output(&[tokens * chosen, 2 * inner])?);
    let weight = fp6_weight(w, [experts, 2 * inner, hidden])?;
    let cost = cost_of_chosen(w, [2 * inner, hidden], FP6_BYTES);
    w.repeat(rotation(cost.bytes), |w, _| {
        let [ends, _, sources, _] = routed(w, false)?;
        w.call(Fp6GroupedGemm::new(x, weight, ends, c.view_mut()).a_rows(sources))
    })?;
    Ok(cost)
}

/// The layer with no router, likewise.
fn generating(w: &mut Workload<'_>, in_fp6: bool) -> Result<Cost> {
    let [tokens, hidden, inner, experts, chosen] = w.dims();
    let mut stack = |n, k| if in_fp6 { fp6_weight(w, [experts, n, k]) } else { weights(w, &[experts, n, k]) };
    let (gate_up, down) = (stack(2 * inner, hidden)?, stack(hidden, inner)?);
    let (x, mut y) = (w.input(&[tokens, hidden])?, w.output(&[tokens, hidden])?);
    let scales = &*w.random(F32, &[tokens, chosen])?;
    let cost = cost_of_chosen(w, [3 * inner, hidden], if in_fp6 { FP6_BYTES } else { w.bytes(&[]) });
    w.repeat(rotation(cost.bytes), |w, _| match (in_fp6, choices(w)?) {
        (true, index) => w.call(Fp6Experts::new(x, index, scales, gate_up, down, y.view_mut())),
        (false, index) => w.call(Experts::new(x, index, scales, gate_up, down, y.view_mut())),
    })?;
    Ok(cost)
}

fn sum(w: &mut Workload<'_>) -> Result<Cost> {
    let ([tokens, hidden, _, _, chosen], [.., places]) = (w.dims(), routed(w, false)?);
    let (table, mut y) = (w.input(&[tokens * chosen, hidden])?, w.output(&[tokens, hidden])?);
    let scales = &*w.random(F32, &[tokens, chosen])?;
    w.repeat(REPEATS, |w, _| w.call(GatherSum::new(table, places, y.view_mut()).weights(scales)))?;
    moves(w.bytes(&[tokens * (chosen + 1), hidden]))
}

/// The peers' layer has a router, so its products are timed too. Its choice of the top scores is not.
fn layer(w: &mut Workload<'_>, trains: bool) -> Result<Cost> {
    let ([tokens, hidden, inner, experts, chosen], index) = (w.dims(), choices(w)?);
    let (rows, first, second) = ([tokens, hidden], [experts, 2 * inner, hidden], [experts, hidden, inner]);
    let (x, dy, gate_up, down) =
        (w.input(&rows)?, w.input(&rows)?, weights(w, &first)?, weights(w, &second)?);
    let (scales, router) = (&*w.random(F32, &[tokens, chosen])?, weights(w, &[experts, hidden])?);
    let (mut y, mut scores) = (w.output(&rows)?, w.output(&[tokens, experts])?);
    let mut gradient = |dtype, shape: &[usize]| trains.then(|| w.zeros(dtype, shape)).transpose();
    let (dtype, kept) = (x.layout().dtype(), [tokens, chosen, 2 * inner]);
    let (mut kept, mut dx, mut drouter) =
        (gradient(dtype, &kept)?, gradient(dtype, &rows)?, gradient(dtype, &[experts, hidden])?);
    let (mut dscales, mut dgate_up, mut ddown) =
        (gradient(F32, &[tokens, chosen])?, gradient(dtype, &first)?, gradient(dtype, &second)?);
    w.repeat(REPEATS, |w, _| {
        w.call(Gemm::new(x, router.transpose(0, 1)?, scores.view_mut()))?;
        let forward = Experts::new(x, index, scales, gate_up, down, y.view_mut());
        let [Some(kept), Some(dx), Some(drouter), Some(dscales), Some(dgate_up), Some(ddown)] =
            [&mut kept, &mut dx, &mut drouter, &mut dscales, &mut dgate_up, &mut ddown]
        else {
            return w.call(forward);
        };
        w.call(forward.hidden(kept.view_mut()))?;
        let backward =
            ExpertsBackward::new(x, index, scales, gate_up, down, kept.view(), dy).dx(dx.view_mut());
        w.call(
            backward
                .dtop_k_weights(dscales.view_mut())
                .dgate_up_proj(dgate_up.view_mut())
                .ddown_proj(ddown.view_mut()),
        )?;
        w.call(Gemm::new(scores.view(), router, dx.view_mut()).beta(1.0))?;
        w.call(Gemm::new(scores.view().transpose(0, 1)?, x, drouter.view_mut()))
    })?;
    let passes = if trains { 3.0 } else { 1.0 };
    let flops = 2.0 * tokens as f64 * hidden as f64 * (3.0 * chosen as f64 * inner as f64 + experts as f64);
    Ok(Cost {
        bytes: passes * (w.bytes(&first) + w.bytes(&second) + 2.0 * w.bytes(&rows)),
        flops: passes * flops,
    })
}
