//! Softmax and log-softmax of wide rows.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::softmax::{LOG, OP, X, Y};

use super::Matrix;
use super::cluster::Cluster;
use crate::{Gpu, Recipe, Source, fields};

/// The widest row that is left to the formula. On an H200 that takes 1.8 µs for 8x4096, against 2.7 here, and 442 µs
/// for 8192x50257, against 402.
const NARROW: usize = 4096;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("softmax/on_chip", &OP, &[X, Y, LOG], |arch, p| {
            choose(p, |x| Cluster::holding_row(arch, x))
        }),
        gpu.kernel("softmax/streamed", &OP, &[X, Y, LOG], |arch, p| {
            choose(p, |x| Cluster::streamed(arch, x.rows.width))
        }),
    ]
}

fn choose(p: &Problem, cluster: impl Fn(Matrix) -> Result<Cluster, Refusal>) -> Result<Recipe, Refusal> {
    let (x, y) = (Matrix::of(p, X)?, Matrix::of(p, Y)?);
    let width = x.rows.width;
    if width <= NARROW {
        return Err(Refusal::no_gain(format!(
            "gains nothing on rows of up to {NARROW} elements, got {width}"
        )));
    }
    let cluster = cluster(x)?;
    let source =
        cluster.define(Source::portable("softmax.cu"), true).dtype("T", x.dtype).flag("LOG", p.has(LOG));
    Ok(Recipe::of(source, &[cluster.launch("softmax", x.rows.count)], move |args| {
        fields! { x: args.rows(x), y: args.rows(y), width }
    }))
}
