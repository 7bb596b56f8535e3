//! A run does what the query said: what is refused there is refused here, and touches nothing.

use kernary_core::{Device, Error, Result};

use crate::Verdict;
use crate::arena::Arena;
use crate::case::Case;
use crate::oracle::Args;
use crate::suite::query;
use crate::trial::{Checked, judge};

/// Kernels that accept are left to a [`Trial`](crate::trial::Trial).
pub(crate) fn check(device: &Device, case: &Case) -> Verdict {
    judge(|| {
        let mut arena = Arena::new(device, &Args::generate(case))?;
        arena.reset()?;
        let before = arena.image()?;
        compare_answers(device, case, &mut arena)?;
        match arena.difference(&before, &arena.image()?) {
            Some(place) => Err(format!("a call that was refused changed memory, {place}").into()),
            None => Ok(()),
        }
    })
}

fn compare_answers(device: &Device, case: &Case, arena: &mut Arena<'_>) -> Checked {
    let (described, real) = (query(device.target(), case), arena.with_call(|call| device.query(call)));
    let summary = |answer: &Result<_>| match answer {
        Ok(support) => format!("{:?}", kernary_core::Support::accepted(support)),
        Err(error) => format!("\"{error}\""),
    };
    let [of_layouts, of_tensors] = [&described, &real].map(summary);
    if of_layouts != of_tensors {
        return Err(format!("a query answers {of_layouts} for layouts, but {of_tensors} for tensors").into());
    }
    let support = match real {
        Ok(support) => support,
        Err(error) => return must_fail(device, arena, None, |found| found.to_string() == error.to_string()),
    };
    let is_refusal = |error: &Error| matches!(error, Error::Unsupported { .. });
    for refusal in support.refusals() {
        must_fail(device, arena, Some(refusal.kernel()), is_refusal)?;
    }
    let Some(named) = support.kernel() else { return must_fail(device, arena, None, is_refusal) };
    match arena.with_call(|call| device.plan(call))?.kernel() {
        taken if taken == named => Ok(()),
        taken => Err(format!("a query names {named}, but a plan takes {taken}").into()),
    }
}

fn must_fail(
    device: &Device,
    arena: &mut Arena<'_>,
    kernel: Option<&str>,
    is_expected: impl Fn(&Error) -> bool,
) -> Checked {
    let refused = kernel.map_or("refuses".into(), |kernel| format!("says that {kernel} refuses"));
    for way in ["plan", "run"] {
        let result = arena.with_call(|call| {
            let call = kernel.into_iter().fold(call, |call, kernel| call.using(kernel));
            if way == "plan" { device.plan(call).map(drop) } else { device.run(call) }
        });
        match result {
            Err(error) if is_expected(&error) => {}
            Err(error) => {
                return Err(format!("a query {refused}, but a {way} fails otherwise: {error}").into());
            }
            Ok(()) => return Err(format!("a query {refused}, but a {way} succeeds").into()),
        }
    }
    Ok(())
}
