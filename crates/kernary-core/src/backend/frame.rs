//! The half of a call that only a launch sees.

use super::{OpDef, Slot, SlotKind};

/// The largest alignment in bytes that a [`Problem`](super::Problem) tells apart.
pub const MAX_ALIGNMENT: usize = 16;

/// A place in device memory: an allocation's handle and a byte offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mem {
    handle: u64,
    offset: u64,
}

impl Mem {
    /// What an unset slot holds.
    pub const NULL: Self = Self::new(0);

    /// The start of an allocation.
    pub const fn new(handle: u64) -> Self {
        Self { handle, offset: 0 }
    }

    /// The allocation's handle.
    pub fn handle(self) -> u64 {
        self.handle
    }

    /// Bytes from the start of the allocation.
    pub fn offset(self) -> u64 {
        self.offset
    }

    /// The address, where handles are addresses.
    pub fn address(self) -> u64 {
        self.handle + self.offset
    }

    /// The place `bytes` further on.
    pub fn advance(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes as u64, ..self }
    }

    pub(crate) fn alignment(self) -> usize {
        1 << (self.address() | MAX_ALIGNMENT as u64).trailing_zeros()
    }
}

/// Where a launch is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// The device's own queue.
    Own,
    /// A stream handle of the vendor's API. Backends without streams reject it.
    Raw(u64),
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Unset,
    Tensor(Mem),
    List(Vec<Mem>),
    Scalar(f64),
}

impl Value {
    pub(crate) fn mems(&self) -> &[Mem] {
        match self {
            Self::Tensor(mem) => std::slice::from_ref(mem),
            Self::List(mems) => mems,
            _ => &[],
        }
    }
}

/// The addresses, scalar values, scratch and stream of one launch.
#[derive(Debug)]
pub struct Frame<'a> {
    op: &'static OpDef,
    values: &'a [Value],
    scratch: Mem,
    stream: Stream,
}

impl<'a> Frame<'a> {
    pub(crate) fn new(op: &'static OpDef, values: &'a [Value], scratch: Mem, stream: Stream) -> Self {
        Self { op, values, scratch, stream }
    }

    pub(crate) fn of_scalars(op: &'static OpDef, values: &'a [Value]) -> Self {
        Self::new(op, values, Mem::NULL, Stream::Own)
    }

    #[inline]
    fn value(&self, slot: Slot) -> &'a Value {
        self.values.get(self.op.position(slot)).unwrap_or(&Value::Unset)
    }

    /// The tensor in `slot`, or [`Mem::NULL`] if it is unset.
    pub fn mem(&self, slot: Slot) -> Mem {
        self.list(slot).first().copied().unwrap_or(Mem::NULL)
    }

    /// The tensors in `slot`.
    pub fn list(&self, slot: Slot) -> &'a [Mem] {
        self.value(slot).mems()
    }

    /// The scalar in `slot`, or its default.
    ///
    /// # Panics
    /// If the slot is not a scalar.
    pub fn scalar(&self, slot: Slot) -> f64 {
        match (self.value(slot), slot.kind()) {
            (&Value::Scalar(value), _) | (_, SlotKind::Scalar(value, _)) => value,
            _ => panic!("{slot} is not a scalar"),
        }
    }

    /// [`Kernel::scratch_bytes`](super::Kernel::scratch_bytes) of memory with any contents, aligned to
    /// [`MAX_ALIGNMENT`].
    pub fn scratch(&self) -> Mem {
        self.scratch
    }

    /// Where to queue the work.
    pub fn stream(&self) -> Stream {
        self.stream
    }
}
