use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use kernary_core::backend::{Choice, Frame, KernelDef, OpDef, Problem, Slot, SlotKind};
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::rms_norm::*;
use kernary_core::ops::{adamw, cross_entropy, embedding, gemm, lamb, linear_cross_entropy};
use kernary_core::{Call, DType, Device, Error, Refusal, View, ViewMut};

use super::draws::Idle;
use super::stand_in::{SCRATCH_BYTES, bytes, device, kernel};
use crate::arena::Arena;
use crate::case::{Case, is_written};
use crate::ops::OpSuite;
use crate::oracle::Args;
use crate::suite::all_cases;
use crate::trial::Trial;
use crate::{Report, Tier, Verdict, compile, replay, run, save_failures};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    None,
    DroppedTail,
    WritePastEnd,
    WrongEpsilon,
    WrongCasting,
    ChangedInput,
    ScratchOverrun,
    ScratchAssumedZero,
    Unrepeatable,
}

/// The same call for the CPU's own kernels.
pub(super) fn forward<'a>(cpu: &'a Device, problem: &Problem, frame: &Frame<'_>) -> Call<'a> {
    forward_without(&[], cpu, problem, frame)
}

fn forward_without<'a>(unset: &[Slot], cpu: &'a Device, problem: &Problem, frame: &Frame<'_>) -> Call<'a> {
    let mut call = Call::new(problem.op());
    for &slot in problem.op().slots().iter().filter(|slot| problem.has(**slot) && !unset.contains(slot)) {
        let places =
            || frame.list(slot).iter().zip(problem.operands(slot)).map(|(mem, o)| (mem.address(), o.layout));
        // SAFETY: a launch's frame holds live memory with its problem's layouts.
        let input = |(address, layout)| unsafe { View::from_raw(cpu, address, layout) }.unwrap();
        // SAFETY: as above, and a tensor that is written is in no other slot.
        let output = |(address, layout)| unsafe { ViewMut::from_raw(cpu, address, layout) }.unwrap();
        call = match (slot.kind(), is_written(slot)) {
            (SlotKind::List(_), true) => call.outputs(slot, places().map(output)),
            (SlotKind::List(_), false) => call.inputs(slot, places().map(input)),
            (SlotKind::Tensor(_), true) => places().fold(call, |call, at| call.output(slot, output(at))),
            (SlotKind::Tensor(_), false) => places().fold(call, |call, at| call.input(slot, input(at))),
            (SlotKind::Scalar(..), _) => call.scalar(slot, frame.scalar(slot)),
            _ => call.integer(slot, problem.integer(slot)),
        };
    }
    call
}

fn rms_norm_with(bug: Bug) -> Device {
    let (cpu, is_odd_run) = (kernary_cpu::open().unwrap(), Arc::new(AtomicBool::new(false)));
    let host = cpu.clone();
    let launch = move |problem: &Problem, frame: &Frame<'_>| {
        let (call, y) = (forward(&cpu, problem, frame), problem.layout(Y));
        let (span, size) = (y.span_bytes(), y.dtype().size());
        // SAFETY: `y` and the scratch have guard bytes after them, and no slice outlives its statement.
        let memory = |mem, len| unsafe { bytes(mem, len) };
        let tail = || memory(frame.mem(Y).advance(span - size), size);
        let before = tail().to_vec();
        cpu.run(match bug {
            Bug::WrongEpsilon => call.scalar(EPS, 1e-5),
            Bug::WrongCasting => call.choice(CASTING, "gemma"),
            _ => call,
        })?;
        match bug {
            Bug::DroppedTail => tail().copy_from_slice(&before),
            Bug::WritePastEnd => memory(frame.mem(Y).advance(span), size).fill(0xff),
            Bug::ChangedInput => memory(frame.mem(X), 1)[0] ^= 1,
            Bug::ScratchOverrun => memory(frame.scratch(), SCRATCH_BYTES + 1).fill(0),
            Bug::ScratchAssumedZero => tail()[size - 1] ^= memory(frame.scratch(), 1)[0],
            Bug::Unrepeatable => tail()[0] ^= u8::from(is_odd_run.fetch_xor(true, Ordering::Relaxed)),
            _ => {}
        }
        Ok(())
    };
    device(&host, vec![kernel(&OP, launch)])
}

