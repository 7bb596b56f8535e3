//! The parameters that an optimizer was made for: their shapes, groups and master weights.

use super::arena::Arena;
use crate::ops::CopyInto;
use crate::{DType, Device, Error, Layout, Result, View, ViewMut};

pub(super) struct Params {
    /// The optimizer's name, for errors.
    op: &'static str,
    device: Device,
    layouts: Vec<Layout>,
    groups: Groups,
    /// The f32 value of each 16-bit parameter. Those of f32 parameters are empty.
    pub masters: Arena,
    /// An empty tensor for each parameter, which an op takes to mean "no copy".
    no_copies: Arena,
}

/// Which group each parameter is in.
pub(super) struct Groups {
    pub of_param: Vec<usize>,
    pub count: usize,
}

/// One group's parameters as an op takes them.
pub(super) struct Weights<'a> {
    /// What the op updates, in f32.
    pub values: Vec<ViewMut<'a>>,
    /// Where it writes 16-bit copies, if any parameter needs one.
    pub copies: Option<Vec<ViewMut<'a>>>,
}

fn has_master(layout: Layout) -> bool {
    layout.dtype() != DType::F32
}

impl Params {
    pub fn new(op: &'static str, device: &Device, params: &[View<'_>], groups: Groups) -> Result<Self> {
        if params.is_empty() {
            return Err(Error::invalid(op, "`params` is empty, but must hold at least one tensor"));
        }
        for (index, (param, &group)) in params.iter().zip(&groups.of_param).enumerate() {
            check_float(op, device, "params", index, *param)?;
            if group >= groups.count {
                let count = groups.count;
                let message = format!("`params[{index}]` is in group {group}, but `configs` has {count}");
                return Err(Error::invalid(op, message));
            }
        }
        let layouts: Vec<_> = params.iter().map(View::layout).collect();
        let masters = layouts.iter().map(|layout| if has_master(*layout) { layout.shape() } else { &[0] });
        let masters = Arena::zeros(device, DType::F32, masters)?;
        let no_copies = Arena::zeros(device, DType::F16, layouts.iter().map(|_| [0]))?;
        let mut this = Self { op, device: device.clone(), layouts, groups, masters, no_copies };
        this.reset_masters(params)?;
        Ok(this)
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn groups(&self) -> &Groups {
        &self.groups
    }

    /// A tensor of zeros in the shape of each parameter.
    pub fn new_state(&self, dtype: DType) -> Result<Arena> {
        Arena::zeros(&self.device, dtype, self.layouts.iter().map(Layout::shape))
    }

    pub fn master(&self, index: usize) -> Option<View<'_>> {
        self.layouts.get(index).filter(|layout| has_master(**layout))?;
        self.masters.view(index).ok()
    }

    pub fn reset_masters(&mut self, params: &[View<'_>]) -> Result<()> {
        self.check_params(params.iter().copied())?;
        let pairs = params.iter().zip(self.masters.views_mut()?);
        (pairs.filter(|(param, _)| has_master(param.layout())))
            .try_for_each(|(param, master)| self.device.run(CopyInto::new(*param, master)))
    }

    /// The ops check this too, but know a tensor only by its place within a group.
    pub fn check_params<'a>(&self, params: impl ExactSizeIterator<Item = View<'a>>) -> Result<()> {
        self.check_list("params", params, |found, known| found == known)
    }

    pub fn check_grads(&self, grads: &[View<'_>]) -> Result<()> {
        self.check_list("grads", grads.iter().copied(), |_, _| true)
    }

    fn check_list<'a>(
        &self,
        list: &str,
        tensors: impl ExactSizeIterator<Item = View<'a>>,
        dtype_fits: fn(DType, DType) -> bool,
    ) -> Result<()> {
        let (found, needed) = (tensors.len(), self.layouts.len());
        if found != needed {
            let message = format!("`{list}` has {found} tensors, but the optimizer was made for {needed}");
            return Err(Error::invalid(self.op, message));
        }
        for (index, (tensor, known)) in tensors.zip(&self.layouts).enumerate() {
            check_float(self.op, &self.device, list, index, tensor)?;
            let found = tensor.layout();
            if found.shape() != known.shape() || !dtype_fits(found.dtype(), known.dtype()) {
                let message = format!("`{list}[{index}]` is {found}, but the optimizer was made for {known}");
                return Err(Error::invalid(self.op, message));
            }
        }
        Ok(())
    }

    /// The weights of each group. A 16-bit parameter gives way to its master, and becomes the copy.
    pub fn weights<'a>(&'a mut self, params: Vec<ViewMut<'a>>) -> Result<Vec<Weights<'a>>> {
        let spares = self.masters.views_mut()?.into_iter().zip(self.no_copies.views_mut()?);
        let pairs = params.into_iter().zip(spares).map(|(param, (master, no_copy))| {
            if has_master(param.layout()) { (master, param) } else { (param, no_copy) }
        });
        let weights = |group: Vec<_>| {
            let (values, copies): (_, Vec<ViewMut<'a>>) = group.into_iter().unzip();
            Weights { values, copies: copies.iter().any(|copy| !copy.layout().is_empty()).then_some(copies) }
        };
        Ok(self.groups.split(pairs).map(weights).collect())
    }
}

fn check_float(op: &'static str, device: &Device, list: &str, index: usize, tensor: View<'_>) -> Result<()> {
    let layout = tensor.layout();
    let needed = if tensor.device() != device {
        format!("on the optimizer's instance of {}", device.name())
    } else if !DType::FLOATS.contains(&layout.dtype()) {
        "f32, f16 or bf16".into()
    } else if !layout.is_contiguous() {
        "contiguous".into()
    } else {
        return Ok(());
    };
    Err(Error::invalid(op, format!("`{list}[{index}]` is {tensor:?}, but must be {needed}")))
}

impl Groups {
    /// Deals an item for each parameter out to the groups.
    pub fn split<T, I: IntoIterator<Item = T>>(&self, items: I) -> std::vec::IntoIter<Vec<T>> {
        let mut groups: Vec<_> = (0..self.count).map(|_| Vec::new()).collect();
        self.of_param.iter().zip(items).for_each(|(&group, item)| groups[group].push(item));
        groups.into_iter()
    }

    /// The inverse of [`split`](Self::split).
    pub fn merge<T>(&self, groups: Vec<Vec<T>>) -> Vec<T> {
        let mut groups: Vec<_> = groups.into_iter().map(Vec::into_iter).collect();
        self.of_param.iter().filter_map(|&group| groups[group].next()).collect()
    }

    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        self.split(0..).map(|members: Vec<usize>| members.len())
    }
}
