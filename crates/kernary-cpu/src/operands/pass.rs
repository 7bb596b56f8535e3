//! The memory of one pass of a formula.

use kernary_core::backend::Frame;
use kernary_core::formula::lowering::{Formula, Home};

use super::{Matrix, Tile};
use crate::memory::{ask_for_huge_pages, pointer};

pub(crate) struct PassOperands<'a> {
    /// Each of the pass's tensors is here or in `outputs`, at its own position.
    pub(crate) inputs: Vec<Option<Matrix<'a>>>,
    pub(crate) outputs: Vec<Option<Tile<'a>>>,
    pub(crate) uniforms: Vec<f32>,
    /// Scratch, with any contents.
    pub(crate) partials: &'a mut [f64],
}

impl<'a> PassOperands<'a> {
    /// # Safety
    /// As for `Kernel::launch`, for all of `'a`. `pass` must be one of those of the frame's problem, which share
    /// `shared_bytes` of the scratch, and there must be room for `partials` after those.
    pub(crate) unsafe fn new(
        pass: &Formula,
        frame: &'a Frame<'a>,
        shared_bytes: usize,
        partials: usize,
    ) -> Self {
        let tensors = pass.tensors.iter().enumerate().map(|(index, tensor)| {
            let home = match tensor.home {
                Home::Slot(slot) => frame.mem(slot),
                Home::Scratch => frame.scratch(),
            };
            let (start, layout) = (pointer(home).wrapping_add(tensor.offset), &tensor.operand.layout);
            let (shape, strides) = (pass.shape(tensor.extent), [layout.strides()[0], 1]);
            // SAFETY: these are the tensor's own elements.
            let matrix = unsafe { Matrix::new(start, layout.dtype(), shape, strides) };
            if !pass.is_written(index) {
                return (Some(matrix), None);
            }
            if layout.is_contiguous() {
                ask_for_huge_pages(start, layout.span_bytes());
            }
            // SAFETY: a pass's tensors are distinct, and core refuses an output that overlaps itself or another.
            (None, Some(unsafe { Tile::new(matrix) }))
        });
        let (inputs, outputs) = tensors.unzip();
        let partials = match partials {
            0 => &mut [],
            // SAFETY: the room is ours alone, it is aligned as the scratch is, and any bits are an f64.
            len => unsafe {
                std::slice::from_raw_parts_mut(pointer(frame.scratch()).add(shared_bytes).cast(), len)
            },
        };
        let uniforms = pass.uniforms.iter().map(|uniform| uniform.value(frame)).collect();
        Self { inputs, outputs, uniforms, partials }
    }
}
