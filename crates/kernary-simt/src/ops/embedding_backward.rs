//! The gradient of an embedding, by sorting.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem};
use kernary_core::ops::embedding_backward::*;

use super::Matrix;
use super::matrix::vector_len;
use crate::{Gpu, Launch, Params, Recipe, Source, fields};

const THREADS: usize = 256;
/// The sorted positions that a thread sums.
const SPAN: usize = 32;
/// Two passes sort a vocabulary of up to 262,143.
const DIGIT_BITS: u32 = 9;
const DIGITS: usize = 1 << DIGIT_BITS;
const MAX_LEN: usize = 1 << 31;
const SORTED_BYTES: usize = 2 * size_of::<u32>();

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("embedding_backward/sorted", &OP, &[DY, INDICES, DTABLE, ACCUMULATE], |_, p| recipe(p))]
}

fn recipe(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[INDICES])?;
    let (dy, dtable, replaces) = (Matrix::of(p, DY)?, Matrix::of(p, DTABLE)?, !p.has(ACCUMULATE));
    let (len, entries, width) = (p.layout(INDICES).len(), dtable.rows.count, dy.rows.width);
    if len.max(entries) > MAX_LEN {
        return Err(Refusal::new(format!(
            "takes up to {MAX_LEN} positions and entries, got {len} and {entries}"
        )));
    }
    let is_whole = |vec| width.is_multiple_of(vec) && dy.is_aligned(vec) && dtable.is_aligned(vec);
    let (vec, spans) = (vector_len(dy.widest_vector(), is_whole), len.div_ceil(SPAN));
    let (vectors, mut end) = (width / vec, 0usize);
    let mut place = |bytes: usize| {
        let start = end.next_multiple_of(2 * MAX_ALIGNMENT);
        end = start + bytes;
        start
    };
    let lists = [(); 2].map(|()| place(len * SORTED_BYTES));
    let counts = place(DIGITS * (len.div_ceil(DIGITS) + 1) * size_of::<u32>());
    let (parts, is_used) = (place(2 * spans * width * size_of::<f32>()), place(entries));

    // A thread clears about four vectors.
    let team = vectors.div_ceil(4).next_power_of_two().min(THREADS);
    let launches = [
        ("clear_marks", usize::from(replaces) * entries),
        ("mark_entries", len),
        ("sum_spans", spans * vectors),
        ("join_parts", spans.saturating_sub(1) * vectors),
        ("clear_unused", usize::from(replaces) * entries * team),
    ];
    let source = (Source::portable("embedding_backward.cu"))
        .dtype("T", dy.dtype)
        .dtype("DST_T", dtable.dtype)
        .dtype("INDEX_T", p.layout(INDICES).dtype())
        .number("SPAN", SPAN)
        .number("THREADS", THREADS)
        .number("VEC", vec);
    let params = Params::of(move |args| {
        fields! {
            dy: args.rows(dy),
            dtable: args.rows(dtable),
            indices: args.address(INDICES),
            sorted: args.scratch(lists[0]),
            parts: args.scratch(parts),
            is_used: if replaces { args.scratch(is_used) } else { 0 },
            fault: args.fault,
            vectors,
            len: len as u32,
            entries: entries as u32,
            team_bits: team.ilog2(),
        }
    });
    let launches = launches.map(|(entry, threads)| Launch::new(entry, threads.div_ceil(THREADS), THREADS));
    Ok(sort(p, entries, lists, counts).then(source, &launches, params).scratch(end))
}

/// Leaves the positions in the first of `lists`. Those and `counts` are offsets in scratch.
fn sort(p: &Problem, entries: usize, lists: [usize; 2], counts: usize) -> Recipe {
    let (len, passes) = (p.layout(INDICES).len(), entries.max(1).ilog2() / DIGIT_BITS + 1);
    let chunks = len.div_ceil(DIGITS);
    let source = Source::portable("radix_sort.cu")
        .dtype("INDEX_T", p.layout(INDICES).dtype())
        .number("THREADS", DIGITS);
    let launches = [("count_digits", chunks), ("scan_counts", 32 * chunks.min(1)), ("place_keys", chunks)];
    let launches = launches.map(|(entry, blocks)| Launch::new(entry, blocks, DIGITS));
    (0..passes).fold(Recipe::default(), |recipe, pass| {
        let to = (passes - 1 - pass) as usize % 2;
        let params = Params::of(move |args| {
            fields! {
                indices: args.address(INDICES),
                from: if pass == 0 { 0 } else { args.scratch(lists[1 - to]) },
                to: args.scratch(lists[to]),
                counts: args.scratch(counts),
                len: len as u32,
                entries: entries as u32,
                chunks: chunks as u32,
                shift: pass * DIGIT_BITS,
            }
        });
        recipe.then(source.clone(), &launches, params)
    })
}
