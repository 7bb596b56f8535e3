//! The wgpu backend of kernary: every op in WGSL, on any Vulkan, Metal or DX12 adapter.
//!
//! A kernel is a recipe of dispatches, chosen from the adapter's limits alone. Launches gather in a batch, which is
//! submitted at the next wait, or sooner when it is full or old.
//!
//! Programs use it through the `kernary` crate. The items here serve that crate, and may change in any release.
//!
//! # Launches and memory
//!
//! A batch is full at 1024 commands. It is old for the first launch that comes a millisecond after the last submission,
//! or sooner just after a wait. wgpu's queue never holds back a faster host, so an upload waits for it once in 256 MiB,
//! and a launch once in 256 submissions with no other wait. Small tensors share buffers of 16 to 256 MiB, so that one
//! dispatch serves hundreds of an optimizer's tensors.
//!
//! Rows that start and end on multiples of four elements move four at a time, or 16 bytes where 16-bit rows allow it,
//! and other rows one at a time. Softmax, cross-entropy, the optimizers and formulas with no sum down columns move four
//! at a time at any length. Products of up to 16 rows have kernels that stream the other operand.
//!
//! # Limits
//!
//! | Past | Happens |
//! | --- | --- |
//! | `max_buffer_size` | The allocation fails with an error that names it. An optimizer keeps each moment in one allocation, so this bounds its parameters |
//! | `max_storage_buffer_binding_size` | The work is split. What cannot be split is refused by name: one row of cross-entropy or of FP6 quantization, one group of GroupNorm, one group of attention's heads, the summed dimension of a product, a list of labels, `dy` of the embedding, and GroupNorm's `[N, C]` sums in f32 |
//! | `max_storage_buffers_per_shader_stage` | A formula's outputs are made by separate dispatches. One output that needs more tensors than that is refused |
//! | `max_compute_workgroups_per_dimension` | The grid is folded into two dimensions |
//! | 2³¹ − 1 rows, columns or labels in one piece; 2³² − 1 elements in an optimizer's tensor | Refused |
//!
//! No thread's loops take more than 65535 iterations in all. lavapipe would end them there without an error, and on a
//! desktop a workgroup that runs long holds the GPU until the watchdog resets it. So long work is cut, in a fixed
//! order:
//!
//! | Work | Is cut from | Into |
//! | --- | --- | --- |
//! | The terms of a product | 131,072 for up to 16 rows and 524,288 for more; with FP6 weights, 32,768 for more than 16 rows | Runs that hand their sums on in f32, in up to 32 MiB of scratch |
//! | A row of a norm, softmax, cross-entropy or FP6 quantization; a group of GroupNorm | About a million elements | Spans with a workgroup each, and a dispatch for each step |
//! | A row of a formula | Four million elements, or fewer the more tensors and reductions it has | Stripes with a workgroup each, and a dispatch for each reduction |
//! | The rows of a norm's backward pass | 128 for each thread | Runs that add to the same partial sums |
//! | The tokens of the embedding's backward pass | 131,072, or 8192 if rows are unaligned | Runs that hand a sum on in f32 |
//! | The keys or queries of attention | 4096 to 131,072, by the width of a head | Splits, which a second dispatch joins |
//! | Labels and indices | Four million | Runs, a dispatch each |
//! | Partial results | 16,384 of a total, or 131,072 rows of column sums | Runs, whose results are reduced again |
//!
//! A call that would take over 65536 dispatches is refused. A test adds up the iterations of every shader over huge
//! problems, and needs no adapter.
//!
//! # Formulas
//!
//! An op with a formula has the kernel `OP/formula`, with a generated shader for each pass. A team of up to 512 threads
//! takes a stripe of a row, in which each thread holds up to 32 elements.
//!
//! | The pass | Runs as |
//! | --- | --- |
//! | Reduces no row | A team for each stripe. Dense elementwise work is one long row |
//! | Reduces rows of up to 16,384 elements, or 8192 with 256 threads | A team keeps the row in registers, and reads it once |
//! | Reduces longer rows | A team reads its row again for each reduction that needs an earlier one |
//! | Reduces longer rows that are few, or also reduces columns | A dispatch for each of those readings, with a team for each stripe |
//!
//! Totals and sums down columns leave partial results in scratch, which a second dispatch reduces in a fixed order. To
//! keep those few, a pass that reduces columns is a persistent kernel.
//!
//! The norms' backward passes keep hand-written kernels, against which the formula takes up to 15% longer. So do the
//! norms with a residual, softmax and SwiGLU. The evidence is from an H200 in bf16, by `kernary bench --device wgpu`
//! with a policy that forces `*/formula`:
//!
//! | Op | 16384x4096 | 32768x768 | 262144x128 |
//! | --- | ---: | ---: | ---: |
//! | `rms_norm.fwd`, as a share of wgpu's copy | 95% | 83% | 90% |
//! | `layer_norm.fwd` | 97% | 86% | 88% |
//! | `rms_norm.fwd+bwd` | 91% | 84% | 89% |
//!
//! # Numbers
//!
//! WGSL leaves much to the adapter and its compiler, and the shaders rely on none of it unchecked.
//!
//! | WGSL allows | So |
//! | --- | --- |
//! | No 16-bit types, and rounding to f16 in any direction | f16 and bf16 are read from and written to 32-bit words, and rounded on bits |
//! | Flushing f16 subnormals | Opening a device tries the adapter's widening. If it is not exact, f16 and FP6 are widened on bits, and `kernary devices` shows no shader f16 |
//! | Inexact division | FP6 quantization divides on bits, and gives the codes and scales of every other backend |
//! | Flushing f32 subnormals | A block scale multiplies sums as two normal factors, so only terms that are subnormal themselves can be lost |
//! | Any result for an overflow, infinity or NaN | A masked logit, an infinite loss, a bad label, a gradient that is not finite and a weight that cannot be quantized are recognized and made by their bits. An adapter whose sums and products do not overflow to infinity and keep NaNs is refused when it opens |
//! | Any result of `exp`, `log`, a root or a quotient at an infinity, NaN or pole | A formula picks those results by their bits, except on NVIDIA's Vulkan driver |
//! | Fast math, which wgpu cannot turn off on Metal | Those bits, and differences such as `x − mean`, pass through an operation that the compiler cannot see through. Only NVIDIA's Vulkan driver goes without |
//! | Subgroups of any size, partly filled, in any order | Sums use them, in a fixed order, where a workgroup finds all of its own full, and otherwise workgroup memory. DX12 does not say which threads share one, so it always uses memory |
//!
//! # Working on the shaders
//!
//! The files of `kernels/wgsl` are plain WGSL, and a shader holds them unchanged. Each starts with what it needs:
//!
//! ```text
//! // Imports: grid
//! // Host: ITEMS, p.entries, p.first_entry, indices, table, y
//! ```
//!
//! | Part | Comes from | Is checked by |
//! | --- | --- | --- |
//! | Imports | `build.rs`, which makes a static of each file | A missing file does not compile |
//! | Constants, and each tensor's accessors (`tensor.wgsl`) | The `Dispatch`, if a header asks for them | A test compiles each file with only what its header names |
//! | `p`, the parameters | The dispatch's one list, which also gives each launch its bytes | |
//! | Structs that the host reads or writes | `shader/records.rs` | A test compares naga's layout with Rust's |
//!
//! WGSL cannot ask for unrolling, so each loop that counts from 0 to a constant of up to 16 is unrolled in naga's IR.
//!
//! `KERNARY_WGPU_BASELINE` is only for tests: under it, lavapipe 22.3 leaks with each cross-entropy.

