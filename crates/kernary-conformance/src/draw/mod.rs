//! Cases drawn from a seed. An op over rows needs nothing here. For any other, add a function to [`drafter`].
//!
//! A draw depends on its op's name, its seed and its number alone, so its line is enough to make it again.

mod declared;
mod dice;
mod draft;
mod experts;
mod fp6;
mod fp8;
mod generation;
mod losses;
mod moves;
mod norms;
mod optimizers;
mod rows;
mod spoil;

use std::fmt;

use kernary_core::backend::{OpDef, Shape};

use self::dice::Dice;
use self::draft::Draft;
use crate::case::{Case, hash};

/// Which of an op's draws a case is. It displays as `draw=SEED.NUMBER`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Draw {
    pub(crate) seed: u32,
    pub(crate) number: u32,
}

/// Sets the slots of a valid call.
type Drafter = fn(&mut Draft<'_>, &Dice);

fn drafter(op: &OpDef) -> Option<Drafter> {
    Some(match op.name().trim_end_matches("_backward") {
        "rms_norm" | "layer_norm" | "add_rms_norm" | "add_layer_norm" => norms::over_rows,
        "group_norm" => norms::over_groups,
        "swiglu" | "geglu" => rows::gated,
        "rope" => rows::rope,
        "softmax" => rows::softmax,
        "attention" => generation::attention,
        "kv_append" | "cached_attention" => generation::cache,
        "argmax" | "top_k" | "sample" => generation::ranking,
        "batched_gemm" => generation::batched_gemm,
        "gemm" => rows::gemm,
        "linear" => fp8::linear,
        "fp8_quantize" => fp8::quantize,
        "gated_activation_fp8" => fp8::gate,
        "cross_entropy" => losses::cross_entropy,
        "linear_cross_entropy" => losses::linear_cross_entropy,
        "linear_log_probs" | "linear_jsd" => losses::tempered_head,
        "experts" | "fp6_experts" => experts::layer,
        "expert_routing" => experts::routing,
        "grouped_gemm" | "grouped_outer" | "fp6_grouped_gemm" => experts::product,
        "gather_sum" => experts::sum,
        "kl_div" => losses::kl_div,
        "jsd" => losses::jsd,
        "lamb" => optimizers::lamb,
        "adamw" => optimizers::adamw,
        "grad_norm" => optimizers::grad_norm,
        "fp6_quantize" => fp6::quantize,
        "fp6_pack" | "fp6_unpack" => fp6::packing,
        "fp6_dequantize" => fp6::dequantize,
        "fp6_gemm" => fp6::gemm,
        "embedding" => moves::embedding,
        "kept_rows" => moves::kept_rows,
        "copy" => moves::copy,
        "fill" => moves::fill,
        _ if op.rule(op.slots()[0]).declared_shape().0 == Shape::Rows => declared::over_rows,
        _ => return None,
    })
}

impl Draw {
    /// The draw that a case's line, or a filter, names.
    pub(crate) fn named_in(line: &str) -> Option<Self> {
        let (seed, number) =
            line.split_whitespace().find_map(|word| word.strip_prefix("draw="))?.split_once('.')?;
        Some(Self { seed: seed.parse().ok()?, number: number.parse().ok()? })
    }

    /// `None` for an op that [`drafter`] lacks.
    pub(crate) fn case(self, op: &'static OpDef) -> Option<Case> {
        let dice =
            Dice::new(u64::from(hash(&format!("{} {self}", op.name()))) << 32 | u64::from(self.number));
        let mut draft = Draft::new(op, &dice);
        drafter(op)?(&mut draft, &dice);
        let mut case = draft.case;
        if dice.one_in(7) {
            case = spoil::scatter_one(case, &dice);
        }
        // Every backend must take contiguous tensors. What it accepts of the rest is its own affair.
        let is_strided = case.specs().any(|(.., spec)| !spec.layout.is_contiguous());
        case.may_refuse |= is_strided;
        if dice.one_in(12) {
            case = spoil::invalidate(case, &dice);
        }
        Some(Case { draw: Some(self), ..case })
    }
}

impl fmt::Display for Draw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "draw={}.{}", self.seed, self.number)
    }
}
