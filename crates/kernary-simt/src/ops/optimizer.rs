//! The host side of `optimizer.h`.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::lamb;
use kernary_core::{DType, Refusal};

use super::optimizer_begin;
use super::tensor_list::{self, Batch};
use crate::params::type_code;
use crate::{Arch, Args, Launch, Param, Params, Recipe, Source, fields};

/// Elements for each block. On an H200, `lamb bert-large` takes 3110 µs with 4096 and 3151 µs with 8192.
pub(super) const CHUNK: usize = 4096;

/// The lists of parameters, the three moments, gradients and copies.
type Lists = [Slot; 6];

/// What choose knows of one tensor of a step.
struct Tensor {
    index: usize,
    count: usize,
    first_chunk: u32,
    grad_type: u8,
    /// The code of f32 stands for no copy.
    copy_type: u8,
    is_aligned: u8,
}

impl Tensor {
    fn new(p: &Problem, lists: Lists, index: usize, first_chunk: u32) -> Self {
        let operands = lists.map(|slot| p.operands(slot).get(index).filter(|it| !it.layout.is_empty()));
        let [param, .., grad, copy] = operands;
        Self {
            index,
            count: param.map_or(0, |param| param.layout.len()),
            first_chunk,
            grad_type: grad.map_or(0, |it| type_code(it.layout.dtype())),
            copy_type: copy.map_or(0, |it| type_code(it.layout.dtype())),
            is_aligned: operands.into_iter().flatten().all(tensor_list::is_aligned).into(),
        }
    }

    fn entry(&self, args: &Args<'_>, lists: Lists) -> impl Param + use<> {
        let &Self { index, count, first_chunk, grad_type, copy_type, is_aligned } = self;
        let [param, m, v, max_v, grad, copy] = lists.map(|slot| args.address_in(slot, index));
        fields! { param, m, v, max_v, grad, copy, count, first_chunk, grad_type, copy_type, is_aligned }
    }
}

/// What the header's `Params` has before its table.
#[derive(Clone, Copy)]
struct Settings {
    slots: &'static Optimizer,
    /// Where in scratch LAMB has its chunks' sums, and its trust ratios unless the call keeps them.
    partials_at: usize,
    ratios_at: Option<usize>,
    is_lamb: bool,
    averages_grads: bool,
    is_eps_inside: bool,
    adapts: bool,
}

impl Settings {
    fn head(self, args: &Args<'_>, first_tensor: usize, tensors: usize) -> impl Param + use<> {
        let Self { slots, .. } = self;
        let [beta1, beta2] = [slots.beta1, slots.beta2].map(|slot| args.frame.scalar(slot));
        let ratios = self.ratios_at.map_or_else(|| args.address(slots.trust_ratios), |at| args.scratch(at));
        let of_lamb = |slot| if self.is_lamb { args.scalar(slot) } else { 0.0 };
        let eps = args.scalar(slots.eps);
        fields! {
            steps: args.scratch(0),
            partials: args.scratch(self.partials_at),
            ratios: ratios + (first_tensor * size_of::<f32>()) as u64,
            shard_squares: args.address(slots.shard_squares),
            whole_squares: args.address(slots.whole_squares),
            beta1: beta1 as f32,
            beta2: beta2 as f32,
            grad_share: if self.averages_grads { (1.0 - beta1) as f32 } else { 1.0 },
            square_share: (1.0 - beta2) as f32,
            eps_inside: if self.is_eps_inside { eps } else { 0.0 },
            eps_outside: if self.is_eps_inside { 0.0 } else { eps },
            weight_decay: args.scalar(slots.weight_decay),
            min_trust: of_lamb(lamb::MIN_TRUST),
            max_trust: of_lamb(lamb::MAX_TRUST),
            adapts: self.adapts,
            first_tensor: first_tensor as u32,
            tensors: tensors as u32,
        }
    }
}

/// An optimizer step cut into launches that each take a table of tensors.
pub(super) struct Step<'a> {
    arch: &'a Arch,
    problem: &'a Problem,
    lists: Lists,
    settings: Settings,
    source: Source,
    capacity: usize,
    scratch_bytes: usize,
    pub batches: Vec<Batch>,
}

