//! Many tensors in one allocation.

use crate::{DType, Device, Layout, Result, Tensor, View, ViewMut};

/// Each tensor starts on a multiple of this, which suits vector loads, cache lines and buffer bindings.
const ALIGNMENT: usize = 256;

pub(super) struct Arena {
    bytes: Tensor,
    /// Each tensor's byte offset and layout.
    parts: Vec<(usize, Layout)>,
}

/// The room for a dense tensor of this dtype and shape.
pub(super) fn padded_bytes(layout: Layout) -> usize {
    (layout.len() * layout.dtype().size()).next_multiple_of(ALIGNMENT)
}

/// Bytes that are handed out from the front.
pub(super) struct Rooms<'a>(Option<ViewMut<'a>>);

impl<'a> Rooms<'a> {
    pub fn new(bytes: ViewMut<'a>) -> Self {
        Self(Some(bytes))
    }

    pub fn take(&mut self, dense: Layout) -> Result<ViewMut<'a>> {
        let rest = self.0.take().expect("no room is asked for after an error");
        let (room, rest) = rest.split_at(0, padded_bytes(dense))?;
        self.0 = Some(rest);
        room.reinterpret(0, dense)
    }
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
        let mut rooms = Rooms::new(self.bytes.view_mut());
        self.parts.iter().map(|&(_, layout)| rooms.take(layout)).collect()
    }
}
