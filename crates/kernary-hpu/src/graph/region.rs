//! A graph's inputs and outputs.

use kernary_core::backend::Slot;
use kernary_core::{DType, Layout};

use super::wire::Params;
use super::{Elem, Graph, Node, Raw, Tensor};

/// Memory whose address a launch knows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Home {
    /// The tensor at this position in a slot.
    Operand(Slot, usize),
    Workspace,
    FaultRecord,
}

/// Elements in memory.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub home: Home,
    /// In bytes.
    pub offset: usize,
    pub elem: Elem,
    /// Each size with its stride.
    dims: Vec<(usize, usize)>,
}

/// The memory that a graph binds at one address.
#[derive(Clone, Debug)]
pub(crate) struct Section {
    pub home: Home,
    pub offset: usize,
    pub bytes: usize,
    pub is_written: bool,
    /// Whether some of it may belong to other tensors.
    pub has_gaps: bool,
    input: Option<usize>,
}

impl Region {
    pub fn dense(home: Home, offset: usize, elem: Elem, len: usize) -> Self {
        Self { home, offset, elem, dims: vec![(len, 1)] }
    }

    /// A packed tensor is words of i32, and an i64 one gains a last dimension of two words.
    pub fn of(home: Home, layout: Layout) -> Self {
        if layout.packing().is_some() {
            return Self::dense(home, 0, Elem::I32, layout.span_bytes() / Elem::I32.size());
        }
        let dims = layout.shape().iter().copied().zip(layout.strides().iter().copied());
        let dims = match layout.dtype() == DType::I64 {
            true => dims.map(|(size, stride)| (size, stride.wrapping_mul(2))).chain([(2, 1)]).collect(),
            false => dims.collect(),
        };
        Self { home, offset: 0, elem: Elem::of(layout.dtype()), dims }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|&(size, _)| size).collect()
    }

    fn strides(&self) -> Vec<usize> {
        self.dims.iter().map(|&(_, stride)| stride).collect()
    }

    pub fn len(&self) -> usize {
        self.dims.iter().map(|(size, _)| size).product()
    }

    /// Elements from the first to the last.
    fn span(&self) -> usize {
        1 + self.dims.iter().map(|(size, stride)| (size - 1) * stride).sum::<usize>()
    }

    pub fn advanced(self, bytes: usize) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// One element of a vector.
    pub fn element(&self, index: usize) -> Self {
        Self::dense(self.home, self.offset + index * self.dims[0].1 * self.elem.size(), self.elem, 1)
    }

    pub fn transposed(mut self) -> Self {
        self.dims.reverse();
        self
    }

    /// The same elements in the same order, with the fewest dimensions.
    pub fn collapsed(&self) -> Self {
        if self.len() == 0 {
            return Self { dims: vec![(0, 1)], ..*self };
        }
        let mut dims: Vec<(usize, usize)> = Vec::new();
        for &(size, stride) in self.dims.iter().filter(|(size, _)| *size > 1) {
            match dims.last_mut() {
                Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
                _ => dims.push((size, stride)),
            }
        }
        Self { dims, ..*self }
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.collapsed().dims[..], [] | [(_, 1)])
    }
}

impl Graph {
    /// What `region` holds before the launch, in any `shape` of as many elements.
    pub fn load(&self, region: &Region, shape: &[usize]) -> Raw<'_> {
        let region = region.collapsed();
        if region.len() == 0 {
            return self.empty(region.elem, shape);
        }
        if region.is_dense() {
            return self.input(&region, shape);
        }
        let value = if region.strides().contains(&0) {
            let unrepeated = |&(size, stride)| (if stride == 0 { 1 } else { size }, stride);
            let stored = Region { dims: region.dims.iter().map(unrepeated).collect(), ..region };
            self.load(&stored, &stored.shape()).broadcast(&region.shape())
        } else {
            let (span, view) =
                (self.input(&region, &[region.span()]), Tensor::new(region.elem, &region.shape()));
            self.node("strided_view", Params::Strides(&region.strides()), &[span], view)
        };
        value.reshape(shape)
    }

    /// Writes `value` to `region`. Synapse compiles an update in place only if `value` follows from every node that
    /// reads the region. One with gaps is rewritten whole, so it must be the graph's only output.
    pub fn store<'g>(&'g self, region: &Region, value: Raw<'g>) {
        assert_eq!((value.elem(), value.len()), (region.elem, region.len()), "{region:?}");
        let region = region.collapsed();
        if region.len() == 0 {
            return;
        }
        let (guid, params, inputs, shape) = if region.is_dense() {
            ("identity", Vec::new(), vec![value.id], value.shape())
        } else {
            let (span, value) = (self.input(&region, &[region.span()]), value.reshape(&region.shape()));
            let params = Params::Strides(&region.strides()).encode(1);
            ("strided_insert", params, vec![span.id, value.id], span.shape())
        };
        let section = self.section(&region);
        let output = self.tensor(Tensor { elem: region.elem, shape, section: Some(section) });
        let draft = &mut *self.0.borrow_mut();
        assert!(
            !std::mem::replace(&mut draft.sections[section].is_written, true),
            "{region:?} is written twice"
        );
        draft.nodes.push(Node { guid: guid.into(), params, inputs, outputs: vec![output.id] });
    }

    /// All the memory from a region's first element to its last.
    fn input(&self, region: &Region, shape: &[usize]) -> Raw<'_> {
        let section = self.section(region);
        if let Some(known) = { self.0.borrow().sections[section].input } {
            return Raw::new(self, known).reshape(shape);
        }
        assert_eq!(shape.iter().product::<usize>(), region.span(), "{region:?} as {shape:?}");
        let input = self.tensor(Tensor { elem: region.elem, shape: shape.into(), section: Some(section) });
        self.0.borrow_mut().sections[section].input = Some(input.id);
        input
    }

    fn section(&self, region: &Region) -> usize {
        let (&Region { home, offset, .. }, sections) = (region, &mut self.0.borrow_mut().sections);
        sections.iter().position(|known| known.offset == offset && known.home == home).unwrap_or_else(|| {
            let (bytes, has_gaps) = (region.span() * region.elem.size(), !region.is_dense());
            sections.push(Section { home, offset, bytes, is_written: false, has_gaps, input: None });
            sections.len() - 1
        })
    }
}
