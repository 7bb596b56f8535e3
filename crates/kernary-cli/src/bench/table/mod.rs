//! The benchmarks. Names, shapes, dtypes and work are those of `benches/peers.py` wherever it has the op.
//!
//! Inputs rotate. An output that PyTorch's allocator would hand out again for each call is one buffer.
//!
//! What each one does, and the least memory traffic that its share is worked out from:
//!
//! | Op | Shape | Work | Least traffic |
//! | --- | --- | --- | --- |
//! | `copy` | `{size}MiB` | A contiguous copy | One read, one write |
//! | `gemm` | `{m}x{n}x{k}` | A dense product | Each matrix once |
//! | `linear.fp8` | `{m}x{n}x{k}` | A product of E4M3 codes, whose share is of `gemm` in the data's dtype | Each matrix once |
//! | `fp8_quantize`, `gated_activation_fp8.fwd` | `{rows}x{cols}` | The codes and their transpose; those of SwiGLU | Each tensor once |
//! | `rms_norm.fwd`, `layer_norm.fwd` | `{rows}x{cols}` | With a weight, and for LayerNorm a bias | 2 passes |
//! | `rms_norm.fwd+bwd`, `layer_norm.fwd+bwd` | `{rows}x{cols}` | Then the backward, with their gradients | 5 passes |
//! | `add_rms_norm`, `add_layer_norm`, each `.fwd` and `.bwd` | `{rows}x{cols}` | With a weight, and for LayerNorm a bias; the backward takes `dsum` and gives their gradients | 4 passes each way |
//! | `group_norm.fwd`, `.bwd` | `{samples}x{channels}x{pixels}x{groups}` | With a weight and bias, and their gradients | 2 and 3 passes |
//! | `swiglu.fwd`, `swiglu.fwd+bwd` | `{rows}x{cols}` | On separate tensors | 3 and 8 passes |
//! | `swiglu.halves`, `geglu`, `geglu.tanh`, each `.fwd` and `.bwd` | `{rows}x{cols}` of the result | On the halves of one tensor | 3 and 5 passes |
//! | `softmax`, `log_softmax`, each `.fwd` and `.bwd` | `{rows}x{cols}` | | 2 and 3 passes |
//! | `rope`, `rope.interleaved`, each `.fwd` and `.bwd` | `b{batch}s{seq}q{q_heads}k{k_heads}d{dim}` | Queries and keys out of place, stored as batch, seq, heads, dim; f32 tables | 2 passes, and the tables |
//! | `rope.lanes.fwd` | the same | With `lane_tables` in the data's dtype | The same |
//! | `cross_entropy.loss+grad` | `{rows}x{classes}` | The mean, i64 labels, a separate gradient | 2 passes |
//! | `linear_cross_entropy.loss+grad`, `.f16` | `{tokens}x{hidden}x{classes}` | The mean with `dx` and `dweight`, at the default budget; weights of deviation 2/√`hidden` | Three products |
//! | `linear_cross_entropy.half_masked` | the same | Every other label ignored, with `max_kept_rows` | Three products over the kept rows |
//! | `linear_log_probs.fwd`, `.bwd` | the same | Every output; `dx` and `dweight` | One product; three |
//! | `linear_jsd.loss+grad` | the same | A teacher of the same size, `dx` and `dweight` | Four products |
//! | `kl_div.loss+grad`, `jsd.loss+grad` | `{rows}x{classes}` | Default options, on distributions | 3 passes |
//! | `tvd.loss+grad`, `add`, `column_sum`; `dyt`, `poly_norm`, `gated_rms_norm`, `gated_activation`, `multiply`, `gelu` and `squared_relu`, each `.fwd` and `.bwd` | `{rows}x{cols}` | With every parameter and gradient, and no labels | Each tensor once |
//! | `lamb` | `{tensors}x{elements}`, `bert-large` | The DeepSpeed preset in f32, weight decay 0.01 | 28 bytes a parameter |
//! | `lamb.guarded` | the same | Also clipped to a norm of 1, and skipped if a gradient is not finite | 32 bytes a parameter |
//! | `adamw` | the same | PyTorch's defaults in f32 | 28 bytes a parameter |
//! | `lamb.bf16`, `adamw.bf16` | the same | Everything in bf16, rounded stochastically | 14 bytes a parameter |
//! | `grad_norm` | the same | f32 | 1 pass |
//! | `fp6_gemm`, `fp6_gemm.bf16` | `m{m}n{n}k{k}` | e3m2 weights; f16 or bf16 activations | 6 bits a weight, `x` and `y` |
//! | `fp6_gemm.mx` | the same | MXFP6 weights in e3m2; f16 activations | 6.25 bits a weight, `x` and `y` |
//! | `fp6_gemm.mx.e2m3` | the same | MXFP6 weights in e2m3, as `quantize` stores them by default; bf16 activations | The same |
//! | `fp6_gemm.mx.e2m3.a8` | the same | With `round_activations`, the rounding included | The same |
//! | `attention.fwd`, `attention.fwd+bwd` | `{batch}x{seq}x{heads}x{kv_heads}x{dim}` | Causal, stored as batch, seq, heads, dim | The products |
//! | `cached_attention` | the same | One token against a full cache | The cache once |
//! | `argmax`, `top_k.50`, `sample.top_p` | `{rows}x{vocab}` | | 1 pass |
//! | `linear.f16` | `m{m}n{n}k{k}` | The dense twin of `fp6_gemm`: `x` times the transpose of an `n` × `k` weight | Each matrix once |
//! | `moe.fwd`, `moe.fwd+bwd` | `{tokens}x{hidden}x{inner}x{experts}x{chosen}` | `experts` with SwiGLU, uniform choices and every gradient; a router's products, but not its softmax or top-k | The products |
//! | `expert_routing`, `grouped_gemm`, `grouped_outer`, `gather_sum` | the same | Its steps: the sort, the first layer's product, that layer's gradient, and the last sum | Each tensor once, or the product |
//! | `experts`, `fp6_experts`, `fp6_grouped_gemm` | the same | The layer with no router and new choices each time; in MXFP6 of e2m3; that one's first product | The chosen experts' weights |
//! | `embedding.fwd`, `embedding.bwd` | `{tokens}x{width}x{entries}` | Uniform i64 indices | The rows twice; `dy` and the table |
//! | `cast.f32_to_bf16`, `cast.bf16_to_f32` | `{rows}x{cols}` | | One read, one write |

