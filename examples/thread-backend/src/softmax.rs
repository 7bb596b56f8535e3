use kernary_core::backend::{Choice, Frame, Kernel, KernelDef};
use kernary_core::ops::softmax::{OP, X, Y};
use kernary_core::{DType, Refusal, Result, Rows};

use crate::memory::{elements, elements_mut};
use crate::queue::Queue;

pub fn define(queue: Queue) -> KernelDef {
    // `LOG` is not listed, so core refuses this kernel a call that sets it.
    KernelDef::new("softmax/rows", &OP, &[X, Y], move |problem| {
        // Choose.
        let dtype = problem.layout(X).dtype();
        if dtype != DType::F32 {
            return Err(Refusal::new(format!("needs f32, got {dtype}")));
        }
        let (x_rows, y_rows, queue) = (problem.rows(X)?, problem.rows(Y)?, queue.clone());
        // Build. A backend with a compiler calls it in this closure.
        Ok(Choice::new(move || Ok(Softmax { x_rows, y_rows, queue })))
    })
}

struct Softmax {
    x_rows: Rows,
    y_rows: Rows,
    queue: Queue,
}

impl Kernel for Softmax {
    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let (x, y, x_rows, y_rows) = (frame.mem(X), frame.mem(Y), self.x_rows, self.y_rows);
        self.queue.launch(frame, move || {
            for row in 0..x_rows.count {
                // SAFETY: the frame has the problem's layouts, and an output overlaps no input.
                let x = unsafe { elements::<f32>(x, row * x_rows.stride, x_rows.width) };
                // SAFETY: as above.
                let y = unsafe { elements_mut::<f32>(y, row * y_rows.stride, y_rows.width) };
                let largest = x.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                y.iter_mut().zip(x).for_each(|(y, x)| *y = (x - largest).exp());
                let sum = y.iter().copied().map(f64::from).sum::<f64>() as f32;
                y.iter_mut().for_each(|y| *y /= sum);
            }
            None
        })
    }
}
