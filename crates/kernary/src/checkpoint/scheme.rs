//! A `quantization_config`: AMD Quark's for block scales, and kernary's own for channel scales.

use std::collections::{BTreeSet, HashMap};

use glob::Pattern;
use serde_json::{Map, Value, json};

use super::activations;
use super::json::shown;
use crate::ops::ScaleRule;
use crate::ops::fp6_pack::BLOCK;
use crate::{ActivationScheme, DType, Fp6Scheme};

/// The key in `config.json`, and in a file's own metadata.
pub(super) const KEY: &str = "quantization_config";
/// The key in a file's metadata that lists the weights which were `[K, N]` before they were quantized.
pub(super) const TRANSPOSED_KEY: &str = "transposed_weights";

const VERSION: u64 = 1;
/// Each pattern is tried on each layer, so these bound the time that a config can take.
const MAX_PATTERNS: usize = 1024;
const MAX_PATTERN_BYTES: usize = 256;
const ONLY_INPUTS: &str = "it rounds only the inputs of layers with FP6 weights";

/// How one weight is stored, and what its layer does to its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Encoding {
    pub format: DType,
    pub has_blocks: bool,
    pub activations: ActivationScheme,
}

impl Encoding {
    pub fn of(scheme: Fp6Scheme) -> Self {
        Self::new(scheme.format(), scheme.scale_rule().is_some())
    }

    fn new(format: DType, has_blocks: bool) -> Self {
        Self { format, has_blocks, activations: ActivationScheme::default() }
    }

    /// `K` must be a multiple of this, since no file says how much of a row would be padding.
    pub fn column_step(self) -> usize {
        if self.has_blocks { BLOCK } else { 4 }
    }

    /// The dtype and shape of the scales of an `[n, k]` weight.
    pub fn scales(self, n: usize, k: usize) -> (DType, Vec<usize>) {
        if self.has_blocks { (DType::U8, vec![n, k / BLOCK]) } else { (DType::F32, vec![n]) }
    }
}

pub(super) fn scale_name(weight: &str) -> String {
    format!("{weight}_scale")
}

pub(super) fn layer_name(weight: &str) -> &str {
    weight.strip_suffix(".weight").unwrap_or(weight)
}

/// The config to write. `left` has the layers that Quark must not take for quantized ones.
/// Only a config for block scales can say that layers round their `input`.
#[must_use]
pub fn describe(scheme: Fp6Scheme, input: ActivationScheme, left: &BTreeSet<&str>) -> Value {
    let format = scheme.format();
    let Some(rule) = scheme.scale_rule() else {
        // No other tool knows this method, so none takes these weights for MX.
        return json!({ "quant_method": "kernary", "version": VERSION, "format": format.name(), "scales": "channel" });
    };
    let (weight, input) = (mx_spec(&format!("fp6_{format}"), rule, false), activations::describe(input));
    json!({
        "quant_method": "quark", "quant_mode": "eager_mode", "exclude": left,
        "global_quant_config": {
            "weight": weight, "bias": null, "input_tensors": input, "output_tensors": null, "target_device": null,
        },
        "layer_quant_config": {}, "layer_type_quant_config": {}, "kv_cache_quant_config": {},
        "algo_config": null, "softmax_quant_spec": null,
        "export": {
            "weight_format": "real_quantized", "pack_method": "reorder", "weight_merge_groups": null,
            "kv_cache_group": [], "min_kv_scale": 0.0,
        },
    })
}

/// Quark's description of a tensor in an MX format.
pub(super) fn mx_spec(dtype: &str, rule: ScaleRule, is_dynamic: bool) -> Value {
    json!({
        "dtype": dtype, "is_dynamic": is_dynamic, "qscheme": "per_group", "ch_axis": -1,
        "group_size": BLOCK, "symmetric": null, "round_method": "half_even", "scale_type": "float",
        "scale_format": "e8m0", "scale_calculation_mode": if rule == ScaleRule::Floor { "floor" } else { "even" },
        "mx_element_dtype": null, "observer_cls": "PerBlockMXObserver", "is_scale_quant": false,
    })
}

/// A config that has been read. Errors are sentences about its fields.
#[derive(Debug, Default)]
pub(super) struct Scheme {
    global: Option<Encoding>,
    layers: ByLayer<Option<Encoding>>,
    excluded: ByLayer<()>,
    ignores_activations: bool,
    /// Whether any field asks for quantized activations.
    pub has_activations: bool,
}

impl Scheme {
    pub fn parse(config: &Value, ignores_activations: bool) -> Result<Self, String> {
        match config["quant_method"].as_str() {
            Some("kernary") => Self::parse_own(config),
            Some("quark") => Self::parse_quark(config, ignores_activations),
            _ => Err(unknown("quant_method", &config["quant_method"], "\"quark\" and \"kernary\"")),
        }
    }

