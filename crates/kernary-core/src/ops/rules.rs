//! The vocabulary of shape rules. Each passes over an unset slot, and says what it found and needs.

use super::Reduction;
use super::fp6_pack::BLOCK;
use crate::backend::{Operand, Problem, Slot};
use crate::{DType, Layout, Result};

/// `slot`, or `slot[index]` in a list.
fn name(p: &Problem, slot: Slot, index: usize) -> String {
    if p.operands(slot).len() > 1 { format!("`{}[{index}]`", slot.name()) } else { slot.to_string() }
}

pub(super) fn dtype(p: &Problem, slot: Slot, allowed: &[DType]) -> Result<()> {
    for (index, Operand { layout, .. }) in p.operands(slot).iter().enumerate() {
        if layout.packing().is_some() {
            return Err(p.invalid(format!("{} is {layout}, but must not be packed", name(p, slot, index))));
        }
        if !allowed.contains(&layout.dtype()) {
            let mut names: Vec<_> = allowed.iter().map(|dtype| dtype.name()).collect();
            names.dedup();
            let (slot, found, needed) = (name(p, slot, index), layout.dtype(), names.join(" or "));
            return Err(p.invalid(format!("{slot} is {found}, but must be {needed}")));
        }
    }
    Ok(())
}

/// `why` completes "but must have shape [..], ".
pub(super) fn shape(p: &Problem, slot: Slot, needed: &[usize], why: impl std::fmt::Display) -> Result<()> {
    match p.optional(slot) {
        Some(layout) if layout.shape() != needed => Err(p.invalid(format!(
            "{slot} has shape {:?}, but must have shape {needed:?}, {why}",
            layout.shape()
        ))),
        _ => Ok(()),
    }
}

/// The dimensions of a tensor that must have rank `N`.
pub(super) fn dims<const N: usize>(p: &Problem, slot: Slot) -> Result<[usize; N]> {
    let layout = p.layout(slot);
    let found = layout.shape();
    found
        .try_into()
        .map_err(|_| p.invalid(format!("{slot} has shape {found:?}, but must have {N} dimensions")))
}

/// A float tensor of rank 1 or more.
pub(super) struct FloatRows {
    slot: Slot,
    layout: Layout,
}

pub(super) fn float_rows(p: &Problem, slot: Slot) -> Result<FloatRows> {
    dtype(p, slot, DType::FLOATS)?;
    let layout = p.layout(slot);
    if layout.shape().is_empty() {
        return Err(p.invalid(format!("{slot} is a scalar, but must have at least one dimension")));
    }
    Ok(FloatRows { slot, layout })
}

impl FloatRows {
    pub(super) fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    pub(super) fn leading(&self) -> &[usize] {
        &self.layout.shape()[..self.layout.shape().len() - 1]
    }

    pub(super) fn width(&self) -> usize {
        self.layout.shape()[self.leading().len()]
    }

    /// Each of `slots` has this tensor's dtype and shape.
    pub(super) fn alike(&self, p: &Problem, slots: &[Slot]) -> Result<()> {
        slots.iter().try_for_each(|&slot| {
            dtype(p, slot, &[self.dtype()])?;
            shape(p, slot, self.layout.shape(), format_args!("like {}", self.slot))
        })
    }

    /// Each of `slots` has a value for each column, in this tensor's dtype or f32.
    pub(super) fn per_column(&self, p: &Problem, slots: &[Slot]) -> Result<()> {
        slots.iter().try_for_each(|&slot| {
            dtype(p, slot, &[self.dtype(), DType::F32])?;
            shape(p, slot, &[self.width()], format_args!("like a row of {}", self.slot))
        })
    }

    /// What the two cross-entropies share: a label for each row, and losses shaped by the reduction.
    pub(super) fn labelled(
        &self,
        p: &Problem,
        labels: Slot,
        reduction: Slot,
        losses: [Slot; 2],
        divisor: Slot,
    ) -> Result<()> {
        self.per_row(p, labels, DType::INDICES)?;
        single(p, divisor, DType::F32)?;
        if p.has(divisor) && Reduction::of(p, reduction) != Reduction::Mean {
            return Err(p.invalid(format!("{divisor} is set, but needs a {reduction} of mean")));
        }
        losses.into_iter().try_for_each(|slot| match Reduction::of(p, reduction) {
            Reduction::None => self.per_row(p, slot, &[DType::F32]),
            _ => single(p, slot, DType::F32),
        })
    }

