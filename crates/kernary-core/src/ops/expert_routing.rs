//! [`ExpertRouting`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// Sorts the tokens' choices by expert, for a [`GroupedGemm`](super::GroupedGemm). Equal ones keep their order.
///
/// After the `E` experts come the choices of `E` itself, which stands for an expert on another device. Last come any
/// others, which are a [`Fault`](crate::Fault).
#[op("expert_routing", check)]
pub struct ExpertRouting {
    /// The experts that each token chose, `[tokens, K]` of i32 or i64, fewer than 2³¹.
    #[slot(dtypes(I32, I64), rank(2))]
    top_k_index: Input,
    /// The place after each expert's last, `[E]` of i32. Its length gives `E`.
    #[slot(dtypes(I32), rank(1))]
    ends: Output,
    /// The choice in each place, `[tokens · K]` of i32, as a position in `top_k_index`.
    #[slot(dtypes(I32))]
    choices: Output,
    /// The token in each place, like `choices`.
    #[slot(like(choices))]
    tokens: Output,
    /// The place of each choice, `[tokens, K]` of i32.
    #[slot(dtypes(I32), shape(All(top_k_index)))]
    places: Output,
}

fn check(p: &Problem) -> Result<()> {
    let choices = p.layout(TOP_K_INDEX).len();
    rules::countable(p, TOP_K_INDEX, "elements", choices)?;
    rules::countable(p, ENDS, "keys to sort by", p.layout(ENDS).len() + 2)?;
    rules::shape(p, CHOICES, &[choices], format_args!("a place for each element of {TOP_K_INDEX}"))
}
