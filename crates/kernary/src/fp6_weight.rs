//! A weight matrix in FP6, ready to multiply by.

use crate::ops::{CopyInto, Fp6Gemm, Fp6Pack, Fp6Quantize, Fp6Unpack};
use crate::{DType, Error, Input, Layout, Output, Result, Tensor, View};

/// An `[N, K]` weight packed for its device's [`Fp6Gemm`], with a scale for each of its `N` rows.
///
/// To store one, save its [`codes`](Self::codes) and [`scales`](Self::scales), which every device takes.
///
/// ```
/// use kernary::{DType, Fp6Weight, Layout};
///
/// let dev = kernary::best()?;
/// let weight = Fp6Weight::quantize(&dev.upload(&[7.0f32, -1.0, 0.5, 14.0], &[2, 2])?, DType::E3m2)?;
/// let x = dev.upload(&[1.0f32, 2.0], &[1, 2])?;
/// let mut y = dev.zeros(Layout::new(DType::F32, &[1, 2])?)?;
/// dev.run(weight.gemm(&x, &mut y))?;
/// assert_eq!(dev.download::<f32>(&y)?, [5.0, 28.5]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Debug)]
pub struct Fp6Weight {
    packed: Tensor,
    scales: Tensor,
}

impl Fp6Weight {
    /// Rounds a float matrix to `format`, [`DType::E3m2`] or [`DType::E2m3`], as [`Fp6Quantize`] does.
    ///
    /// It waits for the device, so that a weight that is not finite is an error here and not later.
    pub fn quantize<'a>(weight: impl Into<View<'a>>, format: DType) -> Result<Self> {
        if !DType::FP6.contains(&format) {
            return Err(Error::invalid(
                "fp6_quantize",
                format!("`format` is {format}, but must be e3m2 or e2m3"),
            ));
        }
        let weight = weight.into();
        let (device, layout) = (weight.device(), weight.layout());
        let mut codes = device.zeros(Layout::new(format, layout.shape())?)?;
        let mut scales = zero_scales(weight)?;
        device.run(Fp6Quantize::new(weight, &mut codes, &mut scales))?;
        Self::pack(codes.view(), scales)
    }

    /// Packs `codes`, `[N, K]` of e3m2 or e2m3, and copies `scales`, `[N]` of any float dtype.
    ///
    /// It waits for the device, so that a byte that is no FP6 code is an error here and not later.
    pub fn from_codes<'c, 's>(codes: impl Into<View<'c>>, scales: impl Into<View<'s>>) -> Result<Self> {
        let (codes, given) = (codes.into(), scales.into());
        let mut scales = zero_scales(codes)?;
        let is_float = DType::FLOATS.contains(&given.layout().dtype());
        if !is_float || given.layout().shape() != scales.shape() || given.device() != codes.device() {
            let message =
                format!("`scales` is {given:?}, but must be a float for each row of `codes`, {codes:?}");
            return Err(Error::invalid("fp6_pack", message));
        }
        codes.device().run(CopyInto::new(given, &mut scales))?;
        Self::pack(codes, scales)
    }

    fn pack(codes: View<'_>, scales: Tensor) -> Result<Self> {
        let device = codes.device();
        let mut packed = device.zeros(Fp6Pack::layout(device.target(), codes.layout())?)?;
        device.run(Fp6Pack::new(codes, &mut packed))?;
        device.synchronize()?;
        Ok(Self { packed, scales })
    }

    /// The call `y = x · selfᵀ`, which can still take a [`bias`](Fp6Gemm::bias).
    pub fn gemm<'a>(&'a self, x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Fp6Gemm<'a> {
        Fp6Gemm::new(x, &self.packed, &self.scales, y)
    }

    /// Unpacks the codes into a new `[N, K]` tensor, one in each byte.
    pub fn codes(&self) -> Result<Tensor> {
        let device = self.packed.device();
        let mut codes = device.zeros(Layout::new(self.packed.dtype(), self.packed.shape())?)?;
        device.run(Fp6Unpack::new(&self.packed, &mut codes))?;
        Ok(codes)
    }

    /// The scales, `[N]` of f32.
    pub fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// The packed codes. Their dtype is the format, and their shape `[N, K]`.
    pub fn packed(&self) -> &Tensor {
        &self.packed
    }
}

/// One for each row. The op that follows rejects anything but a matrix.
fn zero_scales(matrix: View<'_>) -> Result<Tensor> {
    let rows = matrix.layout().shape().first().copied().unwrap_or(0);
    matrix.device().zeros(Layout::new(DType::F32, &[rows])?)
}
