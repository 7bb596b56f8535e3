//! Many tensors in one allocation.

use crate::{DType, Device, Layout, Result, Tensor, View, ViewMut};

/// Each tensor starts on a multiple of this, which suits vector loads, cache lines and buffer bindings.
const ALIGNMENT: usize = 256;

pub(super) struct Arena {
    bytes: Tensor,
    /// Each tensor's byte offset and layout.
    parts: Vec<(usize, Layout)>,
}

fn padded_bytes(layout: Layout) -> usize {
    layout.span_bytes().next_multiple_of(ALIGNMENT)
}

impl Arena {
    /// A tensor of zeros for each dtype and shape.
    pub fn zeros<S: AsRef<[usize]>>(
        device: &Device,
        tensors: impl IntoIterator<Item = (DType, S)>,
    ) -> Result<Self> {
        let (mut parts, mut end) = (Vec::new(), 0usize);
        for (dtype, shape) in tensors {
            let layout = Layout::new(dtype, shape.as_ref())?;
            parts.push((end, layout));
            end = end.saturating_add(padded_bytes(layout));
        }
        Ok(Self { bytes: device.zeros(Layout::new(DType::U8, &[end])?)?, parts })
    }

    pub fn view(&self, index: usize) -> Result<View<'_>> {
        let (offset, layout) = self.parts[index];
        self.bytes.view().reinterpret(offset, layout)
    }

    pub fn view_mut(&mut self, index: usize) -> Result<ViewMut<'_>> {
        let (offset, layout) = self.parts[index];
        self.bytes.view_mut().reinterpret(offset, layout)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.layout().len()
    }

    /// Every tensor at once.
    pub fn views_mut(&mut self) -> Result<Vec<ViewMut<'_>>> {
        let (mut views, mut rest) = (Vec::with_capacity(self.parts.len()), self.bytes.view_mut());
        for &(_, layout) in &self.parts {
            let (part, after) = rest.split_at(0, padded_bytes(layout))?;
            views.push(part.reinterpret(0, layout)?);
            rest = after;
        }
        Ok(views)
    }
}
