//! Attention, on blocks of scores that stay in cache. The heads of a group share each block of keys.

use std::ops::Range;

use kernary_core::backend::Problem;
use kernary_core::ops::attention::Sizes;
use kernary_core::ops::{attention, attention_backward, families};
use kernary_core::{DType, Refusal, Result};

use super::gemm::to_f32;
use super::{CpuKernel, Needs, dense};
use crate::blocks::{lead, load, pieces, store};
use crate::operands::{Matrix, Operands, Tile};
use crate::simd::{self, Isa, LANES, Vector, math, vectorized};
use crate::{memory, parallel};

pub(super) static FORWARD: CpuKernel = CpuKernel {
    name: "attention/blocks",
    op: &attention::OP,
    last_slot: attention::WINDOW,
    accept,
    run: forward,
};

pub(super) static BACKWARD: CpuKernel = CpuKernel {
    name: "attention_backward/blocks",
    op: &attention_backward::OP,
    last_slot: attention_backward::WINDOW,
    accept,
    run: backward,
};

/// About the rows, and the most keys, of a block of scores.
const BLOCK_ROWS: usize = 128;
const BLOCK_KEYS: usize = 256;
/// Up to so many rows, keys and values are not packed. On Zen 3 that nearly doubles the speed of 4, and costs 8 a sixth.
const FEW_ROWS: usize = 6;
/// A head's positions and lanes.
const PLANE: [usize; 2] = [2, 3];

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    let slots = families::Attention::of(p.op());
    dense(p, &[], &[slots.lse, slots.key_ranges, slots.sinks, slots.dsinks])
}

struct Inputs<'a> {
    isa: Isa,
    sizes: Sizes,
    /// Each head of each sequence.
    q: Vec<Matrix<'a>>,
    k: Vec<Matrix<'a>>,
    v: Vec<Matrix<'a>>,
    key_ranges: &'a [[i32; 2]],
    sinks: Vec<f32>,
    scale: f32,
    softcap: f32,
}

/// Some queries of each head of a group, one head after another.
struct Block {
    /// The group's number among those of all sequences.
    group: usize,
    queries: Range<usize>,
    q: Vec<f32>,
    seen: Vec<Range<usize>>,
}

impl<'a> Inputs<'a> {
    fn new(isa: Isa, operands: &'a Operands<'a>) -> Self {
        let (slots, sizes) = (families::Attention::of(operands.problem.op()), Sizes::of(operands.problem));
        let [q, k, v] = [slots.q, slots.k, slots.v].map(|slot| operands.planes(slot, PLANE).collect());
        let mut sinks = vec![f32::NEG_INFINITY; sizes.heads];
        operands.flat(slots.sinks).for_each(|given| load(isa, given, 0, 0..sizes.heads, &mut sinks));
        let (scale, softcap) =
            (sizes.scale(operands.scalar(slots.scale)) as f32, operands.scalar(slots.softcap) as f32);
        Self {
            isa,
            sizes,
            q,
            k,
            v,
            key_ranges: operands.slice::<i32>(slots.key_ranges).as_chunks().0,
            sinks,
            scale,
            softcap,
        }
    }

    fn block_queries(&self) -> usize {
        (BLOCK_ROWS / self.sizes.group()).max(1)
    }

    /// As many elements of a simple op take as long.
    fn work(&self) -> usize {
        (self.sizes.scores() * self.sizes.dim.max(16) as f64 / 2.0) as usize
    }

