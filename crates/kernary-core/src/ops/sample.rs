//! [`Sample`] and its slots.

use super::noise;
use crate::backend::Problem;
use crate::{Result, op};

/// Draws a token for each row from `softmax(logits / temperature)`, cut to `top_k` and then to `top_p`.
///
/// A cut keeps all of the tokens that tie. Of those that are left, the draw takes the first at which their running
/// total passes a share of the whole, which [`uniform`] gives. So every device draws the same, but for rounding.
///
/// −∞ masks a token. A row with NaN or +∞, or with no token left, is a [`Fault`](crate::Fault), and gets token 0.
///
/// ```
/// use kernary::{Output, ops::Sample};
///
/// let dev = kernary::best()?;
/// let (logits, mut counters) = (dev.upload(&[0.0f32, 9.0, 1.0], &[1, 3])?, dev.upload(&[0], &[1])?);
/// let [token] = dev.eval(Sample::new(&logits, &mut counters, Output::NEW).top_p(0.9).seed(7))?;
/// assert_eq!((dev.download::<i32>(&token)?, dev.download::<i32>(&counters)?), (vec![1], vec![1]));
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("sample", check)]
pub struct Sample {
    /// The logits, `[.., n]` of T, with `n` from 1 to below 2³¹.
    #[slot(rows)]
    logits: Input,
    /// A number for each row that tells its draws apart, `[..]` of i32. Each goes up by 1, so a cache's lengths can
    /// serve.
    #[slot(per_row(logits), dtypes(I32))]
    counters: Update,
    /// Receives the tokens, `[..]` of i32.
    #[slot(per_row(logits), dtypes(I32))]
    tokens: Output,
    /// Divides the logits; 1 by default. At 0, the first of the greatest is taken.
    #[slot(default(1.0, NonNegative))]
    temperature: f64,
    /// Keeps the tokens that have fewer than this many above them; all by default.
    #[slot(default(i64::MAX), at_least(1))]
    top_k: i64,
    /// Keeps the likeliest token, and those that have less than this probability above them; 1 by default.
    #[slot(default(1.0, Fraction))]
    top_p: f64,
    /// Picks the draws; 0 by default.
    #[slot(default(0))]
    seed: i64,
}

fn check(p: &Problem) -> Result<()> {
    super::rules::choosable(p, LOGITS)
}

/// The number from 0 to below 1 by which a row is drawn.
pub fn uniform(seed: i64, counter: i32, row: usize) -> f32 {
    (noise::key(seed, counter.into(), row) >> 8) as f32 / (1 << 24) as f32
}
