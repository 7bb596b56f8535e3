//! For backends: a formula as data, and its division into kernels.
//!
//! [`KernelDef::formulas`](crate::backend::KernelDef::formulas) turns one function from a [`Formula`] to a kernel into
//! a kernel for every op that has a formula, a user's too. A graph compiler can take the formula whole. Other backends
//! make a kernel of each of its [`passes`](Formula::passes), with a loop for each of that one's
//! [`sweeps`](Formula::sweeps). The operations are few on purpose: every other function is a formula of them.

use std::ops::BitOr;

pub use super::passes::Passes;
pub use super::sweeps::Sweep;
pub use super::uniform::Uniform;
use crate::DType;
use crate::backend::{Operand, Slot};

/// The position of a node in its formula.
pub type Id = usize;

/// An op's mathematics for one problem, over a matrix of `rows` by `width`. Either may be 0.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Formula {
    /// The product of the data's leading dimensions.
    pub rows: usize,
    /// Its last dimension.
    pub width: usize,
    /// Each is only read, or is written by one store.
    pub tensors: Vec<Tensor>,
    /// The numbers that the host gives each launch.
    pub uniforms: Vec<Uniform>,
    /// Each after its operands. Some store needs every one.
    pub nodes: Vec<Node>,
    /// The results.
    pub stores: Vec<Store>,
}

/// What a value or a tensor varies over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Extent {
    /// `[1, 1]`.
    One,
    /// `[rows, 1]`.
    PerRow,
    /// `[1, width]`.
    PerColumn,
    /// `[rows, width]`.
    PerElement,
}

impl Extent {
    pub(super) fn new(has_rows: bool, has_columns: bool) -> Self {
        [[Self::One, Self::PerColumn], [Self::PerRow, Self::PerElement]][usize::from(has_rows)]
            [usize::from(has_columns)]
    }

    /// Whether it differs from row to row.
    pub fn has_rows(self) -> bool {
        matches!(self, Self::PerRow | Self::PerElement)
    }

    /// Whether it differs along a row.
    pub fn has_columns(self) -> bool {
        matches!(self, Self::PerColumn | Self::PerElement)
    }
}

/// Broadcasting.
impl BitOr for Extent {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::new(self.has_rows() || other.has_rows(), self.has_columns() || other.has_columns())
    }
}

/// Memory that a formula reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tensor {
    /// Where it is.
    pub home: Home,
    /// Its bytes from the start of that. Each element of a short vector is a tensor of its own.
    pub offset: usize,
    /// Of a float dtype, or for labels of i32 or i64, or of u8, whose values are the whole numbers up to 255. In a pass it
    /// has the [`shape`](Formula::shape) of its extent and dense rows, and only a tensor with a value for each element
    /// has gaps between them.
    pub operand: Operand,
    /// What it varies over.
    pub extent: Extent,
}

/// Where a [`Tensor`] is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Home {
    /// An argument of the call.
    Slot(Slot),
    /// The scratch, where one pass leaves it for another.
    Scratch,
}

/// One operation, and what its result varies over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Node {
    /// What it computes.
    pub operation: Operation,
    /// Its operands broadcast to this, except that of a reduction.
    pub extent: Extent,
}

/// What a [`Node`] computes: an f32, or a [mask](Self::is_mask).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    /// The bits of an f32, which depend on no size or scalar. It may be infinite or NaN.
    Constant(u32),
    /// One of the formula's uniforms.
    Uniform(usize),
    /// The number of the column.
    Column,
    /// One of its tensors, widened.
    Load(usize),
    /// Whether the label in a tensor is this.
    LabelIs(usize, i64),
    /// Whether the row's label in a tensor is the number of the column.
    LabelIsColumn(usize),
    /// A function of one operand.
    Unary(Unary, Id),
    /// A function of two.
    Binary(Binary, Id, Id),
    /// The second operand where the first holds, and the third elsewhere. What is not picked may be NaN.
    Select(Id, Id, Id),
    /// Over what the operand varies over and the node does not, in a fixed order.
    Reduce(Reduction, Id),
}

/// Each is within a few units in the last place, or for `Exp` of what that error in its operand gives. `Log` near 1 may
/// be off by as much absolutely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sqrt,
    Rsqrt,
    /// May be 0 for an operand beyond ±2¹²⁶.
    Recip,
    Exp,
    Log,
    Tanh,
    /// To the nearest f16 or bf16, ties to even.
    Round(DType),
    IsNan,
    Not,
}

/// A comparison with NaN is false.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// As precise as the backend can divide, over the whole range.
    Div,
    Less,
    Equal,
    And,
    Or,
}

/// How a reduction combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// 0 for no terms.
    Sum,
    /// −∞ for no terms. No term is NaN.
    Max,
}

/// A value, broadcast to a tensor's extent and rounded to its dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Store {
    /// One of the formula's tensors.
    pub tensor: usize,
    /// Never a mask.
    pub value: Id,
}

impl Operation {
    /// Whether the result is true or false, and not an f32.
    pub fn is_mask(self) -> bool {
        matches!(
            self,
            Self::LabelIs(..)
                | Self::LabelIsColumn(_)
                | Self::Unary(Unary::IsNan | Unary::Not, _)
                | Self::Binary(Binary::Less | Binary::Equal | Binary::And | Binary::Or, ..)
        )
    }

