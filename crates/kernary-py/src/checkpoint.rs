//! A checkpoint's tensors as bytes, which Python hands to torch.

use std::path::{Path, PathBuf};

use kernary::ops::{ActivationFormat, ScaleRule};
use kernary::{ActivationScheme, DType, Error, Fp6Scheme, Layout, checkpoint};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{error, threads};

/// A name, the type in the file, the shape, any FP6 format, and whether the weight was `[K, N]`.
type Entry<'a> = (&'a str, &'a str, &'a [usize], Option<&'static str>, bool);

/// A safetensors file or a model's folder whose headers have been checked.
#[pyclass(frozen, module = "kernary._native")]
pub(crate) struct Checkpoint(checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, ignore_activations: bool) -> PyResult<Self> {
        py.detach(|| checkpoint::Checkpoint::open_base(&path, ignore_activations)).map(Self).map_err(raise)
    }

    /// Whether PEFT's files lie beside the weights, in which case transformers applies them.
    #[getter]
    fn has_adapter(&self) -> bool {
        self.0.has_adapter()
    }

    /// The `quantization_config` to write, as JSON. `left` has the linear layers that it does not cover.
    #[staticmethod]
    #[pyo3(signature = (format, scale_rule, left, activations=None))]
    fn describe(
        format: &str,
        scale_rule: Option<&str>,
        left: Vec<String>,
        activations: Option<[String; 2]>,
    ) -> PyResult<String> {
        let format = if format == DType::E3m2.name() { DType::E3m2 } else { DType::E2m3 };
        let scheme = match scale_rule {
            None => Fp6Scheme::per_channel(format),
            Some(rule) => Fp6Scheme::per_block(format, rule_named(rule)),
        };
        let input = activations.map_or(Ok(ActivationScheme::default()), activation_scheme)?;
        let left = left.iter().map(String::as_str).collect();
        Ok(checkpoint::describe(scheme, input, &left).to_string())
    }

    /// The format and the scale rule to which the layer of an FP6 weight rounds its input, if it does.
    fn activations(&self, name: &str) -> Option<(&'static str, &'static str)> {
        let scheme = self.0.entry(name)?.activations();
        Some((scheme.format().dtype()?.name(), ScaleRule::NAMES[scheme.scale_rule() as usize]))
    }

    fn files(&self) -> Vec<&Path> {
        self.0.files().collect()
    }

    fn entries(&self) -> Vec<Entry<'_>> {
        let entries = self.0.entries().map(|entry| {
            let format = entry.fp6_format().map(DType::name);
            (entry.name(), entry.stored_dtype(), entry.shape(), format, entry.was_transposed())
        });
        entries.collect()
    }

    /// The bytes of a tensor that is not in FP6.
    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyByteArray>> {
        Ok(PyByteArray::new(py, &py.detach(|| self.0.bytes(name)).map_err(raise)?))
    }

    /// The codes of an FP6 weight, one in each byte, the bytes of its scales, and whether those are block scales.
    fn read_fp6<'py>(
        &self,
        py: Python<'py>,
        name: &str,
    ) -> PyResult<(Bound<'py, PyByteArray>, Bound<'py, PyByteArray>, bool)> {
        threads::confine_global_pool();
        let read = || {
            let host = kernary::open("cpu")?;
            let (codes, scales) = self.0.codes(&host, name)?;
            let as_bytes = Layout::new(DType::U8, &[scales.layout().span_bytes()])?;
            let scale_bytes = host.download::<u8>(scales.view().reinterpret(0, as_bytes)?)?;
            Ok((host.download::<u8>(&codes)?, scale_bytes, scales.dtype() == DType::U8))
        };
        let (codes, scales, has_block_scales) = py.detach(read).map_err(raise)?;
        Ok((PyByteArray::new(py, &codes), PyByteArray::new(py, &scales), has_block_scales))
    }
}

fn rule_named(name: &str) -> ScaleRule {
    if name == "floor" { ScaleRule::Floor } else { ScaleRule::Even }
}

fn activation_scheme([format, rule]: [String; 2]) -> PyResult<ActivationScheme> {
    use ActivationFormat::{E2m3, E3m2, E4m3, E5m2};
    let known =
        [E2m3, E3m2, E4m3, E5m2].into_iter().find(|it| ActivationFormat::NAMES[*it as usize] == format);
    let scheme = known
        .filter(|_| ScaleRule::NAMES.contains(&&*rule))
        .map(|it| ActivationScheme::new(it, rule_named(&rule)));
    scheme.ok_or_else(|| {
        let (formats, rules) = (&ActivationFormat::NAMES[1..], ScaleRule::NAMES);
        PyValueError::new_err(format!(
            "save_pretrained: a layer's `activations` is ({format:?}, {rule:?}), but must be one of {formats:?} and one \
             of {rules:?}"
        ))
    })
}

fn raise(error: Error) -> PyErr {
    match error {
        Error::File { .. } => PyValueError::new_err(error.to_string()),
        _ => error::raise(error),
    }
}
