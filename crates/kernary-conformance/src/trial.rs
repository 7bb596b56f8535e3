//! One case on one kernel: every check that the suite makes.

use std::panic::{AssertUnwindSafe, catch_unwind};

use kernary_core::backend::Stream;
use kernary_core::{DType, Device, Error, Fault, Plan};
use rayon::prelude::*;

use crate::Verdict;
use crate::arena::{Arena, GUARD, Written};
use crate::array::{Array, position};
use crate::case::{Case, tensor_name};
use crate::ops::OpSuite;
use crate::oracle::{Args, Expected, Want};

/// A device's error, or a sentence on what a check found.
pub(crate) type Checked<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// A case with its data and the oracle's answer.
pub(crate) struct Trial<'a> {
    pub(crate) args: Args<'a>,
    pub(crate) expected: Expected,
}

impl<'a> Trial<'a> {
    /// `case` must have passed its op's checks.
    pub(crate) fn new(suite: &OpSuite, case: &'a Case) -> Self {
        let args = Args::generate(case);
        Self { expected: (suite.oracle)(&args), args }
    }

    /// The verdict, and the results of the first run if there were any.
    pub(crate) fn run(&self, device: &Device, kernel: &str) -> (Verdict, Vec<Written>) {
        let mut results = Vec::new();
        (judge(|| self.check(device, kernel, &mut results)), results)
    }

    /// One run, with the checks on what it wrote. The device's own error is no verdict.
    pub(crate) fn run_once(&self, device: &Device, kernel: &str) -> Result<Verdict, Error> {
        match self.check_first_run(device, kernel, &mut Vec::new()) {
            Ok(_) => Ok(Verdict::Passed),
            Err(failure) => match failure.downcast::<Error>() {
                Ok(error) => Err(*error),
                Err(failure) => Ok(Verdict::Failed(failure.to_string())),
            },
        }
    }

    /// Gives the tensors, the plan, and the image that it left.
    #[allow(unsafe_code, reason = "plans are part of what is tested")]
    fn check_first_run(
        &self,
        device: &Device,
        kernel: &str,
        results: &mut Vec<Written>,
    ) -> Checked<(Arena<'a>, Plan, Vec<u8>)> {
        let mut arena = Arena::new(device, &self.args)?;
        let plan = arena.with_call(|call| device.plan(call.using(kernel)))?;

        arena.reset()?;
        let scratch_bytes = plan.scratch_bytes();
        let mut scratch = Array::filled(DType::U8, &[scratch_bytes + 2 * GUARD], 0xff).upload(device)?;
        // SAFETY: the arena and the scratch outlive the wait below, and nothing touches them before it.
        unsafe { plan.launch(Stream::Own, Some(scratch.view_mut().narrow(0, GUARD, scratch_bytes)?))? };
        let fault = wait(device)?;
        let first = arena.image()?;
        *results = arena.written(&first)?;
        if let Some(place) = arena.stray_write(&first) {
            return Err(format!("wrote outside its outputs, {place}").into());
        }
        for start in [0, GUARD + scratch_bytes] {
            if device.download::<u8>(scratch.view().narrow(0, start, GUARD)?)? != [0xff; GUARD] {
                return Err(format!("wrote outside its {scratch_bytes} bytes of scratch").into());
            }
        }
        self.check_fault(fault)?;
        results.iter().try_for_each(|written| self.check_values(written))?;
        Ok((arena, plan, first))
    }

    #[allow(unsafe_code, reason = "graphs are part of what is tested")]
    fn check(&self, device: &Device, kernel: &str, results: &mut Vec<Written>) -> Checked {
        let (mut arena, plan, first) = self.check_first_run(device, kernel, results)?;
        let scratch_bytes = plan.scratch_bytes();

        arena.invert_packed_outputs();
        arena.reset()?;
        arena.with_call(|call| device.run(call.using(kernel)))?;
        self.check_same(device, &arena, &first, "a second run")?;

        arena.reset()?;
        let mut graph = device.capture(vec![plan])?;
        // SAFETY: the arena outlives the wait in `check_same`, and this thread alone uses it.
        unsafe { graph.replay()? };
        self.check_same(device, &arena, &first, "a graph replay")?;
        match self.expected.scratch_budget.filter(|&budget| scratch_bytes > budget) {
            Some(budget) => {
                Err(format!("takes {scratch_bytes} bytes of scratch, but may take {budget}").into())
            }
            None => Ok(()),
        }
    }

