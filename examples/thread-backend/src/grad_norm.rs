use kernary_core::backend::{Choice, Frame, Kernel, KernelDef};
use kernary_core::ops::grad_norm::{GRADS, NORM, OP};
use kernary_core::{DType, Refusal, Result};

use crate::memory::{elements, elements_mut};
use crate::queue::Queue;

pub fn define(queue: Queue) -> KernelDef {
    KernelDef::new("grad_norm/two_pass", &OP, &[GRADS, NORM], move |problem| {
        problem.require_contiguous(&[GRADS])?;
        let layouts = problem.operands(GRADS).iter().map(|grad| grad.layout);
        if let Some(layout) = layouts.clone().find(|layout| layout.dtype() != DType::F32) {
            return Err(Refusal::new(format!("needs f32, got {}", layout.dtype())));
        }
        let (lens, queue) = (layouts.map(|layout| layout.len()).collect(), queue.clone());
        Ok(Choice::new(|| Ok(GradNorm { lens, queue })))
    })
}

struct GradNorm {
    lens: Vec<usize>,
    queue: Queue,
}

impl Kernel for GradNorm {
    /// Each tensor's sum of squares.
    fn scratch_bytes(&self) -> usize {
        self.lens.len() * size_of::<f64>()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (sums, norm, count) = (frame.scratch(), frame.mem(NORM), self.lens.len());
        for (index, (&grad, &len)) in frame.list(GRADS).iter().zip(&self.lens).enumerate() {
            self.queue.launch(frame, move || {
                // SAFETY: the tensor is `len` contiguous f32, and the scratch has an f64 for it.
                let (grad, sum) = unsafe { (elements::<f32>(grad, 0, len), elements_mut(sums, index, 1)) };
                sum[0] = grad.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>();
                None
            })?;
        }
        self.queue.launch(frame, move || {
            // SAFETY: the jobs above have filled the scratch, and `norm` is one f32.
            let (sums, norm) = unsafe { (elements::<f64>(sums, 0, count), elements_mut(norm, 0, 1)) };
            norm[0] = sums.iter().fold(0.0, |total, sum| total + sum).sqrt() as f32;
            None
        })
    }
}
