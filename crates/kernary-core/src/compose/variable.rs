//! The tensors of a program, which have no memory until it is launched.

use std::fmt;

use crate::backend::{Mem, Operand};
use crate::{DType, Error, Layout, Refusal, Result};

/// A tensor of a [`Program`](crate::Program), or a view of one. A step takes it as an input or an output.
#[derive(Clone, Copy)]
pub struct Variable {
    pub(crate) program: u64,
    pub(crate) name: &'static str,
    /// The handle is the position of the whole tensor among the program's.
    pub(crate) mem: Mem,
    pub(crate) operand: Operand,
    /// Part of an argument that is not contiguous, so a dense copy might do where it does not.
    pub(super) is_of_strided_argument: bool,
}

impl Variable {
    /// The dtype, shape and strides.
    pub fn layout(&self) -> Layout {
        self.operand.layout
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.operand.layout.dtype()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.operand.layout.shape()
    }

    /// `len` entries of dimension `dim`, from `start` on.
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let (offset, layout) = self.named(self.layout().narrow(dim, start, len))?;
        Ok(self.part(offset, layout))
    }

    /// Entry `index` of dimension `dim`, without that dimension.
    pub fn select(self, dim: usize, index: usize) -> Result<Self> {
        let (offset, layout) = self.named(self.layout().select(dim, index))?;
        Ok(self.part(offset, layout))
    }

    /// The same elements with dimensions `a` and `b` swapped.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(self.part(0, self.named(self.layout().transpose(a, b))?))
    }

    /// The same elements in another shape. They must be contiguous, or be [rows](Layout::rows) that are kept or split.
    ///
    /// If the strides of the caller's tensor stand in the way, the error is a refusal.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let (layout, dense) = (self.layout(), self.named(Layout::new(self.dtype(), shape))?);
        let reshaped = layout.reshape(shape);
        if reshaped.is_err() && self.is_of_strided_argument && dense.len() == layout.len() {
            let reason = format!("needs `{}` to be contiguous, got {layout}; copy it first", self.name);
            return Err(Refusal::new(reason).into());
        }
        Ok(self.part(0, self.named(reshaped)?))
    }

    /// The elements repeated along new leading dimensions, and along those of size 1. It can only be read.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let layout = self.layout();
        self.named(layout.require_unpacked("broadcast"))?;
        let mut pairs = layout.shape().iter().rev().zip(shape.iter().rev());
        if shape.len() < layout.shape().len() || pairs.any(|(&own, &new)| own != new && own != 1) {
            let message = format!("{layout} does not repeat to shape {shape:?}");
            return self.named(Err(Error::invalid("broadcast", message)));
        }
        let mut strides = vec![0; shape.len() - layout.shape().len()];
        let own = layout.strides().iter().zip(layout.shape()).zip(&shape[strides.len()..]);
        strides.extend(own.map(|((&stride, own), new)| if own == new { stride } else { 0 }));
        Ok(self.part(0, self.named(Layout::strided(self.dtype(), shape, &strides))?))
    }

    /// What lies `offset` bytes in, which must be some of the same elements.
    pub(crate) fn part(self, offset: usize, layout: Layout) -> Self {
        Self { mem: self.mem.advance(offset), operand: self.operand.part(offset, layout), ..self }
    }

    fn named<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error {
            Error::Invalid { op, message } => Error::invalid(op, format!("in `{}`, {message}", self.name)),
            other => other,
        })
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of `{}`", self.layout(), self.name)
    }
}
