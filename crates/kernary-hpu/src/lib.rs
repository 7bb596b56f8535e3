//! The Intel Gaudi backend of kernary.
//!
//! It builds with no SDK, and finds Synapse at run time. Each op is a graph of Intel's stock kernels, which
//! Synapse compiles into a recipe on the first use of a shape. Recipes are cached in memory and on disk.
//!
//! It is written against the Synapse 1.21 headers and has run on a stand-in, not yet on Gaudi hardware.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.
//!
//! # Kernels
//!
//! The norms and their `add_` forms, softmax, SwiGLU, the gradients of those, and RoPE have a kernel `op/fused`, which
//! is Intel's for the whole layer. It refuses empty tensors and interleaved RoPE. The forward norms also refuse an
//! `eps` other than the default, since Synapse compiles the value in.
//!
//! `gemm/mme` and `fp6_gemm/mme` run on the matrix engine. FP6 weights stay packed, and are decoded in the product's
//! graph. That saves memory between calls; whether it saves time depends on the compiler. With block scales, f16
//! activations are multiplied in f32, and the other dtypes take a second product for the blocks of least scale.
//! Attention takes a run of queries at a time against all keys, so its scratch grows with the keys.
//!
//! Any strides are taken, except by linear cross-entropy, whose rules are the same on every backend. An output with
//! gaps costs a second launch. An input whose memory overlaps another operand's costs a copy, as the halves of a fused
//! projection do. A query refuses:
//!
//! - a layout with more than five dimensions that do not merge, since Synapse's kernels take five;
//! - 2³¹ or more labels, classes, indices, table rows or FP6 rows, and stochastic rounding of a tensor that long, since
//!   positions are i32;
//! - a packed FP6 weight at an address that is no multiple of 4, since it is read as words.
//!
//! # Recipes and memory
//!
//! Scalars are tensors, so a new value compiles nothing. Only a scalar whose default leaves work out, such as `alpha`,
//! `softcap` or `max_grad_norm`, has a second recipe for that default. Integer options, such as `ignore_index` and the
//! seed of stochastic rounding, are compiled in. Recipes are cached on disk by graph, generation and Synapse version,
//! and a target can fill that cache with no card. The optimizers and `grad_norm` take up to 32 tensors in a launch,
//! and batches of equal shapes share a recipe.
//!
//! The device's one workspace includes room to copy each input of a launch but the largest, in case they overlap. An
//! upload waits for the queue once in 8 MiB.
//!
//! # Arithmetic
//!
//! The stand-in has the limits in the first column, so a graph that forgets one fails on it.
//!
//! | Intel's source shows | So |
//! | --- | --- |
//! | The library's division multiplies by a reciprocal from a table, which is zero above 2¹²⁶. Its roots come from tables too | FP6's codes and scales, and a formula's `/`, use `div_precise`, and a loss scale or `softcap` is brought into range first. Other quotients and all roots may be off in their last bits, as each op's tolerance allows |
//! | Integer instructions wrap or saturate, as each kernel chooses | No graph lets an i32 overflow. The noise of stochastic rounding is hashed in halves of 16 bits |
//! | Gaudi 2 takes and gives zero for a subnormal f32 or bf16 in arithmetic, but not in conversions or for f16 | Copies and casts keep them. FP6 weights and scales are taken apart as integers, so that their codes are those of every backend, and a subnormal `eps` counts as 2⁻¹²⁶. Elsewhere, a magnitude below 2⁻¹²⁶, about 1.2e-38, may count as zero |
//! | RoPE's kernel is given `[batch, heads, seq, dim]` only with each token's position | `rope/fused` passes positions |
//! | HCCL takes i32 only from 1.20 on | Integers are gathered and broadcast as the bits of f32. Before 1.20, a reduction of i32 is refused |
//!
//! The source of the kernel library itself is not published, so these are not known:
//!
//! | Not known | What depends on it |
//! | --- | --- |
//! | Whether kernels for i32 wrap, whether Gaudi 3 flushes, and whether comparisons flush | No result above 2⁻¹²⁶. The stand-in flushes as Gaudi 2 and does not as Gaudi 3 |
//! | Whether `div_precise` is in every release before 1.19 | Without it, `fp6_quantize` and most norms fail to compile, with an error that lists the graph's kernels |
//! | How far the tables are off, whether `div_precise` rounds every quotient correctly, and whether `silu` saturates | The last bits of results, FP6 codes at ties, and `swiglu/fused` far below zero |
//!
//! # Checking a card
//!
//! `cargo test -p kernary-hpu --lib -- --ignored --nocapture` tries each vendor kernel singly, and prints a line for
//! each. It checks what only a card can confirm: operand orders and layouts, the last row of the table above, and casts
//! that round to even and keep subnormal numbers. `cargo xtask report hpu` runs that and then the whole suite, which
//! shows whether the compiler accepts whole graphs and operands at odd addresses. The stand-in says nothing about
//! these, nor about memory use.

mod accelerator;
mod card;
mod compiler;
mod configuration;
mod faults;
mod generation;
mod graph;
mod launch;
mod memory;
mod ops;
mod policy;
mod program;
mod queue;
mod recipe;
mod stream;
mod synapse;
#[cfg(test)]
mod vendor_kernels;

use generation::Generation;
#[doc(hidden)]
pub use generation::TARGETS;
use kernary_core::policy::Overrides;
use kernary_core::{Device, Error, Result, Target};

/// How many cards Synapse offers, which is at least one, or why there is none. None is acquired.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    card::modules(synapse::get()?).map(|modules| modules.len())
}

/// Whether the machine seems to have a Gaudi card that is meant to be used, whether or not it can be.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    card::hardware_present()
}

/// Opens a new instance of a device, with its own queue, under the policy that `KERNARY_POLICY` names.
///
/// Synapse gives a process one card at a time. Instances of that one share it, and another can be opened once
/// they and their tensors are gone.
#[doc(hidden)]
pub fn open(index: usize) -> Result<Device> {
    open_with(index, &Overrides::from_env()?)
}

/// As [`open`], with these overrides instead.
#[doc(hidden)]
pub fn open_with(index: usize, overrides: &Overrides) -> Result<Device> {
    accelerator::Gaudi::open(index, overrides).map(Device::new)
}

/// The kernels of one of [`TARGETS`], with no card present. Compiling them needs Synapse, and a query does not.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    let generation = Generation::named(name).ok_or_else(|| {
        Error::invalid("target", format!("`name` is {name:?}, but must be one of {TARGETS:?}"))
    })?;
    ops::target(name, generation, None, overrides)
}
