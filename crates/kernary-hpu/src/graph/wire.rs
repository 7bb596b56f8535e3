//! Types, shapes and kernel parameters as Synapse takes them.
//!
//! Synapse counts dimensions from the fastest, so row-major `[rows, columns]` is its `[columns, rows]`.
//! Parameters are the structs of `synapse_common_types.h` and `perf_lib_layer_params.h`, whose versions
//! Synapse tells apart by size.

use kernary_core::DType;

/// The length of the arrays that hold sizes and strides.
pub(crate) const DIMS: usize = 25;
/// The rank that every kernel takes.
pub(crate) const MAX_RANK: usize = 5;

/// The type of a tensor's elements, numbered as `synDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Elem {
    I8 = 1,
    Bf16 = 1 << 1,
    F32 = 1 << 2,
    I32 = 1 << 4,
    U8 = 1 << 5,
    F16 = 1 << 8,
}

impl Elem {
    /// Few kernels take 64-bit integers, so each is two of i32.
    pub fn try_of(dtype: DType) -> Option<Self> {
        const ELEMS: [(DType, Elem); 5] = [
            (DType::F32, Elem::F32),
            (DType::F16, Elem::F16),
            (DType::Bf16, Elem::Bf16),
            (DType::I32, Elem::I32),
            (DType::I64, Elem::I32),
        ];
        let byte = DType::BYTES.contains(&dtype).then_some(Elem::U8);
        ELEMS.into_iter().find_map(|(known, elem)| (known == dtype).then_some(elem)).or(byte)
    }

    pub fn of(dtype: DType) -> Self {
        Self::try_of(dtype).expect("every kernel refuses other dtypes")
    }

    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
        }
    }

    /// As in a kernel's GUID.
    pub fn name(self) -> &'static str {
        match self {
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
        }
    }
}

/// Sizes or strides, the fastest first.
pub(crate) fn reversed(row_major: &[usize]) -> [u64; DIMS] {
    let mut reversed = [0; DIMS];
    reversed.iter_mut().zip(row_major.iter().rev()).for_each(|(to, &from)| *to = from as u64);
    reversed
}

/// A node's parameters. Axes are those of its first output.
pub(super) enum Params<'a> {
    None,
    /// 32-bit fields that name no axis. A `bool` with its padding is one.
    Words(&'a [u32]),
    Flags(&'a [bool]),
    Axis(usize),
    /// A reduction that keeps its axes, with size 1.
    Reduce(&'a [usize]),
    Slice {
        axis: usize,
        begin: usize,
        end: usize,
    },
    /// In elements, from the start of a flat tensor.
    Strides(&'a [usize]),
}

impl Params<'_> {
    pub fn encode(&self, rank: usize) -> Vec<u8> {
        let flip = |axis: usize| rank - 1 - axis;
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let longs = |longs: &[u64]| longs.iter().flat_map(|long| long.to_le_bytes()).collect();
        match *self {
            Self::None => Vec::new(),
            Self::Words(fields) => words(fields),
            Self::Flags(flags) => flags.iter().map(|&flag| flag.into()).collect(),
            Self::Axis(axis) => words(&[flip(axis) as u32]),
            Self::Reduce(axes) => words(&[axes.iter().map(|&axis| 1 << flip(axis)).sum(), 1]),
            Self::Slice { axis, begin, end } => longs(&[flip(axis), begin, end].map(|field| field as u64)),
            Self::Strides(strides) => longs(&[[0].as_slice(), &reversed(strides)].concat()),
        }
    }
}
