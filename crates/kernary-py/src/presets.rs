//! LAMB's variants, so that they are written down once.

use kernary::ops::{BiasCorrection, LambConfig};
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The settings of each preset, under the names of `FusedLamb`'s arguments.
#[pyfunction]
pub(crate) fn lamb_presets(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let presets = PyDict::new(py);
    for (name, config) in [
        ("deepspeed", LambConfig::deepspeed()),
        ("apex", LambConfig::apex()),
        ("timm", LambConfig::timm()),
        ("optax", LambConfig::optax()),
    ] {
        let settings = PyDict::new(py);
        settings.set_item("eps", config.eps)?;
        settings.set_item("weight_decay", config.weight_decay)?;
        settings.set_item("max_grad_norm", config.max_grad_norm.unwrap_or(0.0))?;
        settings.set_item("clip_eps", config.clip_eps)?;
        settings.set_item("min_coeff", config.min_trust)?;
        settings.set_item("max_coeff", config.max_trust)?;
        settings.set_item("corrects_moments", config.bias_correction == BiasCorrection::Moments)?;
        settings.set_item("always_adapt", config.always_adapt)?;
        presets.set_item(name, settings)?;
    }
    Ok(presets)
}