    /// The head, among those of all sequences, and the query of each row.
    fn rows(&self, group: usize, queries: Range<usize>) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = group * self.sizes.group()..(group + 1) * self.sizes.group();
        heads.flat_map(move |head| queries.clone().map(move |query| (head, query)))
    }

    fn gather(&self, heads: &[Matrix<'_>], group: usize, queries: Range<usize>) -> Result<Vec<f32>> {
        let dim = self.sizes.dim;
        let mut values = memory::workspace(self.sizes.group() * queries.len() * dim)?;
        for ((head, query), row) in self.rows(group, queries).zip(values.chunks_exact_mut(dim)) {
            load(self.isa, heads[head], query, 0..dim, row);
        }
        Ok(values)
    }

    fn block(&self, group: usize, queries: Range<usize>) -> Result<Block> {
        let seen = self.rows(group, queries.clone()).map(|(head, query)| {
            let reach = self.sizes.visible(query);
            let given = self.key_ranges.get(head / self.sizes.heads * self.sizes.queries + query);
            let [first, end] =
                given.map_or([0, usize::MAX], |ends| ends.map(|end| end.try_into().unwrap_or(0)));
            first.max(reach.start)..end.min(reach.end)
        });
        Ok(Block { group, q: self.gather(&self.q, group, queries.clone())?, queries, seen: seen.collect() })
    }

    /// Calls `visit` with each run of keys that the block may see, its `k` and `v` in f32, and the scores, still
    /// unmasked.
    fn for_each_run(
        &self,
        block: &Block,
        mut visit: impl FnMut(Range<usize>, [Matrix<'_>; 2], &mut [f32]),
    ) -> Result<()> {
        let (rows, dim) = (block.seen.len(), self.sizes.dim);
        let seen = block.seen.iter().filter(|seen| !seen.is_empty()).cloned();
        let all = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        let most = all.len().min(BLOCK_KEYS);
        let mut buffers = memory::workspace(most * (2 * dim + rows))?;
        let (converted, scores) = buffers.split_at_mut(2 * most * dim);
        for keys in pieces(all, BLOCK_KEYS) {
            let (for_k, for_v) = converted.split_at_mut(most * dim);
            let [k, v] = [(&self.k, for_k), (&self.v, for_v)].map(|(heads, buffer)| {
                let run = heads[block.group].part(keys.clone(), 0..dim);
                if run.dtype() == DType::F32 { run } else { to_f32(self.isa, run, buffer) }
            });
            let (scores, q) = (&mut scores[..rows * keys.len()], Matrix::of(&block.q, [rows, dim]));
            if rows <= FEW_ROWS && k.has_dense_rows() {
                score_each_key(self.isa, self.scale, &block.q, k, scores);
            } else {
                Tile::of(scores, [rows, keys.len()]).multiply(self.scale, q, k.transposed(), 0.0);
            }
            if self.softcap.is_finite() {
                squash(self.isa, scores, self.softcap);
            }
            visit(keys, [k, v], scores);
        }
        Ok(())
    }
}

/// Zeroes the scores of the `keys` that are not `seen`, and gives the others.
fn masked<'s>(scores: &'s mut [f32], keys: &Range<usize>, seen: &Range<usize>) -> &'s mut [f32] {
    let first = seen.start.clamp(keys.start, keys.end) - keys.start;
    let end = (seen.end.clamp(keys.start, keys.end) - keys.start).max(first);
    scores[..first].fill(0.0);
    scores[end..].fill(0.0);
    &mut scores[first..end]
}

fn forward(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use attention::{LSE, Y};
    let inputs = Inputs::new(isa, operands);
    let (sizes @ Sizes { heads, queries, dim, .. }, len) = (inputs.sizes, inputs.block_queries());
    let mut y = Vec::from_iter(operands.planes_mut(Y, PLANE).map(|head| head.bands(len)));
    let mut lse = Vec::from_iter(
        operands.slice_mut::<f32>(LSE).chunks_mut(queries.max(1)).map(|it| it.chunks_mut(len)),
    );
    let blocks =
        (0..inputs.k.len()).flat_map(|group| pieces(0..queries, len).map(move |queries| (group, queries)));
    let tasks = blocks.map(|(group, queries)| {
        let heads = group * sizes.group()..(group + 1) * sizes.group();
        let lse = Vec::from_iter(lse.get_mut(heads.clone()).into_iter().flatten().filter_map(Iterator::next));
        (group, queries, Vec::from_iter(y[heads].iter_mut().filter_map(Iterator::next)), lse)
    });
    parallel::try_for_each(inputs.work(), tasks, |(group, queries, mut y, mut lse)| {
        let block = inputs.block(group, queries)?;
        let rows = || inputs.rows(group, block.queries.clone());
        // The greatest score so far, and the total of the weights under it.
        let start = |sink: f32| (sink, if sink == f32::NEG_INFINITY { 0.0 } else { 1.0 });
        let mut softmax = Vec::from_iter(rows().map(|(head, _)| start(inputs.sinks[head % heads])));
        let mut sums = memory::workspace(block.q.len())?;
        inputs.for_each_run(&block, |keys, [_, v], scores| {
            let each = scores.chunks_exact_mut(keys.len()).zip(sums.chunks_exact_mut(dim));
            for ((scores, sums), (seen, (top, total))) in each.zip(block.seen.iter().zip(&mut softmax)) {
                let scores = masked(scores, &keys, seen);
                let greatest = simd::max(isa, scores);
                if greatest > *top {
                    let decay = (std::mem::replace(top, greatest) - greatest).exp();
                    sums.iter_mut().chain([&mut *total]).for_each(|sum| *sum *= decay);
                }
                *total += exponentiate(isa, scores, *top)[0];
            }
            if softmax.len() <= FEW_ROWS && v.has_dense_rows() {
                return add_each_value(isa, scores, v, &mut sums);
            }
            let weights = Matrix::of(scores, [softmax.len(), keys.len()]);
            Tile::of(&mut sums, [softmax.len(), dim]).multiply(1.0, weights, v, 1.0);
        })?;
        for (((head, query), sums), (top, total)) in rows().zip(sums.chunks_exact_mut(dim)).zip(softmax) {
            sums.iter_mut().for_each(|sum| *sum = if total == 0.0 { 0.0 } else { *sum / total });
            store(isa, &mut y[head % sizes.group()], query, 0..dim, sums);
            if let Some(lse) = lse.get_mut(head % sizes.group()) {
                lse[query - block.queries.start] = top + total.ln();
            }
        }
        Ok(())
    })
}

