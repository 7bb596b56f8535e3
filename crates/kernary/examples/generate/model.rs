//! The decoder of Llama, Qwen and Granite.

use anyhow::Result;
use kernary::ops::{AddRmsNorm, CachedAttention, CopyInto, Embedding, Fill, RmsNorm, Swiglu};
use kernary::{Call, DType, Device, Layout, Tensor, View};

use crate::config::Config;
use crate::weights::{Loader, Projection};

/// Takes each call of a pass, to run or to plan.
pub type Queue<'a> = &'a mut dyn FnMut(Call<'_>) -> kernary::Result<()>;

/// Which weights are rounded to FP6 as they are loaded.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Quantize {
    /// Those of the blocks, as `kernary quantize` does
    Blocks,
    /// The output head too
    All,
}

pub struct Model {
    pub config: Config,
    dev: Device,
    dtype: DType,
    /// Absent where the head's weight serves.
    embedding: Option<Tensor>,
    blocks: Vec<Block>,
    norm: Tensor,
    head: Projection,
}

struct Block {
    attention_norm: Tensor,
    qkv: Projection,
    /// Qwen3 normalizes each head of the queries and keys.
    head_norms: Option<[Tensor; 2]>,
    output: Projection,
    mlp_norm: Tensor,
    gate_up: Projection,
    down: Projection,
}

/// What a batch of sequences has seen so far.
pub struct Cache {
    /// The tokens of each sequence that are in the cache.
    pub lengths: Tensor,
    keys_and_values: Vec<[Tensor; 2]>,
    cos_and_sin: [Tensor; 2],
}

/// Room for a pass over `[batch, tokens]`. Every block uses the same.
pub struct Activations {
    /// Those after each sequence's last token.
    pub logits: Tensor,
    /// The residual stream goes back and forth between these.
    streams: [Tensor; 2],
    branch: Tensor,
    normed: Tensor,
    qkv: Tensor,
    /// The queries, and the keys, before and after their norm.
    heads: [[Tensor; 2]; 2],
    attended: Tensor,
    gate_up: Tensor,
    gated: Tensor,
}

