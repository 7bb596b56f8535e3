//! The benchmarks. Names, shapes, dtypes and work are those of `benches/peers.py` wherever it has the op.
//!
//! Inputs rotate. An output that PyTorch's allocator would hand out again for each call is one buffer.

use kernary::DType::{self, Bf16, E3m2, F16, F32, I64};
use kernary::ops::{
    CopyInto, CrossEntropy, Embedding, EmbeddingBackward, Fp6Gemm, Gemm, GradNorm, Lamb, LambConfig,
    LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward, Swiglu, SwigluBackward,
};
use kernary::{Error, Result, Tensor};

use super::shape::Shapes;
use super::workload::{Build, Cost, Workload, rotation, sets_beyond_cache};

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

/// Its last default shape measures the bandwidth that other problems are held against.
pub const COPY: Benchmark = Benchmark::new("copy", &BUFFERS, [Bf16; 2], copy);
/// Its last default shape measures the matrix rate.
pub const GEMM: Benchmark = Benchmark::new("gemm", &PRODUCTS, NATIVE, gemm).multiplying();

pub static ALL: &[Benchmark] = &[
    COPY,
    GEMM,
    Benchmark::new("rms_norm.fwd", &NORMS, NATIVE, |w| rms_norm(w, false)),
    Benchmark::new("rms_norm.fwd+bwd", &NORMS, NATIVE, |w| rms_norm(w, true)),
    Benchmark::new("layer_norm.fwd", &NORMS, NATIVE, |w| layer_norm(w, false)),
    Benchmark::new("layer_norm.fwd+bwd", &NORMS, NATIVE, |w| layer_norm(w, true)),
    Benchmark::new("swiglu.fwd", &ACTIVATIONS, NATIVE, |w| swiglu(w, false)),
    Benchmark::new("swiglu.fwd+bwd", &ACTIVATIONS, NATIVE, |w| swiglu(w, true)),
    Benchmark::new("cross_entropy.loss+grad", &LOGITS, NATIVE, cross_entropy),
    Benchmark::new("lamb", &MODELS, [F32; 2], lamb),
    Benchmark::new("grad_norm", &MODELS, [F32; 2], grad_norm),
    Benchmark::new("fp6_gemm", &FP6_LAYERS, [F16; 2], fp6_gemm).multiplying(),
    Benchmark::new("fp6_gemm.bf16", &FP6_LAYERS, [Bf16; 2], fp6_gemm).multiplying(),
    Benchmark::new("embedding.fwd", &TABLES, NATIVE, embedding),
    Benchmark::new("embedding.bwd", &TABLES, NATIVE, embedding_backward),
    Benchmark::new("cast.f32_to_bf16", &ACTIVATIONS, [F32; 2], |w| cast(w, Bf16)),
    Benchmark::new("cast.bf16_to_f32", &ACTIVATIONS, [Bf16; 2], |w| cast(w, F32)),
];

const BUFFERS: Shapes = Shapes {
    forms: &["{size}MiB"],
    accelerator: &[&["16MiB", "64MiB", "128MiB", "2048MiB"]],
    cpu: &[&["16MiB", "128MiB"]],
};
const PRODUCTS: Shapes =
    Shapes { forms: &["{m}x{n}x{k}"], accelerator: &[&["8192x8192x8192"]], cpu: &[&["1024x1024x1024"]] };
const NORMS: Shapes = Shapes {
    forms: &["{rows}x{cols}"],
    accelerator: &[&["16384x4096", "8192x8192", "32768x768", "262144x128", "8x4096"]],
    cpu: &[&["2048x4096", "32768x128", "8x4096"]],
};
const ACTIVATIONS: Shapes =
    Shapes { forms: &["{rows}x{cols}"], accelerator: &[&["8192x14336"]], cpu: &[&["512x14336"]] };
const LOGITS: Shapes = Shapes {
    forms: &["{rows}x{classes}"],
    accelerator: &[&["16384x32000", "8192x50257", "8192x128256", "4096x262144"]],
    cpu: &[&["512x32000", "128x128256"]],
};
const MODELS: Shapes = Shapes {
    forms: &["{tensors}x{elements}", "bert-large"],
    accelerator: &[&["bert-large", "1x268435456", "2000x4096"]],
    cpu: &[&["30x1000000", "2000x4096"]],
};
const FP6_LAYERS: Shapes = Shapes {
    forms: &["m{m}n{n}k{k}"],
    accelerator: &[
        &["m1", "m16", "m32", "m64", "m128", "m512", "m4096"],
        &["n4096k4096", "n14336k4096", "n8192k8192", "n28672k8192", "n8192k28672"],
    ],
    cpu: &[&["m1", "m16"], &["n8192k8192"]],
};
const TABLES: Shapes = Shapes {
    forms: &["{tokens}x{width}x{entries}"],
    accelerator: &[&["8192x4096x128256", "8192x2048x49155"]],
    cpu: &[&["2048x768x32000"]],
};

