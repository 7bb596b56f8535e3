//! The norm of a list of tensors.

use bytemuck::{Pod, Zeroable};
use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::grad_norm::{GRADS, NORM, OP};

use super::tensor_list::{self, THREADS};
use crate::{Arch, Args, Gpu, Launch, Recipe, Source, source_file};

const CHUNK: usize = 32768;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("grad_norm/chunks", &OP, &[GRADS, NORM], choose)]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    partials: u64,
    norm: u64,
    earlier_chunks: u64,
    tensors: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    data: u64,
    count: u64,
    first_chunk: u32,
    type_code: u16,
    is_aligned: u16,
}

fn choose(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[GRADS])?;
    let grads = p.operands(GRADS);
    let capacity = tensor_list::capacity::<Head, Entry>(arch, grads.len());
    let source = Source::new(&[tensor_list::HEADER, source_file!("grad_norm.cu")]).number("CHUNK", CHUNK);
    let head = |earlier_chunks: usize, tensors: usize| {
        move |args: &Args<'_>| Head {
            partials: args.scratch(0),
            norm: args.address(NORM),
            earlier_chunks: earlier_chunks as u64,
            tensors: tensors as u64,
        }
    };
    let (mut recipe, mut chunks) = (Recipe::default(), 0);
    for batch in tensor_list::batches(grads, capacity, CHUNK) {
        let table: Vec<_> = (grads[batch.tensors.clone()].iter().zip(batch.first_chunks))
            .map(|(grad, first_chunk)| Entry {
                data: 0,
                count: grad.layout.len() as u64,
                first_chunk,
                type_code: tensor_list::type_code(grad).into(),
                is_aligned: tensor_list::is_aligned(grad).into(),
            })
            .collect();
        let launch = Launch::new("sum_squares", batch.chunks, THREADS);
        recipe = recipe.then_with_table(
            source.clone(),
            &[launch],
            capacity,
            head(chunks, table.len()),
            move |args| {
                let mems = &args.frame.list(GRADS)[batch.tensors.clone()];
                table.iter().zip(mems).map(|(entry, mem)| Entry { data: mem.address(), ..*entry }).collect()
            },
        );
        chunks = chunks.saturating_add(batch.chunks);
    }
    let finish = Launch::new("finish_norm", 1, 1024);
    let recipe =
        recipe.then_with_table(source, &[finish], capacity, head(chunks, 0), |_| Vec::<Entry>::new());
    Ok(recipe.scratch(chunks.saturating_mul(size_of::<f32>())))
}
