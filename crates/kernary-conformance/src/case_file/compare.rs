//! Results against recorded answers.

use kernary_core::DType;

use super::fields::{Step, failed, unsupported};
use super::storage::Stored;
use crate::array::{Array, position};
use crate::format::Format;

/// One result of a case, and how near to the recorded one it must be.
pub(super) struct Answer {
    pub(super) name: String,
    pub(super) found: Array,
    /// The share of a row's largest magnitude by which an element may differ.
    pub(super) share: f64,
    /// Magnitudes are measured from here, if the result is an update.
    pub(super) origin: Option<Vec<f64>>,
    /// What each element may differ by besides. Infinity leaves it unchecked.
    pub(super) slack: Option<Vec<f64>>,
}

impl Answer {
    /// The result of an op that computes in `dtype`.
    pub(super) fn new(name: impl Into<String>, found: Array, dtype: DType) -> Self {
        let share =
            if DType::FLOATS.contains(&found.dtype) { share(dtype).max(share(found.dtype)) } else { 0.0 };
        Self { name: name.into(), found, share, origin: None, slack: None }
    }

    pub(super) fn compare(&self, recorded: &Stored) -> Step<()> {
        let (name, shape) = (&self.name, &self.found.shape);
        let wanted = (recorded.values()).ok_or_else(|| {
            unsupported(format!("output `{name}` is {}, which no op gives", recorded.dtype))
        })?;
        if recorded.shape != *shape && (wanted.len(), self.found.len()) != (1, 1) {
            return Err(failed(format!(
                "`{name}` has shape {shape:?}, but is recorded with {:?}",
                recorded.shape
            )));
        }
        let change = |at: usize| wanted[at] - self.origin.as_ref().map_or(0.0, |origin| origin[at]);
        let largest = |range: std::ops::Range<usize>| {
            range.map(|at| change(at).abs()).filter(|size| size.is_finite()).fold(0.0, f64::max)
        };
        let (width, floor) = (shape.last().map_or(1, |&width| width.max(1)), largest(0..wanted.len()) / 16.0);
        for start in (0..wanted.len()).step_by(width) {
            let allowed = self.share * largest(start..start + width).max(floor);
            for (at, &wanted) in (start..).zip(&wanted[start..start + width]) {
                let found = self.found.get(at);
                let slack = self.slack.as_ref().map_or(0.0, |slack| slack[at]);
                let allowed = allowed + slack + spacing(wanted, self.found.dtype);
                let is_near = wanted.is_finite() && (found - wanted).abs() <= allowed;
                if !(is_near
                    || found == wanted
                    || (found.is_nan() && wanted.is_nan())
                    || slack == f64::INFINITY)
                {
                    let place = position(at, shape);
                    return Err(failed(format!(
                        "`{name}`{place:?} is {found:e}, but {wanted:e} is recorded and they may differ by {allowed:.1e}"
                    )));
                }
            }
        }
        Ok(())
    }
}

fn share(dtype: DType) -> f64 {
    match Format::of(dtype) {
        Format::Bf16 => 1.0 / 32.0,
        Format::F16 => 1.0 / 256.0,
        Format::F32 | Format::Fp8(_) | Format::I32 | Format::I64 | Format::Byte => 1e-4,
    }
}

/// The gap between neighbours of `dtype` at `value`. It matters for subnormals, and for an update too small
/// for its parameter to resolve.
fn spacing(value: f64, dtype: DType) -> f64 {
    let (fraction_bits, least_exponent) = match Format::of(dtype) {
        Format::F32 => (23.0, -126.0),
        Format::F16 => (10.0, -14.0),
        Format::Bf16 => (7.0, -126.0),
        Format::Fp8(format) => return format.step(value.abs()),
        Format::I32 | Format::I64 | Format::Byte => return 0.0,
    };
    (value.abs().log2().floor().max(least_exponent) - fraction_bits).exp2()
}
