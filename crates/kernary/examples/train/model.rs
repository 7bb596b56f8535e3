//! The model: embeddings of the last few bytes, a projection, residual SwiGLU blocks and an output head.

use fastrand::Rng;
use kernary::ops::{CrossEntropy, Swiglu, SwigluBackward};
use kernary::{DType, Device, Layout, Result, Tensor, View, ViewMut};

use crate::corpus::Batch;
use crate::layers::{AddNorm, Init, Linear, Stream, Table, zeros_like};

/// How many bytes the model sees.
pub const CONTEXT: usize = 8;
const EMBEDDING: usize = 16;
const WIDTH: usize = 96;
const HIDDEN: usize = 192;
const BLOCKS: usize = 2;

pub struct Model {
    table: Table,
    projection: Linear,
    norm: AddNorm,
    blocks: Vec<Block>,
    head: Linear,
}

/// What the forward pass keeps for the backward pass.
struct Activations {
    embedded: Tensor,
    blocks: Vec<BlockActivations>,
    /// What the head reads.
    last: Stream,
}

impl Model {
    /// The layers, and the first values of their parameters.
    pub fn new(dev: &Device, rng: &mut Rng) -> Result<(Self, Vec<Tensor>)> {
        let mut init = Init { dev, rng, params: Vec::new() };
        let model = Self {
            table: Table::new(&mut init, EMBEDDING)?,
            projection: Linear::new(&mut init, CONTEXT * EMBEDDING, WIDTH)?,
            norm: AddNorm::new(&mut init, WIDTH)?,
            blocks: (0..BLOCKS).map(|_| Block::new(&mut init)).collect::<Result<_>>()?,
            head: Linear::new(&mut init, WIDTH, 256)?,
        };
        Ok((model, init.params))
    }

    /// Makes every linear layer multiply by an FP6 copy of its weight.
    pub fn quantize(&mut self, params: &[View], format: DType) -> Result<()> {
        let in_blocks = self.blocks.iter_mut().flat_map(|b| [&mut b.gate_up, &mut b.down]);
        in_blocks
            .chain([&mut self.projection, &mut self.head])
            .try_for_each(|linear| linear.quantize(params, format))
    }

    fn forward(&self, params: &[View], contexts: &Tensor) -> Result<Activations> {
        let embedded = self.table.forward(params, contexts)?;
        // The projection is the first branch, added to an empty stream.
        let projected = self.projection.forward(params, &embedded)?;
        let mut stream = self.norm.forward(params, &projected, &zeros_like(&projected)?)?;
        let mut blocks = Vec::new();
        for block in &self.blocks {
            let (output, kept) = block.forward(params, stream)?;
            stream = output;
            blocks.push(kept);
        }
        Ok(Activations { embedded, blocks, last: stream })
    }

    /// The mean loss. Reading it waits for the device.
    pub fn bits_per_byte(&self, params: &[View], batch: &Batch) -> Result<f32> {
        let dev = batch.targets.device();
        let mut loss = dev.zeros(Layout::new(DType::F32, &[])?)?;
        // The head runs on its own here, since it may be in FP6.
        let logits = self.head.forward(params, &self.forward(params, &batch.contexts)?.last.normed)?;
        dev.run(CrossEntropy::new(&logits, &batch.targets, &mut loss))?;
        Ok(dev.download::<f32>(&loss)?[0] / std::f32::consts::LN_2)
    }

    /// Leaves the gradient of the mean loss in `grads`.
    pub fn compute_gradients(&self, params: &[View], grads: &mut [ViewMut], batch: &Batch) -> Result<()> {
        let kept = self.forward(params, &batch.contexts)?;
        let mut stream = &kept.last;
        let mut dnormed = self.head.backward_from_loss(params, grads, &stream.normed, batch)?;
        let mut dsum = zeros_like(&dnormed)?;
        for (block, kept) in self.blocks.iter().zip(&kept.blocks).rev() {
            dsum = block.norm.backward(params, grads, stream, &dsum, &dnormed)?;
            dnormed = block.branch_backward(params, grads, kept, &dsum)?;
            stream = &kept.input;
        }
        let dprojected = self.norm.backward(params, grads, stream, &dsum, &dnormed)?;
        let dembedded = self.projection.backward(params, grads, &kept.embedded, &dprojected)?;
        self.table.backward(grads, &batch.contexts, &dembedded)
    }
}

/// Adds `down(swiglu(gate_up(normed)))` to the stream, as in Llama, and normalizes it for whatever comes next.
struct Block {
    gate_up: Linear,
    down: Linear,
    norm: AddNorm,
}

struct BlockActivations {
    input: Stream,
    gate_up: Tensor,
    gated: Tensor,
}

impl Block {
    fn new(init: &mut Init) -> Result<Self> {
        Ok(Self {
            gate_up: Linear::new(init, WIDTH, 2 * HIDDEN)?,
            down: Linear::new(init, HIDDEN, WIDTH)?,
            norm: AddNorm::new(init, WIDTH)?,
        })
    }

    fn forward(&self, params: &[View], input: Stream) -> Result<(Stream, BlockActivations)> {
        let (dev, gate_up) = (input.sum.device(), self.gate_up.forward(params, &input.normed)?);
        let mut gated = dev.zeros(Layout::new(DType::F32, &[gate_up.shape()[0], HIDDEN])?)?;
        dev.run(Swiglu::halves(&gate_up, &mut gated))?;
        let output = self.norm.forward(params, &self.down.forward(params, &gated)?, &input.sum)?;
        Ok((output, BlockActivations { input, gate_up, gated }))
    }

    /// From the gradient of the branch to that of the input's norm.
    fn branch_backward(
        &self,
        params: &[View],
        grads: &mut [ViewMut],
        kept: &BlockActivations,
        dbranch: &Tensor,
    ) -> Result<Tensor> {
        let (dgated, mut dgate_up) =
            (self.down.backward(params, grads, &kept.gated, dbranch)?, zeros_like(&kept.gate_up)?);
        dbranch.device().run(SwigluBackward::halves(&kept.gate_up, &dgated, &mut dgate_up))?;
        self.gate_up.backward(params, grads, &kept.input.normed, &dgate_up)
    }
}
