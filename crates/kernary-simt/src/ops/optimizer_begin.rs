//! The host side of `optimizer_begin.cu`.

use kernary_core::backend::{MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::{BiasCorrection, adamw};

use super::tensor_list;
use crate::{Arch, Args, Launch, Params, Recipe, Source, fields};

const STEP_BYTES: usize = 24;
/// Small blocks spread the counts over many multiprocessors, which on most cards are slow at f64.
const THREADS: usize = 64;

/// Scratch starts with this many bytes of the header's `Step`s.
pub(super) fn scratch_bytes(p: &Problem) -> usize {
    (STEP_BYTES * (1 + p.operands(Optimizer::of(p.op()).tensor_steps).len())).next_multiple_of(MAX_ALIGNMENT)
}

/// Counts the step, for the call and for each tensor that has a count.
pub(super) fn recipe(arch: &Arch, p: &Problem) -> Recipe {
    let slots = Optimizer::of(p.op());
    let places = [slots.step, slots.tensor_steps].into_iter().flat_map(|slot| {
        let place =
            move |(index, count): (usize, &Operand)| (!count.layout.is_empty()).then_some((slot, index));
        p.operands(slot).iter().enumerate().map(place)
    });
    let places = Vec::from_iter(places);
    let correction = match slots.bias_correction.exists() {
        true => BiasCorrection::of(p, slots.bias_correction),
        false => BiasCorrection::Moments,
    };
    let (seed, maximizes) = (p.integer(slots.seed), *p.op() == adamw::OP && p.has(adamw::MAXIMIZE));
    // The first of LAMB's two calls on shards leaves the counting to the second.
    let (skips_non_finite, advances) = (p.has(slots.skip_non_finite), !p.has(slots.shard_squares));
    let head = |first_count: usize| {
        move |args: &Args<'_>| {
            fields! {
                steps: args.scratch(first_count * STEP_BYTES),
                grad_norm: args.address(slots.grad_norm),
                lr_factor: args.address(slots.lr_factor),
                loss_scale_factor: args.address(slots.loss_scale_factor),
                log_beta1: args.frame.scalar(slots.beta1).ln(),
                log_beta2: args.frame.scalar(slots.beta2).ln(),
                seed,
                lr: args.scalar(slots.lr),
                loss_scale: args.scalar(slots.loss_scale),
                max_grad_norm: args.scalar(slots.max_grad_norm),
                clip_eps: if slots.clip_eps.exists() { args.scalar(slots.clip_eps) } else { adamw::CLIP_EPS as f32 },
                grad_sign: if maximizes { -1f32 } else { 1.0 },
                bias_correction: correction as u32,
                skips_non_finite,
                advances,
            }
        }
    };
    let count = |args: &Args<'_>, place: &Option<(Slot, usize)>| {
        place.map_or(0, |(slot, index)| args.address_in(slot, index))
    };
    let capacity = tensor_list::capacity(arch, places.len(), &head(0), &count);
    let source =
        Source::portable("optimizer_begin.cu").number("THREADS", THREADS).number("CAPACITY", capacity);
    places.chunks(capacity).enumerate().fold(Recipe::default(), |recipe, (batch, places)| {
        let params = Params::of(head(batch * capacity)).array("counts", capacity, places.to_vec(), count);
        recipe.then(
            source.clone(),
            &[Launch::new("begin_step", places.len().div_ceil(THREADS), THREADS)],
            params,
        )
    })
}
