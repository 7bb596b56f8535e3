use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use kernary_core::DType::{F32, I64};
use kernary_core::backend::{Frame, OpDef, Problem, Slot, SlotKind};
use kernary_core::ops::*;

use super::stand_in::{bytes, device, kernel};
use crate::array::Array;
use crate::case::{Case, is_written};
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
    assert_eq!((report.passed(), report.failed()), (31, 0), "{:#?}", report.outcomes());
}

/// Checks `gradient` against central differences of `Σ upstream · output` by each element of `input`.
fn check_gradient(args: &mut Args<'_>, input: Slot, output: Slot, upstream: &[f64], gradient: &[f64]) {
    let position = args.case.tensors.iter().position(|(slot, _)| *slot == input).unwrap();
    assert_eq!(gradient.len(), args.array(input).len());
    for (at, &gradient) in gradient.iter().enumerate() {
        let centre = args.array(input).get(at);
        let [high, low, _] = [1e-3, -1e-3, 0.0].map(|shift| {
            args.data[position][0].set(at, centre + shift);
            let total: f64 =
                values(&answer(args), output, 0).iter().zip(upstream).map(|(y, dy)| y * dy).sum();
            (args.array(input).get(at), total)
        });
        let slope = (high.1 - low.1) / (high.0 - low.0);
        assert!((slope - gradient).abs() < 2e-5, "{}: {input}[{at}]: {slope} against {gradient}", args.case);
    }
}

/// The gradient of a slot `x` is `dx`. Slots named in `per_column` are vectors, and the others matrices.
fn check_backward(
    forward: &'static OpDef,
    backward: &'static OpDef,
    per_column: &[&str],
    scalars: &[(&str, f64)],
) {
    let case = |op: &'static OpDef| {
        let case =
            op.slots().iter().filter(|slot| slot.access().is_some()).fold(Case::new(op), |case, &slot| {
                let is_vector = per_column.iter().any(|name| slot.name().ends_with(name));
                // The same name holds the same values in both passes.
                let seed = slot.name().bytes().map(u64::from).sum();
                let spec = tensor(F32, if is_vector { &[5] } else { &[3, 5] }).normal(0.0, 1.0);
                case.tensor(slot, spec.clone().fill(Fill::Given(Arc::new(spec.generate(seed)))))
            });
        scalars.iter().fold(case, |case, &(name, value)| case.scalar(op.slot(name).unwrap(), value))
    };
    let (forward_case, backward_case) = (case(forward), case(backward));
    let (mut args, backward_args) = (Args::generate(&forward_case), Args::generate(&backward_case));
    let (dy, gradients) = (backward_args.values(backward.slot("dy").unwrap()), answer(&backward_args));
    for (input, ..) in forward_case.specs().filter(|(slot, ..)| !is_written(*slot)) {
        let gradient = values(&gradients, backward.slot(&format!("d{}", input.name())).unwrap(), 0);
        check_gradient(&mut args, input, forward.slot("y").unwrap(), &dy, &gradient);
    }
}

#[test]
fn backward_oracles_match_finite_differences() {
    check_backward(&rms_norm::OP, &rms_norm_backward::OP, &["weight"], &[("eps", 0.1), ("offset", 0.5)]);
    check_backward(&layer_norm::OP, &layer_norm_backward::OP, &["weight", "bias"], &[("eps", 0.1)]);
    check_backward(&swiglu::OP, &swiglu_backward::OP, &[], &[]);
}

#[test]
fn the_cross_entropy_gradient_matches_finite_differences_with_every_option() {
    use cross_entropy::*;
    for (reduction, loss) in [("mean", [].as_slice()), ("sum", &[]), ("none", &[4])] {
        let case = Case::new(&OP)
            .tensor(LOGITS, tensor(F32, &[4, 6]))
            .tensor(DLOGITS, tensor(F32, &[4, 6]))
            .tensor(LABELS, tensor(I64, &[4]).values(&[5.0, -100.0, 0.0, 2.0]))
            .tensor(CLASS_WEIGHT, tensor(F32, &[6]).uniform(0.1, 2.0))
            .tensor(LOSS, tensor(F32, loss))
            .tensor(DLOSS, tensor(F32, loss).uniform(0.5, 2.0))
            .choice(REDUCTION, reduction);
        let case = case
            .scalar(LABEL_SMOOTHING, 0.2)
            .scalar(Z_LOSS, 0.1)
            .scalar(SOFTCAP, 2.0)
            .scalar(LOGIT_SCALE, 0.7);
        let mut args = Args::generate(&case);
        let (dloss, gradient) = (args.values(DLOSS), values(&answer(&args), DLOGITS, 0));
        check_gradient(&mut args, LOGITS, LOSS, &dloss, &gradient);
    }
}

#[test]
fn oracles_give_the_worked_examples() {
    let firsts = |name: &str, slot| -> Vec<f64> {
        let cases = all_cases().into_iter().filter(|(_, case)| case.to_string().contains(name));
        cases.map(|(suite, case)| values(&Trial::new(suite, &case).expected, slot, 0)[0]).collect()
    };
    for (found, wanted) in [
        (firsts("pitfall-variant", lamb::PARAMS), [2.646447, 2.888197, 2.9].as_slice()),
        (firsts("pitfall-zero-norm", lamb::TRUST_RATIOS), &[1.0]),
        (firsts("pitfall-tiny-eps", lamb::PARAMS), &[1.0]),
        (firsts("pitfall-all-ignored", cross_entropy::LOSS), &[0.0]),
        (firsts("pitfall-own-device", layer_norm::Y), &[1.732030]),
    ] {
        assert_eq!(found.len(), wanted.len());
        assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-6), "{found:?} against {wanted:?}");
    }
}

/// A bound that grows by mistake would let anything pass. Named cases are ill-conditioned on purpose.
#[test]
fn tolerances_stay_far_below_the_values() {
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
            assert!(
                error <= 5e-4 * size + 1e-30 || is_degenerate,
                "{case}: {slot} allows {error:e} in {size:e}"
            );
        }
    }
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