impl<'a> Step<'a> {
    /// For kernels in which a block takes one chunk.
    pub fn new(arch: &'a Arch, p: &'a Problem, file: &'static str) -> Result<Self, Refusal> {
        // The same bytes in flight for either dtype. On an H200, `adamw.bf16 bert-large` takes 1289 µs with 2, 1184 with 4.
        Self::tuned(arch, p, |dtype| {
            Source::portable(file).number("AHEAD", 8 / dtype.size()).number("BLOCKS", 4)
        })
    }

    /// `source` is given the state's dtype, and defines `AHEAD` and what its own file lists.
    pub fn tuned(
        arch: &'a Arch,
        p: &'a Problem,
        source: impl FnOnce(DType) -> Source,
    ) -> Result<Self, Refusal> {
        let slots = Optimizer::of(p.op());
        let copies = if p.has(slots.synced_copies) { slots.synced_copies } else { slots.copies };
        let lists = [slots.params, slots.m, slots.v, slots.max_v, slots.grads, copies];
        p.require_contiguous(&lists)?;
        p.require_contiguous(&[slots.trust_ratios, slots.shard_squares, slots.whole_squares])?;
        let (params, is_lamb) = (p.operands(slots.params), *p.op() == lamb::OP);
        let has = |slot| is_lamb && p.has(slot);
        let mut settings = Settings {
            slots,
            partials_at: optimizer_begin::scratch_bytes(p),
            ratios_at: None,
            is_lamb,
            averages_grads: !has(lamb::NO_GRAD_AVERAGING),
            is_eps_inside: has(lamb::EPS_INSIDE_SQRT),
            adapts: !has(lamb::ADAPT_ONLY_WITH_DECAY) || has(lamb::WEIGHT_DECAY),
        };
        let (head, entry) = (
            |args: &Args<'_>| settings.head(args, 0, 0),
            |args: &Args<'_>, it: &Tensor| it.entry(args, lists),
        );
        let capacity = tensor_list::capacity(arch, params.len(), &head, &entry);
        let batches = tensor_list::batches(params, capacity, CHUNK);

        let mut scratch_bytes = settings.partials_at;
        if is_lamb {
            // The batches run one after another, so they share the room for two sums a chunk.
            let chunks = batches.iter().map(|batch| batch.chunks).max().unwrap_or(0);
            let ratios_at = chunks.saturating_mul(2 * size_of::<f32>()).saturating_add(scratch_bytes);
            settings.ratios_at = (!p.has(slots.trust_ratios)).then_some(ratios_at);
            scratch_bytes = ratios_at.saturating_add(params.len() * size_of::<f32>());
        }
        let dtype = params.first().map_or(DType::F32, |param| param.layout.dtype());
        let source = (source(dtype).dtype("STATE_T", dtype))
            .flag("HAS_MAX_V", p.has(slots.max_v))
            .flag("HAS_TENSOR_STEPS", p.has(slots.tensor_steps))
            .flag("SYNCS_COPIES", p.has(slots.synced_copies))
            .flag("STOCHASTIC", p.has(slots.stochastic_rounding))
            .number("CHUNK", CHUNK)
            .number("CAPACITY", capacity);
        Ok(Self { arch, problem: p, lists, settings, source, capacity, scratch_bytes, batches })
    }

    /// The step's beginning, then `launches` of each batch.
    pub fn recipe<const N: usize>(&self, launches: impl Fn(&Batch) -> [Launch; N]) -> Recipe {
        let &Self { problem, lists, settings, .. } = self;
        let add = |recipe: Recipe, batch: &Batch| {
            let (first, count) = (batch.tensors.start, batch.tensors.len());
            let tensors = (first..)
                .zip(&batch.first_chunks)
                .map(|(index, &chunk)| Tensor::new(problem, lists, index, chunk));
            let params = Params::of(move |args| settings.head(args, first, count)).array(
                "table",
                self.capacity,
                tensors.collect(),
                move |args, tensor| tensor.entry(args, lists),
            );
            recipe.then(self.source.clone(), &launches(batch), params)
        };
        self.batches.iter().fold(optimizer_begin::recipe(self.arch, problem), add).scratch(self.scratch_bytes)
    }
}
