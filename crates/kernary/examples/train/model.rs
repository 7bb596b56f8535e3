//! The model: embeddings of the last few bytes, a projection, residual SwiGLU blocks and an output head.

use fastrand::Rng;
use kernary::ops::{CrossEntropy, Swiglu, SwigluBackward};
use kernary::{DType, Device, Layout, Result, Tensor};

use crate::corpus::Batch;
use crate::layers::{Linear, Norm, Param, Table, add_to, zeros_like};

/// How many bytes the model sees.
pub const CONTEXT: usize = 8;
const EMBEDDING: usize = 16;
const WIDTH: usize = 96;
const HIDDEN: usize = 192;
const BLOCKS: usize = 2;

pub struct Model {
    table: Table,
    projection: Linear,
    blocks: Vec<Block>,
    norm: Norm,
    head: Linear,
}

/// What the forward pass keeps for the backward pass.
struct Activations {
    embedded: Tensor,
    blocks: Vec<BlockActivations>,
    hidden: Tensor,
    normed: Tensor,
    logits: Tensor,
}

impl Model {
    pub fn new(dev: &Device, rng: &mut Rng) -> Result<Self> {
        Ok(Self {
            table: Table::new(dev, EMBEDDING, rng)?,
            projection: Linear::new(dev, CONTEXT * EMBEDDING, WIDTH, rng)?,
            blocks: (0..BLOCKS).map(|_| Block::new(dev, rng)).collect::<Result<_>>()?,
            norm: Norm::new(dev, WIDTH)?,
            head: Linear::new(dev, WIDTH, 256, rng)?,
        })
    }

    pub fn params(&mut self) -> Vec<&mut Param> {
        let mut params =
            vec![&mut self.table.0, &mut self.projection.weight, &mut self.norm.0, &mut self.head.weight];
        for Block { norm, gate, up, down } in &mut self.blocks {
            params.extend([&mut norm.0, &mut gate.weight, &mut up.weight, &mut down.weight]);
        }
        params
    }

    /// Makes every linear layer multiply by an FP6 copy of its weight.
    pub fn quantize(&mut self, format: DType) -> Result<()> {
        let in_blocks = self.blocks.iter_mut().flat_map(|b| [&mut b.gate, &mut b.up, &mut b.down]);
        in_blocks.chain([&mut self.projection, &mut self.head]).try_for_each(|linear| linear.quantize(format))
    }

    fn forward(&self, contexts: &Tensor) -> Result<Activations> {
        let embedded = self.table.forward(contexts)?;
        let mut hidden = self.projection.forward(&embedded)?;
        let mut blocks = Vec::new();
        for block in &self.blocks {
            let (output, kept) = block.forward(hidden)?;
            hidden = output;
            blocks.push(kept);
        }
        let normed = self.norm.forward(&hidden)?;
        Ok(Activations { logits: self.head.forward(&normed)?, embedded, blocks, hidden, normed })
    }

    /// The mean loss. Reading it waits for the device.
    pub fn bits_per_byte(&self, batch: &Batch) -> Result<f32> {
        let dev = batch.targets.device();
        let mut loss = dev.zeros(Layout::new(DType::F32, &[])?)?;
        dev.run(CrossEntropy::new(&self.forward(&batch.contexts)?.logits, &batch.targets, &mut loss))?;
        Ok(dev.download::<f32>(&loss)?[0] / std::f32::consts::LN_2)
    }

    /// Leaves the gradient of the mean loss in each parameter's `grad`.
    pub fn compute_gradients(&mut self, batch: &Batch) -> Result<()> {
        let dev = batch.targets.device();
        let kept = self.forward(&batch.contexts)?;

        // One kernel finds the loss and overwrites the logits with their gradient.
        let (mut dlogits, mut loss) = (kept.logits, dev.zeros(Layout::new(DType::F32, &[])?)?);
        dev.run(CrossEntropy::in_place(&mut dlogits, &batch.targets, &mut loss))?;

        let dnormed = self.head.backward(&kept.normed, &dlogits)?;
        let mut dhidden = self.norm.backward(&kept.hidden, &dnormed)?;
        for (block, kept) in self.blocks.iter_mut().zip(&kept.blocks).rev() {
            dhidden = block.backward(kept, &dhidden)?;
        }
        let dembedded = self.projection.backward(&kept.embedded, &dhidden)?;
        self.table.backward(&batch.contexts, &dembedded)
    }
}

/// `y = x + down(swiglu(gate(n), up(n)))` with `n = norm(x)`, as in Llama.
struct Block {
    norm: Norm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

struct BlockActivations {
    x: Tensor,
    normed: Tensor,
    gate: Tensor,
    up: Tensor,
    gated: Tensor,
}

impl Block {
    fn new(dev: &Device, rng: &mut Rng) -> Result<Self> {
        Ok(Self {
            norm: Norm::new(dev, WIDTH)?,
            gate: Linear::new(dev, WIDTH, HIDDEN, rng)?,
            up: Linear::new(dev, WIDTH, HIDDEN, rng)?,
            down: Linear::new(dev, HIDDEN, WIDTH, rng)?,
        })
    }

    fn forward(&self, x: Tensor) -> Result<(Tensor, BlockActivations)> {
        let normed = self.norm.forward(&x)?;
        let (gate, up) = (self.gate.forward(&normed)?, self.up.forward(&normed)?);
        let mut gated = zeros_like(&gate)?;
        x.device().run(Swiglu::new(&gate, &up, &mut gated))?;
        let mut y = self.down.forward(&gated)?;
        add_to(&mut y, &x)?;
        Ok((y, BlockActivations { x, normed, gate, up, gated }))
    }

    fn backward(&mut self, kept: &BlockActivations, dy: &Tensor) -> Result<Tensor> {
        let dgated = self.down.backward(&kept.gated, dy)?;
        let (mut dgate, mut dup) = (zeros_like(&dgated)?, zeros_like(&dgated)?);
        dy.device().run(SwigluBackward::new(&kept.gate, &kept.up, &dgated, &mut dgate, &mut dup))?;

        let mut dnormed = self.gate.backward(&kept.normed, &dgate)?;
        add_to(&mut dnormed, &self.up.backward(&kept.normed, &dup)?)?;
        let mut dx = self.norm.backward(&kept.x, &dnormed)?;
        add_to(&mut dx, dy)?;
        Ok(dx)
    }
}
