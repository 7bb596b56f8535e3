//! The draws reach what they claim to, and notice what the written cases miss.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, OpDef, Problem, SlotKind};
use kernary_core::ops::{fp6_pack, swiglu};
use kernary_core::{Call, DType, Device, Error, Layout, Refusal, Result};

use super::broken_kernels::{failure, forward, unnoticed_options};
use super::stand_in::{bytes, device, kernel};
use crate::case::{Case, Setting};
use crate::draw::Draw;
use crate::ops::OpSuite;
use crate::suite::{all_cases, query};
use crate::{Report, Tier, replay, run, save_failures};

fn draws_of(op: &'static OpDef) -> impl Iterator<Item = Case> {
    (0..300)
        .map(move |number| Draw { seed: 0, number }.case(op).unwrap_or_else(|| panic!("{op:?} has no draw")))
}

fn is_accepted(case: &Case) -> bool {
    query(&kernary_cpu::target(), case).is_ok_and(|support| support.kernel().is_some())
}

#[test]
fn most_draws_of_every_op_are_accepted_and_the_invalid_ones_are_errors() {
    let target = kernary_cpu::target();
    for &op in kernary_core::ops::ALL {
        let (mut with_data, mut invalid) = (0, 0);
        for case in draws_of(op) {
            let answer = query(&target, &case);
            assert_eq!(matches!(answer, Err(Error::Invalid { .. })), case.is_invalid, "{case}: {answer:?}");
            let has_data = case.specs().next().is_some_and(|(.., spec)| !spec.layout.is_empty());
            with_data += usize::from(has_data && answer.is_ok_and(|support| support.kernel().is_some()));
            invalid += usize::from(case.is_invalid);
        }
        assert!(with_data > 195 && invalid > 10, "{op:?}: {with_data} accepted, {invalid} invalid");
    }
}

#[test]
fn accepted_draws_set_and_leave_out_every_slot_and_vary_every_tensor() {
    let mut lacking = Vec::new();
    for &op in kernary_core::ops::ALL {
        let cases: Vec<_> = draws_of(op).filter(is_accepted).collect();
        let mut require = |what: String, holds: &dyn Fn(&Case) -> bool| {
            lacking.extend((!cases.iter().any(holds)).then(|| format!("{op:?}: {what}")));
        };
        for &slot in op.slots() {
            let is_set = |case: &Case| case.described(&kernary_cpu::target()).unwrap().problem().has(slot);
            require(format!("{slot} set"), &is_set);
            require(format!("{slot} unset"), &|case| slot.is_required() || !is_set(case));
            let SlotKind::Choice(names) = slot.kind() else { continue };
            for name in &names[1..] {
                let is_it =
                    |(set, to): &(_, Setting)| *set == slot && matches!(to, Setting::Choice(c) if c == name);
                require(format!("{slot} as {name}"), &|case| case.settings.iter().any(is_it));
            }
        }
        for &slot in op.slots().iter().filter(|slot| slot.access().is_some()) {
            let specs = |case: &Case| case.specs_in(slot).unwrap_or_default().to_vec();
            require(format!("{slot} misaligned"), &|case| {
                specs(case).iter().any(|s| s.offset > 0 || s.packed)
            });
        }
        require("an empty tensor".into(), &|case| case.specs().any(|(.., spec)| spec.layout.is_empty()));
        require("a large tensor".into(), &|case| case.specs().any(|(.., spec)| spec.layout.len() > 1 << 16));
    }
    assert!(lacking.is_empty(), "{lacking:#?}");
}

#[test]
fn the_draws_notice_any_option_that_is_ignored() {
    let is_small = |case: &Case| case.specs().map(|(.., spec)| spec.layout.len()).sum::<usize>() < 20_000;
    let drawn = |suite: &OpSuite| draws_of(suite.op).filter(move |case| is_small(case) && is_accepted(case));
    assert_eq!(unnoticed_options(drawn), [""; 0]);
}

/// The outcomes for `swiglu` alone, since the filter matches its backward too.
fn run_swiglu(device: &Device, tier: Tier) -> Report {
    let mut report = run(device, tier, "swiglu y=", |_| {}).unwrap();
    report.outcomes.retain(|outcome| outcome.case.starts_with("swiglu "));
    report
}

