//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
///
/// ```
/// use kernary::DType;
///
/// assert!(DType::FLOATS.contains(&DType::Bf16));
/// assert_eq!((DType::Bf16.name(), DType::Bf16.size()), ("bf16", 2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 binary32.
    F32,
    /// IEEE 754 binary16.
    F16,
    /// bfloat16.
    Bf16,
    /// Signed 32-bit integers.
    I32,
    /// Signed 64-bit integers.
    I64,
    /// Bytes.
    U8,
    /// FP6 with 3 exponent and 2 mantissa bits, up to ±28. One code in the low bits of each byte.
    E3m2,
    /// FP6 with 2 exponent and 3 mantissa bits, up to ±7.5. One code in the low bits of each byte.
    E2m3,
    /// FP8 with 4 exponent and 3 mantissa bits, up to ±448, with NaN but no infinity: the OCP's, and PyTorch's
    /// `e4m3fn`.
    E4m3,
    /// FP8 with 5 exponent and 2 mantissa bits, up to ±57344: the high byte of an f16.
    E5m2,
}

impl DType {
    /// The types that ops compute in.
    pub const FLOATS: &[Self] = &[Self::F32, Self::F16, Self::Bf16];
    /// The types of labels and indices.
    pub const INDICES: &[Self] = &[Self::I32, Self::I64];
    /// The FP6 formats.
    pub const FP6: &[Self] = &[Self::E3m2, Self::E2m3];
    /// The FP8 formats.
    pub const FP8: &[Self] = &[Self::E4m3, Self::E5m2];
    /// The types that the host holds as bytes.
    pub const BYTES: &[Self] = &[Self::U8, Self::E3m2, Self::E2m3, Self::E4m3, Self::E5m2];

    /// The type with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        [Self::FLOATS, Self::INDICES, Self::BYTES].concat().into_iter().find(|dtype| dtype.name() == name)
    }

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::U8 | Self::E3m2 | Self::E2m3 | Self::E4m3 | Self::E5m2 => 1,
        }
    }

    /// The lower-case name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::E3m2 => "e3m2",
            Self::E2m3 => "e2m3",
            Self::E4m3 => "e4m3",
            Self::E5m2 => "e5m2",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A host type that stands for a [`DType`] in uploads and downloads, as in the example of [`Device`](crate::Device).
///
/// `u32` stands for [`DType::I32`], as tokenizers give indices. It must be below 2³¹.
pub trait Element: Copy + Send + Sync + sealed::Sealed {
    /// The matching tensor type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($host:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $host {}
        impl Element for $host {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => Bf16, i32 => I32, u32 => I32, i64 => I64, u8 => U8);
