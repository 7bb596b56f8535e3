//! The host side of `heads.h`.

use kernary_core::Refusal;
use kernary_core::backend::{Operand, Problem, Slot};

use super::matrix::starts_aligned;
use crate::{Args, Param, fields};

/// A tensor of batch, head, position and a dense last dimension.
#[derive(Clone, Copy)]
pub struct Heads {
    /// Where it is.
    pub slot: Slot,
    /// Its dimensions.
    pub shape: [usize; 4],
    /// Of the first three, with 0 for one that has no second entry.
    pub strides: [usize; 3],
    operand: Operand,
}

impl Heads {
    /// Those of `slots` that are set.
    pub(crate) fn each<const N: usize>(p: &Problem, slots: [Slot; N]) -> Result<[Option<Self>; N], Refusal> {
        slots.into_iter().try_for_each(|slot| p.require_dense_last_dimension(slot))?;
        Ok(slots.map(|slot| {
            let operand @ Operand { layout, .. } = *p.operands(slot).first()?;
            let strides =
                std::array::from_fn(|axis| if layout.shape()[axis] > 1 { layout.strides()[axis] } else { 0 });
            Some(Self { slot, shape: std::array::from_fn(|axis| layout.shape()[axis]), strides, operand })
        }))
    }

    /// Whether its rows are made of aligned vectors of `len`.
    pub(crate) fn is_aligned(&self, len: usize) -> bool {
        starts_aligned(&self.operand, len)
            && self.strides.iter().chain(&self.shape[3..]).all(|it| it.is_multiple_of(len))
    }

    pub(crate) fn param(tensor: Option<Self>, args: &Args<'_>) -> impl Param + use<> {
        let [batch_stride, head_stride, stride] = tensor.map_or([0; 3], |it| it.strides);
        fields! { data: args.address(tensor.map(|it| it.slot)), batch_stride, head_stride, stride }
    }
}
