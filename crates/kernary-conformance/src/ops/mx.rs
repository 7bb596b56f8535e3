//! Activations in an OCP MX format.

use kernary_core::DType::{self, E2m3, E3m2, E4m3, E5m2};
use kernary_core::ops::fp6_pack::BLOCK;

use super::fp6::{code_values, nearest_code, scale_below, scale_value};
use crate::approx::round;

/// Each format, the power of two above its largest value, and the tie between that and the last step before it.
pub(super) const FORMATS: [(DType, f64, f64); 4] =
    [(E2m3, 8.0, 7.75), (E3m2, 32.0, 30.0), (E4m3, 512.0, 496.0), (E5m2, 65536.0, 61440.0)];

/// What a `row` of `dtype` becomes in the format of this name. Under any other name it stays as it is.
pub(super) fn rounded(row: &[f64], dtype: DType, format: &str, rule: &str) -> Vec<f64> {
    let Some((format, beyond, tie)) = FORMATS.into_iter().find(|(known, ..)| known.name() == format) else {
        return row.into();
    };
    let codes = DType::FP6.contains(&format).then(|| code_values(format));
    let nearest =
        move |value| codes.map_or_else(|| round(value, format), |codes| codes[nearest_code(&codes, value)]);
    let blocks = row.chunks(BLOCK).flat_map(|block| {
        let scale = match block.iter().all(|value| value.is_finite()) {
            true => scale_value(scale_below(if rule == "even" { tie } else { beyond }, block)),
            false => f64::NAN,
        };
        block.iter().map(move |value| round(nearest(value / scale) * scale, dtype))
    });
    blocks.collect()
}
