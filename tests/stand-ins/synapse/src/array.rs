//! A tensor's form and its contents. Sizes are fastest dimension first, as everywhere in Synapse.

use std::fmt;

use crate::dtype::DType::{self, *};
use crate::dtype::{Binary16, Brain16};

#[derive(Clone, PartialEq)]
pub struct Form {
    pub dtype: DType,
    pub sizes: Vec<usize>,
}

impl Form {
    pub fn new(dtype: DType, sizes: &[usize]) -> Self {
        Self { dtype, sizes: sizes.into() }
    }

    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.len() * self.dtype.bytes()
    }

    /// The same with `size` along `axis`.
    pub fn resized(&self, axis: usize, size: usize) -> Self {
        let mut form = self.clone();
        form.sizes[axis] = size;
        form
    }

    /// The distance in elements between neighbours along `axis`.
    pub fn stride(&self, axis: usize) -> usize {
        self.sizes[..axis].iter().product()
    }

    /// The strides with which to read this as a tensor of `rank` that repeats its dimensions of size 1.
    pub fn repeating_strides(&self, rank: usize) -> Vec<usize> {
        let varies = |axis: usize| self.sizes.get(axis).is_some_and(|&size| size > 1);
        (0..rank).map(|axis| if varies(axis) { self.stride(axis) } else { 0 }).collect()
    }
}

impl fmt::Debug for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?}", self.dtype, self.sizes)
    }
}

/// The elements at `offset + strides · index`, for each index within `sizes` in order.
pub fn walk<T: Copy>(elements: &[T], offset: usize, sizes: &[usize], strides: &[usize]) -> Vec<T> {
    let mut walked = Vec::with_capacity(sizes.iter().product());
    for row in 0..sizes[1..].iter().product() {
        let (mut start, mut rest): (usize, usize) = (offset, row);
        for (size, stride) in sizes.iter().zip(strides).skip(1) {
            start += rest % size * stride;
            rest /= size;
        }
        match strides[0] {
            0 => walked.resize(walked.len() + sizes[0], elements[start]),
            1 => walked.extend_from_slice(&elements[start..][..sizes[0]]),
            stride => walked.extend((0..sizes[0]).map(|i| elements[start + i * stride])),
        }
    }
    walked
}

#[derive(Clone, Copy)]
pub struct Array<'a> {
    pub form: &'a Form,
    pub bytes: &'a [u8],
}

impl Array<'_> {
    fn decode<const N: usize, T>(self, element: impl Fn([u8; N]) -> T) -> Vec<T> {
        self.bytes.as_chunks().0.iter().map(|&bytes| element(bytes)).collect()
    }

    pub fn floats(self) -> Vec<f64> {
        match self.form.dtype {
            F32 => self.decode(|bytes| f32::from_le_bytes(bytes).into()),
            F16 => self.decode(|bytes| Binary16::decode(u16::from_le_bytes(bytes))),
            BF16 => self.decode(|bytes| Brain16::decode(u16::from_le_bytes(bytes))),
            I8 | U8 | I32 => self.integers().into_iter().map(|value| value as f64).collect(),
        }
    }

    pub fn integers(self) -> Vec<i64> {
        match self.form.dtype {
            I8 => self.decode(|bytes| i8::from_le_bytes(bytes).into()),
            U8 => self.decode(|bytes| u8::from_le_bytes(bytes).into()),
            I32 => self.decode(|bytes| i32::from_le_bytes(bytes).into()),
            F32 | F16 | BF16 => unreachable!("an integer kernel has checked its dtype"),
        }
    }

    /// As [`walk`], leaving the bits of each element as they are.
    pub fn walk(self, offset: usize, sizes: &[usize], strides: &[usize]) -> Vec<u8> {
        match self.form.dtype {
            I8 | U8 => walk(self.bytes, offset, sizes, strides),
            F16 | BF16 => walk(self.bytes.as_chunks::<2>().0, offset, sizes, strides).into_flattened(),
            F32 | I32 => walk(self.bytes.as_chunks::<4>().0, offset, sizes, strides).into_flattened(),
        }
    }

    /// This array repeated to `sizes`, as `decode` reads it.
    pub fn spread<T: Copy>(self, sizes: &[usize], decode: impl Fn(Self) -> Vec<T>) -> Vec<T> {
        let values = decode(self);
        if values.len() == sizes.iter().product() {
            return values;
        }
        walk(&values, 0, sizes, &self.form.repeating_strides(sizes.len()))
    }
}

fn encode<const N: usize, T>(values: impl Iterator<Item = T>, element: impl Fn(T) -> [u8; N]) -> Vec<u8> {
    values.map(element).collect::<Vec<_>>().into_flattened()
}

/// Rounds to the nearest float. For an integer dtype, it truncates and saturates.
pub fn from_floats(dtype: DType, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    // Not generic, so that its loops are compiled once.
    round(dtype, Vec::from_iter(values))
}

fn round(dtype: DType, values: Vec<f64>) -> Vec<u8> {
    let values = values.into_iter();
    match dtype {
        F32 => encode(values, |value| (value as f32).to_le_bytes()),
        F16 => encode(values, |value| Binary16::encode(value).to_le_bytes()),
        BF16 => encode(values, |value| Brain16::encode(value).to_le_bytes()),
        I8 => encode(values, |value| (value as i8).to_le_bytes()),
        U8 => encode(values, |value| (value as u8).to_le_bytes()),
        I32 => encode(values, |value| (value as i32).to_le_bytes()),
    }
}

/// Keeps the low bits.
pub fn from_integers(dtype: DType, values: Vec<i64>) -> Vec<u8> {
    let values = values.into_iter();
    match dtype {
        I8 | U8 => encode(values, |value| (value as u8).to_le_bytes()),
        I32 | F32 => encode(values, |value| (value as u32).to_le_bytes()),
        F16 | BF16 => encode(values, |value| (value as u16).to_le_bytes()),
    }
}
