//! The host side of `optimizer.h`.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{Problem, Slot};
use kernary_core::{DType, Refusal};

use super::optimizer_begin;
use super::tensor_list::{self, Batch};
use crate::{Arch, Args, Launch, Recipe, Source, SourceFile, source_file};

/// Elements for each block. On an H200, `lamb bert-large` takes 3110 µs with 4096 and 3151 µs with 8192.
pub(super) const CHUNK: usize = 4096;

/// The header's `Params`, up to its table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Head {
    pub steps: u64,
    pub partials: u64,
    pub ratios: u64,
    pub shard_squares: u64,
    pub whole_squares: u64,
    pub betas: [f32; 2],
    pub grad_share: f32,
    pub square_share: f32,
    pub eps_inside: f32,
    pub eps_outside: f32,
    pub weight_decay: f32,
    pub min_trust: f32,
    pub max_trust: f32,
    pub adapts: u32,
    pub first_tensor: u32,
    pub tensors: u32,
}

/// The lists of tensors, in the order of the header's `Entry`.
const LISTS: [&str; 6] = ["params", "m", "v", "max_v", "grads", "copies"];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    addresses: [u64; LISTS.len()],
    count: u64,
    first_chunk: u32,
    grad_type: u8,
    /// The code of f32 stands for no copy.
    copy_type: u8,
    is_aligned: u16,
}

/// An optimizer step cut into launches that each take a table of tensors. The optimizers name their slots alike.
pub(super) struct Step<'a> {
    arch: &'a Arch,
    problem: &'a Problem,
    lists: [Option<Slot>; LISTS.len()],
    source: Source,
    capacity: usize,
    pub batches: Vec<Batch>,
}

pub(super) fn shared_slot(p: &Problem, name: &str) -> Slot {
    p.op().slot(name).expect("every optimizer has this slot")
}

impl<'a> Step<'a> {
    /// For kernels in which a block takes one chunk.
    pub fn new(arch: &'a Arch, p: &'a Problem, files: &[SourceFile]) -> Result<Self, Refusal> {
        // The same bytes in flight for either dtype. On an H200, `adamw.bf16 bert-large` takes 1289 µs with 2, 1184 with 4.
        Self::tuned(arch, p, files, |source, dtype| {
            source.number("AHEAD", 8 / dtype.size()).number("BLOCKS", 4)
        })
    }

    /// `tune` is given the state's dtype, and defines at least `AHEAD` and `BLOCKS`.
    pub fn tuned(
        arch: &'a Arch,
        p: &'a Problem,
        files: &[SourceFile],
        tune: impl FnOnce(Source, DType) -> Source,
    ) -> Result<Self, Refusal> {
        let has = |name| p.op().slot(name).is_some_and(|slot| p.has(slot));
        let syncs = has("synced_copies");
        let lists =
            LISTS.map(|name| p.op().slot(if syncs && name == "copies" { "synced_copies" } else { name }));
        p.require_contiguous(&lists.into_iter().flatten().collect::<Vec<_>>())?;
        let params = p.operands(shared_slot(p, "params"));
        let dtype = params.first().map_or(DType::F32, |param| param.layout.dtype());
        let capacity = tensor_list::capacity::<Head, Entry>(arch, params.len());
        let headers = [tensor_list::HEADER, optimizer_begin::HEADER, source_file!("optimizer.h")];
        let source = Source::new(&[&headers, files].concat())
            .dtype("STATE_T", dtype)
            .flag("HAS_MAX_V", has("max_v"))
            .flag("HAS_TENSOR_STEPS", has("tensor_steps"))
            .flag("SYNCS_COPIES", syncs)
            .flag("STOCHASTIC", has("stochastic_rounding"))
            .number("CHUNK", CHUNK);
        Ok(Self {
            arch,
            problem: p,
            lists,
            source: tune(source, dtype),
            capacity,
            batches: tensor_list::batches(params, capacity, CHUNK),
        })
    }

    fn table(&self, batch: &Batch) -> Vec<Entry> {
        let entry = |(index, &first_chunk): (usize, &u32)| {
            let operands = self
                .lists
                .map(|slot| self.problem.operands(slot?).get(index).filter(|o| !o.layout.is_empty()));
            let [param, .., grad, copy] = operands;
            Entry {
                addresses: [0; LISTS.len()],
                count: param.map_or(0, |param| param.layout.len() as u64),
                first_chunk,
                grad_type: grad.map_or(0, tensor_list::type_code),
                copy_type: copy.map_or(0, tensor_list::type_code),
                is_aligned: operands.into_iter().flatten().all(tensor_list::is_aligned).into(),
            }
        };
        batch.tensors.clone().zip(&batch.first_chunks).map(entry).collect()
    }

    /// What every optimizer sets alike.
    fn shared_head(&self) -> impl Fn(&Args<'_>) -> Head + Copy + Send + Sync + use<> {
        let slot = |name| shared_slot(self.problem, name);
        let [eps, weight_decay] = ["eps", "weight_decay"].map(slot);
        let betas = ["beta1", "beta2"].map(slot);
        move |args| {
            let betas = betas.map(|slot| args.frame.scalar(slot));
            Head {
                steps: args.scratch(0),
                betas: betas.map(|beta| beta as f32),
                grad_share: (1.0 - betas[0]) as f32,
                square_share: (1.0 - betas[1]) as f32,
                eps_outside: args.scalar(eps),
                weight_decay: args.scalar(weight_decay),
                ..Head::zeroed()
            }
        }
    }

    /// The step's beginning, then `launches` of each batch. `complete` adds the optimizer's own settings to a head.
    pub fn recipe<const N: usize>(
        &self,
        launches: impl Fn(&Batch) -> [Launch; N],
        complete: impl Fn(&Args<'_>, Head) -> Head + Copy + Send + Sync + 'static,
    ) -> Recipe {
        let (shared, lists) = (self.shared_head(), self.lists);
        let add = |recipe: Recipe, launches: &[Launch], first: usize, table: Vec<Entry>| {
            let (first_tensor, tensors) = (first as u32, table.len() as u32);
            let head = move |args: &Args<'_>| complete(args, Head { first_tensor, tensors, ..shared(args) });
            recipe.then_with_table(self.source.clone(), launches, self.capacity, head, move |args| {
                let lists = lists.map(|slot| slot.map_or(&[][..], |slot| args.frame.list(slot)));
                let addresses =
                    |index: usize| lists.map(|list| list.get(index).map_or(0, |mem| mem.address()));
                (first..)
                    .zip(&table)
                    .map(|(index, entry)| Entry { addresses: addresses(index), ..*entry })
                    .collect()
            })
        };
        (self.batches.iter()).fold(optimizer_begin::recipe(self.arch, self.problem), |recipe, batch| {
            add(recipe, &launches(batch), batch.tensors.start, self.table(batch))
        })
    }
}
