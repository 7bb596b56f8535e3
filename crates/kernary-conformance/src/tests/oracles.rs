use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use kernary_core::DType::{F32, I64};
use kernary_core::backend::{Frame, OpDef, Problem, Slot, SlotKind};
use kernary_core::ops::*;

use super::stand_in::{bytes, device, kernel};
use crate::array::Array;
use crate::case::{Case, Setting, is_written};
use crate::ops::{self, OpSuite};
use crate::oracle::{Args, Expected, Want};
use crate::spec::{Fill, Spec, tensor};
use crate::suite::all_cases;
use crate::trial::Trial;
use crate::{Tier, replay};

fn answer(args: &Args<'_>) -> Expected {
    (ops::suite_of(args.case.op).unwrap().oracle)(args)
}

fn values(expected: &Expected, slot: Slot, index: usize) -> Vec<f64> {
    match expected.of(slot, index) {
        Some(Want::Near(values)) => values.iter().map(|near| near.value).collect(),
        Some(Want::Bits(bits)) => bits.values(),
        _ => panic!("the oracle gives no {slot}"),
    }
}

/// A launch that writes what the oracle answers.
fn launch_oracle(suite: &OpSuite, problem: &Problem, frame: &Frame<'_>) {
    let memory = |slot, index: usize| {
        // SAFETY: a launch's frame holds live memory with its problem's layouts, and each slice is used at once.
        unsafe { bytes(frame.list(slot)[index], problem.operands(slot)[index].layout.span_bytes()) }
    };
    let mut case = Case::new(suite.op);
    for &slot in suite.op.slots().iter().filter(|slot| problem.has(**slot)) {
        let layouts = problem.operands(slot).iter().map(|operand| operand.layout).enumerate();
        let given = |(index, layout)| {
            Spec::from(layout).fill(Fill::Given(Arc::new(Array::gather(memory(slot, index), layout))))
        };
        case = match slot.kind() {
            SlotKind::Scalar(..) => case.scalar(slot, frame.scalar(slot)),
            SlotKind::Integer(_) => case.integer(slot, problem.integer(slot)),
            SlotKind::Choice(names) => case.choice(slot, names[problem.integer(slot) as usize]),
            _ => case.list(slot, layouts.map(given)),
        };
    }
    let expected = Trial::new(suite, &case).expected;
    for (slot, index, Spec { layout, .. }) in case.specs().filter(|(slot, ..)| is_written(*slot)) {
        Array::of(layout.dtype(), layout.shape(), values(&expected, slot, index))
            .scatter(memory(slot, index), *layout);
    }
}

#[test]
fn oracles_give_what_the_peers_recorded() {
    let kernels = ops::ALL.iter().map(|&suite| {
        kernel(suite.op, move |problem, frame| {
            launch_oracle(suite, problem, frame);
            Ok(())
        })
    });
    let oracles = device(&kernary_cpu::open().unwrap(), kernels.collect());
    let answers = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/answers.safetensors");
    let report = replay(&oracles, &answers, None, |_| {}).unwrap();
    assert_eq!((report.passed(), report.failed()), (41, 0), "{:#?}", report.outcomes());
}

/// Checks `gradient` against central differences of `Σ upstream · output` by each element of `input`.
fn check_gradient(args: &mut Args<'_>, input: Slot, upstream: &[(Slot, Vec<f64>)], gradient: &[f64]) {
    let position = args.case.tensors.iter().position(|(slot, _)| *slot == input).unwrap();
    assert_eq!(gradient.len(), args.array(input).len());
    for (at, &gradient) in gradient.iter().enumerate() {
        let centre = args.array(input).get(at);
        let [high, low, _] = [1e-3, -1e-3, 0.0].map(|shift| {
            args.data[position][0].set(at, centre + shift);
            let expected = answer(args);
            let pairs =
                upstream.iter().flat_map(|(output, dy)| values(&expected, *output, 0).into_iter().zip(dy));
            let total: f64 = pairs.map(|(y, dy)| y * dy).sum();
            (args.array(input).get(at), total)
        });
        let slope = (high.1 - low.1) / (high.0 - low.0);
        assert!((slope - gradient).abs() < 2e-5, "{}: {input}[{at}]: {slope} against {gradient}", args.case);
    }
}

/// A case with every tensor set: a vector for a weight or bias, and otherwise of `shape`.
fn full_case(op: &'static OpDef, shape: &[usize]) -> Case {
    op.slots().iter().filter(|slot| slot.access().is_some()).fold(Case::new(op), |case, &slot| {
        let is_vector = ["weight", "bias"].iter().any(|name| slot.name().ends_with(name));
        case.tensor(slot, tensor(F32, if is_vector { &shape[1..2] } else { shape }))
    })
}

