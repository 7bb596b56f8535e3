//! The terms of a formula, and the operations that backends implement.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::lowering::{Binary, Extent, Operation, Reduction, Unary};
use super::tracer::{Tracer, Value};
use crate::DType;
use crate::backend::Slot;

/// Real numbers in a [formula](super): one, or one for each row, column or element.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Float<'f> {
    tracer: &'f Tracer<'f>,
    value: Value,
}

/// Truth values in a [formula](super), from a comparison.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Mask<'f>(Float<'f>);

/// An integer for each row, from a slot that is declared as `#[slot(labels(x))]`.
#[derive(Clone, Copy, Debug)]
pub struct Labels<'f> {
    pub(super) tracer: &'f Tracer<'f>,
    pub(super) slot: Slot,
}

/// An output of a [formula](super).
#[derive(Clone, Copy, Debug)]
pub struct Out<'f> {
    pub(super) tracer: &'f Tracer<'f>,
    pub(super) slot: Slot,
    pub(super) element: usize,
}

/// A [`Float`], or a number. A number is compiled into the kernel, so one that changes belongs in a scalar slot.
pub trait Term<'f>: Copy {
    /// As a term of the formula that `other` is in.
    fn beside(self, other: Float<'f>) -> Float<'f>;
}

impl<'f> Term<'f> for Float<'f> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'f> Term<'f> for f64 {
    fn beside(self, other: Float<'f>) -> Float<'f> {
        other.with(Value::Literal(self))
    }
}

impl<'f> Out<'f> {
    /// Broadcasts `value` and rounds it to the output's dtype, which for FP8 is to the nearest finite value. It does
    /// nothing if the call leaves this output out.
    pub fn set(self, value: impl Term<'f>) {
        let value = value.beside(Float::new(self.tracer, Value::Literal(0.0)));
        let stored = self.tracer.minifloat_in(self.slot).map_or(value, |format| format.encode(value));
        self.tracer.store(self.slot, self.element, stored.value);
    }
}

impl<'f> Labels<'f> {
    /// The rows whose label is `label`.
    pub fn equals(self, label: i64) -> Mask<'f> {
        self.test(|tensor| Operation::LabelIs(tensor, label), Extent::One)
    }

    /// In each row, the element whose column is the label. A row whose label is out of range has none.
    pub fn one_hot(self) -> Mask<'f> {
        self.test(Operation::LabelIsColumn, Extent::PerColumn)
    }

    fn test(self, operation: impl FnOnce(usize) -> Operation, more: Extent) -> Mask<'f> {
        Mask(Float::new(self.tracer, self.tracer.test_labels(self.slot, operation, more)))
    }
}

impl<'f> Mask<'f> {
    /// `yes` where this holds, and `no` elsewhere. What is not picked may be infinite or NaN.
    pub fn select(self, yes: impl Term<'f>, no: impl Term<'f>) -> Float<'f> {
        let values = [self.0, yes.beside(self.0), no.beside(self.0)].map(|term| term.value);
        self.0.with(self.0.tracer.apply(Operation::Select(0, 1, 2), &values, &[true, false, false]))
    }
}

impl Not for Mask<'_> {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.unary(Unary::Not))
    }
}

impl BitAnd for Mask<'_> {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0.binary(Binary::And, other.0))
    }
}

