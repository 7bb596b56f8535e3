//! Dense stand-ins for parameters and gradients that are not contiguous, which the ops do not take.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use crate::ops::CopyInto;
use crate::{DType, Device, Error, Layout, Plan, Result, Tensor, View, ViewMut};

/// Each is made when it is first needed, and then kept, since a captured graph may point at it.
#[derive(Default)]
pub(super) struct Staging {
    params: HashMap<usize, Tensor>,
    /// In f32, which holds a gradient of any dtype.
    grads: HashMap<usize, Tensor>,
}

/// A step's tensors, all contiguous, with the copies that come before and after it.
pub(super) struct Staged<'a> {
    pub params: Vec<ViewMut<'a>>,
    pub grads: Vec<Option<View<'a>>>,
    pub before: Vec<Plan>,
    pub after: Vec<Plan>,
}

impl Staging {
    pub fn stage<'a>(
        &'a mut self,
        op: &'static str,
        device: &Device,
        params: &'a mut [ViewMut<'_>],
        grads: &[Option<View<'a>>],
    ) -> Result<Staged<'a>> {
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for (index, (param, grad)) in params.iter_mut().zip(grads).enumerate() {
            let Some(grad) = *grad else { continue };
            if !grad.layout().is_contiguous() {
                let dense = room(&mut self.grads, index, grad, DType::F32)?;
                before.push(device.plan(CopyInto::new(grad, dense))?);
            }
            let layout = param.layout();
            if !layout.is_contiguous() {
                let dense = room(&mut self.params, index, param.view(), layout.dtype())?;
                before.push(device.plan(CopyInto::new(param.view(), &mut *dense))?);
                after.push(device.plan(CopyInto::new(&*dense, param.view_mut())).map_err(
                    |error| match error {
                        Error::Invalid { message, .. } => {
                            Error::invalid(op, format!("for `params[{index}]`, {message}"))
                        }
                        other => other,
                    },
                )?);
            }
        }
        let mut dense_params: HashMap<_, _> = self.params.iter_mut().collect();
        let params = params.iter_mut().enumerate().map(|(index, param)| match dense_params.remove(&index) {
            Some(dense) if !param.layout().is_contiguous() => dense.view_mut(),
            _ => param.view_mut(),
        });
        let dense_grads = &self.grads;
        let grads = grads.iter().enumerate().map(|(index, grad)| {
            grad.map(|grad| if grad.layout().is_contiguous() { grad } else { dense_grads[&index].view() })
        });
        Ok(Staged { params: params.collect(), grads: grads.collect(), before, after })
    }
}

fn room<'a>(
    rooms: &'a mut HashMap<usize, Tensor>,
    index: usize,
    like: View<'_>,
    dtype: DType,
) -> Result<&'a mut Tensor> {
    Ok(match rooms.entry(index) {
        Entry::Occupied(room) => room.into_mut(),
        Entry::Vacant(room) => room.insert(like.device().zeros(Layout::new(dtype, like.layout().shape())?)?),
    })
}
