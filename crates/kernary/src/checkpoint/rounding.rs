//! One weight, from floats to the bytes of a file.

use super::bits;
use super::scheme::Encoding;
use crate::ops::CopyInto;
use crate::ops::fp6_pack::BLOCK;
use crate::{DType, Error, Fp6Scheme, Layout, Result, View};

/// Weights rounded at a time, which bounds the memory needed beside the tensor itself.
const CHUNK: usize = 1 << 21;

#[derive(Debug, Default)]
pub(super) struct Rounded {
    pub packed: Vec<u8>,
    pub scales: Vec<u8>,
    pub max_error: f64,
    error_squares: f64,
    weight_squares: f64,
}

impl Rounded {
    /// The weight is `[n, k]`, with `k` a multiple of the encoding's step. `not_finite` makes the error for a row
    /// and column.
    pub fn new(
        weight: View<'_>,
        scheme: Fp6Scheme,
        not_finite: impl Fn(usize, usize, f32) -> Error,
    ) -> Result<Self> {
        let (device, [n, k]) = (weight.device(), [0, 1].map(|dim| weight.layout().shape()[dim]));
        let (encoding, mut rounded) = (Encoding::of(scheme), Self::default());
        let bytes = n * (k / 4 * 3);
        rounded.packed.try_reserve_exact(bytes).map_err(|_| Error::out_of_memory("the host", bytes))?;
        let step = CHUNK.div_ceil(k);
        for start in (0..n).step_by(step) {
            let rows = step.min(n - start);
            let mut floats = device.zeros(Layout::new(DType::F32, &[rows, k])?)?;
            device.run(CopyInto::new(weight.narrow(0, start, rows)?, &mut floats))?;
            let weights = device.download::<f32>(&floats)?;
            if let Some(at) = weights.iter().position(|weight| !weight.is_finite()) {
                return Err(not_finite(start + at / k, at % k, weights[at]));
            }

            let (scale_dtype, scale_shape) = encoding.scales(rows, k);
            let mut codes = device.zeros(Layout::new(encoding.format, &[rows, k])?)?;
            let mut scales = device.zeros(Layout::new(scale_dtype, &scale_shape)?)?;
            device.run(scheme.call(floats.view(), &mut codes, &mut scales))?;
            let codes = device.download::<u8>(&codes)?;
            rounded.packed.extend(bits::pack(&codes));
            if encoding.has_blocks {
                let exponents = device.download::<u8>(&scales)?;
                let scales = exponents.iter().map(|&byte| 2f64.powi(i32::from(byte) - 127));
                rounded.measure(encoding.format, &weights, &codes, scales, BLOCK);
                rounded.scales.extend(exponents);
            } else {
                let scales = device.download::<f32>(&scales)?;
                rounded.measure(encoding.format, &weights, &codes, scales.iter().copied().map(f64::from), k);
                rounded.scales.extend(scales.into_iter().flat_map(f32::to_le_bytes));
            }
        }
        Ok(rounded)
    }

    fn measure(
        &mut self,
        format: DType,
        weights: &[f32],
        codes: &[u8],
        scales: impl Iterator<Item = f64>,
        run: usize,
    ) {
        let values = bits::values(format);
        for ((weights, codes), scale) in weights.chunks(run).zip(codes.chunks(run)).zip(scales) {
            for (&weight, &code) in weights.iter().zip(codes) {
                let weight = f64::from(weight);
                let error = values[usize::from(code & 63)] * scale - weight;
                self.error_squares += error * error;
                self.weight_squares += weight * weight;
                self.max_error = self.max_error.max(error.abs());
            }
        }
    }

    pub fn relative_error(&self) -> f64 {
        if self.weight_squares == 0.0 { 0.0 } else { (self.error_squares / self.weight_squares).sqrt() }
    }
}