/// The two passes of an op name their slots alike, and the gradient of `x` is `dx`.
fn namesake(op: &OpDef, prefix: &str, slot: Slot) -> Option<Slot> {
    op.slot(&format!("{prefix}{}", slot.name()))
}

/// A backward pass gets the forward one's options and inputs, and any result of it that it reads.
fn check_backward(forward: &Case, op: &'static OpDef) {
    let (mut args, mut backward) = (Args::generate(forward), Case::new(op));
    for (slot, to) in &forward.settings {
        backward = backward.set(namesake(op, "", *slot).unwrap(), to.clone());
    }
    let mut gradients = Vec::new();
    for (slot, _, spec) in forward.specs() {
        if let Some(same) = namesake(op, "", slot).filter(|same| !is_written(*same)) {
            let given = if is_written(slot) { values(&answer(&args), slot, 0) } else { args.values(slot) };
            backward = backward.tensor(same, Spec::from(spec.layout).values(&given));
        }
        if let Some(gradient) = namesake(op, "d", slot) {
            backward = backward.tensor(gradient, spec.layout.into());
            gradients.push((slot, gradient));
        }
    }
    let (of_outputs, of_inputs): (Vec<_>, Vec<_>) =
        gradients.into_iter().partition(|(slot, _)| is_written(*slot));
    assert!(!of_outputs.is_empty() && !of_inputs.is_empty(), "{backward}");
    let backward_args = Args::generate(&backward);
    let upstream =
        Vec::from_iter(of_outputs.iter().map(|&(slot, gradient)| (slot, backward_args.values(gradient))));
    for (input, gradient) in of_inputs {
        check_gradient(&mut args, input, &upstream, &values(&answer(&backward_args), gradient, 0));
    }
}