    /// How the packed weight of `layer` is stored.
    pub fn encoding(&self, layer: &str) -> Result<Encoding, String> {
        if !self.excluded.matches(layer).is_empty() {
            return Err(format!("`exclude` has the layer `{layer}`, but its weight is packed"));
        }
        let encoding = match self.layers.matches(layer)[..] {
            [] => self.global,
            // Quark takes the first, but transformers sorts the keys of a config that it saves.
            [first, ref rest @ ..] if rest.iter().any(|&other| other != first) => {
                return Err(format!(
                    "patterns of `layer_quant_config` disagree on `{layer}`; name it in full"
                ));
            }
            [first, ..] => *first,
        };
        encoding.ok_or_else(|| format!("it gives no format for `{layer}`, whose weight is packed"))
    }

    fn parse_own(config: &Value) -> Result<Self, String> {
        // Some writers spell 1 as 1.0.
        let whole = config["version"].as_f64().filter(|version| version.fract() == 0.0);
        match whole.map(|version| version as u64) {
            Some(1..=VERSION) => {}
            Some(newer) if newer > VERSION => {
                return Err(format!(
                    "it has format version {newer}, but this kernary reads up to {VERSION}; upgrade kernary"
                ));
            }
            _ => {
                return Err(format!(
                    "`version` is {}, but must be a whole number from 1",
                    shown(&config["version"])
                ));
            }
        }
        let format = DType::FP6.iter().find(|format| config["format"] == format.name());
        let format = *format.ok_or_else(|| unknown("format", &config["format"], "\"e3m2\" and \"e2m3\""))?;
        require("scales", &config["scales"], &[json!("channel")])?;
        Ok(Self { global: Some(Encoding::new(format, false)), ..Self::default() })
    }

    fn parse_quark(config: &Value, ignores_activations: bool) -> Result<Self, String> {
        let mut scheme = Self { ignores_activations, ..Self::default() };
        scheme.global = scheme.parse_layer("global_quant_config", &config["global_quant_config"])?;
        for (kind, layer) in entries(config, "layer_type_quant_config")? {
            require("layer_type_quant_config", &json!(kind), &[json!("Linear")])?;
            scheme.global = scheme.parse_layer("layer_type_quant_config.Linear", layer)?;
        }
        for (pattern, layer) in entries(config, "layer_quant_config")? {
            let encoding = scheme.parse_layer(&format!("layer_quant_config.{pattern}"), layer)?;
            scheme.layers.insert("layer_quant_config", pattern, encoding)?;
        }
        let not_names = |found| format!("`exclude` has {}, but must be a list of layers", shown(found));
        match &config["exclude"] {
            Value::Null => {}
            Value::Array(patterns) => patterns.iter().try_for_each(|pattern| {
                scheme.excluded.insert("exclude", pattern.as_str().ok_or_else(|| not_names(pattern))?, ())
            })?,
            other => return Err(not_names(other)),
        }
        if entries(config, "kv_cache_quant_config")?.next().is_some() {
            scheme.take_activations("kv_cache_quant_config", Err(ONLY_INPUTS.into()))?;
        }
        if !config["softmax_quant_spec"].is_null() {
            scheme.take_activations("softmax_quant_spec", Err(ONLY_INPUTS.into()))?;
        }
        if !config["export"]["weight_format"].is_null() {
            require("export.weight_format", &config["export"]["weight_format"], &[json!("real_quantized")])?;
        }
        // Other algorithms are folded into the weights. These need a step of their own in the forward pass.
        let algorithms = &config["algo_config"];
        for algorithm in algorithms.as_array().map_or(std::slice::from_ref(algorithms), Vec::as_slice) {
            let rotation = ["online_r1_rotation", "r3", "r4"].into_iter().find(|key| algorithm[*key] == true);
            if let Some(step) = rotation.or(algorithm["name"].as_str().filter(|name| *name == "svdquant")) {
                return Err(format!(
                    "`algo_config` has `{step}`, a step at run time that kernary does not take"
                ));
            }
        }
        Ok(scheme)
    }

    /// What to do about the field `key`, which asks for a scheme that is `served` or says why not.
    fn take_activations(
        &mut self,
        key: &str,
        served: Result<ActivationScheme, String>,
    ) -> Result<ActivationScheme, String> {
        self.has_activations = true;
        if self.ignores_activations {
            return Ok(ActivationScheme::default());
        }
        served.map_err(|reason| {
            format!(
                "`{key}` asks for quantized activations that kernary does not compute ({reason}); to take the weights \
                 alone, use `Checkpoint::open_ignoring_activations`, or `ignore_activations=True` in Python"
            )
        })
    }

