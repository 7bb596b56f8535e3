//! The benchmarks. Names, shapes, dtypes and work are those of `benches/peers.py` wherever it has the op.
//!
//! Inputs rotate. An output that PyTorch's allocator would hand out again for each call is one buffer.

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