/// Strided cases, but none that the CPU refuses or that is empty.
fn run_rows(device: &Device, dtype: &str) -> Report {
    run(device, Tier::Quick, &format!("rms_norm y={dtype}[4,275]"), |_| {}).unwrap()
}

pub(super) fn failure(report: &Report) -> String {
    report.failures().next().expect("the suite fails").to_string()
}

#[test]
fn the_stand_in_passes_without_a_bug() {
    for dtype in ["f32", "f16", "bf16"] {
        let report = run_rows(&rms_norm_with(Bug::None), dtype);
        assert_eq!((report.passed(), report.failed()), (1, 0), "{:?}", report.outcomes());
    }
}

#[test]
fn each_bug_fails_in_every_dtype_with_its_own_message() {
    for (bug, message) in [
        (Bug::DroppedTail, "`y`[3, 274] is NaN"),
        (Bug::WritePastEnd, "0 bytes past the end of `y`"),
        (Bug::ChangedInput, "0 elements into the memory of `x`"),
        (Bug::ScratchOverrun, "outside its 16 bytes of scratch"),
        (Bug::ScratchAssumedZero, "`y`[3, 274]"),
        (Bug::Unrepeatable, "a second run gave other bits"),
    ] {
        for dtype in ["f32", "f16", "bf16"] {
            let found = failure(&run_rows(&rms_norm_with(bug), dtype));
            assert!(found.contains(message), "{bug:?}: {found}");
        }
    }
}

#[test]
fn a_wrong_epsilon_or_casting_fails() {
    for (bug, dtypes) in
        [(Bug::WrongEpsilon, ["f32", "f16", "bf16"].as_slice()), (Bug::WrongCasting, &["f16", "bf16"])]
    {
        for dtype in dtypes {
            let run_with = |bug| {
                let mut report =
                    run(&rms_norm_with(bug), Tier::Quick, &format!("rms_norm y={dtype}[3,"), |_| {}).unwrap();
                // The filter matches `add_rms_norm` too.
                report.outcomes.retain(|outcome| outcome.case.starts_with("rms_norm "));
                report
            };
            assert!(run_with(Bug::None).is_success());
            let found = failure(&run_with(bug));
            assert!(found.contains("but must be"), "{bug:?}: {found}");
        }
    }
}

/// A backend that has the CPU's kernels for `ops` and no others, and that reports no fault.
fn backend_with(ops: &[&'static OpDef]) -> Device {
    let cpu = kernary_cpu::open().unwrap();
    let borrowed = |&op: &&'static OpDef| {
        let cpu = cpu.clone();
        kernel(op, move |problem, frame| cpu.run(forward(&cpu, problem, frame)))
    };
    device(&cpu, ops.iter().map(borrowed).collect())
}

#[test]
fn gemm_and_cross_entropy_are_enough_for_linear_cross_entropy() {
    for dtype in ["f32", "f16", "bf16"] {
        let filter = format!("gemm-and-loss-alone x={dtype}");
        let report =
            run(&backend_with(&[&gemm::OP, &cross_entropy::OP]), Tier::Quick, &filter, |_| {}).unwrap();
        assert_eq!((report.passed(), report.failed()), (1, 0), "{:?}", report.outcomes());
        let report = run(&backend_with(&[&gemm::OP]), Tier::Quick, &filter, |_| {}).unwrap();
        assert!(failure(&report).contains("needs a step that fails"), "{}", failure(&report));
    }
}

