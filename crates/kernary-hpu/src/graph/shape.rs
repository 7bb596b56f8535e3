//! Nodes that move elements.

use std::ops::Range;

use super::wire::Params;
use super::{Int, Raw, Tensor, Value};

impl<'g, K: Copy> Value<'g, K> {
    fn moved(self, guid: &str, params: Params<'_>, inputs: &[Raw<'g>], shape: &[usize]) -> Self {
        self.graph.node(guid, params, inputs, Tensor::new(self.elem(), shape)).typed()
    }

    /// Its shape with another size along `axis`.
    fn resized(self, axis: usize, size: usize) -> Vec<usize> {
        let mut shape = self.shape();
        shape[axis] = size;
        shape
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        assert_eq!(self.len(), shape.iter().product::<usize>(), "{:?} as {shape:?}", self.shape());
        if self.shape() == shape { self } else { self.moved("reshape", Params::None, &[self.raw()], shape) }
    }

    /// A vector as `[len, 1]`, with a value for each row of a matrix.
    pub fn column(self) -> Self {
        self.reshape(&[self.len(), 1])
    }

    pub fn flat(self) -> Self {
        self.reshape(&[self.len()])
    }

    /// Repeats it along its axes of size 1.
    pub fn broadcast(self, shape: &[usize]) -> Self {
        if self.shape() == shape { self } else { self.moved("broadcast", Params::None, &[self.raw()], shape) }
    }

    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        if range.len() == self.shape()[axis] {
            return self;
        }
        let params = Params::Slice { axis, begin: range.start, end: range.end };
        self.moved("slice_axis", params, &[self.raw()], &self.resized(axis, range.len()))
    }

    pub fn concat(axis: usize, parts: &[Self]) -> Self {
        let shape = parts[0].resized(axis, parts.iter().map(|part| part.shape()[axis]).sum());
        let inputs: Vec<_> = parts.iter().filter(|part| part.len() > 0).map(|part| part.raw()).collect();
        match inputs[..] {
            [only] => only.typed(),
            _ => parts[0].moved("concat", Params::Axis(axis), &inputs, &shape),
        }
    }

    /// With `count` zeros after each run along `axis`.
    pub fn padded(self, axis: usize, count: usize) -> Self {
        Self::concat(axis, &[self, self.zeros(&self.resized(axis, count))])
    }

    /// Each row moved `distance` rows down, with zeros above them.
    pub fn shifted(self, distance: usize) -> Self {
        let kept = self.slice(0, 0..self.shape()[0] - distance);
        Self::concat(0, &[self.zeros(&self.resized(0, distance)), kept])
    }

    /// The rows at `indices`, a vector whose values must be in range. If there are no rows, they read as zeros.
    pub fn gather(self, indices: Int<'g>) -> Self {
        let shape = self.resized(0, indices.len());
        if self.len() == 0 {
            return self.zeros(&shape);
        }
        let guid = format!("gather_fwd_{}", self.elem().name());
        self.moved(&guid, Params::Axis(0), &[self.raw(), indices.raw()], &shape)
    }
}
