//! The lowering of formulas. There is no compiler at run time, so it is an interpreter, on two levels.
//!
//! A *tile* is part of one row, or as many whole rows as fit. Its tensors are copied as f32 into an *arena* that stays
//! in the first-level cache, where broadcasts and reductions are steps over the whole tile. The elementwise operations
//! between those are a program that [`machine`] runs on a few vectors at a time.
#![allow(unsafe_code, reason = "`Kernel::launch` is unsafe to implement")]

mod calls;
mod machine;
mod reduce;
mod schedule;
mod task;
mod tiling;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, OpDef};
use kernary_core::formula::lowering::Passes;
use kernary_core::{Refusal, Result};

use self::schedule::Schedule;
use crate::device::require_own_stream;
use crate::operands::PassOperands;
use crate::simd::Isa;
use crate::threads::Threads;

/// A kernel for every op that has a formula.
pub(crate) fn kernels(isa: Isa, threads: Threads) -> Vec<KernelDef> {
    KernelDef::formulas("formula", move |_, problem, formula| {
        let Passes { passes, scratch_bytes: shared_bytes, .. } = formula.passes(problem)?;
        let passes = passes.into_iter().map(Schedule::new).collect::<Result<_, Refusal>>()?;
        let kernel = Interpreter { op: problem.op(), passes, shared_bytes, isa, threads };
        Ok(Choice::new(|| Ok(kernel)).graded(kernary_core::Grade::Portable, None))
    })
}

struct Interpreter {
    op: &'static OpDef,
    passes: Vec<Schedule>,
    /// The scratch that holds tensors between passes. The rest holds each pass's partial results in turn.
    shared_bytes: usize,
    isa: Isa,
    threads: Threads,
}

impl Kernel for Interpreter {
    fn scratch_bytes(&self) -> usize {
        let partials = self.passes.iter().map(Schedule::partials_len).max().unwrap_or(0);
        partials.saturating_mul(size_of::<f64>()).saturating_add(self.shared_bytes)
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        require_own_stream(self.op, frame)?;
        for pass in &self.passes {
            // SAFETY: our caller vouches that the frame matches the problem of these passes, and has the scratch that
            // they asked for. The borrows of one pass end before the next.
            let operands =
                unsafe { PassOperands::new(&pass.formula, frame, self.shared_bytes, pass.partials_len()) };
            self.threads.enter(|| task::run_pass(self.isa, pass, operands));
        }
        Ok(())
    }
}