impl BitOr for Mask<'_> {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0.binary(Binary::Or, other.0))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'f, T: Term<'f>> $operator<T> for Float<'f> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$operator, other)
            }
        }

        impl<'f> $operator<Float<'f>> for f64 {
            type Output = Float<'f>;

            fn $method(self, other: Float<'f>) -> Float<'f> {
                self.beside(other).binary(Binary::$operator, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Float<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $method:ident $function:ident)*) => {$(
        $(#[$doc])*
        pub fn $method(self) -> Self {
            self.unary(Unary::$function)
        }
    )*};
}

impl<'f> Float<'f> {
    pub(super) fn new(tracer: &'f Tracer<'f>, value: Value) -> Self {
        Self { tracer, value }
    }

    fn with(self, value: Value) -> Self {
        Self { value, ..self }
    }

    fn unary(self, function: Unary) -> Self {
        self.with(self.tracer.apply(Operation::Unary(function, 0), &[self.value], &[function == Unary::Not]))
    }

    fn binary(self, function: Binary, other: impl Term<'f>) -> Self {
        let are_masks = [matches!(function, Binary::And | Binary::Or); 2];
        self.with(self.tracer.apply(
            Operation::Binary(function, 0, 1),
            &[self.value, other.beside(self).value],
            &are_masks,
        ))
    }

    functions! {
        /// The magnitude.
        abs Abs
        /// The square root.
        sqrt Sqrt
        /// The reciprocal of the square root.
        rsqrt Rsqrt
        /// The reciprocal, which is faster than `/` and may be off in its last bits.
        recip Recip
        /// `e` to this power.
        exp Exp
        /// The natural logarithm.
        ln Log
        /// The hyperbolic tangent.
        tanh Tanh
    }

    /// The dtype of an input, and f32 for anything that is computed.
    pub fn dtype(self) -> DType {
        self.tracer.dtype(self.value).unwrap_or(DType::F32)
    }

    /// The nearest value of a float dtype, as if it were stored and read back.
    pub fn rounded(self, dtype: DType) -> Self {
        match self.value {
            _ if !DType::FLOATS.contains(&dtype) => {
                self.with(self.tracer.fail(format!("rounds to {dtype}, but can only round to a float dtype")))
            }
            Value::Device(_) if dtype == DType::F32 => self,
            _ => self.unary(Unary::Round(dtype)),
        }
    }

    /// Where it is NaN.
    pub fn is_nan(self) -> Mask<'f> {
        Mask(self.unary(Unary::IsNan))
    }

    /// Where it is below `other`. Like every comparison, this is false of NaN.
    pub fn less(self, other: impl Term<'f>) -> Mask<'f> {
        Mask(self.binary(Binary::Less, other))
    }

    /// Where it equals `other`.
    pub fn equals(self, other: impl Term<'f>) -> Mask<'f> {
        Mask(self.binary(Binary::Equal, other))
    }

    /// The number of rows in the call's data.
    pub fn rows(self) -> Self {
        self.with(self.tracer.count(Extent::PerRow))
    }

    /// The length of those rows.
    pub fn width(self) -> Self {
        self.with(self.tracer.count(Extent::PerColumn))
    }

    /// The number of each column, from 0. It is exact up to 2²⁴.
    pub fn column(self) -> Self {
        self.with(self.tracer.column())
    }

    /// The number of values that this has, which is how many [`total`](Self::total) adds.
    pub fn count(self) -> Self {
        self.with(self.tracer.count(self.tracer.extent(self.value)))
    }

    /// The sum along each row.
    pub fn row_sum(self) -> Self {
        self.reduce(Reduction::Sum, Some(Extent::PerColumn), "row_sum")
    }

    /// The sum down each column.
    pub fn column_sum(self) -> Self {
        self.reduce(Reduction::Sum, Some(Extent::PerRow), "column_sum")
    }

    /// The sum of all its values.
    pub fn total(self) -> Self {
        self.reduce(Reduction::Sum, None, "total")
    }

    /// The greatest of each row. In a maximum, NaN counts as +∞.
    pub fn row_max(self) -> Self {
        self.reduce(Reduction::Max, Some(Extent::PerColumn), "row_max")
    }

    /// The greatest of each column.
    pub fn column_max(self) -> Self {
        self.reduce(Reduction::Max, Some(Extent::PerRow), "column_max")
    }

    /// The greatest of all its values.
    pub fn greatest(self) -> Self {
        self.reduce(Reduction::Max, None, "greatest")
    }

    /// Reduces away `over`, or with none whatever it varies over.
    fn reduce(self, reduction: Reduction, over: Option<Extent>, name: &str) -> Self {
        let own = self.tracer.extent(self.value);
        let over = over.unwrap_or(own);
        if own == Extent::One || own | over != own {
            return self.with(
                self.tracer.fail(format!(
                    "takes the `{name}` of a value that is {own:?}, and does not vary that way"
                )),
            );
        }
        let terms =
            if reduction == Reduction::Max { self.is_nan().select(f64::INFINITY, self) } else { self };
        let left = Extent::new(own.has_rows() && !over.has_rows(), own.has_columns() && !over.has_columns());
        self.with(self.tracer.reduce(|operand| Operation::Reduce(reduction, operand), terms.value, left))
    }
}
