//! One step over borrowed tensors, as plans. [`Optimizer`](super::Optimizer), [`Sharded`](super::Sharded) and the
//! Python package differ only in who owns the state, and in the collectives that they put between the [`Stages`].

mod groups;
mod staging;

pub use self::groups::{Groups, state_dtype};
use self::staging::{Gradient, Staging};
use super::arena::Rooms;
use crate::backend::OpDef;
use crate::ops::GradNorm;
use crate::ops::families::Optimizer as Slots;
use crate::{Call, DType, Device, Error, Input, Output, Plan, Result, View, ViewMut};

/// Odd, so that no two groups share a seed, and large, so that neither do those of runs with nearby seeds.
const SEED_STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The settings of a step's groups.
pub trait Hyperparameters {
    /// The op with the options of `group`, which counts in `step`. Its lists are set later.
    fn call<'a>(&'a self, group: usize, step: Output<'a>) -> Result<Call<'a>>;

    /// The seed, if bf16 state is rounded stochastically.
    fn rounding_seed(&self, group: usize) -> Option<u64>;
}

/// A parameter with its state, which is in its [`state_dtype`]. The tensors may have any strides.
#[derive(Debug)]
pub struct Param<'a> {
    pub value: ViewMut<'a>,
    /// Without one, the step passes over the parameter.
    pub grad: Option<View<'a>>,
    pub m: ViewMut<'a>,
    pub v: ViewMut<'a>,
    /// For AMSGrad.
    pub max_v: Option<ViewMut<'a>>,
    pub master: Option<ViewMut<'a>>,
    /// Receives an f32 parameter's new value in 16 bits.
    pub copy: Option<ViewMut<'a>>,
    /// The steps that it has taken, which decide its bias correction.
    pub count: ViewMut<'a>,
}

/// The tensors of a step that belong to no one parameter.
#[derive(Debug)]
pub struct Common<'a> {
    /// A count of steps for each part of the [`Groups`].
    pub counts: Vec<ViewMut<'a>>,
    /// The norm for each group that clips or skips, and has none of its own.
    pub grad_norm: Option<ViewMut<'a>>,
    /// Whether [`Stages::prepare`] writes that of these gradients to it.
    pub measures_norm: bool,
    /// For LAMB, `[params]` in the groups' [`order`](Groups::order).
    pub trust_ratios: Option<ViewMut<'a>>,
    /// For LAMB on shards, `[params, 2]` in that order.
    pub squares: Option<ViewMut<'a>>,
    /// At least [`Step::staging_bytes`].
    pub staging: ViewMut<'a>,
    /// The groups of other ranks or devices that come before these, and whose rounding noise these must not repeat.
    pub earlier_groups: usize,
}

/// A step's plans. A caller with shards adds up the norm after `prepare`, and the squares after `measure`.
#[derive(Debug)]
pub struct Stages {
    /// Dense copies of strided tensors, and the gradients' norm. It changes no parameter or state.
    pub prepare: Vec<Plan>,
    /// LAMB's first call for each part, on shards.
    pub measure: Vec<Plan>,
    /// The call that changes the parameters for each part, and then the copies back.
    pub update: Vec<Plan>,
}

/// A step that is yet to be planned.
#[derive(Debug)]
pub struct Step<'a> {
    op: &'static OpDef,
    groups: &'a Groups,
    params: Vec<Param<'a>>,
    staging_bytes: usize,
}