impl Model {
    pub fn load(config: Config, loader: &Loader, quantize: Option<Quantize>) -> Result<Self> {
        let Config { vocab_size, hidden_size: width, intermediate_size: inner, .. } = config;
        let (dim, attended) = (config.head_dim(), config.num_attention_heads * config.head_dim());
        let block = |index| -> Result<Block> {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let norm = |part: &str, len| loader.tensor(&name(&format!("{part}.weight")), &[len]);
            let join = |layers: &[(&str, usize)], inputs| {
                let layers = Vec::from_iter(layers.iter().map(|&(part, outputs)| (name(part), outputs)));
                loader.projection(&layers, inputs, quantize.is_some())
            };
            let keys = config.kv_heads() * dim;
            Ok(Block {
                attention_norm: norm("input_layernorm", width)?,
                qkv: join(
                    &[("self_attn.q_proj", attended), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)],
                    width,
                )?,
                head_norms: match config.model_type.as_str() {
                    "qwen3" => Some([norm("self_attn.q_norm", dim)?, norm("self_attn.k_norm", dim)?]),
                    _ => None,
                },
                output: join(&[("self_attn.o_proj", width)], attended)?,
                mlp_norm: norm("post_attention_layernorm", width)?,
                gate_up: join(&[("mlp.gate_proj", inner), ("mlp.up_proj", inner)], width)?,
                down: join(&[("mlp.down_proj", width)], inner)?,
            })
        };
        // Tied weights are stored under either name. A file that has both may hold two that differ.
        let is_tied_away = |name| config.tie_word_embeddings && !loader.has(&format!("{name}.weight"));
        let [head_name, table_name] = match ["lm_head", "model.embed_tokens"] {
            [head, table] if is_tied_away(head) => [table; 2],
            [head, table] if is_tied_away(table) => [head; 2],
            both => both,
        };
        let head =
            loader.projection(&[(head_name.into(), vocab_size)], width, quantize == Some(Quantize::All))?;
        let is_shared = head_name == table_name && head.float_weight().is_some();
        Ok(Self {
            dev: loader.dev.clone(),
            dtype: loader.dtype,
            embedding: (!is_shared)
                .then(|| loader.tensor(&format!("{table_name}.weight"), &[vocab_size, width]))
                .transpose()?,
            blocks: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: loader.tensor("model.norm.weight", &[width])?,
            head,
            config,
        })
    }

    fn zeros(&self, shape: &[usize]) -> kernary::Result<Tensor> {
        self.dev.zeros(Layout::new(self.dtype, shape)?)
    }

    pub fn cache(&self, batch: usize, capacity: usize) -> Result<Cache> {
        let shape = [batch, self.config.kv_heads(), capacity, self.config.head_dim()];
        let pair = |_| -> Result<_> { Ok([self.zeros(&shape)?, self.zeros(&shape)?]) };
        let (keys_and_values, frequencies) =
            (self.blocks.iter().map(pair).collect::<Result<_>>()?, self.config.frequencies()?);
        let table = |function: fn(f64) -> f64| {
            let angles =
                (0..capacity).flat_map(|position| frequencies.iter().map(move |step| position as f64 * step));
            self.dev.upload(
                &Vec::from_iter(angles.map(|angle| function(angle) as f32)),
                &[capacity, frequencies.len()],
            )
        };
        let lengths = self.dev.zeros(Layout::new(DType::I32, &[batch])?)?;
        Ok(Cache { lengths, keys_and_values, cos_and_sin: [table(f64::cos)?, table(f64::sin)?] })
    }

    pub fn activations(&self, batch: usize, tokens: usize) -> Result<Activations> {
        let Config {
            vocab_size,
            hidden_size: width,
            intermediate_size: inner,
            num_attention_heads: heads,
            ..
        } = self.config;
        let (kv_heads, dim) = (self.config.kv_heads(), self.config.head_dim());
        let rows = |width| self.zeros(&[batch * tokens, width]);
        let of_heads = |heads| self.zeros(&[batch, tokens, heads, dim]);
        Ok(Activations {
            logits: self.zeros(&[batch, vocab_size])?,
            streams: [rows(width)?, rows(width)?],
            branch: rows(width)?,
            normed: rows(width)?,
            qkv: rows((heads + 2 * kv_heads) * dim)?,
            heads: [[of_heads(heads)?, of_heads(heads)?], [of_heads(kv_heads)?, of_heads(kv_heads)?]],
            attended: rows(heads * dim)?,
            gate_up: rows(2 * inner)?,
            gated: rows(inner)?,
        })
    }

    /// Queues a pass over `tokens`. It leaves the cache's lengths as they are.
    pub fn forward(
        &self,
        tokens: View<'_>,
        cache: &mut Cache,
        room: &mut Activations,
        queue: Queue<'_>,
    ) -> Result<()> {
        let (config, [cos, sin]) = (&self.config, &cache.cos_and_sin);
        let Activations {
            logits,
            streams: [before, after],
            branch,
            normed,
            qkv,
            heads,
            attended,
            gate_up,
            gated,
        } = room;
        let [batch, len, queries, dim] = std::array::from_fn(|axis| heads[0][0].shape()[axis]);
        let (keys, eps, residual_scale) =
            (config.kv_heads(), config.rms_norm_eps, config.residual_multiplier.unwrap_or(1.0));

        // The embedding is the first branch, and is added to an empty stream.
        let table = self.embedding.as_ref().or(self.head.float_weight()).expect("one of the two holds it");
        queue(Embedding::new(table, tokens.reshape(&[batch * len])?, &mut *branch).into())?;
        queue(Fill::new(&mut *before, 0.0).into())?;
        let mut scale = config.embedding_multiplier.unwrap_or(1.0);
        for (block, [k_cache, v_cache]) in self.blocks.iter().zip(&mut cache.keys_and_values) {
            let norm =
                AddRmsNorm::new(&*branch, &*before, &mut *after, &mut *normed).weight(&block.attention_norm);
            queue(norm.branch_scale(std::mem::replace(&mut scale, residual_scale)).eps(eps).into())?;
            block.qkv.apply(normed.view(), qkv.view_mut(), queue)?;
            let all = qkv.reshape(&[batch, len, queries + 2 * keys, dim])?;
            let mut parts = [
                all.narrow(2, 0, queries)?,
                all.narrow(2, queries, keys)?,
                all.narrow(2, queries + keys, keys)?,
            ];
            for ((part, gain), [dense, result]) in
                parts.iter_mut().zip(block.head_norms.iter().flatten()).zip(&mut *heads)
            {
                queue(CopyInto::new(*part, &mut *dense).into())?;
                queue(RmsNorm::new(&*dense, &mut *result).weight(gain).eps(eps).into())?;
                *part = result.view();
            }
            let [q, k, v] = parts.map(|part| part.transpose(1, 2));
            let y = attended.view_mut().reshape(&[batch, len, queries, dim])?.transpose(1, 2)?;
            let attention =
                CachedAttention::new(q?, k?, v?, &cache.lengths, k_cache, v_cache, y).cos(cos).sin(sin);
            queue(config.attention_scale().into_iter().fold(attention, CachedAttention::scale).into())?;
            block.output.apply(attended.view(), branch.view_mut(), queue)?;

            let norm = AddRmsNorm::new(&*branch, &*after, &mut *before, &mut *normed).weight(&block.mlp_norm);
            queue(norm.branch_scale(scale).eps(eps).into())?;
            block.gate_up.apply(normed.view(), gate_up.view_mut(), queue)?;
            queue(Swiglu::halves(&*gate_up, &mut *gated).into())?;
            block.down.apply(gated.view(), branch.view_mut(), queue)?;
        }
        let norm = AddRmsNorm::new(&*branch, &*before, &mut *after, &mut *normed).weight(&self.norm);
        queue(norm.branch_scale(scale).eps(eps).into())?;
        let last = normed.reshape(&[batch, len, config.hidden_size])?.select(1, len - 1)?;
        self.head.apply(last, logits.view_mut(), queue)
    }
}
