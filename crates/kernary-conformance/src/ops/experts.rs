//! The two passes of a mixture of experts, one choice at a time.

use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::Fault;
use kernary_core::backend::OpDef;
use kernary_core::ops::families::{Experts, Gating};
use kernary_core::ops::{experts as forward, experts_backward as backward, fp6_experts};

use super::OpSuite;
use super::expert_routing::sorted;
use super::fp6_grouped_gemm::with_weight;
use super::fp6_weight::Weight;
use super::gates::gating;
use super::grouped::by_columns;
use super::shapes::{pick, sweep};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, dot, exact, round, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};
use crate::spec::tensor;

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: || cases(&forward::OP), oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: || cases(&backward::OP), oracle: backward_oracle };
pub(super) static FP6: OpSuite = OpSuite { op: &fp6_experts::OP, cases: fp6_cases, oracle: forward_oracle };

struct Layer<'a> {
    dtype: DType,
    gate: &'a str,
    /// The experts that the host holds, the choices of each token, and the widths `H`, `2I` and `I`.
    sizes: [usize; 5],
    /// The expert of each choice, if it is here.
    experts: Vec<Option<usize>>,
    /// The choice in each place.
    choices: Vec<usize>,
    fault: Option<Fault>,
    x: Vec<f64>,
    weights: Vec<f64>,
    first: Vec<f64>,
    second: Vec<f64>,
    second_bias: Vec<f64>,
}

impl<'a> Layer<'a> {
    fn new(args: &'a Args<'_>) -> Self {
        let slots = Experts::of(args.case.op);
        let (gate, width) = (args.choice(slots.gate), args.rows(slots.x).1);
        let pairs = [(slots.gate_up_proj, slots.gate_up_scales), (slots.down_proj, slots.down_scales)];
        let [(first, first_rows, _), (second, second_rows, inner)] =
            pairs.map(|(slot, scales)| match scales.exists() {
                true => {
                    let weight = Weight::of(args, slot, scales);
                    (weight.scaled(), weight.shape[0], weight.shape[1])
                }
                false => (args.values(slot), args.rows(slot).0, args.rows(slot).1),
            });
        let outputs = if gate == "none" { inner } else { 2 * inner };
        let held = match args.array(slots.gate_up_proj).shape[..] {
            [held, _, _] => held,
            _ => (first_rows + second_rows) / (outputs + width).max(1),
        };
        let (index, count) = (args.integers(slots.top_k_index), held * args.repeats(slots.gate_up_proj, 0));
        let (choices, fault) = sorted(&index, count);
        let [x, weights] = [slots.x, slots.top_k_weights].map(|slot| args.values(slot));
        Self {
            dtype: args.dtype(slots.x),
            gate,
            sizes: [held, args.rows(slots.top_k_index).1, width, outputs, inner],
            experts: index
                .iter()
                .map(|&it| (0..count as i64).contains(&it).then(|| it as usize % held))
                .collect(),
            second_bias: args.values_or(slots.down_bias, 0.0, held * width),
            choices,
            fault,
            x,
            weights,
            first,
            second,
        }
    }

    /// The output of a first layer that is at this position in `hidden`.
    fn output_at(&self, position: usize) -> usize {
        let [.., inner] = self.sizes;
        if self.gate == "interleaved" { position % inner * 2 + position / inner } else { position }
    }

    /// The gate and what it multiplies, at each position of a row of `hidden`.
    fn pairs(&self, row: &[Approx]) -> Vec<(Approx, Option<Approx>)> {
        let [.., inner] = self.sizes;
        (0..inner).map(|at| (row[at], row.get(inner + at).copied())).collect()
    }

    /// For each token, the sum of its choices' rows.
    fn by_token(&self, tokens: usize, rows: &[Approx]) -> Vec<Approx> {
        let [_, each, width, ..] = self.sizes;
        (0..tokens * width)
            .map(|at| sum((0..each).map(|k| rows[(at / width * each + k) * width + at % width])))
            .collect()
    }

