//! For code that serves several ops: the slots that they name alike.
//!
//! Where an op lacks a slot that a relative has, the field holds one that does not [exist](Slot::exists). That is never
//! set, and has the relative's default. A name that no op of the family has does not compile.
//!
//! ```
//! use kernary_core::ops::{families::Norm, rms_norm};
//!
//! let slots = Norm::of(&rms_norm::OP);
//! assert_eq!(slots.eps, rms_norm::EPS);
//! assert!(!slots.bias.exists());
//! ```

use crate::backend::{OpDef, Slot};

macro_rules! families {
    ($($(#[$doc:meta])* $name:ident [$($op:ident)*] { $($slot:ident)* })*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "each op documents its slots")]
        pub struct $name {
            $(pub $slot: Slot,)*
        }

        impl $name {
            const OPS: &[&OpDef] = &[$(&super::$op::OP),*];

            const fn new(op: &OpDef) -> Self {
                Self { $($slot: find(op, Self::OPS, stringify!($slot))),* }
            }

            /// The slots of `op`.
            ///
            /// # Panics
            /// If it is not of this family.
            pub fn of(op: &OpDef) -> &'static Self {
                static MEMBERS: &[$name] = &[$($name::new(&super::$op::OP)),*];
                let position = Self::OPS.iter().position(|member| *member == op);
                &MEMBERS[position.unwrap_or_else(|| panic!("{op:?} is not a {}", stringify!($name)))]
            }
        }
    )*};
}

families! {
    /// RMSNorm, LayerNorm and GroupNorm, with their residual and gated forms and backward passes.
    Norm [
        rms_norm rms_norm_backward layer_norm layer_norm_backward add_rms_norm add_rms_norm_backward add_layer_norm
        add_layer_norm_backward group_norm group_norm_backward gated_rms_norm gated_rms_norm_backward
    ] { x residual sum y dy dsum dresidual dx weight bias dweight dbias branch_scale eps offset casting groups }

    /// SwiGLU and GeGLU, with their backward passes.
    Gated [swiglu swiglu_backward geglu geglu_backward] { gate up y dy dgate dup approximate }

    /// The losses that give their gradient in the same call.
    Loss [cross_entropy linear_cross_entropy kl_div jsd tvd] {
        labels loss dloss class_weight divisor reduction ignore_index label_smoothing z_loss softcap logit_scale
        grad_scale
    }

    /// The ops with the options of a gated activation.
    Gating [gated_activation gated_activation_backward experts experts_backward fp6_experts] {
        activation limit alpha up_offset clamp_activation
    }

    /// The two passes of a mixture of experts, and its FP6 form.
    Experts [experts experts_backward fp6_experts] {
        x top_k_index top_k_weights gate_up_proj down_proj y gate_up_scales down_scales gate_up_bias down_bias hidden gate
        up_offset
    }

    /// The two passes of attention.
    Attention [attention attention_backward] {
        q k v y lse dy dq dk dv key_ranges sinks dsinks scale softcap causal window
    }

    /// The ops that extend a cache of keys and values.
    Cache [kv_append cached_attention] { q k v lengths k_cache v_cache cos sin interleaved window }

    /// The grouped products.
    Grouped [grouped_gemm grouped_outer fp6_grouped_gemm] { a b ends c a_rows b_rows bias }

    /// The output layers that hold the logits of only some rows at a time.
    Head [linear_cross_entropy linear_log_probs linear_log_probs_backward linear_jsd] {
        x weight bias teacher_x teacher_weight teacher_bias labels dx dweight dbias accumulate ignore_index logit_scale
        softcap temperature scratch_budget max_kept_rows
    }

    /// LAMB and AdamW.
    Optimizer [lamb adamw] {
        params grads m v max_v step tensor_steps copies synced_copies trust_ratios grad_norm lr_factor loss_scale_factor
        lr beta1 beta2 eps weight_decay loss_scale max_grad_norm clip_eps bias_correction skip_non_finite
        stochastic_rounding seed shard_squares whole_squares
    }
}

const fn find(op: &OpDef, family: &[&OpDef], name: &str) -> Slot {
    match (op.slot(name), family) {
        (Some(slot), _) => slot,
        (None, [relative, others @ ..]) => match relative.slot(name) {
            Some(slot) => slot.absent_from(op),
            None => find(op, others, name),
        },
        (None, []) => panic!("no op of the family has this slot"),
    }
}
