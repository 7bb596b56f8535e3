//! Attention, as products on the matrix engine over a run of one head's queries at a time.

use std::ops::Range;

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::attention::Sizes;
use kernary_core::ops::{attention, attention_backward, families};

use super::OpGraph;
use crate::graph::{Float, Mask, Raw};
use crate::program::Step;

/// The most scores in a run, unless one query has more.
const RUN_SCORES: usize = 1 << 24;
/// Each run has its own nodes.
const MOST_RUNS: usize = 1 << 14;

pub(super) fn graphs() -> [OpGraph; 2] {
    let [ahead, back] =
        [(&attention::OP, attention::WINDOW), (&attention_backward::OP, attention_backward::WINDOW)];
    [
        OpGraph::new("attention/mme", ahead.0, ahead.0.slots_through(ahead.1), forward).only_if(has_few_runs),
        OpGraph::new("attention_backward/mme", back.0, back.0.slots_through(back.1), backward)
            .only_if(has_few_runs),
    ]
}

/// Runs of queries, which every head of a group takes together.
fn runs(sizes: Sizes) -> impl ExactSizeIterator<Item = Range<usize>> {
    let len = (RUN_SCORES / (sizes.group() * sizes.keys).max(1)).max(1);
    (0..sizes.queries).step_by(len).map(move |first| first..sizes.queries.min(first + len))
}

fn has_few_runs(p: &Problem) -> Result<(), Refusal> {
    let sizes = Sizes::of(p);
    match (sizes.batch * sizes.kv_heads).saturating_mul(runs(sizes).len().max(1)) {
        ..=MOST_RUNS => Ok(()),
        count => Err(Refusal::new(format!(
            "takes up to {MOST_RUNS} blocks of scores, got {count}; split the batch"
        ))),
    }
}