    /// For each expert, the sum over its choices of the outer products of their rows of `left` and `right`.
    fn by_expert(
        &self,
        (left, m): (&[Approx], usize),
        right: impl Fn(usize, usize) -> f64 + Sync,
        n: usize,
    ) -> Vec<Vec<Approx>> {
        let of_expert = |expert| {
            let own = Vec::from_iter(
                (0..self.experts.len()).filter(|&choice| self.experts[choice] == Some(expert)),
            );
            let right =
                Vec::from_iter((0..n).map(|j| Vec::from_iter(own.iter().map(|&choice| right(choice, j)))));
            let [sums] = by_row(m, |i| {
                let left = Vec::from_iter(own.iter().map(|choice| left[choice * m + i]));
                [right.iter().map(|right| dot(&left, right)).collect()]
            });
            sums
        };
        (0..self.sizes[0]).map(of_expert).collect()
    }
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    let (layer, gate, slots) = (Layer::new(args), gating(args), Experts::of(args.case.op));
    let Layer { dtype, sizes: [held, each, width, outputs, inner], .. } = layer;
    let first_bias = args.values_or(slots.gate_up_bias, 0.0, held * outputs);
    let [hidden, results] = by_row(layer.experts.len(), |choice| {
        let Some(expert) = layer.experts[choice] else {
            return [outputs, width].map(|len| vec![exact(0.0); len]);
        };
        let x = &layer.x[choice / each * width..][..width];
        let rows = (0..outputs).map(|at| expert * outputs + layer.output_at(at));
        let hidden = Vec::from_iter(
            rows.map(|row| (dot(x, &layer.first[row * width..][..width]) + first_bias[row]).rounded(dtype)),
        );
        let active =
            Vec::from_iter(layer.pairs(&hidden).into_iter().map(|(a, up)| gate(a, up)[0].rounded(dtype)));
        let result = |row: usize| {
            (dot(&active, &layer.second[row * inner..][..inner]) + layer.second_bias[row]).rounded(dtype)
        };
        [
            hidden,
            (expert * width..(expert + 1) * width).map(|row| result(row) * layer.weights[choice]).collect(),
        ]
    });
    let hidden =
        layer.choices.iter().flat_map(|choice| &hidden[choice * outputs..][..outputs]).copied().collect();
    Expected::default()
        .near(slots.y, layer.by_token(args.rows(slots.x).0, &results))
        .near(slots.hidden, hidden)
        .faults(layer.fault)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let (layer, gate, dy, hidden) =
        (Layer::new(args), gating(args), args.values(DY), args.exact_values(HIDDEN));
    let Layer { dtype, sizes: [held, each, width, outputs, inner], .. } = layer;
    let columns = |stack: &[f64], height, width| {
        Vec::from_iter((0..held).map(|it| transposed(&stack[it * height * width..], height, width)))
    };
    let (first, second) = (columns(&layer.first, outputs, width), columns(&layer.second, width, inner));
    let mut places = vec![0; layer.choices.len()];
    layer.choices.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);

    let [dweights, weighted, douts, parts] = by_row(places.len(), |choice| {
        let Some(expert) = layer.experts[choice] else {
            return [1, inner, outputs, width].map(|len| vec![exact(0.0); len]);
        };
        let (dy, weight) = (&dy[choice / each * width..][..width], layer.weights[choice]);
        let (mut dout, mut weighted, mut terms) = (vec![exact(0.0); outputs], Vec::new(), Vec::new());
        for (at, (a, up)) in
            layer.pairs(&hidden[places[choice] * outputs..][..outputs]).into_iter().enumerate()
        {
            let ([active, by_gate, by_up], dactive) =
                (gate(a, up), dot(dy, &second[expert][at * width..][..width]).rounded(dtype));
            for (position, slope) in
                [(at, by_gate), (inner + at, by_up)].into_iter().filter(|it| it.0 < outputs)
            {
                dout[layer.output_at(position)] = (dactive * weight * slope).rounded(dtype);
            }
            weighted.push((active * weight).rounded(dtype));
            terms.push(dactive * active);
        }
        let part =
            (0..width).map(|j| dot(&dout, &first[expert][j * outputs..][..outputs]).rounded(dtype)).collect();
        [vec![sum(terms) + dot(dy, &layer.second_bias[expert * width..][..width])], weighted, dout, part]
    });

    let of_token = |values| move |choice: usize, j: usize| Vec::as_slice(values)[choice / each * width + j];
    let weights = Vec::from_iter(layer.weights.iter().map(|&weight| exact(round(weight, dtype))));
    let mut expected =
        Expected::default().near(DX, layer.by_token(args.rows(X).0, &parts)).near(DTOP_K_WEIGHTS, dweights);
    if args.has(DGATE_UP_PROJ) {
        expected = expected
            .near(DGATE_UP_PROJ, layer.by_expert((&douts, outputs), of_token(&layer.x), width).concat());
    }
    if args.has(DDOWN_PROJ) {
        let sums = layer.by_expert((&weighted, inner), of_token(&dy), width);
        expected =
            expected.near(DDOWN_PROJ, sums.iter().flat_map(|sums| transposed(sums, inner, width)).collect());
    }
    (expected.near(DGATE_UP_BIAS, layer.by_expert((&douts, outputs), |_, _| 1.0, 1).concat()))
        .near(DDOWN_BIAS, layer.by_expert((&weights, 1), of_token(&dy), width).concat())
        .faults(layer.fault)
}