    fn check_same(&self, device: &Device, arena: &Arena<'_>, first: &[u8], run: &str) -> Checked {
        self.check_fault(wait(device)?).map_err(|failure| format!("on {run}, {failure}"))?;
        match arena.difference(first, &arena.image()?) {
            Some(place) => Err(format!("{run} gave other bits than the first run, {place}").into()),
            None => Ok(()),
        }
    }

    fn check_fault(&self, found: Option<Fault>) -> Checked {
        let allowed = &self.expected.faults;
        match (found, allowed.first()) {
            (None, None) => Ok(()),
            (Some(found), _) if allowed.iter().any(|fault| fault.to_string() == found.to_string()) => Ok(()),
            (Some(found), Some(wanted)) => {
                Err(format!("reported \"{found}\" instead of \"{wanted}\"").into())
            }
            (Some(found), None) => Err(format!("reported \"{found}\" on good data").into()),
            (None, Some(wanted)) => Err(format!("did not report \"{wanted}\"").into()),
        }
    }

    fn check_values(&self, &Written { slot, index, ref blocks }: &Written) -> Checked {
        let before = &self.args.list(slot)[index];
        let shape = &before.shape;
        for (number, found) in blocks {
            let want = self.expected.odd_blocks.get(number).or(self.expected.of(slot, index));
            let is_wrong =
                |&at: &usize| !holds(want, before, found, at) && self.expected.specifies(found, at);
            let wrong: Vec<_> =
                (0..found.len()).into_par_iter().with_min_len(4096).filter(is_wrong).collect();
            let (Some(&at), Some(&last)) = (wrong.first(), wrong.last()) else { continue };
            let place = |at| {
                let mut place = position(at, shape);
                place.iter_mut().take(1).for_each(|row| *row += number * shape[0]);
                place
            };
            return Err(format!(
                "`{}`{:?} is {:e}, but must be {}; {} of {} elements are wrong, the last at {:?}",
                tensor_name(slot, index),
                place(at),
                found.get(at),
                describe(want, before, at),
                wrong.len(),
                found.len(),
                place(last),
            )
            .into());
        }
        Ok(())
    }
}

/// A panic in a backend fails one case, like an error.
pub(crate) fn judge(check: impl FnOnce() -> Checked) -> Verdict {
    match catch_unwind(AssertUnwindSafe(check)) {
        Ok(Ok(())) => Verdict::Passed,
        Ok(Err(failure)) => Verdict::Failed(failure.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Verdict::Failed(format!("panicked: {}", text.or(panic.downcast_ref().copied()).unwrap_or("?")))
        }
    }
}

/// Waits for the device. A fault is reported once, so a later transfer fails if it comes again.
fn wait(device: &Device) -> Checked<Option<Fault>> {
    match device.synchronize() {
        Ok(()) => Ok(None),
        Err(Error::Fault(fault)) => Ok(Some(fault)),
        Err(error) => Err(error.into()),
    }
}

fn holds(want: Option<&Want>, before: &Array, found: &Array, at: usize) -> bool {
    match want {
        None => found.element(at) == before.element(at),
        Some(Want::Bits(bits)) => found.element(at) == bits.element(at),
        Some(Want::NonFinite) => !found.get(at).is_finite(),
        Some(Want::Near(values)) if values[at].value.is_nan() => found.get(at).is_nan(),
        Some(Want::Near(values)) => {
            // An oracle that has lost its bound must not pass everything.
            let is_bounded = values[at].error.is_finite() || values[at].value.is_infinite();
            let (low, high) = values[at].bounds(found.dtype);
            is_bounded && (low..=high).contains(&found.get(at))
        }
    }
}

fn describe(want: Option<&Want>, before: &Array, at: usize) -> String {
    match want {
        None => format!("left as {:e}", before.get(at)),
        Some(Want::Bits(bits)) => format!("{:e}, bit for bit", bits.get(at)),
        Some(Want::NonFinite) => "infinite or NaN".into(),
        Some(Want::Near(values)) => {
            format!("{:.8e} ± {:.1e} rounded to {}", values[at].value, values[at].error, before.dtype)
        }
    }
}
