//! The float dtypes that kernels convert, as an enum that a match can exhaust.

use kernary_core::{DType, Refusal};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Float {
    F32,
    F16,
    Bf16,
}

impl TryFrom<DType> for Float {
    type Error = Refusal;

    #[inline]
    fn try_from(dtype: DType) -> Result<Self, Refusal> {
        let known = [(DType::F32, Self::F32), (DType::F16, Self::F16), (DType::Bf16, Self::Bf16)];
        let found = known.into_iter().find(|(known, _)| *known == dtype);
        found
            .map(|(_, float)| float)
            .ok_or_else(|| Refusal::new(format!("needs f32, f16 or bf16, got {dtype}")))
    }
}

impl Float {
    /// Of a tensor that its op declares to be one of these.
    #[inline]
    pub(crate) fn of(dtype: DType) -> Self {
        Self::try_from(dtype).expect("core has checked the dtype")
    }
}
