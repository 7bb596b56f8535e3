//! The ops take contiguous tensors, and parameters come with any strides.

use super::Param;
use crate::ops::CopyInto;
use crate::optim::arena::{Rooms, padded_bytes};
use crate::{DType, Device, Layout, Plan, Result, View, ViewMut};

/// The dense copies of one step, with the plans that fill them and write them back.
pub(super) struct Staging<'a> {
    pub device: &'a Device,
    pub rooms: Rooms<'a>,
    pub before: Vec<Plan>,
    pub after: Vec<Plan>,
}

pub(super) enum Gradient<'a> {
    Given(View<'a>),
    Staged(ViewMut<'a>),
}

impl Gradient<'_> {
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Given(view) => *view,
            Self::Staged(room) => room.view(),
        }
    }
}

impl<'a> Param<'a> {
    /// With the dimensions in the order of the moments' memory, so that one in channels-last needs no copy.
    pub(super) fn in_memory_order(mut self) -> Result<Self> {
        let rank = self.m.layout().shape().len();
        // The op refuses tensors of unlike shapes.
        if self.m.layout().is_contiguous() || self.views().any(|view| view.layout().shape().len() != rank) {
            return Ok(self);
        }
        for dim in 0..rank {
            let layout = self.m.layout();
            let widest = (dim..rank).max_by_key(|&other| layout.strides()[other]).unwrap_or(dim);
            self.grad = self.grad.map(|grad| grad.transpose(dim, widest)).transpose()?;
            self = self.map_written(|tensor| tensor.transpose(dim, widest))?;
        }
        Ok(self)
    }

    pub(super) fn staging_bytes(&self) -> usize {
        let strided = self.views().filter(|view| self.grad.is_some() && !view.layout().is_contiguous());
        strided.map(|view| padded_bytes(view.layout())).fold(0, usize::saturating_add)
    }

    fn views(&self) -> impl Iterator<Item = View<'_>> {
        let optional = [&self.max_v, &self.master, &self.copy].into_iter().flatten();
        [&self.value, &self.m, &self.v].into_iter().chain(optional).map(ViewMut::view).chain(self.grad)
    }

    fn map_written(self, mut map: impl FnMut(ViewMut<'a>) -> Result<ViewMut<'a>>) -> Result<Self> {
        Ok(Self {
            value: map(self.value)?,
            m: map(self.m)?,
            v: map(self.v)?,
            max_v: self.max_v.map(&mut map).transpose()?,
            master: self.master.map(&mut map).transpose()?,
            copy: self.copy.map(&mut map).transpose()?,
            ..self
        })
    }
}

impl<'a> Staging<'a> {
    /// The tensors that the op takes for `param`.
    ///
    /// Without a gradient they are empty. So the op passes over them, and every other parameter keeps its place, on
    /// which its trust ratio's slot and its rounding noise depend.
    pub fn stage(&mut self, param: Param<'a>) -> Result<(Param<'a>, Gradient<'a>)> {
        let Some(grad) = param.grad else {
            let param = param.map_written(|tensor| self.empty(tensor.layout().dtype()))?;
            let count = self.empty(DType::I64)?;
            return Ok((Param { count, ..param }, Gradient::Staged(self.empty(DType::F32)?)));
        };
        let param = param.map_written(|tensor| {
            let Some(dense) = self.dense_copy(tensor.view())? else { return Ok(tensor) };
            self.after.push(self.device.plan(CopyInto::new(dense.view(), tensor))?);
            Ok(dense)
        })?;
        Ok((param, self.dense_copy(grad)?.map_or(Gradient::Given(grad), Gradient::Staged)))
    }

    pub fn empty(&mut self, dtype: DType) -> Result<ViewMut<'a>> {
        self.rooms.take(Layout::new(dtype, &[0])?)
    }

    fn dense_copy(&mut self, tensor: View<'_>) -> Result<Option<ViewMut<'a>>> {
        let layout = tensor.layout();
        if layout.is_contiguous() {
            return Ok(None);
        }
        let mut dense = self.rooms.take(Layout::new(layout.dtype(), layout.shape())?)?;
        self.before.push(self.device.plan(CopyInto::new(tensor, dense.view_mut()))?);
        Ok(Some(dense))
    }
}
