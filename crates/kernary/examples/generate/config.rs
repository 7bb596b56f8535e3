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
    hidden_act: String,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    use_sliding_window: bool,
    rope_theta: Option<f64>,
    rope_parameters: Option<Rope>,
    /// Its name before transformers 5.
    rope_scaling: Option<Rope>,
    // Granite's four.
    pub embedding_multiplier: Option<f64>,
    pub attention_multiplier: Option<f64>,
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

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .with_context(|| format!("in {}", path.display()))
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token's number, or a list of them")]
enum Stops {
    One(u32),
    Several(Vec<u32>),
}

#[derive(Deserialize)]
struct Ending {
    eos_token_id: Option<Stops>,
}

/// The tokens that end a text.
pub fn stop_tokens(folder: &Path) -> Result<Vec<u32>> {
    for path in ["generation_config.json", "config.json"].map(|name| folder.join(name)) {
        match path.exists().then(|| read::<Ending>(&path)).transpose()?.and_then(|file| file.eos_token_id) {
            Some(Stops::One(token)) => return Ok(vec![token]),
            Some(Stops::Several(tokens)) => return Ok(tokens),
            None => {}
        }
    }
    Ok(Vec::new())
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
        ensure!(config.hidden_act == "silu", "`hidden_act` is {:?}, but must be \"silu\"", config.hidden_act);
        ensure!(!config.use_sliding_window, "`use_sliding_window` is true, but must be false");
        ensure!(config.num_attention_heads > 0, "`num_attention_heads` is 0, but must be at least 1");
        Ok(config)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The angle by which RoPE turns each pair from one position to the next.
    pub fn frequencies(&self) -> Result<Vec<f64>> {
        let rope = self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default();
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
