//! A weight matrix in FP6, ready to multiply by.

use crate::ops::fp6_pack::{block_scales_layout, has_block_scales};
use crate::ops::{ActivationFormat, CopyInto, Fp6Gemm, Fp6Pack, Fp6Quantize, Fp6Unpack, ScaleRule};
use crate::{DType, Error, Input, Layout, Output, Result, Tensor, View};

/// How [`Fp6Weight::quantize`] rounds a weight. A bare format converts to [`per_channel`](Self::per_channel).
///
/// ```
/// use kernary::{DType, Fp6Scheme, ops::ScaleRule};
///
/// assert_eq!(Fp6Scheme::default(), Fp6Scheme::per_block(DType::E2m3, ScaleRule::Even));
/// assert_eq!(Fp6Scheme::from(DType::E3m2), Fp6Scheme::per_channel(DType::E3m2));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp6Scheme {
    format: DType,
    scale_rule: Option<ScaleRule>,
}

impl Fp6Scheme {
    /// Codes of `format`, [`DType::E3m2`] or [`DType::E2m3`], with an f32 scale for each row.
    pub const fn per_channel(format: DType) -> Self {
        Self { format, scale_rule: None }
    }

    /// OCP MXFP6: codes of `format` with a power of two, chosen by `rule`, for each 32 values of a row.
    pub const fn per_block(format: DType, rule: ScaleRule) -> Self {
        Self { format, scale_rule: Some(rule) }
    }

    /// The format of the codes.
    pub const fn format(self) -> DType {
        self.format
    }

    /// The rule for block scales, if the scheme has them.
    pub const fn scale_rule(self) -> Option<ScaleRule> {
        self.scale_rule
    }

    /// The call that rounds `weight` in this way.
    pub(crate) fn call<'a>(
        self,
        weight: View<'a>,
        codes: &'a mut Tensor,
        scales: &'a mut Tensor,
    ) -> Fp6Quantize<'a> {
        match self.scale_rule {
            Some(rule) => Fp6Quantize::block_scaled(weight, codes, scales).scale_rule(rule),
            None => Fp6Quantize::new(weight, codes, scales),
        }
    }
}

/// MXFP6 in e2m3 by [`ScaleRule::Even`], which loses the least. It is the default of the program and of Python too.
impl Default for Fp6Scheme {
    fn default() -> Self {
        Self::per_block(DType::E2m3, ScaleRule::Even)
    }
}

impl From<DType> for Fp6Scheme {
    fn from(format: DType) -> Self {
        Self::per_channel(format)
    }
}

/// How a layer's input is rounded before its product: see [`Fp6Gemm::activation_format`]. By default it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct ActivationScheme {
    format: ActivationFormat,
    scale_rule: ScaleRule,
}

impl ActivationScheme {
    /// Elements of `format` with a power of two, chosen by `scale_rule`, for each 32 values of a row.
    pub const fn new(format: ActivationFormat, scale_rule: ScaleRule) -> Self {
        Self { format, scale_rule }
    }

    /// The format of the elements.
    pub const fn format(self) -> ActivationFormat {
        self.format
    }

    /// The rule for the scales.
    pub const fn scale_rule(self) -> ScaleRule {
        self.scale_rule
    }

    /// Makes `gemm` round its input in this way.
    pub fn apply(self, gemm: Fp6Gemm<'_>) -> Fp6Gemm<'_> {
        gemm.activation_format(self.format).activation_scale_rule(self.scale_rule)
    }
}

/// An `[N, K]` weight packed for its device's [`Fp6Gemm`], with a scale for each row or for each block of 32 values.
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
    activations: ActivationScheme,
}