impl<'a> Step<'a> {
    /// `params` are those of `groups`.
    pub fn new(op: &'static OpDef, groups: &'a Groups, mut params: Vec<Param<'a>>) -> Result<Self> {
        let bytes =
            |params: &[Param<'_>]| params.iter().map(Param::staging_bytes).fold(0, usize::saturating_add);
        let mut staging_bytes = bytes(&params);
        if staging_bytes > 0 {
            params = params.into_iter().map(Param::in_memory_order).collect::<Result<_>>()?;
            staging_bytes = bytes(&params);
        }
        Ok(Self { op, groups, params, staging_bytes })
    }

    /// The room that dense copies take.
    pub fn staging_bytes(&self) -> usize {
        self.staging_bytes
    }

    /// Checks and builds every call, and queues none.
    pub fn plan(
        self,
        device: &'a Device,
        settings: &impl Hyperparameters,
        common: Common<'a>,
    ) -> Result<Stages> {
        let Common { mut counts, mut grad_norm, mut trust_ratios, mut squares, .. } = common;
        let (slots, Self { op, groups, params, staging_bytes }) = (Slots::of(self.op), self);
        let mut staging =
            Staging { device, rooms: Rooms::new(common.staging), before: vec![], after: vec![] };
        let mut parts: Vec<_> = groups.sizes().into_iter().map(Lists::with_capacity).collect();
        for (index, (param, &part)) in params.into_iter().zip(&groups.part_of_param).enumerate() {
            if let Some(grad) = param.grad.filter(|_| staging_bytes == 0) {
                parts[part].push(param, Gradient::Given(grad), &mut staging)?;
                continue;
            }
            let (param, grad) = staging.stage(param).map_err(|error| match error {
                Error::Invalid { message, .. } => {
                    Error::invalid(op.name(), format!("for `params[{index}]`, {message}"))
                }
                other => other,
            })?;
            parts[part].push(param, grad, &mut staging)?;
        }

        let mut stages = Stages { prepare: staging.before, measure: vec![], update: vec![] };
        if let Some(norm) = grad_norm.as_mut().filter(|_| common.measures_norm) {
            let grads = parts.iter().flat_map(|part| &part.grads).map(Gradient::view);
            stages.prepare.push(device.plan(GradNorm::new(grads, norm.view_mut()))?);
        }
        let mut start = 0;
        for ((part, lists), count) in groups.parts.iter().zip(&mut parts).zip(&mut counts) {
            let len = lists.grads.len();
            let mut plan = |is_first: bool, squares: Option<&mut ViewMut<'_>>| {
                let mut call = lists.set(slots, settings.call(part.group, count.view_mut().into())?);
                if let Some(norm) = &grad_norm {
                    call = with_norm(call, norm.view().into());
                }
                if let Some(seed) = settings.rounding_seed(part.group).filter(|_| part.dtype == DType::Bf16) {
                    // The op tells tensors apart only within its own list.
                    let offset = SEED_STRIDE.wrapping_mul((common.earlier_groups + part.group) as u64);
                    let seed = seed.wrapping_add(offset).cast_signed();
                    call = call.integer(slots.stochastic_rounding, 1).integer(slots.seed, seed);
                }
                if let Some(ratios) = &mut trust_ratios {
                    call = call.output(slots.trust_ratios, ratios.view_mut().narrow(0, start, len)?);
                }
                match squares.map(|squares| squares.view_mut().narrow(0, start, len)).transpose()? {
                    Some(squares) if is_first => device.plan(call.output(slots.shard_squares, squares)),
                    Some(squares) => device.plan(call.input(slots.whole_squares, squares.view())),
                    None => device.plan(call),
                }
            };
            if squares.is_some() {
                stages.measure.push(plan(true, squares.as_mut())?);
            }
            stages.update.push(plan(false, squares.as_mut())?);
            start += len;
        }
        stages.update.extend(staging.after);
        Ok(stages)
    }
}

/// Gives `norm` to a call that clips or skips, and has none.
pub(super) fn with_norm<'a>(call: Call<'a>, norm: Input<'a>) -> Call<'a> {
    let (problem, slots) = (call.problem(), Slots::of(call.problem().op()));
    let is_needed = problem.has(slots.max_grad_norm) || problem.has(slots.skip_non_finite);
    if is_needed && !problem.has(slots.grad_norm) { call.input(slots.grad_norm, norm) } else { call }
}

/// The lists of one call.
#[derive(Default)]
struct Lists<'a> {
    params: Vec<ViewMut<'a>>,
    grads: Vec<Gradient<'a>>,
    m: Vec<ViewMut<'a>>,
    v: Vec<ViewMut<'a>>,
    max_v: Vec<ViewMut<'a>>,
    copies: Vec<ViewMut<'a>>,
    synced_copies: Vec<ViewMut<'a>>,
    counts: Vec<ViewMut<'a>>,
}

impl<'a> Lists<'a> {
    fn with_capacity(len: usize) -> Self {
        let [params, m, v, counts] = [len; 4].map(Vec::with_capacity);
        Self { params, grads: Vec::with_capacity(len), m, v, counts, ..Self::default() }
    }

    /// Inlined, since a `Param` is over a kilobyte to move.
    #[inline(always)]
    fn push(&mut self, param: Param<'a>, grad: Gradient<'a>, staging: &mut Staging<'a>) -> Result<()> {
        // A parameter with a master gives way to it, and becomes the copy.
        let (updated, synced) = match param.master {
            Some(master) => (master, Some(param.value)),
            None => (param.value, None),
        };
        self.params.push(updated);
        if synced.is_some() || !self.synced_copies.is_empty() {
            // An empty tensor stands for no copy.
            while self.synced_copies.len() + usize::from(synced.is_some()) < self.params.len() {
                self.synced_copies.push(staging.empty(DType::F16)?);
            }
            self.synced_copies.extend(synced);
        }
        self.grads.push(grad);
        self.m.push(param.m);
        self.v.push(param.v);
        self.max_v.extend(param.max_v);
        self.copies.extend(param.copy);
        self.counts.push(param.count);
        Ok(())
    }

    fn set<'c>(&'c mut self, slots: &Slots, call: Call<'c>) -> Call<'c> {
        let mut call = call.inputs(slots.grads, self.grads.iter().map(Gradient::view));
        for (slot, list) in [
            (slots.params, &mut self.params),
            (slots.m, &mut self.m),
            (slots.v, &mut self.v),
            (slots.max_v, &mut self.max_v),
            (slots.copies, &mut self.copies),
            (slots.synced_copies, &mut self.synced_copies),
            (slots.tensor_steps, &mut self.counts),
        ] {
            if !list.is_empty() || slot.is_required() {
                call = call.outputs(slot, list.iter_mut().map(ViewMut::view_mut));
            }
        }
        call
    }
}
