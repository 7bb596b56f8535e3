//! Sorting the tokens' choices by expert.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::expert_routing::*;

use crate::{Gpu, Launch, Recipe, Source, fields};

const CHUNK: usize = 512;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("expert_routing/counting", &OP, OP.slots_through(PLACES), |_, p| choose(p))]
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(OP.slots())?;
    let (index, experts) = (p.layout(TOP_K_INDEX), p.layout(ENDS).len());
    let (chunks, stride) = (index.len().div_ceil(CHUNK), experts + 3);
    let launches = [
        Launch::new("rank_choices", chunks, CHUNK),
        Launch::new("add_counts", 1, 1024),
        Launch::new("place_choices", chunks, CHUNK),
    ];
    let source = Source::portable("expert_routing.cu").dtype("INDEX_T", index.dtype()).number("CHUNK", CHUNK);
    let [len, each, expert_count, chunk_count] =
        [index.len(), index.shape()[1], experts, chunks].map(|count| count as u32);
    let recipe = Recipe::of(source, &launches, move |args| {
        let [index, ends, choices, tokens, places] =
            [TOP_K_INDEX, ENDS, CHOICES, TOKENS, PLACES].map(|slot| args.address(slot));
        let counts = fields! { data: args.scratch(0), stride };
        fields! { index, ends, choices, tokens, places, counts, fault: args.fault, len, each, experts: expert_count, chunks: chunk_count }
    });
    Ok(recipe.scratch((chunks + 1) * stride * size_of::<u32>()))
}
