//! A model's `config.json`.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const MODEL_TYPES: [&str; 4] = ["llama", "qwen2", "qwen3", "granite"];

#[derive(Deserialize)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    hidden_act: Option<String>,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    rope_parameters: Option<Rope>,
    /// Its name before transformers 5, which still prefers this one.
    rope_scaling: Option<Rope>,
    // Granite's four.
    pub embedding_multiplier: Option<f64>,
    attention_multiplier: Option<f64>,
    pub residual_multiplier: Option<f64>,
    pub logits_scaling: Option<f64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_max_position_embeddings: f64,
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .with_context(|| format!("in {}", path.display()))
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let kind = read::<Value>(&path)?["model_type"].clone();
        ensure!(
            MODEL_TYPES.iter().any(|known| kind == *known),
            "`model_type` is {kind}, but must be one of {MODEL_TYPES:?}"
        );
        let config: Self = read(&path)?;
        let activation = config.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "`hidden_act` is {activation:?}, but must be \"silu\"");
        ensure!(!config.use_sliding_window, "`use_sliding_window` is true, but must be false");
        ensure!(config.num_attention_heads > 0, "`num_attention_heads` is 0, but must be at least 1");
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        let usual =
            if self.model_type == "qwen3" { 128 } else { self.hidden_size / self.num_attention_heads };
        self.head_dim.unwrap_or(usual)
    }

    /// The scale of attention's scores, unless it is the usual one.
    pub fn attention_scale(&self) -> Option<f64> {
        (self.model_type == "granite").then(|| self.attention_multiplier.unwrap_or(1.0))
    }

    /// The angle by which RoPE turns each pair from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        let (theta, pairs) = (rope.rope_theta.or(self.rope_theta).unwrap_or(1e4), self.head_dim() / 2);
        let plain = (0..pairs).map(|pair| theta.powf(-(pair as f64) / pairs as f64));
        Ok(match rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default") {
            "default" => plain.collect(),
            "linear" => plain.map(|frequency| frequency / rope.factor).collect(),
            "llama3" => Vec::from_iter(plain.map(|frequency| {
                let turns = rope.original_max_position_embeddings * frequency / TAU;
                let kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor))
                    .clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / rope.factor)
            })),
            other => bail!("`rope_type` is {other:?}, but must be \"default\", \"linear\" or \"llama3\""),
        })
    }
}