    /// The nodes that it reads.
    pub fn operands(self) -> impl Iterator<Item = Id> {
        let (operands, count) = match self {
            Self::Constant(_)
            | Self::Uniform(_)
            | Self::Column
            | Self::Load(_)
            | Self::LabelIs(..)
            | Self::LabelIsColumn(_) => ([0; 3], 0),
            Self::Unary(_, a) | Self::Reduce(_, a) => ([a; 3], 1),
            Self::Binary(_, a, b) => ([a, b, b], 2),
            Self::Select(a, b, c) => ([a, b, c], 3),
        };
        operands.into_iter().take(count)
    }

    /// The tensor that it reads.
    pub fn tensor(self) -> Option<usize> {
        let (Self::Load(tensor) | Self::LabelIs(tensor, _) | Self::LabelIsColumn(tensor)) = self else {
            return None;
        };
        Some(tensor)
    }

    pub(super) fn with_operands(self, new: impl Fn(Id) -> Id) -> Self {
        match self {
            Self::Unary(function, a) => Self::Unary(function, new(a)),
            Self::Binary(function, a, b) => Self::Binary(function, new(a), new(b)),
            Self::Select(a, b, c) => Self::Select(new(a), new(b), new(c)),
            Self::Reduce(reduction, a) => Self::Reduce(reduction, new(a)),
            leaf => leaf,
        }
    }
}

impl Node {
    /// Whether it is a reduction that no one row can finish.
    pub fn spans_rows(self) -> bool {
        matches!(self.operation, Operation::Reduce(..)) && self.extent != Extent::PerRow
    }

    /// Whether it reduces each row to a value.
    pub fn reduces_row(self) -> bool {
        matches!(self.operation, Operation::Reduce(..)) && self.extent == Extent::PerRow
    }
}

impl Formula {
    /// The rows and columns of a value with this extent.
    pub fn shape(&self, extent: Extent) -> [usize; 2] {
        [if extent.has_rows() { self.rows } else { 1 }, if extent.has_columns() { self.width } else { 1 }]
    }

    /// Whether it matters not where rows end, so that contiguous ones can be taken as one.
    pub fn is_elementwise(&self) -> bool {
        let mut extents =
            self.nodes.iter().map(|node| node.extent).chain(self.tensors.iter().map(|it| it.extent));
        extents.all(|extent| matches!(extent, Extent::One | Extent::PerElement))
            && self.nodes.iter().all(|node| node.operation != Operation::Column)
    }

    /// Whether a store writes this tensor.
    pub fn is_written(&self, tensor: usize) -> bool {
        self.stores.iter().any(|store| store.tensor == tensor)
    }

    /// The nodes that `roots` need, in order, among those that are `wanted`. The search stops at any other.
    pub(super) fn cone(&self, roots: impl IntoIterator<Item = Id>, wanted: impl Fn(Node) -> bool) -> Vec<Id> {
        let mut is_reached = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| is_reached[root] = true);
        let mut cone = Vec::new();
        for (id, &node) in self.nodes.iter().enumerate().rev() {
            if is_reached[id] && wanted(node) {
                cone.push(id);
                node.operation.operands().for_each(|operand| is_reached[operand] = true);
            }
        }
        cone.reverse();
        cone
    }

    /// The formula of these stores alone.
    pub(super) fn pruned(&self, stores: &[Store]) -> Self {
        let mut part = Self { tensors: vec![], uniforms: vec![], nodes: vec![], stores: vec![], ..*self };
        let mut ids = vec![0; self.nodes.len()];
        for id in self.cone(stores.iter().map(|store| store.value), |_| true) {
            let operation = match self.nodes[id].operation {
                Operation::Uniform(uniform) => {
                    part.uniforms.push(self.uniforms[uniform].clone());
                    Operation::Uniform(part.uniforms.len() - 1)
                }
                Operation::Load(tensor) => Operation::Load(part.adopt(self.tensors[tensor])),
                Operation::LabelIs(tensor, label) => {
                    Operation::LabelIs(part.adopt(self.tensors[tensor]), label)
                }
                Operation::LabelIsColumn(tensor) => {
                    Operation::LabelIsColumn(part.adopt(self.tensors[tensor]))
                }
                inner => inner.with_operands(|operand| ids[operand]),
            };
            ids[id] = part.push(operation, self.nodes[id].extent);
        }
        for store in stores {
            let tensor = part.adopt(self.tensors[store.tensor]);
            part.stores.push(Store { tensor, value: ids[store.value] });
        }
        part
    }

    pub(super) fn push(&mut self, operation: Operation, extent: Extent) -> Id {
        self.nodes.push(Node { operation, extent });
        self.nodes.len() - 1
    }

    pub(super) fn adopt(&mut self, tensor: Tensor) -> usize {
        self.tensors
            .iter()
            .position(|known| (known.home, known.offset) == (tensor.home, tensor.offset))
            .unwrap_or_else(|| {
                self.tensors.push(tensor);
                self.tensors.len() - 1
            })
    }
}
