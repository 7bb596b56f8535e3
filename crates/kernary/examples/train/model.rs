//! The model: a decoder like Llama's, over bytes.

use fastrand::Rng;
use kernary::ops::{CrossEntropy, Sample, Swiglu, SwigluBackward};
use kernary::{DType, Device, Output, Result, Tensor, View, ViewMut};

use crate::attention::{Attended, SelfAttention};
use crate::corpus::Batch;
use crate::layers::{AddNorm, Init, Linear, Stream, Table, zeros_like};

/// The most bytes that the model sees.
pub const CONTEXT: usize = 64;
const WIDTH: usize = 96;
const HEADS: usize = 3;
const HIDDEN: usize = 192;
const BLOCKS: usize = 2;
const TEMPERATURE: f64 = 0.6;

pub struct Model {
    table: Table,
    norm: AddNorm,
    blocks: Vec<Block>,
    head: Linear,
}

impl Model {
    /// The layers, and the first values of their parameters.
    pub fn new(dev: &Device, rng: &mut Rng) -> Result<(Self, Vec<Tensor>)> {
        let mut init = Init { dev, rng, params: Vec::new() };
        let model = Self {
            table: Table::new(&mut init, WIDTH)?,
            norm: AddNorm::new(&mut init, WIDTH)?,
            blocks: (0..BLOCKS).map(|_| Block::new(&mut init)).collect::<Result<_>>()?,
            head: Linear::new(&mut init, WIDTH, 256)?,
        };
        Ok((model, init.params))
    }

    /// Makes every linear layer multiply by an FP6 copy of its weight.
    pub fn quantize(&mut self, params: &[View], format: DType) -> Result<()> {
        let in_blocks =
            self.blocks.iter_mut().flat_map(|b| [&mut b.qkv, &mut b.output, &mut b.gate_up, &mut b.down]);
        in_blocks.chain([&mut self.head]).try_for_each(|linear| linear.quantize(params, format))
    }

    /// What the head reads, and what each block keeps for the backward pass.
    fn forward(&self, params: &[View], bytes: &Tensor) -> Result<(Stream, Vec<Kept>)> {
        // The embedding is the first branch, added to an empty stream.
        let embedded = self.table.forward(params, bytes)?;
        let (mut stream, mut all_kept) =
            (self.norm.forward(params, &embedded, &zeros_like(&embedded)?)?, Vec::new());
        for block in &self.blocks {
            let (output, kept) = block.forward(params, stream)?;
            stream = output;
            all_kept.push(kept);
        }
        Ok((stream, all_kept))
    }

    fn logits(&self, params: &[View], bytes: &Tensor) -> Result<Tensor> {
        self.head.forward(params, &self.forward(params, bytes)?.0.normed)
    }

    /// The mean loss. Reading it waits for the device.
    pub fn bits_per_byte(&self, params: &[View], batch: &Batch) -> Result<f32> {
        let (dev, logits) = (batch.targets.device(), self.logits(params, &batch.bytes)?);
        let [loss] = dev.eval(CrossEntropy::new(&logits, &batch.targets, Output::NEW))?;
        Ok(dev.download::<f32>(&loss)?[0] / std::f32::consts::LN_2)
    }

    /// Draws `count` bytes to follow `text`, which has [`CONTEXT`] of them. The `generate` example keeps a cache
    /// instead.
    pub fn write_on(&self, params: &[View], mut text: Vec<i32>, count: usize) -> Result<Vec<u8>> {
        let dev = params[0].device();
        let mut counter = dev.upload(&[0], &[])?;
        for start in 0..count {
            let logits = self.logits(params, &dev.upload(&text[start..], &[CONTEXT])?)?;
            let [byte] = dev.eval(
                Sample::new(logits.select(0, CONTEXT - 1)?, &mut counter, Output::NEW)
                    .temperature(TEMPERATURE),
            )?;
            text.extend(dev.download::<i32>(&byte)?);
        }
        Ok(text[CONTEXT..].iter().map(|&byte| byte as u8).collect())
    }

    /// Leaves the gradient of the mean loss in `grads`.
    pub fn compute_gradients(&self, params: &[View], grads: &mut [ViewMut], batch: &Batch) -> Result<()> {
        let (last, all_kept) = self.forward(params, &batch.bytes)?;
        let mut dnormed = self.head.backward_from_loss(params, grads, &last.normed, batch)?;
        let (mut stream, mut dsum) = (&last, zeros_like(&dnormed)?);
        for (block, kept) in self.blocks.iter().zip(&all_kept).rev() {
            (dsum, dnormed) = block.backward(params, grads, kept, stream, [&dsum, &dnormed])?;
            stream = &kept.input;
        }
        let dembedded = self.norm.backward(params, grads, stream, &dsum, &dnormed)?;
        self.table.backward(grads, &batch.bytes, &dembedded)
    }
}

/// Adds attention and then an MLP to the stream. Each norm is that of whatever comes next.
struct Block {
    qkv: Linear,
    attention: SelfAttention,
    output: Linear,
    attention_norm: AddNorm,
    gate_up: Linear,
    down: Linear,
    mlp_norm: AddNorm,
}

struct Kept {
    input: Stream,
    attended: Attended,
    middle: Stream,
    gate_up: Tensor,
    gated: Tensor,
}

impl Block {
    fn new(init: &mut Init) -> Result<Self> {
        Ok(Self {
            qkv: Linear::new(init, WIDTH, 3 * WIDTH)?,
            attention: SelfAttention::new(init.dev, HEADS, WIDTH / HEADS)?,
            output: Linear::new(init, WIDTH, WIDTH)?,
            attention_norm: AddNorm::new(init, WIDTH)?,
            gate_up: Linear::new(init, WIDTH, 2 * HIDDEN)?,
            down: Linear::new(init, HIDDEN, WIDTH)?,
            mlp_norm: AddNorm::new(init, WIDTH)?,
        })
    }

    fn forward(&self, params: &[View], input: Stream) -> Result<(Stream, Kept)> {
        let attended = self.attention.forward(self.qkv.forward(params, &input.normed)?)?;
        let middle =
            self.attention_norm.forward(params, &self.output.forward(params, &attended.y)?, &input.sum)?;
        let gate_up = self.gate_up.forward(params, &middle.normed)?;
        let [gated] = gate_up.device().eval(Swiglu::halves(&gate_up, Output::NEW))?;
        let output = self.mlp_norm.forward(params, &self.down.forward(params, &gated)?, &middle.sum)?;
        Ok((output, Kept { input, attended, middle, gate_up, gated }))
    }

    /// From the gradients of the stream after the block and of its norm, to those before it.
    fn backward(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        kept: &Kept,
        output: &Stream,
        [dsum, dnormed]: [&Tensor; 2],
    ) -> Result<(Tensor, Tensor)> {
        let dsum = self.mlp_norm.backward(params, grads, output, dsum, dnormed)?;
        let (dgated, mut dgate_up) =
            (self.down.backward(params, grads, &kept.gated, &dsum)?, zeros_like(&kept.gate_up)?);
        dsum.device().run(SwigluBackward::halves(&kept.gate_up, &dgated, &mut dgate_up))?;
        let dnormed = self.gate_up.backward(params, grads, &kept.middle.normed, &dgate_up)?;

        let dsum = self.attention_norm.backward(params, grads, &kept.middle, &dsum, &dnormed)?;
        let dqkv = self
            .attention
            .backward(&kept.attended, &self.output.backward(params, grads, &kept.attended.y, &dsum)?)?;
        Ok((dsum, self.qkv.backward(params, grads, &kept.input.normed, &dqkv)?))
    }
}