#[test]
fn the_quick_budgets_force_few_and_many_chunks_and_the_f32_accumulator() {
    let (cpu, launches) = (kernary_cpu::open().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let recording = |op| {
        let launches = launches.clone();
        kernel(op, move |problem, _| {
            launches.lock().unwrap().push(problem.clone());
            Ok(())
        })
    };
    let steps = kernary_core::ops::ALL.iter().filter(|op| ***op != linear_cross_entropy::OP);
    let device = device(&cpu, steps.copied().map(recording).collect());
    let mut counts = Vec::new();
    for (_, case) in
        all_cases().iter().filter(|(_, c)| *c.op == linear_cross_entropy::OP && c.tier == Tier::Quick)
    {
        let ran = Arena::new(&device, &Args::generate(case)).unwrap().with_call(|call| device.run(call));
        assert!(ran.is_ok() || case.may_refuse, "{case}: {ran:?}");
        let launches = std::mem::take(&mut *launches.lock().unwrap());
        counts.push(launches.iter().filter(|problem| *problem.op() == cross_entropy::OP).count());
        if case.name == Some("f32-accumulator") {
            let last_product = launches.iter().rfind(|problem| *problem.op() == gemm::OP).unwrap();
            assert_eq!(last_product.dtype(gemm::C), Some(DType::F32));
        }
    }
    assert!(
        counts.contains(&1) && counts.contains(&3) && counts.iter().any(|&count| count >= 7),
        "{counts:?}"
    );
}

#[test]
fn a_fault_that_goes_unreported_fails() {
    let device = backend_with(&[&cross_entropy::OP, &embedding::OP]);
    for filter in ["pitfall-bad-label logits", "bad-index y="] {
        let report = run(&device, Tier::Quick, filter, |_| {}).unwrap();
        assert!(report.passed() == 0 && failure(&report).contains("did not report"), "{}", failure(&report));
    }
}

/// A backend whose `op` runs as if `slot` were unset.
fn ignoring(op: &'static OpDef, slot: Slot) -> Device {
    let cpu = kernary_cpu::open().unwrap();
    let host = cpu.clone();
    let launch = move |problem: &Problem, frame: &Frame<'_>| {
        // Some slots are invalid without the option that they serve.
        let mut unset = vec![slot];
        if [&lamb::OP, &adamw::OP].contains(&op) {
            let Optimizer { max_grad_norm, skip_non_finite, grad_norm, stochastic_rounding, seed, .. } =
                *Optimizer::of(op);
            unset.extend([max_grad_norm, skip_non_finite].contains(&slot).then_some(grad_norm));
            unset.extend((slot == stochastic_rounding).then_some(seed));
        }
        cpu.run(forward_without(&unset, &cpu, problem, frame))
    };
    device(&host, vec![kernel(op, launch)])
}

/// The options that a backend could ignore and still get every value right, in the `cases` of their op.
pub(super) fn unnoticed_options<I: Iterator<Item = Case>>(
    cases: impl Fn(&'static OpSuite) -> I,
) -> Vec<String> {
    // These change the time and the memory, and no value that a kernel must give.
    let free = ["scratch_budget", "max_kept_rows", "scratch_limit", "fast_accumulation"];
    let mut unnoticed = Vec::new();
    for suite in crate::ops::ALL.iter().filter(|suite| !suite.op.name().starts_with("fp6")) {
        for &slot in
            suite.op.slots().iter().filter(|slot| slot.access().is_none() && !free.contains(&slot.name()))
        {
            let device = ignoring(suite.op, slot);
            let is_caught = |case: Case| {
                let verdict = Trial::new(suite, &case).run(&device, suite.op.name()).0;
                matches!(verdict, Verdict::Failed(why) if why.contains(" elements are wrong"))
            };
            if !cases(suite).filter(|case| case.settings.iter().any(|(set, _)| *set == slot)).any(is_caught) {
                unnoticed.push(format!("{:?}: {slot}", suite.op));
            }
        }
    }
    unnoticed
}

#[test]
fn the_quick_tier_notices_any_option_that_is_ignored() {
    let quick = |suite: &OpSuite| (suite.cases)().into_iter().filter(|case| case.tier == Tier::Quick);
    assert_eq!(unnoticed_options(quick), [""; 0]);
}

#[test]
fn only_the_quick_tier_spares_a_formula_that_another_kernel_shadows() {
    let cpu = kernary_cpu::open().unwrap();
    // How many cases are built for the formula, which refuses nothing and fails to build.
    let reached = |is_shadowed: bool, tier, filter: &str| {
        let failing =
            |_, _: &Problem, _| Ok(Choice::new(|| Err::<Idle, _>(Error::invalid("formula", "is reached"))));
        let kernels = is_shadowed.then(|| kernel(&OP, |_, _| Ok(()))).into_iter();
        let device = device(&cpu, kernels.chain(KernelDef::formulas("formula", failing)).collect());
        let mut outcomes = compile(device.target(), tier, filter, |_| {}).unwrap().outcomes;
        outcomes.retain(|outcome| outcome.kernel == Some("rms_norm/formula"));
        Vec::from_iter(outcomes.into_iter().map(|outcome| outcome.case))
    };
    let [all, sample] = [false, true].map(|is_shadowed| reached(is_shadowed, Tier::Quick, "rms_norm y="));
    assert!(4 * sample.len() < all.len(), "{sample:#?}");
    assert!(DType::FLOATS.iter().all(|dtype| sample.iter().any(|case| case.contains(&format!("x={dtype}")))));
    assert_eq!(reached(true, Tier::Full, "rms_norm y="), reached(false, Tier::Full, "rms_norm y="));
    let spared = all.iter().find(|case| !sample.contains(case)).unwrap();
    assert_eq!(reached(true, Tier::Quick, spared), [&**spared]);
}

#[test]
fn a_failure_is_found_again_by_its_line_and_by_its_case_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("failures.safetensors");
    for bug in [Bug::DroppedTail, Bug::WritePastEnd] {
        let (broken, dtype) = (rms_norm_with(bug), "bf16");
        let report = run_rows(&broken, dtype);
        let first = &report.outcomes()[0];
        assert_eq!(failure(&run(&broken, Tier::Quick, &first.case, |_| {}).unwrap()), failure(&report));

        assert_eq!(save_failures(&report, &path).unwrap(), 1);
        assert_eq!(replay(&broken, &path, None, |_| {}).unwrap().outcomes()[0].verdict, first.verdict);
        assert_eq!(replay(&kernary_cpu::open().unwrap(), &path, None, |_| {}).unwrap().passed(), 1);
    }
}

