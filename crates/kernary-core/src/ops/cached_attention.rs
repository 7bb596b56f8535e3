//! [`CachedAttention`] and its slots.

use super::kv_append::check_cache as check;
use super::{Attention, KvAppend, attention, kv_append};
use crate::{DType, Output, Program, Result, op};

/// Causal attention of new tokens to themselves and to a cache of the earlier ones, which it extends.
///
/// Only the device reads `lengths`, so one plan or graph serves every token. The work follows the lengths, unless the
/// backend needs fixed shapes. Every layer takes the same `lengths`, so advancing them is left to the caller, or to the `counters` of
/// [`Sample`](super::Sample). Start the cache as zeros, and zero it again after a sequence that was not finite. A
/// sequence that outgrows it is a [`Fault`](crate::Fault).
///
/// ```
/// use kernary::{Output, ops::CachedAttention};
///
/// let dev = kernary::best()?;
/// let cache = || dev.upload(&[0.0f32; 8], &[1, 1, 8, 1]);
/// let (mut k_cache, mut v_cache, q) = (cache()?, cache()?, dev.upload(&[0.0f32], &[1, 1, 1, 1])?);
/// for (length, value, mean) in [(0, 2.0f32, 2.0), (1, 4.0, 3.0)] {
///     let (v, lengths) = (dev.upload(&[value], q.shape())?, dev.upload(&[length], &[1])?);
///     let [y] = dev.eval(CachedAttention::new(&q, &q, &v, &lengths, &mut k_cache, &mut v_cache, Output::NEW))?;
///     assert_eq!(dev.download::<f32>(&y)?, [mean]);
/// }
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("cached_attention", check, program)]
pub struct CachedAttention {
    kv_append: slots![q, k, v, lengths, k_cache, v_cache],
    /// The result, like `q`.
    #[slot(like(q))]
    y: Output,
    kv_append: slots![cos, sin, interleaved],
    attention: slots![sinks, scale, softcap],
    /// The most keys that a query sees, with its own; all by default.
    #[slot(default(i64::MAX), at_least(1))]
    window: i64,
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let [q, k, v, lengths, k_cache, v_cache, y] = p.tensors([Q, K, V, LENGTHS, K_CACHE, V_CACHE, Y])?;
    let ranges = p.temporary("key ranges", DType::I32, &[q.shape()[0], q.shape()[2], 2])?;
    let append = KvAppend::new(q, k, v, lengths, k_cache, v_cache, Output::temporary("rotated"), ranges);
    let append = p.step(append).pass(kv_append::COS, COS).pass(kv_append::SIN, SIN);
    let [q] =
        append.pass(kv_append::INTERLEAVED, INTERLEAVED).pass(kv_append::WINDOW, WINDOW).temporaries()?;
    let attend = p.step(Attention::new(q, k_cache, v_cache, y).key_ranges(ranges));
    attend.pass(attention::SINKS, SINKS).pass(attention::SCALE, SCALE).pass(attention::SOFTCAP, SOFTCAP);
    Ok(())
}
