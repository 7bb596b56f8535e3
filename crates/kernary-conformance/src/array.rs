//! Tensors on the host.

use bytemuck::pod_read_unaligned as read;
use kernary_core::{DType, Device, Layout, Result, Tensor, bf16, f16};

use crate::format::Format;

/// A dense tensor of any dtype. FP6 codes count as the integers 0 to 63.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

impl Array {
    pub(crate) fn filled(dtype: DType, shape: &[usize], byte: u8) -> Self {
        Self { dtype, shape: shape.into(), bytes: vec![byte; shape.iter().product::<usize>() * dtype.size()] }
    }

    pub(crate) fn of(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let mut array = Self::filled(dtype, shape, 0);
        (0..array.len()).zip(values).for_each(|(index, value)| array.set(index, value));
        array
    }

    pub(crate) fn cast(&self, dtype: DType) -> Self {
        Self::of(dtype, &self.shape, self.values())
    }

    /// The rows of this matrix of bytes, each followed by that of `right`.
    pub(crate) fn beside(&self, right: &Self) -> Self {
        let rows = (0..self.shape[0]).flat_map(|row| [self, right].map(|part| part.byte_row(row)));
        let shape = vec![self.shape[0], self.shape[1] + right.shape[1]];
        Self { dtype: self.dtype, shape, bytes: rows.flatten().copied().collect() }
    }

    /// The inverse of [`beside`](Self::beside): the first `width` columns, and the others as u8.
    pub(crate) fn split_at(&self, width: usize) -> [Self; 2] {
        [(self.dtype, 0..width), (DType::U8, width..self.shape[1])].map(|(dtype, columns)| {
            let rows = (0..self.shape[0]).flat_map(|row| &self.byte_row(row)[columns.clone()]);
            Self { dtype, shape: vec![self.shape[0], columns.len()], bytes: rows.copied().collect() }
        })
    }

    fn byte_row(&self, row: usize) -> &[u8] {
        &self.bytes[row * self.shape[1]..][..self.shape[1]]
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn element(&self, index: usize) -> &[u8] {
        &self.bytes[index * self.dtype.size()..][..self.dtype.size()]
    }

    pub(crate) fn get(&self, index: usize) -> f64 {
        let bytes = self.element(index);
        match Format::of(self.dtype) {
            Format::F32 => read::<f32>(bytes).into(),
            Format::F16 => read::<f16>(bytes).into(),
            Format::Bf16 => read::<bf16>(bytes).into(),
            Format::Fp8(format) => format.decode(bytes[0]),
            Format::I32 | Format::I64 | Format::Byte => self.integer(index) as f64,
        }
    }

    pub(crate) fn integer(&self, index: usize) -> i64 {
        let bytes = self.element(index);
        match Format::of(self.dtype) {
            Format::I64 => read(bytes),
            Format::I32 => read::<i32>(bytes).into(),
            Format::Byte => bytes[0].into(),
            Format::F32 | Format::F16 | Format::Bf16 | Format::Fp8(_) => {
                panic!("{} holds no integers", self.dtype)
            }
        }
    }

    pub(crate) fn set(&mut self, index: usize, value: f64) {
        let size = self.dtype.size();
        encode(value, self.dtype, &mut self.bytes[index * size..][..size]);
    }

    pub(crate) fn values(&self) -> Vec<f64> {
        (0..self.len()).map(|index| self.get(index)).collect()
    }

    /// The elements that `layout` picks from `memory`.
    pub(crate) fn gather(memory: &[u8], layout: Layout) -> Self {
        let mut array = Self::filled(layout.dtype(), layout.shape(), 0);
        for_each_run(layout, |dense, at, len| {
            array.bytes[dense..][..len].copy_from_slice(&memory[at..][..len])
        });
        array
    }

    pub(crate) fn scatter(&self, memory: &mut [u8], layout: Layout) {
        for_each_run(layout, |dense, at, len| {
            memory[at..][..len].copy_from_slice(&self.bytes[dense..][..len])
        });
    }

    pub(crate) fn layout(&self) -> Result<Layout> {
        Layout::new(self.dtype, &self.shape)
    }

    pub(crate) fn upload(&self, device: &Device) -> Result<Tensor> {
        let mut tensor = device.zeros(self.layout()?)?;
        device.write(tensor.view_mut().reinterpret(0, byte_layout(self.bytes.len())?)?, &self.bytes)?;
        Ok(tensor)
    }

    pub(crate) fn download(tensor: &Tensor) -> Result<Self> {
        let view = tensor.view().reinterpret(0, byte_layout(tensor.layout().span_bytes())?)?;
        Ok(Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes: tensor.device().download(view)?,
        })
    }
}

pub(crate) fn byte_layout(len: usize) -> Result<Layout> {
    Layout::new(DType::U8, &[len])
}

pub(crate) fn encode(value: f64, dtype: DType, element: &mut [u8]) {
    match Format::of(dtype) {
        Format::F32 => element.copy_from_slice(&(value as f32).to_ne_bytes()),
        Format::F16 => element.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
        Format::Bf16 => element.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        Format::I32 => element.copy_from_slice(&(value as i32).to_ne_bytes()),
        Format::I64 => element.copy_from_slice(&(value as i64).to_ne_bytes()),
        Format::Fp8(format) => element[0] = format.encode(value),
        Format::Byte => element[0] = value as u8,
    }
}

/// The position of the `flat`th element in row-major order.
pub(crate) fn position(mut flat: usize, shape: &[usize]) -> Vec<usize> {
    let mut position = vec![0; shape.len()];
    for (index, &size) in position.iter_mut().zip(shape).rev() {
        (*index, flat) = (flat % size, flat / size);
    }
    position
}

/// Visits each stretch of adjacent elements with its dense offset, strided offset and length, in bytes.
fn for_each_run(layout: Layout, mut visit: impl FnMut(usize, usize, usize)) {
    let run = match layout.strides().last() {
        _ if layout.is_contiguous() => layout.len(),
        Some(1) => layout.shape()[layout.shape().len() - 1],
        _ => 1,
    };
    let size = layout.dtype().size();
    for flat in (0..layout.len()).step_by(run.max(1)) {
        let dims = layout.shape().iter().zip(layout.strides()).rev();
        let (at, _) =
            dims.fold((0, flat), |(at, rest), (len, stride)| (at + rest % len * stride, rest / len));
        visit(flat * size, at * size, run * size);
    }
}