#[test]
fn every_quick_case_survives_a_case_file() {
    let (cpu, folder) = (kernary_cpu::open().unwrap(), tempfile::tempdir().unwrap());
    let [saved, out] = ["saved", "out"].map(|name| folder.path().join(name));
    let mut report = compile(cpu.target(), Tier::Quick, "", |_| {}).unwrap();
    report.outcomes.retain(|outcome| outcome.verdict == Verdict::Passed);
    report.outcomes.iter_mut().for_each(|outcome| outcome.verdict = Verdict::Failed(String::new()));
    let count = save_failures(&report, &saved).unwrap();
    assert_eq!(count, report.failed());
    for (file, out) in [(&saved, Some(out.as_path())), (&out, None)] {
        let replayed = replay(&cpu, file, out, |_| {}).unwrap();
        let others: Vec<_> =
            replayed.outcomes().iter().filter(|outcome| outcome.verdict != Verdict::Passed).collect();
        assert_eq!(replayed.passed(), count, "{others:#?}");
    }
}

#[test]
fn refusals_and_unreached_kernels_fail_unless_they_are_excused() {
    let refusing = |name, reason: fn(&Problem) -> String| {
        KernelDef::new(name, &OP, OP.slots(), move |problem| Err(Refusal::new(reason(problem))))
    };
    let kernels = vec![
        refusing("rms_norm/newer", |problem| {
            problem.rows(X).map_or("needs rows", |_| "needs a newer card").into()
        }),
        refusing("rms_norm/fussy", |problem| format!("needs a width of 12345, got {}", problem.layout(X))),
    ];
    let device = device(&kernary_cpu::open().unwrap(), kernels);
    let report = run(&device, Tier::Quick, "", |_| {}).unwrap();
    let verdict = |matches: &dyn Fn(&crate::Outcome) -> bool| {
        report.outcomes().iter().find(|o| matches(o)).unwrap().to_string()
    };
    assert!(verdict(&|o| o.kernel == Some("rms_norm/newer")).contains("refuses everything here"));
    assert!(verdict(&|o| o.kernel == Some("rms_norm/fussy")).starts_with("FAILED"));
    assert!(verdict(&|o| o.case.starts_with("rms_norm x=f32[3,1]")).starts_with("FAILED"));
    assert!(verdict(&|o| o.case.starts_with("rms_norm x=bf16[5,128]/1,5")).starts_with("unsupported"));
}
