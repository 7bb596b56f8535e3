//! The model: embeddings of the last few bytes, a projection, residual SwiGLU blocks and an output head.

use fastrand::Rng;
use kernary::ops::{CrossEntropy, Swiglu, SwigluBackward};
use kernary::{DType, Device, Layout, Result, Tensor};

use crate::corpus::Batch;
use crate::layers::{AddNorm, Linear, Param, Stream, Table, zeros_like};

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
    pub fn new(dev: &Device, rng: &mut Rng) -> Result<Self> {
        Ok(Self {
            table: Table::new(dev, EMBEDDING, rng)?,
            projection: Linear::new(dev, CONTEXT * EMBEDDING, WIDTH, rng)?,
            norm: AddNorm::new(dev, WIDTH)?,
            blocks: (0..BLOCKS).map(|_| Block::new(dev, rng)).collect::<Result<_>>()?,
            head: Linear::new(dev, WIDTH, 256, rng)?,
        })
    }

    pub fn params(&mut self) -> Vec<&mut Param> {
        let mut params =
            vec![&mut self.table.0, &mut self.projection.weight, &mut self.norm.0, &mut self.head.weight];
        for Block { gate_up, down, norm } in &mut self.blocks {
            params.extend([&mut gate_up.weight, &mut down.weight, &mut norm.0]);
        }
        params
    }

    /// Makes every linear layer multiply by an FP6 copy of its weight.
    pub fn quantize(&mut self, format: DType) -> Result<()> {
        let in_blocks = self.blocks.iter_mut().flat_map(|b| [&mut b.gate_up, &mut b.down]);
        in_blocks.chain([&mut self.projection, &mut self.head]).try_for_each(|linear| linear.quantize(format))
    }

    fn forward(&self, contexts: &Tensor) -> Result<Activations> {
        let embedded = self.table.forward(contexts)?;
        // The projection is the first branch, added to an empty stream.
        let projected = self.projection.forward(&embedded)?;
        let mut stream = self.norm.forward(&projected, &zeros_like(&projected)?)?;
        let mut blocks = Vec::new();
        for block in &self.blocks {
            let (output, kept) = block.forward(stream)?;
            stream = output;
            blocks.push(kept);
        }
        Ok(Activations { embedded, blocks, last: stream })
    }

    /// The mean loss. Reading it waits for the device.
    pub fn bits_per_byte(&self, batch: &Batch) -> Result<f32> {
        let dev = batch.targets.device();
        let mut loss = dev.zeros(Layout::new(DType::F32, &[])?)?;
        // The head runs on its own here, since it may be in FP6.
        let logits = self.head.forward(&self.forward(&batch.contexts)?.last.normed)?;
        dev.run(CrossEntropy::new(&logits, &batch.targets, &mut loss))?;
        Ok(dev.download::<f32>(&loss)?[0] / std::f32::consts::LN_2)
    }

    /// Leaves the gradient of the mean loss in each parameter's `grad`.
    pub fn compute_gradients(&mut self, batch: &Batch) -> Result<()> {
        let kept = self.forward(&batch.contexts)?;
        let mut stream = &kept.last;
        let mut dnormed = self.head.backward_from_loss(&stream.normed, &batch.targets)?;
        let mut dsum = zeros_like(&dnormed)?;
        for (block, kept) in self.blocks.iter_mut().zip(&kept.blocks).rev() {
            dsum = block.norm.backward(stream, &dsum, &dnormed)?;
            dnormed = block.branch_backward(kept, &dsum)?;
            stream = &kept.input;
        }
        let dprojected = self.norm.backward(stream, &dsum, &dnormed)?;
        let dembedded = self.projection.backward(&kept.embedded, &dprojected)?;
        self.table.backward(&batch.contexts, &dembedded)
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
    fn new(dev: &Device, rng: &mut Rng) -> Result<Self> {
        Ok(Self {
            gate_up: Linear::new(dev, WIDTH, 2 * HIDDEN, rng)?,
            down: Linear::new(dev, HIDDEN, WIDTH, rng)?,
            norm: AddNorm::new(dev, WIDTH)?,
        })
    }

    fn forward(&self, input: Stream) -> Result<(Stream, BlockActivations)> {
        let (dev, gate_up) = (input.sum.device(), self.gate_up.forward(&input.normed)?);
        let mut gated = dev.zeros(Layout::new(DType::F32, &[gate_up.shape()[0], HIDDEN])?)?;
        dev.run(Swiglu::halves(&gate_up, &mut gated))?;
        let output = self.norm.forward(&self.down.forward(&gated)?, &input.sum)?;
        Ok((output, BlockActivations { input, gate_up, gated }))
    }

    /// From the gradient of the branch to that of the input's norm.
    fn branch_backward(&mut self, kept: &BlockActivations, dbranch: &Tensor) -> Result<Tensor> {
        let (dgated, mut dgate_up) = (self.down.backward(&kept.gated, dbranch)?, zeros_like(&kept.gate_up)?);
        dbranch.device().run(SwigluBackward::halves(&kept.gate_up, &dgated, &mut dgate_up))?;
        self.gate_up.backward(&kept.input.normed, &dgate_up)
    }
}
