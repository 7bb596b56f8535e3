//! The host side of `optimizer.h`.

use bytemuck::{Pod, Zeroable};
use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};

use super::tensor_list::{self, Batch};
use crate::{Arch, Args, Launch, Recipe, Source, SourceFile, source_file};

/// Scratch starts with the header's `Step`.
pub(super) const STEP_BYTES: usize = 32;

/// The header's `Params`, up to its table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Head {
    pub step: u64,
    pub partials: u64,
    pub ratios: u64,
    pub steps_taken: u64,
    pub grad_norm: u64,
    pub lr_factor: u64,
    pub loss_scale_factor: u64,
    pub log_betas: [f64; 2],
    pub lr: f32,
    pub loss_scale: f32,
    pub max_grad_norm: f32,
    pub clip_eps: f32,
    pub betas: [f32; 2],
    pub grad_share: f32,
    pub square_share: f32,
    pub eps_inside: f32,
    pub eps_outside: f32,
    pub weight_decay: f32,
    pub min_trust: f32,
    pub max_trust: f32,
    pub bias_correction: u32,
    pub adapts: u32,
    pub skips_non_finite: u32,
    pub tensors: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Entry {
    /// In the order of [`Lists`].
    addresses: [u64; 5],
    count: u64,
    first_chunk: u32,
    grad_type: u8,
    /// The code of f32 stands for no copy.
    copy_type: u8,
    is_aligned: u16,
}

/// An optimizer's slots for parameters, first moments, second moments, gradients and copies.
pub(super) type Lists = [Slot; 5];

/// An optimizer step cut into launches that each take a table of tensors.
pub(super) struct Step<'a> {
    problem: &'a Problem,
    lists: Lists,
    source: Source,
    capacity: usize,
    pub batches: Vec<Batch>,
}

impl<'a> Step<'a> {
    pub fn new(arch: &Arch, problem: &'a Problem, lists: Lists, file: SourceFile) -> Result<Self, Refusal> {
        problem.require_contiguous(&lists)?;
        let params = problem.operands(lists[0]);
        let capacity = tensor_list::capacity::<Head, Entry>(arch, params.len());
        let chunk = 4096;
        let source = Source::new(&[tensor_list::HEADER, source_file!("optimizer.h"), file])
            .number("CHUNK", chunk)
            .number("AHEAD", 2)
            .number("BLOCKS", 4);
        Ok(Self { problem, lists, source, capacity, batches: tensor_list::batches(params, capacity, chunk) })
    }

    fn table(&self, batch: &Batch) -> Vec<Entry> {
        let entry = |(index, &first_chunk): (usize, &u32)| {
            let operands = self
                .lists
                .map(|slot| self.problem.operands(slot).get(index).filter(|o| !o.layout.is_empty()));
            let [param, _, _, grad, copy] = operands;
            Entry {
                addresses: [0; 5],
                count: param.map_or(0, |param| param.layout.len() as u64),
                first_chunk,
                grad_type: grad.map_or(0, tensor_list::type_code),
                copy_type: copy.map_or(0, tensor_list::type_code),
                is_aligned: operands.into_iter().flatten().all(tensor_list::is_aligned).into(),
            }
        };
        batch.tensors.clone().zip(&batch.first_chunks).map(entry).collect()
    }

    /// `begin_step`, then `launches` of each batch. `head` also gets the position of the batch's first tensor.
    pub fn recipe<const N: usize>(
        &self,
        launches: impl Fn(&Batch) -> [Launch; N],
        head: impl Fn(&Args<'_>, usize) -> Head + Copy + Send + Sync + 'static,
    ) -> Recipe {
        let (source, lists) = (|| self.source.clone(), self.lists);
        let begin = [Launch::new("begin_step", 1, 1)];
        let start = Recipe::default().then_with_table(
            source(),
            &begin,
            self.capacity,
            move |a| head(a, 0),
            |_| Vec::<Entry>::new(),
        );
        self.batches.iter().fold(start, |recipe, batch| {
            let (table, first, tensors) =
                (self.table(batch), batch.tensors.start, batch.tensors.len() as u64);
            let head = move |args: &Args<'_>| Head { tensors, ..head(args, first) };
            recipe.then_with_table(source(), &launches(batch), self.capacity, head, move |args| {
                let lists = lists.map(|slot| args.frame.list(slot));
                let addresses =
                    |index: usize| lists.map(|list| list.get(index).map_or(0, |mem| mem.address()));
                (first..)
                    .zip(&table)
                    .map(|(index, entry)| Entry { addresses: addresses(index), ..*entry })
                    .collect()
            })
        })
    }
}
