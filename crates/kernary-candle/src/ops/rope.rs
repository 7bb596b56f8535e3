//! Rotary position embedding.

use candle_core::{Module, Result, Tensor};
use kernary::ops::rope::{BACKWARD, COS, INTERLEAVED, OP, Q, Q_OUT, SIN};

use crate::bridge::{Backend, Launch, record, require_constant};

/// Rotary position embedding of queries or keys, `[batch, heads, seq, dim]`. See [`kernary::ops::Rope`].
///
/// The input may be a transposed view of `[batch, seq, heads, dim]`, and the result is contiguous either way.
///
/// ```
/// use candle_core::{Device::Cpu, Module, Tensor};
///
/// let quarter_turn = kernary_candle::Rope::new(Tensor::new(&[[0f32]], &Cpu)?, Tensor::new(&[[1f32]], &Cpu)?);
/// let q = Tensor::new(&[[[[1f32, 2.]]]], &Cpu)?;
/// assert_eq!(quarter_turn.forward(&q)?.flatten_all()?.to_vec1::<f32>()?, [-2., 1.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Rope {
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
}

impl Rope {
    /// The tables are `[seq, pairs]` or `[batch, seq, pairs]`, in the input's dtype or f32, and get no gradient.
    /// Lanes past the first `2 · pairs` pass through.
    pub fn new(cos: Tensor, sin: Tensor) -> Self {
        Self { cos, sin, interleaved: false }
    }

    /// Pairs neighbouring lanes, as candle's `rope_i` does, instead of lanes `pairs` apart.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    fn turn(&self, backend: &Backend, q: &Tensor, backward: bool) -> Result<Tensor> {
        let batched = |table: &Tensor| if table.rank() == 2 { table.unsqueeze(0) } else { Ok(table.clone()) };
        let (cos, sin) = (batched(&self.cos)?, batched(&self.sin)?);
        (Launch::new(&OP).input(Q, q).input(COS, &cos).input(SIN, &sin))
            .flag(INTERLEAVED, self.interleaved)
            .flag(BACKWARD, backward)
            .result(backend, Q_OUT)
    }
}

impl Module for Rope {
    fn forward(&self, q: &Tensor) -> Result<Tensor> {
        require_constant(OP.name(), COS, Some(&self.cos))?;
        require_constant(OP.name(), SIN, Some(&self.sin))?;
        let backend = Backend::of(OP.name(), q.device())?;
        let (turned, rope) = (self.turn(&backend, q, false)?, self.clone());
        record(backend, turned, (q, None, None), move |backend, _, gradient| {
            Ok([Some(rope.turn(backend, gradient, true)?), None, None])
        })
    }
}