/// A task takes a whole group, so that it alone adds to the gradients of its keys.
fn backward(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use attention_backward::{DK, DQ, DSINKS, DV, DY, LSE, Y};
    let inputs = Inputs::new(isa, operands);
    let sizes @ Sizes { heads, queries, keys, dim, .. } = inputs.sizes;
    let ([y, dy], lse) =
        ([Y, DY].map(|slot| Vec::from_iter(operands.planes(slot, PLANE))), operands.slice::<f32>(LSE));
    let (mut dq, mut dsinks) = (Vec::from_iter(operands.planes_mut(DQ, PLANE)), vec![0.0; inputs.q.len()]);
    let of_heads = dq.chunks_mut(sizes.group()).zip(dsinks.chunks_mut(sizes.group()));
    let tasks = of_heads.zip(operands.planes_mut(DK, PLANE).zip(operands.planes_mut(DV, PLANE))).enumerate();
    parallel::try_for_each(inputs.work().saturating_mul(2), tasks, |(group, ((dq, dsinks), (dk, dv)))| {
        let (mut key_sums, mut value_sums) = (memory::workspace(keys * dim)?, memory::workspace(keys * dim)?);
        for run in pieces(0..queries, inputs.block_queries()) {
            let (block, rows) = (inputs.block(group, run.clone())?, || inputs.rows(group, run.clone()));
            let (y, dy, count) = (
                inputs.gather(&y, group, run.clone())?,
                inputs.gather(&dy, group, run.clone())?,
                block.seen.len(),
            );
            let products = y.chunks_exact(dim).zip(dy.chunks_exact(dim)).map(|(y, dy)| dot(isa, y, dy)[0]);
            let statistics =
                Vec::from_iter(rows().map(|(head, query)| lse[head * queries + query]).zip(products));
            let (mut sums, mut dweights) =
                (memory::workspace(count * dim)?, memory::workspace(count * BLOCK_KEYS)?);
            let [q, dy] = [&block.q, &dy].map(|values| Matrix::of(values, [count, dim]));
            inputs.for_each_run(&block, |keys, [k, v], scores| {
                let (shape, part) = ([count, keys.len()], keys.start * dim..keys.end * dim);
                Tile::of(&mut dweights, shape).multiply(1.0, dy, v.transposed(), 0.0);
                let each = scores.chunks_exact_mut(keys.len()).zip(dweights.chunks_exact_mut(keys.len()));
                for ((scores, dweights), (seen, &statistic)) in each.zip(block.seen.iter().zip(&statistics)) {
                    let pair = [scores, dweights].map(|row| masked(row, &keys, seen));
                    differentiate(isa, pair, statistic, inputs.softcap.recip());
                }
                let [weights, dscores] = [&*scores, &dweights].map(|values| Matrix::of(values, shape));
                Tile::of(&mut value_sums[part.clone()], [keys.len(), dim]).multiply(
                    1.0,
                    weights.transposed(),
                    dy,
                    1.0,
                );
                Tile::of(&mut key_sums[part], [keys.len(), dim]).multiply(
                    inputs.scale,
                    dscores.transposed(),
                    q,
                    1.0,
                );
                Tile::of(&mut sums, [count, dim]).multiply(inputs.scale, dscores, k, 1.0);
            })?;
            for (((head, query), sums), (lse, y_dot_dy)) in rows().zip(sums.chunks_exact(dim)).zip(statistics)
            {
                store(isa, &mut dq[head % sizes.group()], query, 0..dim, sums);
                if lse != f32::NEG_INFINITY {
                    dsinks[head % sizes.group()] -=
                        f64::from((inputs.sinks[head % heads] - lse).exp() * y_dot_dy);
                }
            }
        }
        for (mut gradient, sums) in [(dk, key_sums), (dv, value_sums)] {
            sums.chunks_exact(dim)
                .enumerate()
                .for_each(|(key, sums)| store(isa, &mut gradient, key, 0..dim, sums));
        }
        Ok(())
    })?;
    let totals =
        Vec::from_iter((0..heads).map(|head| dsinks.iter().skip(head).step_by(heads).sum::<f64>() as f32));
    operands.flat_mut(DSINKS).for_each(|mut wanted| store(isa, &mut wanted, 0, 0..heads, &totals));
    Ok(())
}

