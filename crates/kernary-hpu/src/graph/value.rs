//! Tensors of a graph, typed by what may be done with them, and the conversions between the types.

use std::marker::PhantomData;

use super::wire::Params;
use super::{Elem, Graph, Tensor};

/// A tensor of a graph. Operators add nodes, and broadcast as NumPy's do.
#[derive(Clone, Copy)]
pub(crate) struct Value<'g, K> {
    pub(super) graph: &'g Graph,
    pub(super) id: usize,
    kind: PhantomData<K>,
}

/// All arithmetic on real numbers is in f32. The compiler fuses the casts around it. Casts and moves keep subnormal
/// numbers, but arithmetic may take and give zero for one, as it always does on Gaudi 2.
pub(crate) type Float<'g> = Value<'g, f32>;
/// Its arithmetic must not overflow, even where the result goes unused: a card may wrap or saturate.
pub(crate) type Int<'g> = Value<'g, i32>;
pub(crate) type Mask<'g> = Value<'g, bool>;
/// Elements of any type, which can be moved but not computed with.
pub(crate) type Raw<'g> = Value<'g, ()>;

/// A value, or a literal that becomes one.
pub(crate) trait Term<'g, K> {
    /// With at least `rank` dimensions.
    fn value(self, graph: &'g Graph, rank: usize) -> Value<'g, K>;
}

impl<'g, K: Copy> Term<'g, K> for Value<'g, K> {
    fn value(self, _: &'g Graph, rank: usize) -> Self {
        let shape = self.shape();
        self.reshape(&[vec![1; rank.saturating_sub(shape.len())], shape].concat())
    }
}

impl<'g> Term<'g, f32> for f32 {
    fn value(self, graph: &'g Graph, rank: usize) -> Float<'g> {
        graph.filled(self, &vec![1; rank])
    }
}

impl<'g> Term<'g, i32> for i32 {
    fn value(self, graph: &'g Graph, rank: usize) -> Int<'g> {
        graph.filled(self, &vec![1; rank])
    }
}

/// The types that kernels compute in.
pub(crate) trait Number: Copy {
    const ELEM: Elem;
    const ZERO: Self;
    const LEAST: Self;
    fn bits(self) -> u32;
}

impl Number for f32 {
    const ELEM: Elem = Elem::F32;
    const ZERO: Self = 0.0;
    const LEAST: Self = Self::NEG_INFINITY;
    fn bits(self) -> u32 {
        self.to_bits()
    }
}

impl Number for i32 {
    const ELEM: Elem = Elem::I32;
    const ZERO: Self = 0;
    const LEAST: Self = Self::MIN;
    fn bits(self) -> u32 {
        self as u32
    }
}

impl Graph {
    pub fn filled<K: Number>(&self, value: K, shape: &[usize]) -> Value<'_, K> {
        let guid = format!("constant_{}", K::ELEM.name());
        self.node(&guid, Params::Words(&[value.bits()]), &[], Tensor::new(K::ELEM, shape)).typed()
    }

    pub fn constant<K: Number>(&self, value: K) -> Value<'_, K> {
        self.filled(value, &[1])
    }

    /// `0..len`, which must fit an i32.
    pub fn range(&self, len: usize) -> Int<'_> {
        self.node("range_i32", Params::Words(&[0, len as u32, 1]), &[], Tensor::new(Elem::I32, &[len]))
            .typed()
    }
}

impl<'g, K: Copy> Value<'g, K> {
    pub(super) fn new(graph: &'g Graph, id: usize) -> Self {
        Self { graph, id, kind: PhantomData }
    }

    pub fn typed<L: Copy>(self) -> Value<'g, L> {
        Value::new(self.graph, self.id)
    }

    pub fn raw(self) -> Raw<'g> {
        self.typed()
    }

    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    pub fn elem(self) -> Elem {
        self.graph.0.borrow().tensors[self.id].elem
    }

    pub fn shape(self) -> Vec<usize> {
        self.graph.0.borrow().tensors[self.id].shape.clone()
    }

    pub fn len(self) -> usize {
        self.graph.0.borrow().tensors[self.id].shape.iter().product()
    }

    /// A tensor of the same type and shape, for a kernel to write.
    pub(super) fn alike(self) -> Tensor {
        Tensor::new(self.elem(), &self.shape())
    }

    /// Zeros of the same type.
    pub fn zeros(self, shape: &[usize]) -> Self {
        match self.elem() {
            Elem::I32 => self.graph.filled(0, shape).typed(),
            elem => self.graph.filled(0.0, shape).cast(elem).typed(),
        }
    }

    /// Floats round to nearest, ties to even.
    pub fn cast(self, to: Elem) -> Raw<'g> {
        let from = self.elem();
        if from == to {
            return self.raw();
        }
        const NEAREST_EVEN: u32 = 0;
        let params = if from == Elem::F32 { Params::Words(&[NEAREST_EVEN]) } else { Params::None };
        let guid = format!("cast_{}_to_{}", from.name(), to.name());
        self.graph.node(&guid, params, &[self.raw()], Tensor::new(to, &self.shape()))
    }

    pub fn float(self) -> Float<'g> {
        self.cast(Elem::F32).typed()
    }

    pub fn int(self) -> Int<'g> {
        self.cast(Elem::I32).typed()
    }

    fn reinterpret<L: Number>(self) -> Value<'g, L> {
        self.graph
            .node("reinterpret_cast", Params::None, &[self.raw()], Tensor::new(L::ELEM, &self.shape()))
            .typed()
    }
}

impl<'g> Float<'g> {
    /// The nearest value of a narrower type.
    pub fn rounded(self, to: Elem) -> Self {
        self.cast(to).float()
    }

    pub fn to_bits(self) -> Int<'g> {
        self.reinterpret()
    }

    pub fn from_bits(bits: Int<'g>) -> Self {
        bits.reinterpret()
    }
}
