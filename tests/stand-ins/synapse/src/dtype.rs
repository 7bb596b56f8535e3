//! Element types, and rounding to them.

use std::ffi::c_int;

pub use stand_in_shared::{Binary16, Brain16};

/// Each has its value in `synDataType`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DType {
    I8 = 1 << 0,
    BF16 = 1 << 1,
    F32 = 1 << 2,
    I32 = 1 << 4,
    U8 = 1 << 5,
    F16 = 1 << 8,
}

use DType::*;

const SUFFIXES: [(DType, &str); 6] =
    [(I8, "i8"), (BF16, "bf16"), (F32, "f32"), (I32, "i32"), (U8, "u8"), (F16, "f16")];

impl DType {
    pub fn from_code(code: c_int) -> Option<Self> {
        SUFFIXES.into_iter().map(|(dtype, _)| dtype).find(|&dtype| dtype as c_int == code)
    }

    /// From the end of a kernel's name.
    pub fn from_suffix(suffix: &str) -> Option<Self> {
        SUFFIXES.into_iter().find_map(|(dtype, name)| (name == suffix).then_some(dtype))
    }

    pub fn bytes(self) -> usize {
        match self {
            I8 | U8 => 1,
            BF16 | F16 => 2,
            F32 | I32 => 4,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, F32 | BF16 | F16)
    }
}