fn check_pair([forward, backward]: [&'static OpDef; 2], shape: &[usize], settings: &[(Slot, Setting)]) {
    let set = |case: Case, (slot, to): &(Slot, Setting)| {
        case.set(namesake(forward, "", *slot).unwrap(), to.clone())
    };
    check_backward(&settings.iter().fold(full_case(forward, shape), set), backward);
}

#[test]
fn backward_oracles_match_finite_differences() {
    let (eps, offset) = ((rms_norm::EPS, Setting::Scalar(0.1)), (rms_norm::OFFSET, Setting::Scalar(0.5)));
    let (scale, choice) =
        ((add_rms_norm::BRANCH_SCALE, Setting::Scalar(0.3)), |name: &str| Setting::Choice(name.into()));
    let on_rows = |forward, backward, settings: &[_]| check_pair([forward, backward], &[3, 5], settings);
    on_rows(&rms_norm::OP, &rms_norm_backward::OP, &[eps.clone(), offset.clone()]);
    on_rows(&layer_norm::OP, &layer_norm_backward::OP, std::slice::from_ref(&eps));
    on_rows(&add_rms_norm::OP, &add_rms_norm_backward::OP, &[eps.clone(), offset, scale.clone()]);
    on_rows(&add_layer_norm::OP, &add_layer_norm_backward::OP, &[eps.clone(), scale]);
    on_rows(&swiglu::OP, &swiglu_backward::OP, &[]);
    for (form, log) in [("none", "false"), ("tanh", "true")] {
        on_rows(&geglu::OP, &geglu_backward::OP, &[(geglu::APPROXIMATE, choice(form))]);
        on_rows(&softmax::OP, &softmax_backward::OP, &[(softmax::LOG, choice(log))]);
    }
    check_pair(
        [&group_norm::OP, &group_norm_backward::OP],
        &[2, 6, 3],
        &[eps, (group_norm::GROUPS, Setting::Integer(2))],
    );
}

#[test]
fn the_oracles_of_gates_heads_and_experts_match_finite_differences() {
    for (turn, activation) in Activation::NAMES.iter().enumerate() {
        let (flag, gate) = (["false", "true"][turn % 2], GateLayout::NAMES[turn % 3]);
        let norm = full_case(&gated_rms_norm::OP, &[3, 5]).choice(gated_rms_norm::ACTIVATION, activation);
        check_backward(
            &norm.choice(gated_rms_norm::NORM_BEFORE_GATE, flag).scalar(gated_rms_norm::EPS, 0.1),
            &gated_rms_norm_backward::OP,
        );
        let gated = |case: Case| {
            let slots = families::Gating::of(case.op);
            let case = case.choice(slots.activation, activation).choice(slots.clamp_activation, flag);
            case.scalar(slots.limit, 0.8)
                .scalar(slots.alpha, 1.7)
                .when(gate != "none", |case| case.scalar(slots.up_offset, 1.0))
        };
        check_backward(&gated(full_case(&gated_activation::OP, &[3, 5])), &gated_activation_backward::OP);
        check_backward(
            &gated(ops::experts::full_case(&experts::OP, F32, gate, [4, 2, 2, 3, 2])),
            &experts_backward::OP,
        );
    }
    let head = |op| {
        let slots = families::Head::of(op);
        let case = ops::tempered_heads::full_case(op, F32, &[4], 3, 6);
        case.scalar(slots.logit_scale, 0.7).scalar(slots.softcap, 2.0).scalar(slots.temperature, 1.5)
    };
    check_backward(&head(&linear_log_probs::OP), &linear_log_probs_backward::OP);
    for beta in [0.0, 0.3, 1.0] {
        use linear_jsd::*;
        check_loss(head(&OP).scalar(BETA, beta), &[4], &[(X, DX), (WEIGHT, DWEIGHT), (BIAS, DBIAS)]);
    }
}

#[test]
fn rope_backward_matches_finite_differences() {
    use rope::*;
    for (interleaved, entries) in [("false", 2), ("true", 2), ("false", 4), ("true", 4)] {
        let table = |values| tensor(F32, &[2, 3, entries]).values(values);
        let heads = || tensor(F32, &[2, 2, 3, 6]);
        let case = Case::new(&OP).tensor(Q, heads()).tensor(Q_OUT, heads()).choice(INTERLEAVED, interleaved);
        let case = case.tensor(COS, table(&[0.3, -0.8, 0.5, 0.1, 0.9])).tensor(SIN, table(&[0.6, 0.2, -0.7]));
        let case = case.when(entries == 4, |case| case.flag(LANE_TABLES));
        let backward = case.clone().flag(BACKWARD);
        let backward = Args::generate(&backward);
        let (upstream, gradient) = ([(Q_OUT, backward.values(Q))], values(&answer(&backward), Q_OUT, 0));
        check_gradient(&mut Args::generate(&case), Q, &upstream, &gradient);
    }
}

/// Checks the gradient of each of `inputs` that a loss gives along with its value.
fn check_loss(case: Case, loss_shape: &[usize], inputs: &[(Slot, Slot)]) {
    let [loss, dloss] = ["", "d"].map(|prefix| namesake(case.op, prefix, jsd::LOSS).unwrap());
    let case =
        case.tensor(loss, tensor(F32, loss_shape)).tensor(dloss, tensor(F32, loss_shape).uniform(0.5, 2.0));
    let like_input = |case: Case, &(input, gradient): &(Slot, Slot)| {
        let layout = case.specs_in(input).unwrap()[0].layout;
        case.tensor(gradient, layout.into())
    };
    let case = inputs.iter().fold(case, like_input);
    let mut args = Args::generate(&case);
    let (upstream, expected) = ([(loss, args.values(dloss))], answer(&args));
    for &(input, gradient) in inputs {
        check_gradient(&mut args, input, &upstream, &values(&expected, gradient, 0));
    }
}

#[test]
fn cross_entropy_gradients_match_finite_differences_with_every_option() {
    for (reduction, loss) in [("mean", [].as_slice()), ("sum", &[]), ("none", &[4])] {
        let case = |op: &'static OpDef| {
            let slots = families::Loss::of(op);
            Case::new(op)
                .scalar(slots.label_smoothing, 0.2)
                .scalar(slots.z_loss, 0.1)
                .scalar(slots.softcap, 2.0)
                .scalar(slots.logit_scale, 0.7)
                .tensor(slots.labels, tensor(I64, &[4]).values(&[5.0, -100.0, 0.0, 2.0]))
                .tensor(slots.class_weight, tensor(F32, &[6]).uniform(0.1, 2.0))
                .choice(slots.reduction, reduction)
        };
        let plain = case(&cross_entropy::OP).tensor(cross_entropy::LOGITS, tensor(F32, &[4, 6]));
        check_loss(plain, loss, &[(cross_entropy::LOGITS, cross_entropy::DLOGITS)]);

        use linear_cross_entropy::*;
        let fused = case(&OP).tensor(X, tensor(F32, &[4, 3])).tensor(WEIGHT, tensor(F32, &[6, 3]));
        check_loss(fused.tensor(BIAS, tensor(F32, &[6])), loss, &[(X, DX), (WEIGHT, DWEIGHT), (BIAS, DBIAS)]);
    }
}

