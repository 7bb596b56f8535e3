//! Attention, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::attention::Sizes;
use kernary_core::ops::{attention, attention_backward, families};

use super::heads::{Heads, Part, parts, strides};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::runs;
use crate::wgsl;

/// The rows that a workgroup owns.
const OWN_ROWS: usize = 4;
/// With fewer workgroups, the keys are split to fill a large GPU.
const WORKGROUPS: usize = 512;
const MOST_SPLITS: usize = 2048;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("attention/rows", &attention::OP, attention::OP.slots_through(attention::WINDOW), forward),
        {
            use attention_backward::*;
            gpu.kernel("attention_backward/rows", &OP, OP.slots_through(WINDOW), backward)
        },
    ]
}

struct Attention<'p> {
    p: &'p Problem,
    slots: &'static families::Attention,
    sizes: Sizes,
}

impl<'p> Attention<'p> {
    fn of(p: &'p Problem) -> Result<Self, Refusal> {
        let slots = families::Attention::of(p.op());
        p.require_contiguous(&[slots.lse, slots.key_ranges, slots.sinks, slots.dsinks])?;
        Ok(Self { p, slots, sizes: Sizes::of(p) })
    }

    fn heads<const N: usize>(&self, slots: [Slot; N]) -> Result<[Option<Heads>; N], Refusal> {
        let mut all = [None; N];
        for (heads, slot) in all.iter_mut().zip(slots).filter(|(_, slot)| self.p.has(*slot)) {
            *heads = Some(Heads::of(self.p, slot, self.sizes.kv_heads)?);
        }
        Ok(all)
    }

    /// Those of a group of heads.
    fn query_rows(&self) -> usize {
        self.sizes.group() * self.sizes.queries
    }

    fn quads(&self) -> usize {
        self.sizes.dim.div_ceil(4)
    }

    /// Parts in which the tensors fit a binding, as does scratch of so many bytes for each group of heads.
    fn parts(&self, recipe: &Recipe, tensors: &[Option<Heads>], bytes: usize) -> Vec<Part> {
        let Sizes { batch, kv_heads, .. } = self.sizes;
        let steps = tensors.iter().flatten().map(Heads::steps).chain([[kv_heads * bytes, bytes, bytes]]);
        parts(&recipe.capabilities, [batch, kv_heads], &Vec::from_iter(steps))
    }

    /// Gives a dispatch what `attention_rows.wgsl` needs.
    fn over(&self, dispatch: Dispatch, [sequences, groups]: &Part, has_ranges: bool) -> Dispatch {
        let (Sizes { queries, keys, before, after, .. }, ranges) = (self.sizes, self.slots.key_ranges);
        let ranges = (has_ranges && self.p.has(ranges) && queries > 0)
            .then(|| Matrix::shaped(self.p, ranges, [1, 2 * queries], 0).moving(sequences, 2 * queries));
        let counts = [
            ("queries", queries),
            ("keys", keys),
            ("before", before),
            ("after", after),
            ("ranges_stride", 2 * queries),
        ];
        (counts.into_iter().fold(dispatch, |dispatch, (name, count)| dispatch.count(name, count)))
            .count("kv_heads", groups.len())
            .count("group", self.sizes.group())
            .number("QUADS", self.quads())
            .elements("key_ranges", ranges)
    }

    /// The rows of a part in scratch that has so many `rows` for each group of heads.
    fn rows_of(&self, scratch: Matrix, [sequences, groups]: &Part, rows: usize) -> Matrix {
        let first = (sequences.start * self.sizes.kv_heads + groups.start) * rows;
        scratch.rows(&(first..first + sequences.len() * groups.len() * rows))
    }

