//! The parameters that an optimizer was made for: their shapes, groups and master weights.

use super::arena::Arena;
use super::step::{Groups, state_dtype};
use crate::ops::CopyInto;
use crate::{DType, Device, Error, Layout, Result, View};

pub(super) struct Params {
    /// The optimizer's name, for errors.
    op: &'static str,
    device: Device,
    layouts: Vec<Layout>,
    pub groups: Groups,
    pure_bf16: bool,
    /// The f32 value of each parameter that is not updated directly. The others' are empty.
    pub masters: Arena,
}

pub(super) fn has_master(layout: Layout, pure_bf16: bool) -> bool {
    layout.dtype() != state_dtype(layout.dtype(), pure_bf16)
}

impl Params {
    /// Each parameter comes with its group, of which there are `count`.
    pub fn new(
        op: &'static str,
        device: &Device,
        params: &[(View<'_>, usize)],
        count: usize,
        pure_bf16: bool,
    ) -> Result<Self> {
        if params.is_empty() {
            return Err(Error::invalid(op, "`params` is empty, but must hold at least one tensor"));
        }
        let mut parts = Vec::new();
        for (index, &(param, group)) in params.iter().enumerate() {
            check_float(op, device, "params", index, param)?;
            if group >= count {
                let message = format!("`params[{index}]` is in group {group}, but `configs` has {count}");
                return Err(Error::invalid(op, message));
            }
            parts.push((group, state_dtype(param.layout().dtype(), pure_bf16)));
        }
        if pure_bf16 && parts.iter().all(|&(_, dtype)| dtype != DType::Bf16) {
            return Err(Error::invalid(op, "`pure_bf16` is set, but needs a bf16 tensor in `params`"));
        }
        let (params, groups): (Vec<_>, _) =
            (params.iter().map(|&(param, _)| param).collect(), Groups::new(count, &parts));
        let layouts: Vec<_> = params.iter().map(View::layout).collect();
        let masters =
            layouts.iter().map(|layout| if has_master(*layout, pure_bf16) { layout.shape() } else { &[0] });
        let masters = Arena::zeros(device, masters.map(|shape| (DType::F32, shape)))?;
        let mut this = Self { op, device: device.clone(), layouts, groups, pure_bf16, masters };
        this.reset_masters(&params)?;
        Ok(this)
    }

    pub fn is_pure_bf16(&self) -> bool {
        self.pure_bf16
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn layouts(&self) -> &[Layout] {
        &self.layouts
    }

    /// A moment of zeros for each parameter.
    pub fn new_state(&self) -> Result<Arena> {
        let moments =
            self.layouts.iter().map(|layout| (state_dtype(layout.dtype(), self.pure_bf16), layout.shape()));
        Arena::zeros(&self.device, moments)
    }

    pub fn master(&self, index: usize) -> Option<View<'_>> {
        self.layouts.get(index).filter(|layout| has_master(**layout, self.pure_bf16))?;
        self.masters.view(index).ok()
    }

    pub fn reset_masters(&mut self, params: &[View<'_>]) -> Result<()> {
        self.check_params(params.iter().copied())?;
        let pairs = params.iter().zip(self.masters.views_mut()?);
        (pairs.filter(|(param, _)| has_master(param.layout(), self.pure_bf16)))
            .try_for_each(|(param, master)| self.device.run(CopyInto::new(*param, master)))
    }

    /// The ops check this too, but know a tensor only by its place within a group.
    pub fn check_params<'a>(&self, params: impl ExactSizeIterator<Item = View<'a>>) -> Result<()> {
        self.check_list("params", params.map(Some), |found, known| found == known)
    }

    pub fn check_grads(&self, grads: &[Option<View<'_>>]) -> Result<()> {
        self.check_list("grads", grads.iter().copied(), |_, _| true)
    }

    fn check_list<'a>(
        &self,
        list: &str,
        tensors: impl ExactSizeIterator<Item = Option<View<'a>>>,
        dtype_fits: fn(DType, DType) -> bool,
    ) -> Result<()> {
        let (found, needed) = (tensors.len(), self.layouts.len());
        if found != needed {
            let message = format!("`{list}` has {found} tensors, but the optimizer was made for {needed}");
            return Err(Error::invalid(self.op, message));
        }
        for (index, (tensor, known)) in tensors.zip(&self.layouts).enumerate() {
            let Some(tensor) = tensor else { continue };
            check_float(self.op, &self.device, list, index, tensor)?;
            let found = tensor.layout();
            if found.shape() != known.shape() || !dtype_fits(found.dtype(), known.dtype()) {
                let message = format!("`{list}[{index}]` is {found}, but the optimizer was made for {known}");
                return Err(Error::invalid(self.op, message));
            }
        }
        Ok(())
    }
}

pub(super) fn check_float(
    op: &'static str,
    device: &Device,
    list: &str,
    index: usize,
    tensor: View<'_>,
) -> Result<()> {
    let layout = tensor.layout();
    let needed = if tensor.device() != device {
        format!("on the optimizer's instance of {}", device.name())
    } else if !DType::FLOATS.contains(&layout.dtype()) {
        "f32, f16 or bf16".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(op, format!("`{list}[{index}]` is {tensor:?}, but must be {needed}")))
}