#[test]
fn divergence_gradients_match_finite_differences() {
    let logarithms = || tensor(F32, &[3, 5]).normal(-2.0, 1.0);
    for (reduction, loss) in [("batchmean", [].as_slice()), ("mean", &[]), ("sum", &[]), ("none", &[3, 5])] {
        use kl_div::*;
        let case = Case::new(&OP).tensor(X, logarithms()).choice(REDUCTION, reduction);
        check_loss(case.clone().tensor(TARGET, logarithms().uniform(0.0, 1.0)), loss, &[(X, DX)]);
        check_loss(case.tensor(TARGET, logarithms()).flag(LOG_TARGET), loss, &[(X, DX)]);
    }
    for beta in [0.0, 0.3, 1.0] {
        use jsd::*;
        let case = Case::new(&OP).tensor(X, logarithms()).tensor(LOG_TARGET, logarithms()).scalar(BETA, beta);
        check_loss(case.tensor(LABELS, tensor(I64, &[3]).values(&[1.0, -100.0])), &[], &[(X, DX)]);
    }
}

#[test]
fn oracles_give_the_worked_examples() {
    let firsts = |name: &str, op: &OpDef, slot| -> Vec<f64> {
        let cases = all_cases().into_iter().filter(|(_, case)| case.op == op && case.name == Some(name));
        cases.map(|(suite, case)| values(&Trial::new(suite, &case).expected, slot, 0)[0]).collect()
    };
    for (found, wanted) in [
        (firsts("pitfall-variant", &lamb::OP, lamb::PARAMS), [2.646447, 2.888197, 2.9].as_slice()),
        (firsts("pitfall-zero-norm", &lamb::OP, lamb::TRUST_RATIOS), &[1.0]),
        (firsts("pitfall-tiny-eps", &lamb::OP, lamb::PARAMS), &[1.0]),
        (firsts("pitfall-tiny-eps", &adamw::OP, adamw::COPIES), &[1.0]),
        (firsts("pitfall-position-257", &rope::OP, rope::Q_OUT), &[0.819306]),
        (firsts("pitfall-all-ignored", &cross_entropy::OP, cross_entropy::LOSS), &[0.0; 2]),
        (firsts("pitfall-own-device", &layer_norm::OP, layer_norm::Y), &[1.732030]),
    ] {
        assert_eq!(found.len(), wanted.len());
        assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?} against {wanted:?}");
    }
}

/// A bound that grows by mistake would let anything pass. Named cases are ill-conditioned on purpose.
#[test]
fn tolerances_stay_far_below_the_values() {
    let mut loose = Vec::new();
    for (suite, case) in
        all_cases().iter().filter(|(_, case)| case.tier == Tier::Quick && case.name.is_none())
    {
        let expected = Trial::new(suite, case).expected;
        for (slot, index, _) in case.specs() {
            let Some(Want::Near(values)) = expected.of(slot, index) else { continue };
            let finite = || values.iter().filter(|near| near.value.is_finite());
            let (size, error) =
                finite().fold((0.0, 0.0), |sum, near| (sum.0 + near.value.abs(), sum.1 + near.error));
            // A row of one element has no spread to normalize, so its result is all cancellation.
            let is_degenerate = case.tensors[0].1[0].layout.shape().last() == Some(&1);
            // In these, the products' factors and running sums are all rounded to 16 bits on the way.
            let is_layer = ["linear_", "experts", "fp6_experts", "attention", "cached_attention"]
                .iter()
                .any(|start| case.op.name().starts_with(start));
            let rounds_to_8_bits = case.settings.iter().any(|(slot, _)| *slot == fp6_gemm::ROUND_ACTIVATIONS);
            let has_halves = case.specs().any(|(.., spec)| spec.layout.dtype().size() == 2);
            let share = if is_layer && has_halves || rounds_to_8_bits { 2e-2 } else { 5e-4 };
            if !(error <= share * size + 1e-30 || is_degenerate) {
                loose.push(format!("{case}: {slot} allows {error:e} in {size:e}"));
            }
        }
    }
    assert!(loose.is_empty(), "{loose:#?}");
}

#[test]
fn every_op_has_distinct_cases_that_set_each_of_its_slots() {
    let cases = all_cases();
    let mut lines = HashSet::new();
    cases.iter().for_each(|(_, case)| assert!(lines.insert(case.to_string()), "{case} is there twice"));
    for &op in ALL {
        let quick =
            || cases.iter().map(|(_, case)| case).filter(|case| case.op == op && case.tier == Tier::Quick);
        for &slot in op.slots() {
            let sets = |case: &Case| {
                case.specs_in(slot).is_some() || case.settings.iter().any(|(set, _)| *set == slot)
            };
            assert!(quick().any(sets), "no quick case of {op:?} sets {slot}");
        }
    }
}