/// The peers' value, for both norms.
const NORM_EPS: f64 = 1e-6;
const MAX_TENSORS: usize = 100_000;

fn moves(bytes: f64) -> Result<Cost> {
    Ok(Cost { bytes, flops: 0.0 })
}

fn multiplies([m, n, k]: [usize; 3], bytes: f64) -> Result<Cost> {
    Ok(Cost { bytes, flops: 2.0 * m as f64 * n as f64 * k as f64 })
}

fn copy(w: &mut Workload<'_>) -> Result<Cost> {
    let [mib] = w.dims();
    let shape = [mib.saturating_mul(1 << 20) / w.dtype.size()];
    let bytes = 2.0 * w.bytes(&shape);
    w.repeat(rotation(bytes), |w, _| {
        let (src, dst) = (w.input(&shape)?, w.output(&shape)?);
        w.call(CopyInto::new(src, dst))
    })?;
    moves(bytes)
}

fn cast(w: &mut Workload<'_>, to: DType) -> Result<Cost> {
    let shape = w.dims::<2>();
    let mut dst = w.zeros(to, &shape)?;
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let src = w.input(&shape)?;
        w.call(CopyInto::new(src, dst.view_mut()))
    })?;
    moves(w.bytes(&shape) + dst.layout().span_bytes() as f64)
}

fn gemm(w: &mut Workload<'_>) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let (a, b, mut c) = (w.input(&[m, k])?, w.input(&[k, n])?, w.output(&[m, n])?);
    w.repeat(4, |w, _| w.call(Gemm::new(a, b, c.view_mut())))?;
    multiplies([m, n, k], w.bytes(&[m, k]) + w.bytes(&[k, n]) + w.bytes(&[m, n]))
}

fn rms_norm(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut y, mut dx) = (w.output(&shape)?, w.output(&shape)?);
    let (weight, mut dweight) = (w.input(&[cols])?, w.output(&[cols])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(RmsNorm::new(x, y.view_mut()).weight(weight).eps(NORM_EPS))?;
        if backward {
            let call = RmsNormBackward::new(x, w.input(&shape)?, dx.view_mut());
            w.call(call.weight(weight).dweight(dweight.view_mut()).eps(NORM_EPS))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 5.0 } else { 2.0 })
}

fn layer_norm(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut y, mut dx) = (w.output(&shape)?, w.output(&shape)?);
    let (weight, mut dweight) = (w.input(&[cols])?, w.output(&[cols])?);
    let (bias, mut dbias) = (w.input(&[cols])?, w.output(&[cols])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(LayerNorm::new(x, y.view_mut()).weight(weight).bias(bias).eps(NORM_EPS))?;
        if backward {
            let call = LayerNormBackward::new(x, w.input(&shape)?, dx.view_mut()).weight(weight);
            w.call(call.dweight(dweight.view_mut()).dbias(dbias.view_mut()).eps(NORM_EPS))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 5.0 } else { 2.0 })
}

fn swiglu(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape = w.dims::<2>();
    let (mut y, mut dgate, mut dup) = (w.output(&shape)?, w.output(&shape)?, w.output(&shape)?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (gate, up) = (w.input(&shape)?, w.input(&shape)?);
        w.call(Swiglu::new(gate, up, y.view_mut()))?;
        if backward {
            let dy = w.input(&shape)?;
            w.call(SwigluBackward::new(gate, up, dy, dgate.view_mut(), dup.view_mut()))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 8.0 } else { 3.0 })
}

fn cross_entropy(w: &mut Workload<'_>) -> Result<Cost> {
    let shape @ [rows, classes] = w.dims();
    let bytes = w.bytes(&shape);
    let (mut dlogits, mut loss) = (w.output(&shape)?, w.zeros(F32, &[])?);
    // One set at the peers' shapes, each of which dwarfs the cache.
    let logits = (0..sets_beyond_cache(bytes)).map(|_| w.input(&shape)).collect::<Result<Vec<_>>>()?;
    let labels = w.indices(rows, classes)?;
    w.repeat(rotation(bytes), |w, set| {
        let call = CrossEntropy::new(logits[set % logits.len()], labels, loss.view_mut());
        w.call(call.dlogits(dlogits.view_mut()))
    })?;
    moves(2.0 * bytes)
}

