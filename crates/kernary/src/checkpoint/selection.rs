//! Which tensors are quantized. A file does not say what its tensors are for, so this goes by names and shapes.

use std::collections::BTreeMap;

use glob::Pattern;

use super::files::{Files, Stored};
use super::scheme::{self, Encoding, layer_name};
use crate::tensor_file::tensor_dtype;
use crate::{DType, Error, Result};

const EMBEDDINGS: &[&str] = &["wte", "wpe", "shared", "relative_attention_bias"];
const HEADS: &[&str] = &["lm_head", "head", "classifier", "score", "qa_outputs", "output_layer", "decoder"];
/// Deeper in a model, these are ordinary layers.
const OUTERMOST_HEADS: &[&str] = &["output", "proj_out"];
const ROUTERS: &[&str] = &["gate", "router", "shared_expert_gate"];
/// GPT-2 and its kin hold these layers' weights as `[K, N]`. Other models use the same names for `[N, K]`.
const CONV1D: &[&str] = &["c_attn", "c_fc", "c_proj", "q_attn"];

/// PEFT moves a layer that it adapts to this name, and puts the adapter's tensors beside it.
const BASE_LAYER: &str = "base_layer";
const ADAPTER_PARTS: &[&str] = &["lora_A", "lora_B", "modules_to_save", "original_module", "prompt_encoder"];

/// A matrix to quantize, as `[n, k]`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Matrix {
    pub dtype: DType,
    pub n: usize,
    pub k: usize,
    /// It is stored as `[k, n]`.
    pub is_transposed: bool,
}

/// For each tensor, the matrix to quantize or the reason to copy it.
pub(super) type Choices<'f> = BTreeMap<&'f str, Result<Matrix, String>>;

pub(super) fn choose<'f>(
    files: &'f Files,
    encoding: Encoding,
    include: &[String],
    exclude: &[String],
) -> Result<Choices<'f>> {
    let (include, exclude) =
        (Filter::all(files, "include", include)?, Filter::all(files, "exclude", exclude)?);
    let conv1d_is_transposed = conv1d_is_transposed(files);
    let mut choices = Choices::new();
    for (name, stored) in &files.tensors {
        let is_named = include.iter().any(|filter| filter.names(name));
        let is_included = include.is_empty() || include.iter().any(|filter| filter.covers(name));
        let matrix = matrix(files, name, stored, conv1d_is_transposed);
        let choice = match (matrix, role(files, name)) {
            (Err(reason), _) => Err(reason.into()),
            _ if exclude.iter().any(|filter| filter.covers(name)) => Err("excluded".into()),
            _ if !is_included => Err("not included".into()),
            (_, Some(role)) if !is_named => Err(role.into()),
            (Ok(Matrix { k, .. }), _) if k % encoding.column_step() != 0 => {
                let reason = format!("K is {k}, not a multiple of {}", encoding.column_step());
                if is_named {
                    return Err(files.error(stored, format!("`{name}` cannot be stored in FP6: {reason}")));
                }
                Err(reason)
            }
            (Ok(matrix), _) => Ok(matrix),
        };
        choices.insert(name, choice);
    }
    for filter in &include {
        require_any(files, &choices, &format!(" that {:?} includes", filter.text), |name| {
            filter.covers(name)
        })?;
    }
    require_any(files, &choices, "", |_| true)?;
    Ok(choices)
}

fn require_any(
    files: &Files,
    choices: &Choices<'_>,
    which: &str,
    among: impl Fn(&str) -> bool,
) -> Result<()> {
    let candidates = || choices.iter().filter(|(name, _)| among(name));
    if candidates().any(|(_, choice)| choice.is_ok()) {
        return Ok(());
    }
    // The reason for a matrix is the one that the user can act on.
    let example = candidates().min_by_key(|(name, _)| files.tensors[**name].info.shape.len() != 2);
    let detail = match example {
        Some((name, Err(reason))) if role(files, name) == Some(reason) => {
            format!(": `{name}` is left ({reason}) unless {:?} is included by that name", layer_name(name))
        }
        Some((name, Err(reason))) => format!(": `{name}` is left ({reason})"),
        _ => String::new(),
    };
    Err(Error::file(&files.path, format!("has no weight to quantize{which}{detail}")))
}

fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// Why the defaults leave this matrix, if they do.
fn role(files: &Files, name: &str) -> Option<&'static str> {
    let layer = adapted_layer_name(name).to_lowercase();
    let last = last_part(&layer);
    if last_part(name) != "weight" {
        Some("not a layer's weight")
    } else if is_of_adapter(files, name) {
        Some("adapter")
    } else if HEADS.contains(&last) || OUTERMOST_HEADS.contains(&layer.as_str()) || last == "embed_out" {
        Some("output head")
    } else if EMBEDDINGS.contains(&last)
        || last.split('_').any(|word| word == "emb" || word.contains("embed"))
    {
        Some("embedding")
    } else if layer.rsplit('.').take(2).any(|part| ROUTERS.contains(&part)) {
        Some("router")
    } else {
        (last.contains("norm") || last.starts_with("ln_")).then_some("norm")
    }
}

/// The name that the layer had before any adapter wrapped it.
fn adapted_layer_name(name: &str) -> &str {
    let layer = layer_name(name);
    layer.rsplit_once('.').filter(|&(_, last)| last == BASE_LAYER).map_or(layer, |(wrapper, _)| wrapper)
}

fn is_of_adapter(files: &Files, name: &str) -> bool {
    let is_beside_base = name.match_indices('.').any(|(end, _)| {
        let base = format!("{}.{BASE_LAYER}.weight", &name[..end]);
        base != name && files.tensors.contains_key(&base)
    });
    is_beside_base || name.split('.').any(|part| ADAPTER_PARTS.contains(&part))
}

fn matrix(
    files: &Files,
    name: &str,
    stored: &Stored,
    conv1d_is_transposed: Option<bool>,
) -> Result<Matrix, &'static str> {
    let [rows, columns] = stored.info.shape[..] else { return Err("not a matrix") };
    let dtype = tensor_dtype(stored.info.dtype).filter(|dtype| DType::FLOATS.contains(dtype));
    let dtype = dtype.ok_or("not f32, f16 or bf16")?;
    let is_transposed = match is_transposed(files, name, stored) {
        _ if stored.bytes() == 0 => return Err("empty"),
        _ if is_conv1d(name) => conv1d_is_transposed.ok_or("may be transposed")?,
        Some(true) => return Err("its bias fits its columns"),
        _ => false,
    };
    let (n, k) = if is_transposed { (columns, rows) } else { (rows, columns) };
    Ok(Matrix { dtype, n, k, is_transposed })
}

fn is_conv1d(name: &str) -> bool {
    CONV1D.contains(&last_part(adapted_layer_name(name)))
}

/// What a weight's bias tells, which is nothing for a square one. A Conv1D always has a bias.
fn is_transposed(files: &Files, name: &str, stored: &Stored) -> Option<bool> {
    let [rows, columns] = stored.info.shape[..] else { return None };
    let bias = files.tensors.get(&format!("{}.bias", layer_name(name)));
    bias.map_or(Some(false), |bias| (rows != columns).then(|| bias.info.shape == [columns]))
}

/// One answer for all layers with such names, so that the square ones follow the rest.
fn conv1d_is_transposed(files: &Files) -> Option<bool> {
    let weights = files.tensors.iter().filter(|(name, _)| is_conv1d(name));
    let mut answers = weights.filter_map(|(name, stored)| is_transposed(files, name, stored));
    answers.next().filter(|&first| answers.all(|other| other == first))
}

/// A user's pattern.
struct Filter<'t> {
    text: &'t str,
    pattern: Pattern,
}

impl<'t> Filter<'t> {
    fn all(files: &Files, option: &str, texts: &'t [String]) -> Result<Vec<Self>> {
        let filters = texts.iter().map(|text| {
            let failed = |problem| Error::invalid("quantize", format!("`{option}` has {problem}"));
            let filter = Self { text, pattern: scheme::pattern(text).map_err(failed)? };
            if files.tensors.keys().any(|name| filter.covers(name)) {
                return Ok(filter);
            }
            let example = files.tensors.keys().nth(files.tensors.len() / 2);
            let example = example.map_or(String::new(), |name| format!("; one is named `{name}`"));
            Err(failed(format!("{text:?}, which matches no tensor{example}")))
        });
        filters.collect()
    }

    /// It matches the tensor, its layer, or a module that holds the layer.
    fn covers(&self, name: &str) -> bool {
        let holders = name.match_indices('.').map(|(end, _)| &name[..end]);
        holders.chain([name]).any(|member| self.pattern.matches(member))
    }

    /// It spells out the last part of the layer's name, so it means this layer and does not merely sweep it up.
    fn names(&self, name: &str) -> bool {
        let is_spelled = last_part(layer_name(self.text)).trim_matches('*') == last_part(layer_name(name));
        is_spelled && self.covers(name)
    }
}
