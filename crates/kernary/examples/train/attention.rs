//! Causal self-attention with RoPE. The rows of its tensors are sequences of [`CONTEXT`] tokens, one after another.

use kernary::ops::{Attention, AttentionBackward, Rope};
use kernary::{DType, Device, Layout, Output, Result, Tensor, View, ViewMut};

use crate::layers::zeros_like;
use crate::model::CONTEXT;

pub struct SelfAttention {
    heads: usize,
    dim: usize,
    cos: Tensor,
    sin: Tensor,
}

/// The result, with what the backward pass needs.
pub struct Attended {
    pub y: Tensor,
    rotated: Tensor,
    lse: Tensor,
}

impl SelfAttention {
    pub fn new(dev: &Device, heads: usize, dim: usize) -> Result<Self> {
        let angle =
            |at: usize| (at / (dim / 2)) as f32 * 100f32.powf(-2.0 * (at % (dim / 2)) as f32 / dim as f32);
        let table = |function: fn(f32) -> f32| {
            dev.upload(
                &Vec::from_iter((0..CONTEXT * dim / 2).map(angle).map(function)),
                &[1, CONTEXT, dim / 2],
            )
        };
        Ok(Self { heads, dim, cos: table(f32::cos)?, sin: table(f32::sin)? })
    }

    fn shape_by_head(&self, rows: &Tensor) -> [usize; 4] {
        [rows.shape()[0] / CONTEXT, CONTEXT, rows.shape()[1] / self.dim, self.dim]
    }

    /// As `[batch, heads, tokens, dim]`, with nothing moved.
    fn by_head<'a>(&self, rows: &'a Tensor) -> Result<View<'a>> {
        rows.reshape(&self.shape_by_head(rows))?.transpose(1, 2)
    }

    fn by_head_mut<'a>(&self, rows: &'a mut Tensor) -> Result<ViewMut<'a>> {
        let shape = self.shape_by_head(rows);
        rows.view_mut().reshape(&shape)?.transpose(1, 2)
    }

    fn split<'a>(&self, qkv: &'a Tensor) -> Result<[View<'a>; 3]> {
        let [q, k, v] = [0, 1, 2].map(|part| self.by_head(qkv)?.narrow(1, part * self.heads, self.heads));
        Ok([q?, k?, v?])
    }

    /// Turns the queries and keys, or their gradients back.
    fn rotate(&self, qkv: &mut Tensor, backward: bool) -> Result<()> {
        let turned = self.by_head_mut(qkv)?.narrow(1, 0, 2 * self.heads)?;
        self.cos.device().run(Rope::in_place(turned, &self.cos, &self.sin).backward(backward))
    }

    /// Each row of `qkv` has a token's queries, keys and values.
    pub fn forward(&self, mut qkv: Tensor) -> Result<Attended> {
        self.rotate(&mut qkv, false)?;
        let (dev, [q, k, v]) = (self.cos.device(), self.split(&qkv)?);
        let mut y = dev.zeros(Layout::new(DType::F32, &[qkv.shape()[0], self.heads * self.dim])?)?;
        let [lse] =
            dev.eval(Attention::new(q, k, v, self.by_head_mut(&mut y)?).causal(true).lse(Output::NEW))?;
        Ok(Attended { y, rotated: qkv, lse })
    }

    pub fn backward(&self, Attended { y, rotated, lse }: &Attended, dy: &Tensor) -> Result<Tensor> {
        let ([q, k, v], mut dqkv) = (self.split(rotated)?, zeros_like(rotated)?);
        let (dq, rest) = self.by_head_mut(&mut dqkv)?.split_at(1, self.heads)?;
        let (dk, dv) = rest.split_at(1, self.heads)?;
        dy.device().run(
            AttentionBackward::new(q, k, v, self.by_head(y)?, lse, self.by_head(dy)?, dq, dk, dv)
                .causal(true),
        )?;
        self.rotate(&mut dqkv, true).map(|()| dqkv)
    }
}
