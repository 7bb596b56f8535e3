//! The `input_tensors` of a layer in Quark's config.

use serde_json::{Value, json};

use super::scheme::{mx_spec, require, require_blocks, unknown};
use crate::ActivationScheme;
use crate::ops::{ActivationFormat, ScaleRule};

/// Under Quark's names.
const FORMATS: [(&str, ActivationFormat); 4] = [
    ("fp6_e2m3", ActivationFormat::E2m3),
    ("fp6_e3m2", ActivationFormat::E3m2),
    ("fp8_e4m3", ActivationFormat::E4m3),
    ("fp8_e5m2", ActivationFormat::E5m2),
];

pub(super) fn describe(scheme: ActivationScheme) -> Value {
    let known = FORMATS.iter().find(|(_, format)| *format == scheme.format());
    known.map_or(Value::Null, |(dtype, _)| mx_spec(dtype, scheme.scale_rule(), true))
}

/// Fails, naming the field, for anything that `fp6_gemm` would not compute as Quark does.
pub(super) fn parse(spec: &Value) -> Result<ActivationScheme, String> {
    if !spec.is_object() {
        return Err(unknown("input_tensors", spec, "one object"));
    }
    let field = |key: &str, known: &[Value]| require(key, &spec[key], known);
    field("dtype", &FORMATS.map(|(name, _)| json!(name)))?;
    // Activations may have any rank, so no other number means their last axis.
    require_blocks("", spec, &[json!(-1)])?;
    field("is_dynamic", &[json!(true)])?;
    let optional = [
        ("scale_calculation_mode", &[json!("even"), json!("floor")][..]),
        ("round_method", &[json!("half_even")]),
        ("scale_type", &[json!("float"), json!("float32")]),
        ("observer_cls", &[json!("PerBlockMXObserver"), json!("PerBlockMXBufferReuseObserver")]),
        ("is_scale_quant", &[json!(false)]),
        ("mx_element_dtype", &[Value::Null]),
    ];
    optional.iter().filter(|(key, _)| !spec[key].is_null()).try_for_each(|(key, known)| field(key, known))?;
    let (_, format) = FORMATS.into_iter().find(|(name, _)| spec["dtype"] == *name).expect("it was required");
    let is_floor = spec["scale_calculation_mode"] == "floor";
    Ok(ActivationScheme::new(format, if is_floor { ScaleRule::Floor } else { ScaleRule::Even }))
}