    fn parse_layer(&mut self, at: &str, layer: &Value) -> Result<Option<Encoding>, String> {
        if !layer.is_object() {
            return Err(format!("`{at}` is {}, but must be an object", shown(layer)));
        }
        if !layer["bias"].is_null() {
            return Err(format!("`{at}.bias` asks for quantized biases, which kernary does not read"));
        }
        if !layer["output_tensors"].is_null() {
            self.take_activations(&format!("{at}.output_tensors"), Err(ONLY_INPUTS.into()))?;
        }
        let (weight, input) = (&layer["weight"], &layer["input_tensors"]);
        let mut activations = ActivationScheme::default();
        if !input.is_null() {
            let served = if weight.is_null() { Err(ONLY_INPUTS.into()) } else { activations::parse(input) };
            activations = self.take_activations(&format!("{at}.input_tensors"), served)?;
        }
        let format = match weight["dtype"].as_str() {
            _ if weight.is_null() => return Ok(None),
            _ if !weight.is_object() => return Err(unknown(&format!("{at}.weight"), weight, "one object")),
            Some("fp6_e3m2") => DType::E3m2,
            Some("fp6_e2m3") => DType::E2m3,
            Some("mx") => {
                return Err(format!(
                    "`{at}.weight.dtype` is \"mx\", Quark's older layout with the scales among the codes, which \
                     kernary does not read; export the model as \"fp6_e3m2\" or \"fp6_e2m3\""
                ));
            }
            _ => {
                return Err(unknown(
                    &format!("{at}.weight.dtype"),
                    &weight["dtype"],
                    "\"fp6_e3m2\" and \"fp6_e2m3\"",
                ));
            }
        };
        require_blocks(&format!("{at}.weight."), weight, &[json!(-1), json!(1)])?;
        Ok(Some(Encoding { format, has_blocks: true, activations }))
    }
}

/// Requires of `spec` a power of two for each 32 values along one of `axes`.
pub(super) fn require_blocks(prefix: &str, spec: &Value, axes: &[Value]) -> Result<(), String> {
    let field = |key: &str, known: &[Value]| require(&format!("{prefix}{key}"), &spec[key], known);
    field("qscheme", &[json!("per_group")])?;
    field("group_size", &[json!(BLOCK)])?;
    field("ch_axis", axes)?;
    field("scale_format", &[json!("e8m0")])
}

pub(super) fn unknown(key: &str, found: &Value, known: &str) -> String {
    format!("unknown scheme: `{key}` is {}, but kernary reads only {known}", shown(found))
}

pub(super) fn require(key: &str, found: &Value, known: &[Value]) -> Result<(), String> {
    // Some writers spell 32 as 32.0.
    let is_found = |known: &Value| known == found || known.is_number() && known.as_f64() == found.as_f64();
    if known.iter().any(is_found) {
        return Ok(());
    }
    Err(unknown(key, found, &known.iter().map(Value::to_string).collect::<Vec<_>>().join(" and ")))
}

fn entries<'a>(
    config: &'a Value,
    key: &str,
) -> Result<impl Iterator<Item = (&'a String, &'a Value)> + use<'a>, String> {
    match &config[key] {
        found @ (Value::Null | Value::Object(_)) => Ok(found.as_object().into_iter().flat_map(Map::iter)),
        other => Err(format!("`{key}` is {}, but must be an object", shown(other))),
    }
}

/// Values under layers' names, and under patterns as Python's `fnmatch` reads them.
#[derive(Debug, Default)]
struct ByLayer<T> {
    names: HashMap<String, T>,
    patterns: Vec<(Pattern, T)>,
}

impl<T> ByLayer<T> {
    fn insert(&mut self, key: &str, text: &str, value: T) -> Result<(), String> {
        if !text.contains(['*', '?', '[']) {
            self.names.insert(text.into(), value);
            return Ok(());
        }
        if self.patterns.len() == MAX_PATTERNS {
            return Err(format!("`{key}` has more than {MAX_PATTERNS} patterns with wildcards"));
        }
        self.patterns.push((pattern(text).map_err(|problem| format!("`{key}` has {problem}"))?, value));
        Ok(())
    }

    /// A full name comes before all patterns.
    fn matches(&self, layer: &str) -> Vec<&T> {
        let by_pattern = self.patterns.iter().filter(|(pattern, _)| pattern.matches(layer));
        self.names
            .get(layer)
            .map_or_else(|| by_pattern.map(|(_, value)| value).collect(), |value| vec![value])
    }
}

pub(super) fn pattern(text: &str) -> Result<Pattern, String> {
    if text.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern of {} bytes, but the limit is {MAX_PATTERN_BYTES}", text.len()));
    }
    // To `glob`, two stars are about folders.
    let mut symbols: Vec<_> = text.chars().collect();
    symbols.dedup_by(|a, b| (*a, *b) == ('*', '*'));
    Pattern::new(&String::from_iter(symbols))
        .map_err(|error| format!("the bad pattern {text:?}: {}", error.msg))
}
