//! The dtypes that the suite can read, write and judge, for matches with no wildcard arm.

use kernary_core::DType;

#[derive(Clone, Copy)]
pub(crate) enum Format {
    F32,
    F16,
    Bf16,
    I32,
    I64,
    /// Bytes, and FP6 codes as the integers 0 to 63.
    Byte,
}

impl Format {
    #[inline]
    pub(crate) fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::Bf16 => Self::Bf16,
            DType::I32 => Self::I32,
            DType::I64 => Self::I64,
            DType::U8 | DType::E3m2 | DType::E2m3 => Self::Byte,
            // Cases and case files name only the dtypes above, and this crate is released with core.
            unknown => unreachable!("the suite has no format for {unknown}"),
        }
    }
}