/// A run of queries of one group of heads, with the keys that it may see. Values have a row for each head and query.
struct Block<'g> {
    s: &'g Step<'g>,
    sizes: Sizes,
    unit: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'g> Block<'g> {
    fn new(s: &'g Step<'_>, unit: usize, queries: Range<usize>) -> Self {
        let sizes = Sizes::of(s.p);
        let keys = sizes.visible(queries.start).start..sizes.visible(queries.end - 1).end;
        Self { s, sizes, unit, queries, keys }
    }

    fn slots(&self) -> &'static families::Attention {
        families::Attention::of(self.s.p.op())
    }

    /// The rows of a tensor from [`load`].
    fn of_queries(&self, all: Raw<'g>) -> Raw<'g> {
        let (group, width) = (self.sizes.group(), all.shape()[2]);
        let heads = all.slice(0, self.unit * group..(self.unit + 1) * group);
        heads.slice(1, self.queries.clone()).reshape(&[group * self.queries.len(), width])
    }

    fn of_keys(&self, all: Raw<'g>) -> Raw<'g> {
        all.slice(0, self.unit..self.unit + 1)
            .slice(1, self.keys.clone())
            .reshape(&[self.keys.len(), self.sizes.dim])
    }

    /// The inverse of [`of_queries`](Self::of_queries), but for joining the blocks.
    fn by_head(&self, rows: Float<'g>) -> Float<'g> {
        rows.reshape(&[self.sizes.group(), self.queries.len(), rows.shape()[1]])
    }

    fn is_seen(&self) -> Mask<'g> {
        let (s, Sizes { batch, kv_heads, queries, keys, before, after, .. }) = (self.s, self.sizes);
        let position =
            (s.range(self.queries.len()) + ((self.queries.start + keys) as i32 - queries as i32)).column();
        let (mut first, mut end) = (position - before as i32, position + (after as i32 + 1));
        if s.p.has(self.slots().key_ranges) {
            let start = self.unit / kv_heads * queries + self.queries.start;
            let given = s.load(&s.region(self.slots().key_ranges), &[batch * queries, 2]).int();
            let given = given.slice(0, start..start + self.queries.len());
            (first, end) = (first.at_least(given.slice(1, 0..1)), end.at_most(given.slice(1, 1..2)));
        }
        let [first, end] =
            [first, end].map(|ends| crate::graph::Int::concat(0, &vec![ends; self.sizes.group()]));
        let key = (s.range(self.keys.len()) + self.keys.start as i32).reshape(&[1, self.keys.len()]);
        first.less_or_equal(key) & key.less(end)
    }

    /// With the slopes of the cap.
    fn scores(&self, [q, k]: [Raw<'g>; 2], scale: Float<'g>) -> (Float<'g>, Option<Float<'g>>) {
        let products = Float::product(self.of_queries(q), self.of_keys(k), [false, true]) * scale;
        if !self.s.p.has(self.slots().softcap) {
            return (products, None);
        }
        let cap = self.s.scalar(self.slots().softcap);
        let squashed = products.div_by_large(cap).tanh();
        (squashed * cap, Some(1.0 - squashed.square()))
    }
}

/// A tensor as `[heads of all sequences, positions, width]`.
fn load<'g>(s: &'g Step<'_>, slot: Slot) -> Raw<'g> {
    let layout = s.p.layout(slot);
    let shape = layout.shape();
    s.load(&s.region(slot), &[shape[0] * shape[1], shape[2], *shape.get(3).unwrap_or(&1)])
}

/// The sink of each query, laid out as by [`load`].
fn sinks<'g>(s: &'g Step<'_>) -> Option<Float<'g>> {
    let (Sizes { batch, heads, queries, .. }, slot) =
        (Sizes::of(s.p), families::Attention::of(s.p.op()).sinks);
    let each = s.vector(slot)?.reshape(&[1, heads, 1]).broadcast(&[batch, heads, queries]);
    Some(each.reshape(&[batch * heads, queries, 1]))
}

fn scale<'g>(s: &'g Step<'_>) -> Float<'g> {
    let slot = families::Attention::of(s.p.op()).scale;
    if s.p.has(slot) { s.scalar(slot) } else { s.constant(Sizes::of(s.p).scale(f64::INFINITY) as f32) }
}

/// Joins what `each` makes of the blocks of one group after another, which it is given with them.
fn joined<'g, const N: usize>(
    s: &'g Step<'_>,
    mut each: impl FnMut(&Block<'g>) -> [Float<'g>; N],
) -> [Float<'g>; N] {
    let join = |axis, parts: Vec<[Float<'g>; N]>| {
        std::array::from_fn(|which| {
            Float::concat(axis, &Vec::from_iter(parts.iter().map(|part| part[which])))
        })
    };
    let sizes = Sizes::of(s.p);
    let groups = (0..sizes.batch * sizes.kv_heads).map(|unit| {
        let blocks = runs(sizes).map(|queries| Block::new(s, unit, queries));
        join(1, blocks.map(|block| each(&block).map(|rows| block.by_head(rows))).collect())
    });
    join(0, groups.collect())
}

fn forward(s: &Step<'_>) {
    use attention::*;
    if s.p.layout(Q).is_empty() {
        return;
    }
    let ([q, k, v], sinks, scale) = ([Q, K, V].map(|slot| load(s, slot)), sinks(s), scale(s));
    let [y, lse] = joined(s, |block| {
        let ((scores, _), is_seen) = (block.scores([q, k], scale), block.is_seen());
        let sink = sinks.map(|sinks| block.of_queries(sinks.raw()).float());
        let least = s.filled(f32::MIN, &[scores.shape()[0], 1]);
        let top = Float::concat(1, &[is_seen.select(scores, f32::MIN), sink.unwrap_or(least)])
            .max(&[1])
            .at_least(f32::MIN);
        let weights = is_seen.select((scores - top).exp(), 0.0);
        let total = sink.into_iter().fold(weights.sum(&[1]), |total, sink| total + (sink - top).exp());
        let sums = Float::product(weights.cast(v.elem()), block.of_keys(v), [false; 2]);
        [sums.over(total), total.vanishes().select(f32::NEG_INFINITY, top + total.log())]
    });
    s.write(Y, y);
    s.write(LSE, lse);
}

fn backward(s: &Step<'_>) {
    use attention_backward::*;
    let Sizes { batch, heads, kv_heads, queries, keys, dim, .. } = Sizes::of(s.p);
    let ([q, k, v, y, dy, lse], scale) = ([Q, K, V, Y, DY, LSE].map(|slot| load(s, slot)), scale(s));
    let y_dot_dy = (y.float() * dy.float()).sum(&[2]);
    let mut sums = vec![[s.filled(0.0, &[keys, dim]); 2]; batch * kv_heads];
    if batch * queries > 0 {
        let [dq] = joined(s, |block| {
            let ((scores, slopes), is_seen) = (block.scores([q, k], scale), block.is_seen());
            let weights = is_seen.select((scores - block.of_queries(lse).float()).exp(), 0.0);
            let dweights = Float::product(block.of_queries(dy), block.of_keys(v), [false, true]);
            let dscores = weights * (dweights - block.of_queries(y_dot_dy.raw()).float());
            let dscores = slopes.map_or(dscores, |slopes| dscores * slopes).cast(q.elem());
            for (sum, (factors, rows)) in
                sums[block.unit].iter_mut().zip([(dscores, q), (weights.cast(q.elem()), dy)])
            {
                let terms = Float::product(factors, block.of_queries(rows), [true, false]);
                let above = s.filled(0.0, &[block.keys.start, dim]);
                *sum = *sum + Float::concat(0, &[above, terms]).padded(0, keys - block.keys.end);
            }
            [Float::product(dscores, block.of_keys(k), [false; 2]) * scale]
        });
        s.write(DQ, dq);
    }
    if batch > 0 {
        let [dk, dv] =
            [0, 1].map(|which| Float::concat(0, &Vec::from_iter(sums.iter().map(|pair| pair[which]))));
        s.write(DK, dk * scale);
        s.write(DV, dv);
    }
    if let Some(sinks) = sinks(s) {
        let terms = lse.float().less(f32::MIN).select(0.0, (sinks - lse.float()).exp() * y_dot_dy);
        s.write(DSINKS, -terms.reshape(&[batch, heads, queries]).sum(&[0, 2]));
    }
}