/// With every tensor set, for so many tokens, choices, experts and widths `H` and `I`. Some choices are of another device's.
pub(crate) fn full_case(
    op: &'static OpDef,
    dtype: DType,
    gate: &str,
    [tokens, each, experts, width, inner]: [usize; 5],
) -> Case {
    let (slots, outputs) = (Experts::of(op), if gate == "none" { inner } else { 2 * inner });
    let (x, chosen) = (tensor(dtype, &[tokens, width]), tensor(F32, &[tokens, each]));
    let [first, second] =
        [[experts, outputs, width], [experts, width, inner]].map(|shape| tensor(dtype, &shape));
    let [first_bias, second_bias] = [outputs, width].map(|len| tensor(dtype, &[experts, len]));
    let case = (Case::new(op)
        .tensor(slots.x, x.clone())
        .tensor(slots.top_k_weights, chosen.clone().uniform(0.1, 1.0)))
    .tensor(
        slots.top_k_index,
        tensor(pick(tokens, &[I64, I32]), &[tokens, each]).uniform(0.0, experts as f64 + 0.5),
    )
    .tensor(slots.gate_up_proj, first.clone().normal(0.0, 1.5 / (width as f64).sqrt()))
    .tensor(slots.down_proj, second.clone().normal(0.0, 1.0 / (inner as f64).sqrt()))
    .tensor(slots.down_bias, second_bias.clone())
    .tensor(slots.hidden, tensor(dtype, &[tokens, each, outputs]))
    .choice(slots.gate, gate);
    if slots.y.exists() {
        return case.tensor(slots.y, x).tensor(slots.gate_up_bias, first_bias);
    }
    use backward::*;
    let gradients = [
        (DY, x.clone()),
        (DX, x),
        (DTOP_K_WEIGHTS, chosen),
        (DGATE_UP_PROJ, first),
        (DDOWN_PROJ, second),
        (DGATE_UP_BIAS, first_bias),
        (DDOWN_BIAS, second_bias),
    ];
    gradients.into_iter().fold(case, |case, (slot, spec)| case.tensor(slot, spec))
}

/// With the matrices and their gradients lying as their transposes.
pub(crate) fn transposed_case(case: Case) -> Case {
    let slots = Experts::of(case.op);
    let stacks = [slots.gate_up_proj, slots.down_proj, backward::DGATE_UP_PROJ, backward::DDOWN_PROJ];
    stacks.into_iter().fold(case, |case, slot| case.map(slot, by_columns))
}

