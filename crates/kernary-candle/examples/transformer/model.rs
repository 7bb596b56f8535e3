//! A Llama-style transformer over bytes. Its products and embeddings are candle's, and the rest is fused.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::{Embedding, Linear};
use kernary_candle::{Fp6Linear, LinearCrossEntropy, RmsNorm, Rope, kernary, softmax, swiglu_halves};

const VOCABULARY: usize = 256;
const HEAD_DIM: usize = 16;

#[derive(Clone, Copy)]
pub struct Size {
    pub layers: usize,
    pub heads: usize,
    /// The bytes in each sequence.
    pub context: usize,
}

pub struct Model {
    pub vars: Vec<Var>,
    embedding: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: LinearCrossEntropy,
    rope: Rope,
    mask: Tensor,
}

struct Block {
    attention_norm: RmsNorm,
    qkv: Projection,
    attention_out: Projection,
    mlp_norm: RmsNorm,
    gate_up: Projection,
    down: Projection,
}

enum Projection {
    Dense(Linear),
    Fp6(Fp6Linear),
}

/// Makes variables from the host's numbers, so that every device starts from the same ones.
struct Initializer<'a> {
    vars: Vec<Var>,
    rng: &'a mut fastrand::Rng,
    dtype: DType,
    device: &'a Device,
}

impl Initializer<'_> {
    fn var(&mut self, values: Vec<f32>, shape: &[usize]) -> Result<Tensor> {
        let var = Var::from_tensor(&Tensor::from_vec(values, shape, self.device)?.to_dtype(self.dtype)?)?;
        self.vars.push(var.clone());
        Ok(var.into_inner())
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Result<Tensor> {
        let bound = (columns as f32).sqrt().recip();
        let values = (0..rows * columns).map(|_| bound * (2.0 * self.rng.f32() - 1.0)).collect();
        self.var(values, &[rows, columns])
    }

    fn projection(&mut self, inputs: usize, outputs: usize) -> Result<Projection> {
        Ok(Projection::Dense(Linear::new(self.matrix(outputs, inputs)?, None)))
    }

    fn norm(&mut self, width: usize) -> Result<RmsNorm> {
        Ok(RmsNorm::new().weight(self.var(vec![1.0; width], &[width])?))
    }

    fn block(&mut self, width: usize) -> Result<Block> {
        Ok(Block {
            attention_norm: self.norm(width)?,
            qkv: self.projection(width, 3 * width)?,
            attention_out: self.projection(width, width)?,
            mlp_norm: self.norm(width)?,
            gate_up: self.projection(width, 4 * width)?,
            down: self.projection(2 * width, width)?,
        })
    }
}

impl Model {
    pub fn new(size: Size, dtype: DType, device: &Device, rng: &mut fastrand::Rng) -> Result<Self> {
        let (width, context) = (size.heads * HEAD_DIM, size.context);
        let mut init = Initializer { vars: Vec::new(), rng, dtype, device };

        let angle = |position: usize, pair: usize| {
            position as f32 * 1e4f32.powf(-2.0 * pair as f32 / HEAD_DIM as f32)
        };
        let angles = table(context, HEAD_DIM / 2, angle, device)?;
        let mask =
            table(context, context, |query, key| if key > query { f32::NEG_INFINITY } else { 0.0 }, device)?;
        Ok(Self {
            embedding: Embedding::new(init.matrix(VOCABULARY, width)?, width),
            blocks: (0..size.layers).map(|_| init.block(width)).collect::<Result<_>>()?,
            norm: init.norm(width)?,
            head: LinearCrossEntropy::new(init.matrix(VOCABULARY, width)?),
            rope: Rope::new(angles.cos()?, angles.sin()?),
            mask: mask.to_dtype(dtype)?,
            vars: init.vars,
        })
    }

    /// The mean loss of predicting each byte of `text`, `[batch, context + 1]`, from those before it.
    pub fn loss(&self, text: &Tensor) -> Result<Tensor> {
        let context = self.mask.dim(0)?;
        let mut x = self.embedding.forward(&text.narrow(1, 0, context)?)?;
        for block in &self.blocks {
            let mixed = self.attend(&x.apply(&block.attention_norm)?.apply(&block.qkv)?)?;
            x = (mixed.apply(&block.attention_out)? + x)?;
            let hidden = swiglu_halves(&x.apply(&block.mlp_norm)?.apply(&block.gate_up)?)?;
            x = (hidden.apply(&block.down)? + x)?;
        }
        self.head.forward(&x.apply(&self.norm)?, &text.narrow(1, 1, context)?)
    }

    fn attend(&self, qkv: &Tensor) -> Result<Tensor> {
        let (batch, context, _) = qkv.dims3()?;
        let parts = qkv.reshape((batch, context, (), HEAD_DIM))?.transpose(1, 2)?.chunk(3, 1)?;
        // RoPE reads the strided views as they are.
        let (q, k) = (parts[0].apply(&self.rope)?, parts[1].apply(&self.rope)?);
        let scores = (q.matmul(&k.t()?)? / (HEAD_DIM as f64).sqrt())?.broadcast_add(&self.mask)?;
        softmax(&scores)?.matmul(&parts[2].contiguous()?)?.transpose(1, 2)?.reshape((batch, context, ()))
    }

    /// Rounds the blocks' matrices to FP6, for inference.
    pub fn quantize(&mut self, format: kernary::DType) -> Result<()> {
        for Block { qkv, attention_out, gate_up, down, .. } in &mut self.blocks {
            for projection in [qkv, attention_out, gate_up, down] {
                if let Projection::Dense(linear) = projection {
                    *projection = Projection::Fp6(Fp6Linear::quantize(linear.weight(), format)?);
                }
            }
        }
        Ok(())
    }
}

impl Module for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(linear) => linear.forward(x),
            Self::Fp6(linear) => linear.forward(x),
        }
    }
}

fn table(
    rows: usize,
    columns: usize,
    value: impl Fn(usize, usize) -> f32,
    device: &Device,
) -> Result<Tensor> {
    let values = (0..rows * columns).map(|index| value(index / columns, index % columns)).collect();
    Tensor::from_vec(values, (rows, columns), device)
}