impl Fp6Weight {
    /// Rounds a float matrix as [`Fp6Quantize`] does. `scheme` is an [`Fp6Scheme`], or just a format.
    ///
    /// It waits for the device, so that a weight that is not finite is an error here and not later.
    pub fn quantize<'a>(weight: impl Into<View<'a>>, scheme: impl Into<Fp6Scheme>) -> Result<Self> {
        let scheme @ Fp6Scheme { format, scale_rule } = scheme.into();
        if !DType::FP6.contains(&format) {
            return Err(Error::invalid(
                "fp6_quantize",
                format!("`format` is {format}, but must be e3m2 or e2m3"),
            ));
        }
        let weight = weight.into();
        let (device, layout) = (weight.device(), weight.layout());
        let mut codes = device.zeros(Layout::new(format, layout.shape())?)?;
        let mut scales = zero_scales(weight, scale_rule.is_some())?;
        device.run(scheme.call(weight, &mut codes, &mut scales))?;
        Self::pack(codes.view(), scales)
    }

    /// Packs `codes`, `[N, K]` of e3m2 or e2m3, and copies `scales`: `[N]` of any float dtype, or block scales,
    /// `[N, ⌈K / 32⌉]` of u8.
    ///
    /// It waits for the device, so that a byte that is no FP6 code or no scale is an error here and not later.
    pub fn from_codes<'c, 's>(codes: impl Into<View<'c>>, scales: impl Into<View<'s>>) -> Result<Self> {
        let (codes, given) = (codes.into(), scales.into());
        let dtype = given.layout().dtype();
        let mut scales = zero_scales(codes, dtype == DType::U8)?;
        let is_scale = dtype == DType::U8 || DType::FLOATS.contains(&dtype);
        if !is_scale || given.layout().shape() != scales.shape() || given.device() != codes.device() {
            let message = format!(
                "`scales` is {given:?}, but must be a float for each row, or a u8 for each 32 values in a row, \
                 of `codes`, {codes:?}"
            );
            return Err(Error::invalid("fp6_pack", message));
        }
        codes.device().run(CopyInto::new(given, &mut scales))?;
        Self::pack(codes, scales)
    }

    fn pack(codes: View<'_>, scales: Tensor) -> Result<Self> {
        let device = codes.device();
        let in_blocks = scales.dtype() == DType::U8;
        let layout = if in_blocks { Fp6Pack::block_scaled_layout } else { Fp6Pack::layout };
        let mut packed = device.zeros(layout(device.target(), codes.layout())?)?;
        let pack = Fp6Pack::new(codes, &mut packed);
        device.run(if in_blocks { pack.block_scales(&scales) } else { pack })?;
        device.synchronize()?;
        Ok(Self { packed, scales, activations: ActivationScheme::default() })
    }

    /// The same weight, whose products round their input in this way.
    #[must_use]
    pub fn with_activations(self, activations: ActivationScheme) -> Self {
        Self { activations, ..self }
    }

    /// How its products round their input. Codes and scales do not tell.
    pub fn activations(&self) -> ActivationScheme {
        self.activations
    }

    /// The call `y = x · selfᵀ`, which can still take a [`bias`](Fp6Gemm::bias).
    pub fn gemm<'a>(&'a self, x: impl Into<Input<'a>>, y: impl Into<Output<'a>>) -> Fp6Gemm<'a> {
        self.activations.apply(match self.has_block_scales() {
            true => Fp6Gemm::block_scaled(x, &self.packed, y),
            false => Fp6Gemm::new(x, &self.packed, &self.scales, y),
        })
    }

    /// Whether this is MXFP6.
    pub fn has_block_scales(&self) -> bool {
        has_block_scales(self.packed.layout())
    }

    /// Unpacks the codes into a new `[N, K]` tensor, one in each byte.
    pub fn codes(&self) -> Result<Tensor> {
        let device = self.packed.device();
        let mut codes = device.zeros(Layout::new(self.packed.dtype(), self.packed.shape())?)?;
        device.run(Fp6Unpack::new(&self.packed, &mut codes))?;
        Ok(codes)
    }

    /// The scales: `[N]` of f32, or `[N, ⌈K / 32⌉]` of u8 if they are block scales.
    pub fn scales(&self) -> &Tensor {
        &self.scales
    }

    /// The packed codes, with any block scales. The dtype is the format, and the shape `[N, K]`.
    pub fn packed(&self) -> &Tensor {
        &self.packed
    }
}

/// One for each block or for each row. The op that follows rejects anything but a matrix.
fn zero_scales(matrix: View<'_>, in_blocks: bool) -> Result<Tensor> {
    let rows = matrix.layout().shape().first().copied().unwrap_or(0);
    let layout =
        if in_blocks { block_scales_layout(matrix.layout()) } else { Layout::new(DType::F32, &[rows]) };
    matrix.device().zeros(layout?)
}