/// The number of elements in each tensor of a model.
fn parameter_sizes(w: &Workload<'_>) -> Result<Vec<usize>> {
    match w.try_dims() {
        Some([tensors @ ..=MAX_TENSORS, elements]) => Ok(vec![elements; tensors]),
        Some([tensors, _]) => Err(Error::invalid(
            "bench",
            format!("the shape has {tensors} tensors, but the limit is {MAX_TENSORS}"),
        )),
        None => Ok(bert_large_sizes()),
    }
}

fn bert_large_sizes() -> Vec<usize> {
    let h = 1024;
    let layer = [[h * h, h].repeat(4), vec![h, h, 4 * h * h, 4 * h, 4 * h * h, h, h, h]].concat();
    [vec![30522 * h, 512 * h, 2 * h, h, h], layer.repeat(24), vec![h * h, h]].concat()
}

fn lamb(w: &mut Workload<'_>) -> Result<Cost> {
    let (mut params, mut grads, mut m, mut v) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let sizes = parameter_sizes(w)?;
    for &size in &sizes {
        params.push(w.random(F32, &[size]).map(Tensor::view_mut)?);
        grads.push(w.input(&[size])?);
        m.push(w.output(&[size])?);
        v.push(w.output(&[size])?);
    }
    let step = w.zeros(I64, &[])?;
    w.call(Lamb::new(params, grads, m, v, step).config(&LambConfig::deepspeed().weight_decay(0.01)))?;
    // Four reads and three writes. A kernel that takes two passes moves ten.
    moves(7.0 * w.bytes(&[sizes.iter().sum()]))
}

fn grad_norm(w: &mut Workload<'_>) -> Result<Cost> {
    let sizes = parameter_sizes(w)?;
    let bytes = sizes.iter().map(|&size| w.bytes(&[size])).sum();
    let mut norm = w.zeros(F32, &[])?;
    w.repeat(sets_beyond_cache(bytes).min(MAX_TENSORS / sizes.len()), |w, _| {
        let grads = sizes.iter().map(|&size| w.input(&[size])).collect::<Result<Vec<_>>>()?;
        w.call(GradNorm::new(grads, norm.view_mut()))
    })?;
    moves(bytes)
}

fn fp6_gemm(w: &mut Workload<'_>) -> Result<Cost> {
    let [m, n, k] = w.dims();
    let weight_bytes = n as f64 * k as f64 * 0.75;
    let (x, mut y) = (w.input(&[m, k])?, w.output(&[m, n])?);
    let (weights, scales) = w.fp6_weights(E3m2, [n, k], rotation(weight_bytes))?;
    w.repeat(weights.len(), |w, set| w.call(Fp6Gemm::new(x, weights[set], scales, y.view_mut())))?;
    multiplies([m, n, k], weight_bytes + w.bytes(&[m, k]) + w.bytes(&[m, n]))
}

fn embedding(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, width, entries] = w.dims();
    let (table, mut y) = (w.input(&[entries, width])?, w.output(&[tokens, width])?);
    let bytes = w.bytes(&[tokens, width]);
    w.repeat(rotation(bytes), |w, _| {
        let indices = w.indices(tokens, entries)?;
        w.call(Embedding::new(table, indices, y.view_mut()))
    })?;
    moves(2.0 * bytes)
}

fn embedding_backward(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, width, entries] = w.dims();
    let mut dtable = w.output(&[entries, width])?;
    let bytes = w.bytes(&[tokens, width]) + w.bytes(&[entries, width]);
    w.repeat(rotation(bytes), |w, _| {
        let (dy, indices) = (w.input(&[tokens, width])?, w.indices(tokens, entries)?);
        w.call(EmbeddingBackward::new(dy, indices, dtable.view_mut()))
    })?;
    moves(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_default_shape_has_its_benchmarks_form() {
        for benchmark in ALL {
            for shape in [true, false].into_iter().flat_map(|on_cpu| benchmark.shapes.defaults(on_cpu)) {
                assert!(benchmark.shapes.parse(&shape).is_some(), "{} {shape}", benchmark.op);
            }
        }
    }

    #[test]
    fn bert_large_has_its_published_size() {
        assert_eq!(bert_large_sizes().iter().sum::<usize>(), 335_141_888);
    }
}
