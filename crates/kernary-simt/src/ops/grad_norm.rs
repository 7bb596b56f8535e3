//! The norm of a list of tensors.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::grad_norm::{GRADS, NORM, OP};

use super::tensor_list::{self, THREADS};
use crate::params::type_code;
use crate::{Arch, Args, Gpu, Launch, Params, Recipe, Source, fields};

const CHUNK: usize = 32768;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("grad_norm/chunks", &OP, &[GRADS, NORM], choose)]
}

fn choose(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[GRADS])?;
    let grads = p.operands(GRADS);
    let head = |earlier_chunks: usize, tensors: usize| move |args: &Args<'_>| fields! { partials: args.scratch(0), norm: args.address(NORM), earlier_chunks, tensors };
    let described = |index: usize, first_chunk: u32| {
        let grad = &grads[index];
        let (dtype, is_aligned) = (type_code(grad.layout.dtype()), u8::from(tensor_list::is_aligned(grad)));
        (index, grad.layout.len(), first_chunk, [dtype, is_aligned])
    };
    let entry =
        |args: &Args<'_>,
         &(index, count, first_chunk, [dtype, is_aligned]): &(usize, usize, u32, [u8; 2])| {
            fields! { data: args.address_in(GRADS, index), count, first_chunk, dtype, is_aligned }
        };
    let capacity = tensor_list::capacity(arch, grads.len(), &head(0, 0), &entry);
    let source = Source::portable("grad_norm.cu").number("CHUNK", CHUNK).number("CAPACITY", capacity);
    let params =
        |chunks, table: Vec<_>| Params::of(head(chunks, table.len())).array("table", capacity, table, entry);
    let (mut recipe, mut chunks) = (Recipe::default(), 0);
    for batch in tensor_list::batches(grads, capacity, CHUNK) {
        let table = batch.tensors.zip(batch.first_chunks).map(|(index, first)| described(index, first));
        let launch = Launch::new("sum_squares", batch.chunks, THREADS);
        recipe = recipe.then(source.clone(), &[launch], params(chunks, table.collect()));
        chunks = chunks.saturating_add(batch.chunks);
    }
    let recipe = recipe.then(source, &[Launch::new("finish_norm", 1, 1024)], params(chunks, Vec::new()));
    Ok(recipe.scratch(chunks.saturating_mul(size_of::<f32>())))
}
