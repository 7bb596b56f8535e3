//! The rules between the lists of an optimizer.

use super::families::Optimizer;
use super::rules;
use crate::backend::{Problem, Slot};
use crate::{DType, Layout, Result};

pub(super) fn check(p: &Problem) -> Result<()> {
    let &Optimizer {
        params,
        grads,
        m,
        v,
        max_v,
        copies,
        synced_copies,
        stochastic_rounding,
        tensor_steps,
        ..
    } = Optimizer::of(p.op());
    rules::dtype(p, params, &[p.dtype(params).unwrap_or(DType::F32)])?;
    [m, v, max_v, grads].into_iter().try_for_each(|list| rules::parallel_list(p, list, params, |_| false))?;
    [copies, synced_copies]
        .into_iter()
        .try_for_each(|list| rules::parallel_list(p, list, params, Layout::is_empty))?;
    if p.has(copies) && p.has(synced_copies) {
        return Err(
            p.invalid(format!("{copies} and {synced_copies} are both set, but a step writes one copy"))
        );
    }
    for (option, needed) in
        [(copies, DType::F32), (synced_copies, DType::F32), (stochastic_rounding, DType::Bf16)]
    {
        if let Some(found) = p.dtype(params).filter(|&found| p.has(option) && found != needed) {
            return Err(p.invalid(format!("{option} is set, but needs {params} in {needed}, not {found}")));
        }
    }
    check_counts(p, tensor_steps, params)
}

fn check_counts(p: &Problem, counts: Slot, params: Slot) -> Result<()> {
    rules::parallel_list(p, counts, params, |_| true)?;
    for (index, (count, param)) in p.operands(counts).iter().zip(p.operands(params)).enumerate() {
        if count.layout.len() != 1 && !(count.layout.is_empty() && param.layout.is_empty()) {
            let (name, shape) = (counts.name(), count.layout.shape());
            return Err(
                p.invalid(format!("`{name}[{index}]` has shape {shape:?}, but must hold one element"))
            );
        }
    }
    Ok(())
}