    /// Pushes the pass that makes `result`.
    fn push(&self, recipe: &mut Recipe, result: Slot, statistics: Option<Matrix>) -> Result<(), Refusal> {
        let (&families::Attention { q, k, v, dy, lse, scale, softcap, .. }, sizes) = (self.slots, self.sizes);
        let (is_forward, owns_keys) =
            (statistics.is_none(), [self.slots.dk, self.slots.dv].contains(&result));
        let differentiates = !is_forward && result != self.slots.dv;
        let [own, others] =
            if owns_keys { [sizes.keys, self.query_rows()] } else { [self.query_rows(), sizes.keys] };
        let operands = self.heads(if owns_keys { [k, v, q, dy] } else { [q, dy, k, v] })?;
        let results = self.heads([result, lse])?.map(|it| it.filter(|_| own > 0));

        let tiles = own.div_ceil(OWN_ROWS);
        let split_len = THREADS * recipe.capabilities.loop_limit(7 * self.quads() + 16);
        let filling = (WORKGROUPS / (sizes.batch * sizes.kv_heads * tiles).max(1)).min(others / THREADS);
        let splits = others.div_ceil(split_len).max(filling).max(1);
        if splits > MOST_SPLITS {
            return Err(Refusal::new(format!(
                "takes up to {} keys or queries here, got {others}",
                MOST_SPLITS * split_len
            )));
        }
        let width = 4 * self.quads() + 4;
        let bytes = (own * splits * width).max(4 * self.query_rows()) * size_of::<f32>();
        let parts = self.parts(recipe, &[&operands[..], &results].concat(), bytes);
        let units = |[sequences, groups]: &Part| sequences.len() * groups.len();
        let partials = (splits > 1)
            .then(|| recipe.scratch(parts.iter().map(units).max().unwrap_or(0) * own * splits, width));
        let sinks = Matrix::column(self.p, self.slots.sinks)?.filter(|_| is_forward);
        let pass = |dispatch: Dispatch, part: &Part, has_ranges, writes: bool| {
            let [result, lse] = results.map(|tensor| tensor.and_then(|it| it.part(part)).filter(|_| writes));
            let heads = part[1].start * sizes.group()..part[1].end * sizes.group();
            (self.over(dispatch, part, has_ranges).count("splits", splits))
                .flag("IS_FORWARD", is_forward)
                .flag("OWNS_KEYS", owns_keys)
                .quads("partials", partials)
                .quads("result", result)
                .elements("lse", lse.filter(|_| is_forward))
                .elements("sinks", sinks.filter(|_| writes).map(|sinks| sinks.rows(&heads)))
                .param("strides", strides(&[&operands[..], &results].concat()))
        };
        for part in &parts {
            let tensors = operands.map(|tensor| tensor.and_then(|it| it.part(part)));
            let dispatch = Dispatch::new(&wgsl::ops::ATTENTION, units(part) * tiles * splits);
            recipe.push(
                pass(dispatch, part, is_forward, splits == 1)
                    .flag("DIFFERENTIATES", differentiates)
                    .each_by_quads(["own_first", "own_second", "other_first", "other_second"], tensors)
                    .quads("statistics", statistics.map(|all| self.rows_of(all, part, self.query_rows())))
                    .count("split_len", split_len)
                    .float("scale", move |frame| sizes.scale(frame.scalar(scale)))
                    .float("softcap", move |frame| {
                        Some(frame.scalar(softcap)).filter(|cap| cap.is_finite()).unwrap_or(0.0)
                    }),
            )?;
            if splits > 1 {
                let rows = units(part) * own;
                let dispatch =
                    Dispatch::new(&wgsl::ops::ATTENTION_COMBINE, (rows * self.quads()).div_ceil(THREADS));
                recipe.push(pass(dispatch, part, false, true).count("rows", rows))?;
            }
        }
        Ok(())
    }
}

fn forward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    Attention::of(p)?.push(recipe, attention::Y, None)
}

fn backward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use attention_backward::*;
    let call = Attention::of(p)?;
    let (Sizes { batch, heads, kv_heads, queries, .. }, rows) = (call.sizes, call.query_rows());
    let (statistics, tensors) = (recipe.scratch(batch * kv_heads * rows, 4), call.heads([Y, DY, LSE])?);
    for part in &call.parts(recipe, &tensors, 4 * rows * size_of::<f32>()) {
        let ([y, dy, lse], own) =
            (tensors.map(|it| it.and_then(|it| it.part(part))), call.rows_of(statistics, part, rows));
        let dispatch = call.over(
            Dispatch::new(&wgsl::ops::ATTENTION_STATISTICS, own.rows.div_ceil(THREADS)),
            part,
            true,
        );
        let dispatch =
            dispatch.each_by_quads(["y", "dy", "statistics"], [y, dy, Some(own)]).elements("lse", lse);
        recipe.push(dispatch.param("strides", strides(&tensors)).count("rows", own.rows))?;
    }
    if p.has(DSINKS) {
        let (sums, len) = (recipe.scratch(heads, 1), THREADS * recipe.capabilities.loop_limit(1));
        for sequence in 0..batch.max(1) {
            let own =
                (batch > 0).then(|| call.rows_of(statistics, &[sequence..sequence + 1, 0..kv_heads], rows));
            for run in runs(0..if batch > 0 { queries } else { 0 }, len) {
                recipe.push(
                    (Dispatch::in_teams(&wgsl::ops::ATTENTION_DSINKS, heads, THREADS).run(&run))
                        .count("is_first", usize::from(sequence == 0 && run.start == 0))
                        .count("group", call.sizes.group())
                        .count("queries", queries)
                        .quads("statistics", own)
                        .elements("sums", sums)
                        .elements("sinks", Matrix::column(p, SINKS)?)
                        .elements("dsinks", Matrix::column(p, DSINKS)?),
                )?;
            }
        }
    }
    [DQ, DK, DV].into_iter().try_for_each(|result| call.push(recipe, result, Some(statistics)))
}
