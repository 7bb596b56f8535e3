//! Nodes that compute.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Shl, Shr, Sub};

use super::value::{Number, Term};
use super::wire::Params;
use super::{Elem, Float, Int, Mask, Raw, Tensor, Value};

/// The kernel `name` on `inputs` that broadcast. The last input has the type that names the kernel.
fn elementwise<'g>(name: &str, params: Params<'_>, inputs: &[Raw<'g>], output: Elem) -> Raw<'g> {
    broadcasting(&format!("{name}_fwd_{}", inputs[inputs.len() - 1].elem().name()), params, inputs, output)
}

fn broadcasting<'g>(guid: &str, params: Params<'_>, inputs: &[Raw<'g>], output: Elem) -> Raw<'g> {
    let graph = inputs[0].graph;
    let rank = inputs.iter().fold(1, |rank, input| input.shape().len().max(rank));
    let inputs: Vec<_> = inputs.iter().map(|input| input.value(graph, rank)).collect();
    let mut shape = vec![1; rank];
    for input in &inputs {
        for (size, own) in shape.iter_mut().zip(input.shape()).filter(|(_, own)| *own != 1) {
            assert!(*size == 1 || *size == own, "{guid} cannot broadcast {:?}", input.shape());
            *size = own;
        }
    }
    graph.node(guid, params, &inputs, Tensor::new(output, &shape))
}

impl<'g, K: Copy> Value<'g, K> {
    fn term<L: Copy>(self, term: impl Term<'g, L>) -> Raw<'g> {
        term.value(self.graph, self.shape().len()).raw()
    }

    fn binary(self, name: &str, params: Params<'_>, other: impl Term<'g, K>) -> Self {
        elementwise(name, params, &[self.raw(), self.term(other)], self.elem()).typed()
    }
}

/// Implements an operator for the kinds of value listed, by the kernel with this name.
macro_rules! operators {
    ($($operator:ident $method:ident $name:literal $params:expr => $($kind:ty)*;)*) => {$($(
        impl<'g, T: Term<'g, $kind>> $operator<T> for Value<'g, $kind> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary($name, $params, other)
            }
        }
    )*)*};
}

operators! {
    Add add "add" Params::None => f32 i32;
    Sub sub "sub" Params::None => f32 i32;
    Mul mul "mult" Params::None => f32 i32;
    Div div "div" Params::None => f32;
    BitAnd bitand "bitwise_and" Params::None => i32 bool;
    BitOr bitor "bitwise_or" Params::None => i32 bool;
    BitXor bitxor "bitwise_xor" Params::None => i32;
    Shl shl "bitshift" Params::Words(&[0]) => i32;
    Shr shr "bitshift" Params::Words(&[1]) => i32;
}

impl<'g> Sub<Float<'g>> for f32 {
    type Output = Float<'g>;

    fn sub(self, other: Float<'g>) -> Float<'g> {
        other.graph.constant(self) - other
    }
}

impl Neg for Float<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}

impl Not for Mask<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.int().equals(0)
    }
}

impl<'g> Mask<'g> {
    /// Keeps the bits of what it picks, and what it does not pick may be anything.
    pub fn select<K: Copy>(self, yes: impl Term<'g, K>, no: impl Term<'g, K>) -> Value<'g, K> {
        let (yes, no) = (self.term(yes), self.term(no));
        elementwise("where", Params::None, &[self.raw(), yes, no], no.elem()).typed()
    }
}

