//! Drawing tokens as the options and a model's `generation_config.json` say.

use std::path::Path;

use anyhow::{Result, ensure};
use kernary::ops::{CopyInto, Sample};
use kernary::{DType, Layout, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::config::read;
use crate::model::Queue;
use crate::penalty::RepetitionPenalty;

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token's number, or a list of them")]
enum Stops {
    One(u32),
    Several(Vec<u32>),
}

/// What a folder says of generating. Its settings for sampling give way to the options.
#[derive(Default, Deserialize)]
pub struct Generation {
    eos_token_id: Option<Stops>,
    repetition_penalty: Option<f64>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl Generation {
    pub fn read(folder: &Path) -> Result<Self> {
        let (of_model, path) =
            (read::<Self>(&folder.join("config.json"))?, folder.join("generation_config.json"));
        let own: Self = if path.exists() { read(&path)? } else { return of_model.supported() };
        Self { eos_token_id: own.eos_token_id.or(of_model.eos_token_id), ..own }.supported()
    }

    /// These would change transformers' greedy tokens too.
    fn supported(self) -> Result<Self> {
        let neutral = json!({
            "num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [],
            "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [], "forced_eos_token_id": null,
            "guidance_scale": 1, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0,
            "exponential_decay_length_penalty": null, "forced_bos_token_id": null,
        });
        for (name, found) in self.others.iter().filter(|(_, found)| !found.is_null()) {
            let needed = neutral.get(name).unwrap_or(found);
            ensure!(
                found == needed || found.as_f64().is_some_and(|number| needed.as_f64() == Some(number)),
                "the folder sets `{name}` to {found}, but it must be {needed}"
            );
        }
        Ok(self)
    }

    pub fn stops_at(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Stops::One(stop)) => token == *stop,
            Some(Stops::Several(stops)) => stops.contains(&token),
            None => false,
        }
    }
}

#[derive(Clone, Copy, clap::Args)]
pub struct Sampling {
    /// At 0, the likeliest token is always taken
    #[arg(long, default_value_t = 0.0)]
    pub temperature: f64,
    /// Draw only from the likeliest tokens that have this probability in all
    #[arg(long, default_value_t = 1.0, requires = "temperature")]
    top_p: f64,
    /// Picks the draws
    #[arg(long, default_value_t = 0, requires = "temperature")]
    seed: i64,
}

/// A token stays on the device from its draw to the next pass.
pub struct Sampler {
    /// Each sequence's last.
    pub tokens: Tensor,
    sampling: Sampling,
    /// With the tensors `seen`, `seen_next` and `penalized`.
    penalty: Option<(f64, [Tensor; 3])>,
}

impl Sampler {
    pub fn new(sampling: Sampling, generation: &Generation, logits: &Tensor) -> Result<Self> {
        let (dev, room) = (logits.device(), || logits.device().zeros(logits.layout()));
        let penalty = match generation.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            Some(penalty) => Some((penalty, [room()?, room()?, room()?])),
            None => None,
        };
        Ok(Self { tokens: dev.zeros(Layout::new(DType::I32, &logits.shape()[..1])?)?, sampling, penalty })
    }

    /// Starts every sequence with `prompt`, whose tokens are all in the vocabulary.
    pub fn start(&mut self, prompt: &[u32]) -> Result<()> {
        let Some((_, [seen, ..])) = &mut self.penalty else { return Ok(()) };
        let (dev, [batch, vocabulary]) =
            (self.tokens.device().clone(), [0, 1].map(|axis| seen.shape()[axis]));
        let mut row = vec![0f32; vocabulary];
        prompt.iter().for_each(|&token| row[token as usize] = 1.0);
        dev.run(CopyInto::new(&dev.upload(&row.repeat(batch), &[batch, vocabulary])?, seen))?;
        Ok(dev.write(&mut self.tokens, &vec![prompt[0]; batch])?)
    }

    /// The draw counts with the cache's `lengths`, and so advances them.
    pub fn draw<'a>(
        &'a mut self,
        mut logits: &'a Tensor,
        lengths: &mut Tensor,
        queue: Queue<'_>,
    ) -> Result<()> {
        if let Some((penalty, [seen, seen_next, penalized])) = &mut self.penalty {
            let lower =
                RepetitionPenalty::new(logits, &self.tokens, &*seen, &mut *penalized, &mut *seen_next);
            queue(lower.penalty(*penalty).into())?;
            queue(CopyInto::new(&*seen_next, seen).into())?;
            logits = penalized;
        }
        let Sampling { temperature, top_p, seed } = self.sampling;
        Ok(queue(
            Sample::new(logits, lengths, &mut self.tokens)
                .temperature(temperature)
                .top_p(top_p)
                .seed(seed)
                .into(),
        )?)
    }
}
