//! The training loop.

use std::f32::consts::LN_2;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::Optimizer;
use kernary_candle::kernary;
use kernary_candle::optim::{AdamW, AdamWConfig};

use super::model::{Model, Size};

const PEAK_LR: f64 = 0.01;

pub struct Run {
    pub size: Size,
    pub batch: usize,
    pub steps: usize,
    pub dtype: DType,
    pub device: Device,
}

impl Run {
    /// Learns all but the last tenth of `text`, and reports the bits per byte on that tenth as it goes.
    pub fn train(&self, text: &[u8], mut report: impl FnMut(&str, f32)) -> Result<()> {
        let window = self.size.context + 1;
        ensure!(text.len() >= 10 * window, "the text has {} bytes, but needs {}", text.len(), 10 * window);
        let (training, held_out) = text.split_at(text.len() - text.len() / 10);

        let mut rng = fastrand::Rng::with_seed(0);
        let mut model = Model::new(self.size, self.dtype, &self.device, &mut rng)?;
        // Matrices decay and gains do not. Clipping sees both groups.
        let config = AdamWConfig::default().max_grad_norm(Some(1.0));
        let grouped = model.vars.iter().map(|var| (var.clone(), usize::from(var.rank() == 1)));
        let mut adamw = AdamW::with_groups(grouped, &[config.weight_decay(0.1), config.weight_decay(0.0)])?;

        let sample = self.windows(held_out, 4 * self.batch, &mut rng)?;
        let mut measure = |label: &str, model: &Model| {
            model.loss(&sample)?.to_scalar::<f32>().map(|nats| report(label, nats / LN_2))
        };
        measure("0", &model)?;
        for step in 1..=self.steps {
            // The rate rises over the first tenth of the steps, then falls towards zero.
            let progress = (step as f64 - 0.5) / self.steps as f64;
            adamw.set_learning_rate(PEAK_LR * f64::min(progress / 0.1, (1.0 - progress) / 0.9));
            adamw.backward_step(&model.loss(&self.windows(training, self.batch, &mut rng)?)?)?;
            if step.is_multiple_of(self.steps.div_ceil(10)) || step == self.steps {
                measure(&step.to_string(), &model)?;
            }
        }
        model.quantize(kernary::DType::E2m3)?;
        Ok(measure("FP6 e2m3", &model)?)
    }

    /// Random stretches of `text`, as `[count, context + 1]`.
    fn windows(&self, text: &[u8], count: usize, rng: &mut fastrand::Rng) -> Result<Tensor> {
        let window = self.size.context + 1;
        let starts = (0..count).map(|_| rng.usize(..=text.len() - window));
        let bytes = starts.flat_map(|start| &text[start..start + window]).map(|&byte| u32::from(byte));
        Ok(Tensor::from_vec(bytes.collect(), (count, window), &self.device)?)
    }
}
