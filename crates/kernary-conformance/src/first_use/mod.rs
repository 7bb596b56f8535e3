//! The one small case by which a kernel proves itself on first use.

mod miniature;

use kernary_core::backend::{Problem, SlotKind};
use kernary_core::ops::fp6_pack::{block_scales_layout, has_block_scales};
use kernary_core::ops::{Fp6Pack, Fp6Unpack, fp6_gemm, fp6_grouped_gemm, gemm, grouped_gemm};
use kernary_core::{DType, Device, Error, Layout, Result, Target};

use crate::case::{Case, Setting, is_written};
use crate::ops::{self, OpSuite};
use crate::trial::Trial;
use crate::{Tier, Verdict};

/// What `kernel` gets wrong in a small problem like this one, if anything.
pub fn examine(device: &Device, problem: &Problem, kernel: &str) -> Result<Option<String>> {
    let examination = Examination::of(device.target(), problem, kernel);
    examination.with_trial(&mut |_| Ok(()), |trial| {
        Ok(match trial.run_once(device, &examination.kernel)? {
            Verdict::Failed(flaw) => Some(format!("in `{}`, {flaw}", trial.args.case)),
            _ => None,
        })
    })
}

/// Compiles all that [`examine`] needs on a device of `target` that has no compiler.
pub fn compile(target: &Target, problem: &Problem, kernel: &str) -> Result<()> {
    let examination = Examination::of(target, problem, kernel);
    let mut compile = |case: &Case| target.compile(case.described(target)?.using(&examination.kernel));
    examination.with_trial(&mut compile, |trial| compile_packing(target, trial.args.case))
}

/// What sets up the packed inputs of `case`, and reads its packed outputs.
fn compile_packing(target: &Target, case: &Case) -> Result<()> {
    for (slot, _, spec) in case.specs().filter(|(.., spec)| spec.packed) {
        let packed = spec.operand(target)?;
        let codes = Layout::new(spec.layout.dtype(), spec.layout.shape())?;
        let scales =
            has_block_scales(packed.layout).then(|| block_scales_layout(codes)).transpose()?.into_iter();
        match is_written(slot) {
            true => target.compile(scales.fold(Fp6Unpack::new(packed, codes), Fp6Unpack::block_scales))?,
            false => {
                target.compile(scales.fold(Fp6Pack::new(codes, packed.layout), Fp6Pack::block_scales))?
            }
        }
    }
    Ok(())
}

/// Is shown the case that is run, and each whose acceptance led to it.
type Witness<'a> = &'a mut dyn FnMut(&Case) -> Result<()>;

struct Examination<'a> {
    target: &'a Target,
    problem: &'a Problem,
    kernel: String,
    suite: &'static OpSuite,
    /// The op's written cases, those most like the problem first.
    written: Vec<Case>,
}

impl<'a> Examination<'a> {
    /// A user's op has no oracle, so the suite's own formula stands in for it.
    fn of(target: &'a Target, problem: &'a Problem, kernel: &str) -> Self {
        let suite = ops::suite_of(problem.op()).unwrap_or(&ops::lowering::SUITE);
        let kernel = kernel.replacen(problem.op().name(), suite.op.name(), 1);
        let mut written = (suite.cases)();
        written.retain(|case| case.tier != Tier::Huge && case.specs().all(|(.., spec)| spec.repeats == 1));
        written.sort_by_cached_key(|case| {
            let elements: usize = case.specs().map(|(.., spec)| spec.layout.len()).sum();
            let is_fit = (miniature::LEAST_WORK..=miniature::MOST_WORK).contains(&(elements as f64));
            (!is_fit, case.name.is_some(), distance(case, problem), elements)
        });
        Self { target, problem, kernel, suite, written }
    }

    /// The variant of the kernel that takes `case`, if it does.
    fn variant(&self, case: &Case) -> Option<String> {
        self.target.variant(&case.described(self.target).ok()?.using(&self.kernel))
    }

    /// The problem itself in miniature, where that is a fair test. Otherwise the written case that is most like it.
    fn with_trial<T>(&self, witness: Witness<'_>, work: impl FnOnce(&Trial<'_>) -> Result<T>) -> Result<T> {
        let miniature = self.miniature(witness)?;
        let own = miniature.as_ref().and_then(|case| self.variant(case));
        let alike = self.written.iter().filter(|case| own.is_some() && self.variant(case) == own);
        let accepted = self.written.iter().filter(|case| self.variant(case).is_some());
        for case in
            miniature.iter().chain(alike).chain(accepted).map(with_subnormal_row).map(with_uneven_rows)
        {
            witness(&case)?;
            let trial = Trial::new(self.suite, &case);
            if trial.expected.is_ordinary() {
                return work(&trial);
            }
        }
        Err(Error::unavailable(
            format!("the check on first use of {}", self.kernel),
            "the kernel takes none of its cases; set the policy's `first_use_check` to \"never\" to do without",
        ))
    }
}

/// Some matrix units flush subnormal f16, which is all that lies under 6e-5, as many gradients do.
fn with_subnormal_row(case: &Case) -> Case {
    let factors = [gemm::A, fp6_gemm::X, grouped_gemm::A, fp6_grouped_gemm::A];
    factors.into_iter().fold(case.clone(), |case, slot| {
        case.map(slot, |spec| match (spec.layout.dtype(), spec.layout.shape().last()) {
            (DType::F16, Some(&width)) if width < spec.layout.len() => spec.with(0..width, 5e-5),
            _ => spec,
        })
    })
}

/// Rows of like size would be rounded over one scale, and it would not show if a kernel took another row's.
fn with_uneven_rows(case: Case) -> Case {
    let may_round = case.settings.iter().any(|(slot, _)| *slot == fp6_gemm::ROUND_ACTIVATIONS);
    case.map(fp6_gemm::X, |spec| match (spec.layout.shape().last(), spec.layout.len()) {
        (Some(&width @ 1..), len) if may_round => spec.with((width..len).step_by(3 * width), 12.0),
        _ => spec,
    })
}

/// Another dtype counts for more than any other difference.
fn distance(case: &Case, problem: &Problem) -> usize {
    if case.op != problem.op() {
        let data = problem.op().slots().iter().find_map(|&slot| problem.dtype(slot));
        return usize::from(case.dtype() != data);
    }
    let differs = |&slot| {
        let setting = case.settings.iter().find(|(set, _)| *set == slot).map(|(_, setting)| setting);
        let spec = case.specs_in(slot).and_then(<[_]>::first);
        match (spec.zip(problem.optional(slot)), setting, slot.kind()) {
            (Some((spec, layout)), ..) => {
                8 * usize::from(
                    spec.layout.dtype() != layout.dtype()
                        || spec.block_scales.is_some() != has_block_scales(layout),
                )
            }
            (_, Some(Setting::Choice(name)), SlotKind::Choice(names)) => {
                usize::from(name != names[problem.integer(slot) as usize])
            }
            _ => usize::from((spec.is_some() || setting.is_some()) != problem.has(slot)),
        }
    };
    case.op.slots().iter().map(differs).sum()
}