mod accelerator;
mod adapters;
mod capabilities;
mod dispatch;
mod launch;
mod matrix;
mod ops;
mod params;
mod recipe;
mod runtime;
mod shader;
mod shared;
mod spans;
mod teams;
#[cfg(test)]
mod tests;
mod tiles;

/// The files of `kernels/wgsl`.
mod wgsl {
    include!(concat!(env!("OUT_DIR"), "/wgsl.rs"));
}

use capabilities::Capabilities;
use kernary_core::backend::Profile;
use kernary_core::policy::Overrides;
use kernary_core::{Device, Error, Evidence, Result, Target};
use recipe::{Builder, Gpu};
pub use shared::SharedDevice;
pub use wgpu;

/// The names that [`target`] takes. `webgpu` has WebGPU's default limits and no optional feature.
#[doc(hidden)]
pub const TARGETS: &[&str] = &["webgpu"];

/// How many adapters there are, which is at least one, or why there is none.
#[doc(hidden)]
pub fn device_count() -> Result<usize> {
    adapters::all().map(<[_]>::len)
}

/// Whether some adapter is not a software one.
#[doc(hidden)]
pub fn hardware_present() -> bool {
    adapters::all().is_ok_and(|all| !all.iter().all(adapters::is_software))
}

/// Whether this adapter runs on the CPU, which is known without opening it.
#[doc(hidden)]
pub fn is_software(index: usize) -> bool {
    adapters::all().is_ok_and(|all| all.get(index).is_some_and(adapters::is_software))
}

/// Opens a new instance of a device, with its own queue. Adapters are numbered best first.
#[doc(hidden)]
pub fn open_with(index: usize, overrides: &Overrides) -> Result<Device> {
    let baseline = kernary_core::env::switch("KERNARY_WGPU_BASELINE").then(wgpu::Limits::defaults);
    accelerator::Wgpu::open(index, &runtime::Setup::new(baseline), overrides).map(Device::new)
}

/// The kernels of one of [`TARGETS`], with no adapter present. Compiling one validates its shaders.
#[doc(hidden)]
pub fn target(name: &str) -> Result<Target> {
    target_with(name, &Overrides::from_env()?)
}

/// As [`target`], with these overrides instead of those that `KERNARY_POLICY` names.
#[doc(hidden)]
pub fn target_with(name: &str, overrides: &Overrides) -> Result<Target> {
    if !TARGETS.contains(&name) {
        return Err(Error::invalid("target", format!("`name` is {name:?}, but must be one of {TARGETS:?}")));
    }
    let capabilities = Capabilities::new(&wgpu::Limits::defaults(), wgpu::Features::empty());
    let builder = Builder::Offline(|dispatch, source, offered| {
        shader::validate(dispatch.name(), source, offered).map(drop)
    });
    let profile = Profile::new(Evidence::StandIn, false);
    Ok(ops::target(name, &Gpu { capabilities, builder }, overrides)?.with_profile(profile))
}