/// A row of keys or values, after asking for a later one.
#[inline(always)]
fn row_fetching(matrix: Matrix<'_>, row: usize) -> &[f32] {
    let mut ahead = matrix.ahead(row + lead(matrix.width()), 0);
    (0..matrix.width().div_ceil(LANES)).for_each(|_| ahead.fetch());
    matrix.row(row, 0..matrix.width())
}

vectorized! {
    /// `scale · q·kᵀ` for the few queries of decoding, which read the keys once as they lie.
    fn score_each_key(scale: f32, q: &[f32], k: Matrix<'_>, scores: &mut [f32]) {
        for key in 0..k.height() {
            let (whole, last) = row_fetching(k, key).as_chunks();
            for (row, q) in q.chunks_exact(k.width()).enumerate() {
                let (q, q_last) = q.as_chunks();
                let mut sum = if last.is_empty() { V::zero() } else { V::load_short(q_last) * V::load_short(last) };
                for (q, k) in q.iter().zip(whole) {
                    sum = V::from_array(*q).mul_add(V::from_array(*k), sum);
                }
                scores[row * k.height() + key] = scale * sum.reduce(|a, b| a + b);
            }
        }
    }

    /// Likewise adds `weights·v` to `sums`.
    fn add_each_value(weights: &[f32], v: Matrix<'_>, sums: &mut [f32]) {
        for key in 0..v.height() {
            let (whole, last) = row_fetching(v, key).as_chunks();
            for (row, sums) in sums.chunks_exact_mut(v.width()).enumerate() {
                let (weight, (sums, last_sums)) = (V::splat(weights[row * v.height() + key]), sums.as_chunks_mut());
                for (sum, v) in sums.iter_mut().zip(whole) {
                    *sum = V::from_array(*v).mul_add(weight, V::from_array(*sum)).to_array();
                }
                if !last.is_empty() {
                    V::load_short(last).mul_add(weight, V::load_short(last_sums)).store_short(last_sums);
                }
            }
        }
    }

    fn squash(scores: &mut [f32], softcap: f32) {
        V::each([], [scores], |[], [score]| *score = math::tanh(*score / V::splat(softcap)).0 * V::splat(softcap));
    }

    /// Turns scores into weights relative to `top`, and adds them up.
    pub(super) fn exponentiate(scores: &mut [f32], top: f32) -> [f32; 1] {
        V::each([], [scores], |[], [score]| {
            *score = math::exp(*score - V::splat(top));
            [*score]
        })
    }

    fn dot(a: &[f32], b: &[f32]) -> [f32; 1] {
        V::each([a, b], [], |[a, b], []| [a * b])
    }

    /// Turns scores into weights, and the gradient of those into that of the scores before any cap.
    fn differentiate(pair: [&mut [f32]; 2], statistic: (f32, f32), over_softcap: f32) {
        let (lse, y_dot_dy) = (V::splat(statistic.0), V::splat(statistic.1));
        V::each([], pair, |[], [score, dweight]| {
            let squashed = *score * V::splat(over_softcap);
            *score = math::exp(*score - lse);
            *dweight = *score * (*dweight - y_dot_dy) * (V::splat(1.0) - squashed * squashed);
        });
    }
}
