//! The vocabulary of shape rules. Each passes over an unset slot, and says what it found and needs.

use super::Reduction;
use super::fp6_pack::BLOCK;
use crate::backend::{Operand, Problem, Slot};
use crate::{DType, Layout, Result};

/// `slot`, or `slot[index]` in a list.
fn name(p: &Problem, slot: Slot, index: usize) -> String {
    if p.operands(slot).len() > 1 { format!("`{}[{index}]`", slot.name()) } else { slot.to_string() }
}

pub(crate) fn dtype(p: &Problem, slot: Slot, allowed: &[DType]) -> Result<()> {
    for (index, Operand { layout, .. }) in p.operands(slot).iter().enumerate() {
        if layout.packing().is_some() {
            return Err(p.invalid(format!("{} is {layout}, but must not be packed", name(p, slot, index))));
        }
        if !allowed.contains(&layout.dtype()) {
            let distinct = allowed.iter().enumerate().filter(|(at, dtype)| !allowed[..*at].contains(dtype));
            let names = Vec::from_iter(distinct.map(|(_, dtype)| dtype.name()));
            let (slot, found, needed) = (name(p, slot, index), layout.dtype(), names.join(" or "));
            return Err(p.invalid(format!("{slot} is {found}, but must be {needed}")));
        }
    }
    Ok(())
}

/// `why` completes "but must have shape [..], ".
pub(crate) fn shape(p: &Problem, slot: Slot, needed: &[usize], why: impl std::fmt::Display) -> Result<()> {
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

/// A `divisor` replaces those of a mean, and so needs one.
pub(super) fn divisor_of_mean(p: &Problem, divisor: Slot, reduction: Slot) -> Result<()> {
    if p.has(divisor) && Reduction::of(p, reduction) != Reduction::Mean {
        return Err(p.invalid(format!("{divisor} is set, but needs a {reduction} of mean")));
    }
    Ok(())
}

/// `slot` holds one element, at any rank.
pub(crate) fn single(p: &Problem, slot: Slot) -> Result<()> {
    match p.optional(slot) {
        Some(layout) if layout.len() != 1 => {
            Err(p.invalid(format!("{slot} has shape {:?}, but must hold one element", layout.shape())))
        }
        _ => Ok(()),
    }
}

/// The list in `slot` has a tensor for each in `model`.
pub(super) fn list_length(p: &Problem, slot: Slot, model: Slot) -> Result<()> {
    let [found, needed] = [slot, model].map(|slot| p.operands(slot).len());
    if p.has(slot) && found != needed {
        return Err(p.invalid(format!("{slot} has {found} tensors, but {model} has {needed}")));
    }
    Ok(())
}

/// The list in `slot` has a tensor of the same shape for each in `model`, or one that is `exempt`.
pub(super) fn parallel_list(p: &Problem, slot: Slot, model: Slot, exempt: fn(&Layout) -> bool) -> Result<()> {
    list_length(p, slot, model)?;
    let (found, needed) = (p.operands(slot), p.operands(model));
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
pub(crate) fn needs(p: &Problem, slot: Slot, any_of: &[Slot]) -> Result<()> {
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

/// `slot` has a byte for each block of the matrix in `of`.
pub(super) fn block_scales(p: &Problem, slot: Slot, of: Slot) -> Result<()> {
    let [n, k] = dims(p, of)?;
    dtype(p, slot, &[DType::U8])?;
    shape(p, slot, &[n, k.div_ceil(BLOCK)], format_args!("one byte for each {BLOCK} values in a row of {of}"))
}

/// `x` is `[N, C, ..]`, and `groups` divides `C`.
pub(super) fn grouped_channels(p: &Problem, x: Slot, groups: Slot) -> Result<()> {
    let layout = p.layout(x);
    let &[_, channels, ..] = layout.shape() else {
        return Err(
            p.invalid(format!("{x} has shape {:?}, but must have at least 2 dimensions", layout.shape()))
        );
    };
    let count = p.integer(groups);
    if channels as i64 % count != 0 {
        return Err(p.invalid(format!("{groups} is {count}, but must divide the {channels} channels of {x}")));
    }
    Ok(())
}

/// `count` things of `slot` can be numbered in an i32.
pub(super) fn countable(p: &Problem, slot: Slot, things: &str, count: usize) -> Result<()> {
    match i32::try_from(count) {
        Ok(_) => Ok(()),
        Err(_) => Err(p.invalid(format!("{slot} has {count} {things}, but must have fewer than 2³¹"))),
    }
}

/// Each row of `slot` has a column to choose, whose number fits an i32.
pub(super) fn choosable(p: &Problem, slot: Slot) -> Result<()> {
    match p.layout(slot).shape().last() {
        Some(&columns @ 1..) => countable(p, slot, "columns", columns),
        _ => Err(p.invalid(format!("{slot} is {}, but must have at least one column", p.layout(slot)))),
    }
}

/// How many rows are taken from `matrix`: those that `rows` lists, or else all.
pub(super) fn gathered_rows(p: &Problem, matrix: Slot, rows: Slot) -> Result<usize> {
    let [height, listed] = [matrix, rows].map(|slot| p.optional(slot).map(|layout| layout.shape()[0]));
    countable(p, matrix, "rows", height.unwrap_or(0))?;
    countable(p, rows, "elements", listed.unwrap_or(0))?;
    Ok(listed.or(height).unwrap_or(0))
}
