//! Scaled dot-product attention.

use candle_core::{DType, Result, Tensor};
use kernary::ops::{attention as forward, attention_backward as backward};

use crate::bridge::{Backend, Launch, record, require_constant};

/// Attention that never holds the matrix of scores, with gradients for the queries, keys and values. See
/// [`kernary::ops::Attention`].
///
/// ```
/// use candle_core::{Device::Cpu, Tensor};
///
/// let (q, v) = (Tensor::new(&[[[[0f32], [0.]]]], &Cpu)?, Tensor::new(&[[[[1f32], [3.]]]], &Cpu)?);
/// let y = kernary_candle::Attention::new().causal(true).forward(&q, &q, &v)?;
/// assert_eq!(y.flatten_all()?.to_vec1::<f32>()?, [1., 2.]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attention {
    causal: bool,
    scale: Option<f64>,
    softcap: Option<f64>,
    window: Option<i64>,
    key_ranges: Option<Tensor>,
    sinks: Option<Tensor>,
}

impl Attention {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Hides the keys after a query's position. The last query has that of the last key.
        causal: bool,
        /// Multiplies the products; `1 / √dim` by default.
        scale: f64,
        /// Squashes the scaled products into ±`softcap`.
        softcap: f64,
        /// Hides the keys that are this many positions from a query's, or more.
        window: i64,
        /// The first key that each query may see and the one after its last, `[batch, queries, 2]` of i32.
        key_ranges: Tensor,
        /// A further score for each head, whose value is zero. It gets no gradient.
        sinks: Tensor,
    }

    /// `q` is `[batch, heads, queries, dim]`, and `k` and `v` are `[batch, kv_heads, keys, dim]`.
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        require_constant(forward::OP.name(), forward::SINKS, self.sinks.as_ref())?;
        let backend = Backend::of(forward::OP.name(), q.device())?;
        let lse = backend.output(&q.dims()[..q.rank().saturating_sub(1)], DType::F32)?;
        let y = (Launch::new(&forward::OP).input(forward::Q, q).input(forward::K, k).input(forward::V, v))
            .input(forward::KEY_RANGES, self.key_ranges.as_ref())
            .input(forward::SINKS, self.sinks.as_ref())
            .scalar(forward::SCALE, self.scale)
            .scalar(forward::SOFTCAP, self.softcap)
            .integer(forward::WINDOW, self.window)
            .flag(forward::CAUSAL, self.causal)
            .output(forward::LSE, &lse)
            .result(&backend, forward::Y)?;

        let (options, saved) = (self.clone(), [q, k, v].map(Tensor::clone));
        record(backend, y, (q, Some(k), Some(v)), move |backend, y, dy| {
            let [q, k, v] = &saved;
            (Launch::new(&backward::OP).input(backward::Q, q).input(backward::K, k).input(backward::V, v))
                .input(backward::Y, y)
                .input(backward::LSE, &lse)
                .input(backward::DY, dy)
                .input(backward::KEY_RANGES, options.key_ranges.as_ref())
                .scalar(backward::SCALE, options.scale)
                .scalar(backward::SOFTCAP, options.softcap)
                .integer(backward::WINDOW, options.window)
                .flag(backward::CAUSAL, options.causal)
                .gradients(
                    backend,
                    &[(backward::DQ, Some(q)), (backward::DK, Some(k)), (backward::DV, Some(v))],
                )
        })
    }
}