mod activations;
mod data;
mod experts;
mod formulas;
mod generation;
mod losses;
mod norms;
mod optimizers;
mod products;
mod rope;

use kernary::DType::{self, Bf16, F32};
use kernary::Result;

pub use self::data::COPY;
pub use self::products::GEMM;
use super::shape::Shapes;
use super::workload::{Build, Cost};

pub struct Benchmark {
    pub op: &'static str,
    pub shapes: &'static Shapes,
    dtypes: DTypes,
    pub build: Build,
    /// Whether it is held against the matrix rate as well as the bandwidth.
    pub multiplies: bool,
}

/// On an accelerator, and on a CPU.
type DTypes = [DType; 2];
const NATIVE: DTypes = [Bf16, F32];

impl Benchmark {
    const fn new(op: &'static str, shapes: &'static Shapes, dtypes: DTypes, build: Build) -> Self {
        Self { op, shapes, dtypes, build, multiplies: false }
    }

    const fn multiplying(self) -> Self {
        Self { multiplies: true, ..self }
    }

    pub fn dtype(&self, on_cpu: bool) -> DType {
        self.dtypes[usize::from(on_cpu)]
    }
}

pub fn all() -> impl Iterator<Item = &'static Benchmark> {
    [
        data::ALL,
        norms::ALL,
        activations::ALL,
        rope::ALL,
        losses::ALL,
        formulas::ALL,
        optimizers::ALL,
        products::ALL,
        experts::ALL,
        generation::ALL,
    ]
    .into_iter()
    .flatten()
}

fn moves(bytes: f64) -> Result<Cost> {
    Ok(Cost { bytes, flops: 0.0 })
}

/// Turns standard normal values into log-probabilities over `classes`, whose probabilities sum to about 1.
fn log_probability(classes: usize) -> impl Fn(f32) -> f32 + Copy {
    let log_sum = (classes as f32).ln() + 0.5;
    move |normal| normal - log_sum
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_shape_has_its_benchmarks_form() {
        for benchmark in all() {
            for shape in [true, false].into_iter().flat_map(|on_cpu| benchmark.shapes.defaults(on_cpu)) {
                assert!(benchmark.shapes.parse(&shape).is_some(), "{} {shape}", benchmark.op);
            }
        }
    }
}
