//! The rules that the optimizers share. They name their slots alike.

use super::rules;
use crate::backend::{Problem, Slot};
use crate::{DType, Layout, Result};

pub(super) fn check(p: &Problem) -> Result<()> {
    let slot = |name| p.op().slot(name).expect("every optimizer has this slot");
    let [params, grads, copies, stochastic] = ["params", "grads", "copies", "stochastic_rounding"].map(slot);
    rules::dtype(p, params, &[DType::F32, DType::Bf16])?;
    let dtype = p.dtype(params).unwrap_or(DType::F32);
    for state in ["params", "m", "v", "max_v"].into_iter().filter_map(|name| p.op().slot(name)) {
        rules::dtype(p, state, &[dtype])?;
        rules::parallel_list(p, state, params, |_| false)?;
    }
    rules::dtype(p, grads, DType::FLOATS)?;
    rules::parallel_list(p, grads, params, |_| false)?;
    let synced = slot("synced_copies");
    for copies in [copies, synced] {
        rules::dtype(p, copies, &[DType::F16, DType::Bf16])?;
        rules::parallel_list(p, copies, params, Layout::is_empty)?;
    }
    if p.has(copies) && p.has(synced) {
        return Err(p.invalid(format!("{copies} and {synced} are both set, but a step writes one copy")));
    }
    for (option, needed) in [(copies, DType::F32), (synced, DType::F32), (stochastic, DType::Bf16)] {
        if let Some(found) = p.dtype(params).filter(|&found| p.has(option) && found != needed) {
            return Err(p.invalid(format!("{option} is set, but needs {params} in {needed}, not {found}")));
        }
    }
    rules::needs(p, slot("seed"), &[stochastic])?;

    rules::single(p, slot("step"), DType::I64)?;
    check_counts(p, slot("tensor_steps"), params)?;
    for name in ["grad_norm", "lr_factor", "loss_scale_factor"] {
        rules::single(p, slot(name), DType::F32)?;
    }
    let [norm, clips, skips] = ["grad_norm", "max_grad_norm", "skip_non_finite"].map(slot);
    rules::needs(p, clips, &[norm])?;
    rules::needs(p, skips, &[norm])?;
    rules::needs(p, norm, &[clips, skips])
}

fn check_counts(p: &Problem, counts: Slot, params: Slot) -> Result<()> {
    rules::dtype(p, counts, &[DType::I64])?;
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
