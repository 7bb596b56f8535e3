//! What a target supports, measured on the suite's cases.

use std::collections::BTreeSet;

use kernary_core::backend::{KernelDef, OpDef};
use kernary_core::{DType, Error, Refusal, Result, Support, Target};

use crate::case::Case;
use crate::suite::{all_cases, query};

/// What a target does with the suite's cases of one op in one dtype.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpSupport {
    /// The op's name.
    pub op: &'static str,
    /// The dtype of the op's data. For an optimizer it is that of the gradients, and for `kept_rows` the labels'.
    pub dtype: DType,
    /// The kernels that accept some case, best first.
    pub kernels: Vec<&'static str>,
    /// The first reason given by each kernel that refuses some case.
    pub refusals: Vec<Refusal>,
    /// How many cases were asked about. Those that a backend is free to refuse are left out.
    pub cases: usize,
    /// How many of them some kernel accepts.
    pub accepted: usize,
}

/// A row for each op and dtype, in the order of `ops::ALL`. Nothing is compiled or allocated on a device.
pub fn support(target: &Target) -> Result<Vec<OpSupport>> {
    let all = all_cases();
    let mut rows = Vec::new();
    for &op in kernary_core::ops::ALL {
        let cases = || all.iter().map(|(_, case)| case).filter(move |case| case.op == op && !case.may_refuse);
        let has_floats = cases().any(|case| case.dtype().is_some());
        let first_dtype = |case: &Case| case.specs().next().map(|(.., spec)| spec.layout.dtype());
        let dtype_of = |case: &Case| if has_floats { case.dtype() } else { first_dtype(case) };
        for dtype in cases().filter_map(dtype_of).collect::<BTreeSet<_>>() {
            rows.push(row(
                target,
                op,
                dtype,
                cases().filter(|case| dtype_of(case) == Some(dtype)).collect(),
            )?);
        }
    }
    Ok(rows)
}

fn row(target: &Target, op: &'static OpDef, dtype: DType, cases: Vec<&Case>) -> Result<OpSupport> {
    let mut answers = Vec::new();
    for case in &cases {
        match query(target, case) {
            Ok(support) => answers.push(support),
            // The target cannot pack the case's weight.
            Err(Error::Unsupported { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    let names = target.kernels().iter().filter(|kernel| kernel.op() == op).map(KernelDef::name);
    let refusal = |name| answers.iter().flat_map(Support::refusals).find(|refusal| refusal.kernel() == name);
    Ok(OpSupport {
        op: op.name(),
        dtype,
        kernels: names.clone().filter(|name| answers.iter().any(|s| s.accepted().contains(name))).collect(),
        refusals: names.filter_map(refusal).cloned().collect(),
        cases: cases.len(),
        accepted: answers.iter().filter(|support| support.kernel().is_some()).count(),
    })
}