const SOME: Tier = Tier::Drawn { seed: 0, draws: 60 };

#[test]
fn a_flaw_that_the_written_cases_miss_is_drawn_and_found_again_by_its_line_and_its_file() {
    use swiglu::*;
    let cpu = kernary_cpu::open().unwrap();
    let host = cpu.clone();
    // It is wrong only where `up` and `y` are aligned differently, and neither to a whole vector.
    let launch = move |p: &Problem, frame: &Frame<'_>| {
        cpu.run(forward(&cpu, p, frame))?;
        let [up, y] = [UP, Y].map(|slot| p.operands(slot)[0].alignment);
        if up != y && up.max(y) < 16 && !p.layout(Y).is_empty() {
            // SAFETY: `y` has an element.
            unsafe { bytes(frame.mem(Y), p.layout(Y).dtype().size()) }.fill(0x41);
        }
        Ok(())
    };
    let broken = device(&host, vec![kernel(&OP, launch)]);
    let wrong = |mut report: Report| {
        report.outcomes.retain(|outcome| outcome.to_string().contains("but must be"));
        report.outcomes.truncate(1);
        report
    };
    assert!(wrong(run_swiglu(&broken, Tier::Quick)).is_success());
    let report = wrong(run_swiglu(&broken, SOME));
    let again = run(&broken, Tier::Quick, &report.outcomes()[0].case, |_| {}).unwrap();
    assert_eq!((again.outcomes().len(), failure(&again)), (1, failure(&report)));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("failures.safetensors");
    assert_eq!(save_failures(&report, &path).unwrap(), 1);
    assert_eq!(replay(&broken, &path, None, |_| {}).unwrap().failed(), 1);
    assert_eq!(replay(&host, &path, None, |_| {}).unwrap().passed(), 1);
}

pub(super) struct Idle;

impl Kernel for Idle {
    unsafe fn launch(&self, _: &Frame<'_>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn a_query_that_a_run_contradicts_fails() {
    let failure_of = |choose: fn(&Problem) -> Result<Choice, Refusal>| {
        let kernel = KernelDef::new("swiglu/fickle", &swiglu::OP, swiglu::OP.slots(), choose);
        let device = device(&kernary_cpu::open().unwrap(), vec![kernel]);
        let case = draws_of(&swiglu::OP).find(|case| case.may_refuse && !case.is_invalid).unwrap();
        failure(&run(&device, SOME, &case.to_string(), |_| {}).unwrap())
    };
    // The suite asks three times before it plans.
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let relents = failure_of(|_| match ASKED.fetch_add(1, Ordering::Relaxed) {
        0..3 => Err(Refusal::new("is busy")),
        _ => Ok(Choice::new(|| Ok(Idle))),
    });
    assert!(relents.contains("swiglu/fickle refuses, but a plan succeeds"), "{relents}");
    let breaks = failure_of(|_| Ok(Choice::new(|| Err::<Idle, _>(Error::invalid("swiglu", "is too odd")))));
    assert!(breaks.contains("is too odd"), "{breaks}");
}

#[test]
fn a_pack_with_nowhere_to_write_is_invalid() {
    let call = Call::new(&fp6_pack::OP).input(fp6_pack::CODES, Layout::new(DType::E3m2, &[16, 128]).unwrap());
    assert!(kernary_cpu::target().query(call).unwrap_err().to_string().contains("`packed` is missing"));
}

#[test]
fn every_op_that_can_take_a_huge_tensor_has_a_case_with_one() {
    let mut lacking: BTreeSet<_> = kernary_core::ops::ALL.iter().map(|op| op.name()).collect();
    for (_, case) in all_cases().iter().filter(|(_, case)| case.tier == Tier::Huge) {
        assert!(case.specs().any(|(.., spec)| spec.layout.len() > 1 << 31), "{case}");
        lacking.remove(case.op.name());
    }
    // These number rows in i32, so their rules refuse more.
    assert_eq!(lacking, ["expert_routing", "kept_rows"].into());
}