impl<'g, K: Number> Value<'g, K> {
    fn compare(self, name: &str, other: impl Term<'g, K>) -> Mask<'g> {
        elementwise(name, Params::None, &[self.raw(), self.term(other)], Elem::I8).typed()
    }

    pub fn equals(self, other: impl Term<'g, K>) -> Mask<'g> {
        self.compare("equal", other)
    }

    pub fn less(self, other: impl Term<'g, K>) -> Mask<'g> {
        self.compare("less", other)
    }

    pub fn less_or_equal(self, other: impl Term<'g, K>) -> Mask<'g> {
        self.compare("less_equal", other)
    }

    pub fn greater(self, other: impl Term<'g, K>) -> Mask<'g> {
        self.term(other).typed::<K>().less(self)
    }

    /// A NaN stays, which Synapse's `max` does not promise.
    pub fn at_least(self, bound: impl Term<'g, K> + Copy) -> Self {
        self.less(bound).select(bound, self)
    }

    /// A NaN stays.
    pub fn at_most(self, bound: impl Term<'g, K> + Copy) -> Self {
        self.greater(bound).select(bound, self)
    }

    fn reduce(self, name: &str, axes: &[usize], of_nothing: K) -> Self {
        let mut shape = self.shape();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if shape == self.shape() {
            return self;
        }
        if self.len() == 0 {
            return self.graph.filled(of_nothing, &shape);
        }
        let guid = format!("reduce_{name}_multi_dim_fwd_{}", K::ELEM.name());
        self.graph.node(&guid, Params::Reduce(axes), &[self.raw()], Tensor::new(K::ELEM, &shape)).typed()
    }

    /// The axes stay, with size 1.
    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce("sum", axes, K::ZERO)
    }

    /// The axes stay, with size 1. Whether a NaN wins is unspecified.
    pub fn max(self, axes: &[usize]) -> Self {
        self.reduce("max", axes, K::LEAST)
    }

    /// The sum of all the elements, as `[1]`.
    pub fn total(self) -> Self {
        self.sum(&Vec::from_iter(0..self.shape().len())).flat()
    }
}

impl<'g> Int<'g> {
    /// The `width` bits from bit `start` on. `>>` alone leaves what enters at the top unspecified.
    pub fn field(self, start: i32, width: i32) -> Self {
        (if start == 0 { self } else { self >> start }) & ((1 << width) - 1)
    }

    /// A field as a signed number, so that it can be shifted to the top of a word. `sign` is its highest bit.
    pub fn signed(self, sign: impl Term<'g, i32> + Copy) -> Self {
        (self ^ sign) - sign
    }
}

/// Implements functions of a float that are named as their kernels are.
macro_rules! functions {
    ($($name:ident)*) => {$(
        pub fn $name(self) -> Self {
            elementwise(stringify!($name), Params::None, &[self.raw()], Elem::F32).typed()
        }
    )*};
}

impl<'g> Float<'g> {
    functions!(abs sqrt rsqrt exp expm1 log tanh);

    /// The correctly rounded quotient. `/` is faster, but multiplies by an approximate reciprocal, which is zero for a
    /// divisor above 2¹²⁶.
    pub fn div_precise(self, divisor: impl Term<'g, f32>) -> Self {
        broadcasting("div_precise_f32", Params::None, &[self.raw(), self.term(divisor)], Elem::F32).typed()
    }

    /// `/` for a divisor that may be above 2¹²⁶, as a loss scale that has grown for long is.
    pub fn div_by_large(self, divisor: Self) -> Self {
        (self * 0.25) / (divisor * 0.25)
    }

    pub fn square(self) -> Self {
        self * self
    }

    /// The division is precise, since a norm magnifies whatever is left when the mean is taken from equal elements.
    pub fn mean(self, axes: &[usize]) -> Self {
        self.sum(axes).div_precise(axes.iter().map(|&axis| self.shape()[axis]).product::<usize>() as f32)
    }

    pub fn is_finite(self) -> Mask<'g> {
        self.abs().less(f32::INFINITY)
    }

    /// Whether arithmetic may take it for zero, which a comparison with zero need not tell.
    pub fn vanishes(self) -> Mask<'g> {
        self.abs().less(f32::MIN_POSITIVE)
    }

    /// The quotient, or 0 where the divisor vanishes.
    pub fn over(self, divisor: Self) -> Self {
        divisor.vanishes().select(0.0, self / divisor)
    }

    /// The product of two matrices of one float type, each of which may be held `transposed`. Sums are f32.
    pub fn product(a: Raw<'g>, b: Raw<'g>, transposed: [bool; 2]) -> Self {
        let shape = [a.shape()[usize::from(transposed[0])], b.shape()[usize::from(!transposed[1])]];
        if a.len() == 0 {
            return a.graph.filled(0.0, &shape);
        }
        a.graph.node("gemm", Params::Flags(&transposed), &[a, b], Tensor::new(Elem::F32, &shape)).typed()
    }
}
