//! The host side of `optimizer_begin.cu`.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{MAX_ALIGNMENT, Operand, Problem};
use kernary_core::ops::{BiasCorrection, adamw};

use super::optimizer::shared_slot;
use super::tensor_list;
use crate::{Arch, Args, Launch, Recipe, Source, SourceFile, source_file};

pub(super) const HEADER: SourceFile = source_file!("optimizer_step.h");
const STEP_BYTES: usize = 24;
/// Small blocks spread the counts over many multiprocessors, which on most cards are slow at f64.
const THREADS: usize = 64;

/// The kernel's `Params`, up to its table.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    steps: u64,
    grad_norm: u64,
    lr_factor: u64,
    loss_scale_factor: u64,
    log_betas: [f64; 2],
    seed: i64,
    lr: f32,
    loss_scale: f32,
    max_grad_norm: f32,
    clip_eps: f32,
    grad_sign: f32,
    bias_correction: u32,
    skips_non_finite: u32,
    advances: u32,
}

/// Scratch starts with this many bytes of the header's `Step`s.
pub(super) fn scratch_bytes(p: &Problem) -> usize {
    (STEP_BYTES * (1 + p.operands(shared_slot(p, "tensor_steps")).len())).next_multiple_of(MAX_ALIGNMENT)
}

/// Counts the step, for the call and for each tensor that has a count.
pub(super) fn recipe(arch: &Arch, p: &Problem) -> Recipe {
    let lists = ["step", "tensor_steps"].map(|name| shared_slot(p, name));
    let places = lists.into_iter().flat_map(|slot| {
        let place =
            move |(index, count): (usize, &Operand)| (!count.layout.is_empty()).then_some((slot, index));
        p.operands(slot).iter().enumerate().map(place)
    });
    let (places, head) = (Vec::from_iter(places), head(p));
    let capacity = tensor_list::capacity::<Head, u64>(arch, places.len());
    let source = Source::new(&[HEADER, source_file!("optimizer_begin.cu")]).number("THREADS", THREADS);
    places.chunks(capacity).enumerate().fold(Recipe::default(), |recipe, (batch, places)| {
        let (launch, places) =
            (Launch::new("begin_step", places.len().div_ceil(THREADS), THREADS), places.to_vec());
        recipe.then_with_table(
            source.clone(),
            &[launch],
            capacity,
            move |args| Head { steps: args.scratch(batch * capacity * STEP_BYTES), ..head(args) },
            move |args| {
                let address = |(slot, index): (_, usize)| args.frame.list(slot)[index].address();
                places.iter().map(|place| place.map_or(0, address)).collect()
            },
        )
    })
}

fn head(p: &Problem) -> impl Fn(&Args<'_>) -> Head + Copy + Send + Sync + use<> {
    let (slot, has) = (|name| shared_slot(p, name), |name| p.op().slot(name).is_some_and(|slot| p.has(slot)));
    let [grad_norm, lr_factor, loss_scale_factor] = ["grad_norm", "lr_factor", "loss_scale_factor"].map(slot);
    let [lr, loss_scale, max_grad_norm] = ["lr", "loss_scale", "max_grad_norm"].map(slot);
    let (betas, clip_eps) = (["beta1", "beta2"].map(slot), p.op().slot("clip_eps"));
    let correction =
        p.op().slot("bias_correction").map_or(BiasCorrection::Moments, |slot| BiasCorrection::of(p, slot));
    let fixed = Head {
        seed: p.integer(slot("seed")),
        grad_sign: if has("maximize") { -1.0 } else { 1.0 },
        bias_correction: correction as u32,
        skips_non_finite: has("skip_non_finite").into(),
        // The first of LAMB's two calls on shards leaves the counting to the second.
        advances: (!has("shard_squares")).into(),
        ..Head::zeroed()
    };
    move |args| Head {
        grad_norm: args.address(grad_norm),
        lr_factor: args.address(lr_factor),
        loss_scale_factor: args.address(loss_scale_factor),
        log_betas: betas.map(|beta| args.frame.scalar(beta).ln()),
        lr: args.scalar(lr),
        loss_scale: args.scalar(loss_scale),
        max_grad_norm: args.scalar(max_grad_norm),
        clip_eps: clip_eps.map_or(adamw::CLIP_EPS as f32, |slot| args.scalar(slot)),
        ..fixed
    }
}