/// Puts FP6 weights, of the format and scales that `variant` gives, in place of a case's stacks of matrices.
pub(crate) fn in_fp6(case: Case, mut variant: impl FnMut() -> (DType, bool)) -> Case {
    use fp6_experts::*;
    [[GATE_UP_PROJ, GATE_UP_SCALES], [DOWN_PROJ, DOWN_SCALES]].into_iter().fold(case, |case, slots| {
        let stack = case.specs_in(slots[0]).expect("the op requires it")[0].clone();
        let &[held, n, k] = &stack.block_shape()[..] else { unreachable!("a stack of matrices") };
        with_weight(case, slots, variant(), [held * n, k]).tiled(&slots, stack.repeats)
    })
}

fn fp6_cases() -> Vec<Case> {
    let variant = |turn: usize| (pick(turn / 2, DType::FP6), turn % 3 != 1);
    cases(&fp6_experts::OP)
        .into_iter()
        .enumerate()
        .map(|(turn, case)| in_fp6(case, || variant(turn)))
        .collect()
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let (slots, gating) = (Experts::of(op), Gating::of(op));
    let unbiased = |case: Case| {
        case.without(&[slots.down_bias, slots.gate_up_bias, backward::DGATE_UP_BIAS, backward::DDOWN_BIAS])
    };
    let frozen = |case| {
        unbiased(case).without(&[
            backward::DGATE_UP_PROJ,
            backward::DDOWN_PROJ,
            forward::HIDDEN,
            fp6_experts::HIDDEN,
        ])
    };
    // As in Qwen3, gpt-oss, Nemotron-H and Step 3.
    let model = |turn: usize, dtype, size| match turn % 4 {
        0 => unbiased(full_case(op, dtype, "halves", size)),
        1 => (transposed_case(full_case(op, dtype, "interleaved", size)).scalar(gating.limit, 1.5))
            .scalar(gating.alpha, 1.702)
            .scalar(gating.up_offset, 1.0),
        2 => unbiased(full_case(op, dtype, "none", size)).choice(gating.activation, "squared_relu"),
        _ => frozen(full_case(op, dtype, "halves", size))
            .scalar(gating.limit, 0.5)
            .flag(gating.clamp_activation),
    };
    let sizes = [
        (Quick, [19, 3, 5, 21, 11]),
        (Quick, [40, 2, 4, 24, 16]),
        (Quick, [9, 4, 6, 16, 24]),
        (Quick, [7, 1, 3, 8, 8]),
        (Full, [1, 8, 128, 64, 32]),
        (Full, [300, 4, 7, 264, 136]),
    ];
    let sized = sweep(&sizes).map(|(turn, dtype, tier, &size)| model(turn, dtype, size).tier(tier));
    let small = [12, 2, 3, 16, 8];
    let in_f32 = |case: Case, slot| case.map(slot, |spec| tensor(F32, spec.layout.shape()));
    let special = [
        [backward::DGATE_UP_PROJ, backward::DDOWN_PROJ, backward::DDOWN_BIAS]
            .into_iter()
            .fold(full_case(op, Bf16, "halves", small), in_f32)
            .tier(Full),
        model(0, Bf16, small)
            .map(slots.top_k_index, |index| index.with([5], 4.0).with([9], -1.0))
            .named("pitfall-bad-expert"),
        model(1, F16, small)
            .map(slots.top_k_index, |index| index.values(&[3.0]))
            .named("all-on-another-device")
            .tier(Full),
        model(1, F16, [0, 2, 3, 16, 8]).named("pitfall-empty"),
        model(0, F32, [4, 0, 3, 16, 8]).named("pitfall-empty").tier(Full),
        (frozen(full_case(op, Bf16, "halves", [2, 2, 3, 512, 256]))
            .tiled(&[slots.gate_up_proj, slots.down_proj], 2731))
        .map(slots.top_k_index, |index| index.values(&[8192.0, 0.0, 8191.0]))
        .named("pitfall-32-bit-offset")
        .tier(Huge),
    ];
    sized.chain(special).collect()
}
