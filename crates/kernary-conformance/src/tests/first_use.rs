//! The check on first use passes right kernels on any problem, and notices one that writes nothing.

use kernary_core::backend::Problem;
use kernary_core::ops::{Gemm, RmsNorm};
use kernary_core::{Call, DType, Device, Layout};

use super::stand_in::{device, kernel};
use crate::draw::Draw;
use crate::first_use::examine;
use crate::suite::{all_cases, drawn_cases};

/// Those of every written case and of some draws, each with a kernel that takes it and is no program.
fn problems(cpu: &Device) -> Vec<(Problem, &'static str)> {
    let draws = (0..20).flat_map(|number| drawn_cases(Draw { seed: 3, number }));
    let cases = all_cases().into_iter().step_by(5).chain(draws);
    let taken = cases.filter_map(|(_, case)| {
        let problem = case.described(cpu.target()).ok()?.problem().clone();
        let support =
            crate::suite::query(cpu.target(), &case).ok().filter(|support| support.steps().is_empty())?;
        Some((problem, support.kernel().filter(|kernel| !kernel.ends_with("/composed"))?))
    });
    taken.collect()
}

#[test]
fn a_right_kernel_passes_whatever_the_problem() {
    let cpu = kernary_cpu::open().unwrap();
    let verdicts =
        problems(&cpu).into_iter().map(|(problem, kernel)| (examine(&cpu, &problem, kernel), problem));
    let failures = Vec::from_iter(verdicts.filter(|(verdict, _)| !matches!(verdict, Ok(None))));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_kernel_that_does_nothing_fails_whatever_the_problem() {
    let cpu = kernary_cpu::open().unwrap();
    let is_missed = |(problem, _): &(Problem, &str)| {
        let idle = device(&cpu, vec![kernel(problem.op(), |_, _| Ok(()))]);
        let mut operands = problem.op().slots().iter().flat_map(|&slot| problem.operands(slot));
        // The idle device cannot pack.
        operands.all(|operand| !operand.layout.is_empty() && operand.layout.packing().is_none())
            && !matches!(examine(&idle, problem, problem.op().name()), Ok(Some(_)))
    };
    let missed = Vec::from_iter(problems(&cpu).into_iter().filter(is_missed));
    assert!(missed.is_empty(), "{missed:#?}");
}

#[test]
fn the_case_keeps_the_dtypes_options_and_strides_of_the_problem() {
    let cpu = kernary_cpu::open().unwrap();
    let flaw = |call: Call<'_>| {
        let op = call.problem().op();
        examine(&device(&cpu, vec![kernel(op, |_, _| Ok(()))]), call.problem(), op.name()).unwrap().unwrap()
    };
    let padded = Layout::strided(DType::F16, &[8192, 4099], &[8200, 1]).unwrap();
    let found = flaw(RmsNorm::new(padded, padded).eps(1e-3).into());
    assert!(found.contains("x=f16[128,67]/72,1 y=f16[128,67]/72,1 eps="), "{found}");

    let square = Layout::new(DType::Bf16, &[4096, 4096]).unwrap();
    let found = flaw(Gemm::new(square, square.transpose(0, 1).unwrap(), square).into());
    assert!(found.contains("a=bf16[32,32] b=bf16[32,32]/1,32 c=bf16[32,32]"), "{found}");

    let tiny = Layout::new(DType::Bf16, &[1, 24]).unwrap();
    let found = flaw(RmsNorm::new(tiny, tiny).into());
    assert!(found.contains("x=bf16[17,24]"), "{found}");
}