    /// `slot` has a value for each row.
    pub(super) fn per_row(&self, p: &Problem, slot: Slot, allowed: &[DType]) -> Result<()> {
        dtype(p, slot, allowed)?;
        shape(p, slot, self.leading(), format_args!("one value for each row of {}", self.slot))
    }
}

/// `slot` holds one element, at any rank.
pub(super) fn single(p: &Problem, slot: Slot, needed: DType) -> Result<()> {
    dtype(p, slot, &[needed])?;
    match p.optional(slot) {
        Some(layout) if layout.len() != 1 => {
            Err(p.invalid(format!("{slot} has shape {:?}, but must hold one element", layout.shape())))
        }
        _ => Ok(()),
    }
}

/// The list in `slot` has a tensor of the same shape for each in `model`, or one that is `exempt`.
pub(super) fn parallel_list(p: &Problem, slot: Slot, model: Slot, exempt: fn(&Layout) -> bool) -> Result<()> {
    let (found, needed) = (p.operands(slot), p.operands(model));
    if p.has(slot) && found.len() != needed.len() {
        return Err(p.invalid(format!(
            "{slot} has {} tensors, but {model} has {}",
            found.len(),
            needed.len()
        )));
    }
    let differs = |(a, b): (&Operand, &Operand)| a.layout.shape() != b.layout.shape() && !exempt(&a.layout);
    match found.iter().zip(needed).position(differs) {
        Some(index) => Err(p.invalid(format!(
            "{} has shape {:?}, but {} has shape {:?}",
            name(p, slot, index),
            found[index].layout.shape(),
            name(p, model, index),
            needed[index].layout.shape()
        ))),
        None => Ok(()),
    }
}

/// An option that would have no effect is an error.
pub(super) fn needs(p: &Problem, slot: Slot, any_of: &[Slot]) -> Result<()> {
    if !p.has(slot) || any_of.iter().any(|&other| p.has(other)) {
        return Ok(());
    }
    let others: Vec<_> = any_of.iter().map(Slot::to_string).collect();
    Err(p.invalid(format!("{slot} is set, but needs {} as well", others.join(" or "))))
}

/// Whichever of the two is set, when exactly one must be.
pub(super) fn either(p: &Problem, a: Slot, b: Slot) -> Result<Slot> {
    match (p.has(a), p.has(b)) {
        (true, false) => Ok(a),
        (false, true) => Ok(b),
        _ => Err(p.invalid(format!("exactly one of {a} and {b} must be set"))),
    }
}

/// The dimensions of a packed FP6 matrix.
pub(super) fn packed_fp6(p: &Problem, slot: Slot) -> Result<[usize; 2]> {
    let layout = p.layout(slot);
    if layout.packing().is_none() || !DType::FP6.contains(&layout.dtype()) {
        return Err(p.invalid(format!("{slot} is {layout}, but must have the layout from `Fp6Pack::layout`")));
    }
    dims(p, slot)
}

/// `slot` has a byte for each block of the matrix in `of`.
pub(super) fn block_scales(p: &Problem, slot: Slot, of: Slot) -> Result<()> {
    let [n, k] = dims(p, of)?;
    dtype(p, slot, &[DType::U8])?;
    shape(p, slot, &[n, k.div_ceil(BLOCK)], format_args!("one byte for each {BLOCK} values in a row of {of}"))
}

pub(super) fn at_least(p: &Problem, slot: Slot, least: i64) -> Result<()> {
    match p.integer(slot) {
        found if found < least => Err(p.invalid(format!("{slot} is {found}, but must be at least {least}"))),
        _ => Ok(()),
    }
}

/// `x` is `[N, C, ..]`, `groups` divides `C`, and each of `per_channel` is `[C]` in `x`'s dtype or f32.
pub(super) fn grouped_channels(p: &Problem, x: Slot, groups: Slot, per_channel: &[Slot]) -> Result<()> {
    let layout = p.layout(x);
    let &[_, channels, ..] = layout.shape() else {
        return Err(
            p.invalid(format!("{x} has shape {:?}, but must have at least 2 dimensions", layout.shape()))
        );
    };
    at_least(p, groups, 1)?;
    let count = p.integer(groups);
    if channels as i64 % count != 0 {
        return Err(p.invalid(format!("{groups} is {count}, but must divide the {channels} channels of {x}")));
    }
    per_channel.iter().try_for_each(|&slot| {
        dtype(p, slot, &[layout.dtype(), DType::F32])?;
        shape(p, slot, &[channels], format_args!("one value for each channel of {x}"))
    })
}
