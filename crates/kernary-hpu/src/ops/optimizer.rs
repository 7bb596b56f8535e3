//! LAMB and AdamW. Synapse has no kernel for LAMB, and its AdamW compiles the hyperparameters in.
//!
//! One small graph advances the step count and works out the numbers that every tensor shares. A graph for each
//! batch of tensors follows, which knows nothing of a tensor's place in the list.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::{adamw, lamb};

use super::noise::{self, Lane};
use super::tensor_list::batches;
use super::{OpGraph, countable};
use crate::graph::{Elem, Float, Home, Int, Mask, Region, Wide};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 2] {
    let lamb = {
        use lamb::*;
        let slots = &[
            PARAMS,
            GRADS,
            M,
            V,
            STEP,
            COPIES,
            TRUST_RATIOS,
            GRAD_NORM,
            LR_FACTOR,
            LOSS_SCALE_FACTOR,
            LR,
            BETA1,
            BETA2,
            EPS,
            WEIGHT_DECAY,
            LOSS_SCALE,
            MAX_GRAD_NORM,
            CLIP_EPS,
            MIN_TRUST,
            MAX_TRUST,
            BIAS_CORRECTION,
            EPS_INSIDE_SQRT,
            ADAPT_ONLY_WITH_DECAY,
            NO_GRAD_AVERAGING,
            SKIP_NON_FINITE,
            STOCHASTIC_ROUNDING,
            SEED,
            SHARD_SQUARES,
            WHOLE_SQUARES,
        ];
        OpGraph::new("lamb/elementary", &OP, slots, |s| optimize(s, lamb_rates, lamb_update)).only_if(|p| {
            p.require_contiguous(&[SHARD_SQUARES, WHOLE_SQUARES])?;
            has_countable_noise(p)
        })
    };
    let adamw = {
        use adamw::*;
        let slots = &[
            PARAMS,
            GRADS,
            M,
            V,
            STEP,
            COPIES,
            MAX_V,
            GRAD_NORM,
            LR_FACTOR,
            LOSS_SCALE_FACTOR,
            LR,
            BETA1,
            BETA2,
            EPS,
            WEIGHT_DECAY,
            LOSS_SCALE,
            MAX_GRAD_NORM,
            MAXIMIZE,
            SKIP_NON_FINITE,
            STOCHASTIC_ROUNDING,
            SEED,
        ];
        OpGraph::new("adamw/elementary", &OP, slots, |s| optimize(s, adamw_rates, adamw_update))
            .only_if(has_countable_noise)
    };
    [lamb, adamw]
}

fn has_countable_noise(p: &Problem) -> Result<(), Refusal> {
    let longest = p.operands(lamb::PARAMS).iter().map(|param| param.layout.len()).max();
    match longest.filter(|_| p.op().slot("stochastic_rounding").is_some_and(|slot| p.has(slot))) {
        Some(len) => countable(lamb::PARAMS, "elements in a tensor for stochastic rounding", len),
        None => Ok(()),
    }
}

/// The numbers that are the same for every element of a step, each `[1]`.
#[derive(Clone, Copy)]
struct Rates<'g> {
    /// What the gradients are divided by.
    divisor: Float<'g>,
    /// What each moment keeps of itself, and takes of the gradient or its square.
    betas: [Float<'g>; 2],
    gains: [Float<'g>; 2],
    /// What each moment is divided by.
    corrections: [Float<'g>; 2],
    lr: Float<'g>,
    eps: Float<'g>,
    weight_decay: Float<'g>,
    trust_bounds: [Float<'g>; 2],
}

impl<'g> Rates<'g> {
    const COUNT: usize = 12;

    /// For step number `t`, with no bounds on the trust.
    fn new(s: &'g Step<'_>, t: Float<'g>, clip_eps: Float<'g>) -> Self {
        let [lr, lr_factor, eps, weight_decay] = s.slots(["lr", "lr_factor", "eps", "weight_decay"]);
        let [scale, scale_factor, norm, limit] =
            s.slots(["loss_scale", "loss_scale_factor", "grad_norm", "max_grad_norm"]);
        let times = |scalar, factor| s.vector(factor).into_iter().fold(s.scalar(scalar), |a, b| a * b);
        let mut divisor = times(scale, scale_factor);
        if let Some(norm) = s.vector(norm).filter(|_| s.p.has(limit)) {
            divisor =
                divisor * (norm.div_precise(divisor) + clip_eps).div_precise(s.scalar(limit)).at_least(1.0);
        }
        let betas = s.slots(["beta1", "beta2"]);
        Self {
            divisor,
            betas: betas.map(|beta| s.scalar(beta)),
            gains: betas.map(|beta| s.derived(beta, |beta| 1.0 - beta)),
            corrections: betas.map(|beta| -(t * s.derived(beta, f64::ln)).expm1()),
            lr: times(lr, lr_factor),
            eps: s.epsilon(eps),
            weight_decay: s.scalar(weight_decay),
            trust_bounds: [0.0, f32::INFINITY].map(|bound| s.constant(bound)),
        }
    }

    fn joined(self) -> Float<'g> {
        let Self { divisor, betas, gains, corrections, lr, eps, weight_decay, trust_bounds } = self;
        Float::concat(
            0,
            &[betas, gains, corrections, trust_bounds, [divisor, lr], [eps, weight_decay]].concat(),
        )
    }

    fn split(joined: Float<'g>) -> Self {
        let pair = |at: usize| [2 * at, 2 * at + 1].map(|at| joined.slice(0, at..at + 1));
        let [betas, gains, corrections, trust_bounds, [divisor, lr], [eps, weight_decay]] =
            std::array::from_fn(pair);
        Self { divisor, betas, gains, corrections, lr, eps, weight_decay, trust_bounds }
    }
}

/// One position in the lists.
struct Member<'g> {
    s: &'g Step<'g>,
    index: usize,
    rates: Rates<'g>,
    /// Each element's noise, if rounding is stochastic.
    noise: Option<[Int<'g>; 4]>,
}

impl<'g> Member<'g> {
    fn read(&self, list: Slot) -> Float<'g> {
        let region = self.s.member(list, self.index);
        self.s.load(&region, &[region.len()]).float()
    }

    /// The new moments, before any rounding.
    fn moments(&self) -> [Float<'g>; 2] {
        let Rates { divisor, betas, gains, .. } = self.rates;
        let [grad, m, v] = self.s.slots(["grads", "m", "v"]).map(|list| self.read(list));
        let g = grad.div_by_large(divisor);
        [betas[0] * m + gains[0] * g, betas[1] * v + gains[1] * g * g]
    }

    /// Writes a tensor of the state, and returns what it then holds.
    fn update(&self, list: Slot, lane: Lane, value: Float<'g>) -> Float<'g> {
        let region = self.s.member(list, self.index);
        let value = self.noise.map_or(value, |noise| noise::round(value, noise, lane));
        self.write(&region, value);
        value.rounded(region.elem)
    }

    /// Writes the new parameters, and their copy if they have one.
    fn finish(&self, p: Float<'g>) {
        let [params, copies] = self.s.slots(["params", "copies"]);
        self.update(params, Lane::Parameter, p);
        if self.s.p.operands(copies).get(self.index).is_some_and(|copy| !copy.layout.is_empty()) {
            self.write(&self.s.member(copies, self.index), p);
        }
    }

    fn write(&self, region: &Region, value: Float<'g>) {
        let (s, new) = (self.s, value.cast(region.elem));
        s.put(region, is_taken(s).map_or(new, |is_taken| is_taken.select(new, s.load(region, &new.shape()))));
    }
}

/// Whether the step is taken, if it can be skipped.
fn is_taken<'g>(s: &'g Step<'_>) -> Option<Mask<'g>> {
    let [norm, skips] = s.slots(["grad_norm", "skip_non_finite"]);
    s.vector(norm).filter(|_| s.flag(skips)).map(Float::is_finite)
}

fn optimize(s: &Step<'_>, rates: for<'g> fn(&'g Step<'_>, Float<'g>) -> Rates<'g>, update: fn(&Member<'_>)) {
    let [params, grads, copies, step] = s.slots(["params", "grads", "copies", "step"]);
    let [stochastic, seed] = s.slots(["stochastic_rounding", "seed"]);
    let shared = s.buffer(Elem::F32, Rates::COUNT);
    let keys = s.flag(stochastic).then(|| s.buffer(Elem::I32, s.p.operands(params).len()));
    s.earlier(|s| {
        let taken = s.integers(step);
        let t = Wide::select(taken.high.less(0), Wide::constant(s, 0), taken).successor();
        // The first of LAMB's two calls on shards leaves the counting to the second.
        if !s.p.op().slot("shard_squares").is_some_and(|slot| s.p.has(slot)) {
            s.put(
                &s.region(step),
                is_taken(s).map_or(t, |is_taken| Wide::select(is_taken, t, taken)).words(),
            );
        }
        s.put(&shared, rates(s, t.float()).joined().raw());
        if let Some(keys) = &keys {
            s.put(keys, noise::keys(s.p.integer(seed), t.low, s.range(keys.len())).raw());
        }
    });
    for batch in batches(s.p, &[params, grads, copies]) {
        s.earlier(|s| {
            let rates = Rates::split(s.load(&shared, &[Rates::COUNT]).float());
            for index in batch {
                let key = keys.as_ref().map(|keys| s.load(&keys.element(index), &[1]).int());
                let noise = key.map(|key| noise::lanes(key, s.range(s.member(params, index).len())));
                update(&Member { s, index, rates, noise });
            }
        });
    }
}

fn lamb_rates<'g>(s: &'g Step<'_>, t: Float<'g>) -> Rates<'g> {
    use lamb::*;
    let (mut rates, one) = (Rates::new(s, t, s.scalar(CLIP_EPS)), s.constant(1.0));
    let ([c1, c2], correction) = (rates.corrections, BiasCorrection::of(s.p, BIAS_CORRECTION));
    if correction == BiasCorrection::StepSize {
        rates.lr = rates.lr * c2.sqrt() / c1;
    }
    if correction != BiasCorrection::Moments {
        rates.corrections = [one; 2];
    }
    if s.flag(NO_GRAD_AVERAGING) {
        rates.gains[0] = one;
    }
    Rates { trust_bounds: [MIN_TRUST, MAX_TRUST].map(|bound| s.scalar(bound)), ..rates }
}

fn lamb_update(member: &Member<'_>) {
    use lamb::*;
    let Rates { corrections: [c1, c2], lr, eps, weight_decay, trust_bounds: [least, most], .. } =
        member.rates;
    let (s, p) = (member.s, member.read(PARAMS));
    let [m, v] = if s.p.has(WHOLE_SQUARES) {
        [M, V].map(|list| member.read(list))
    } else {
        let [m, v] = member.moments();
        [member.update(M, Lane::M, m), member.update(V, Lane::V, v)]
    };
    let denominator = if s.flag(EPS_INSIDE_SQRT) { (v / c2 + eps).sqrt() } else { (v / c2).sqrt() + eps };
    let u = (m / c1).over(denominator) + weight_decay * p;

    let row = |slot| Region::dense(Home::Operand(slot, 0), member.index * 2 * Elem::F32.size(), Elem::F32, 2);
    let squares = if s.p.has(WHOLE_SQUARES) {
        let sums = s.load(&row(WHOLE_SQUARES), &[2]).float();
        [0, 1].map(|at| sums.slice(0, at..at + 1))
    } else {
        [p, u].map(|x| x.square().total())
    };
    if s.p.has(SHARD_SQUARES) {
        return member.write(&row(SHARD_SQUARES), Float::concat(0, &squares));
    }
    let [p_norm, u_norm] = squares.map(Float::sqrt);
    let mut is_plain = p_norm.equals(0.0) | u_norm.equals(0.0);
    if s.flag(ADAPT_ONLY_WITH_DECAY) {
        is_plain = is_plain | weight_decay.equals(0.0);
    }
    let ratio = is_plain.select(1.0, (p_norm / u_norm).at_least(least).at_most(most));
    if s.p.has(TRUST_RATIOS) {
        member.write(&s.region(TRUST_RATIOS).element(member.index), ratio);
    }
    member.finish(p - lr * ratio * u);
}

fn adamw_rates<'g>(s: &'g Step<'_>, t: Float<'g>) -> Rates<'g> {
    let rates = Rates::new(s, t, s.constant(adamw::CLIP_EPS as f32));
    if s.flag(adamw::MAXIMIZE) { Rates { divisor: -rates.divisor, ..rates } } else { rates }
}

fn adamw_update(member: &Member<'_>) {
    use adamw::*;
    let Rates { corrections: [c1, c2], lr, eps, weight_decay, .. } = member.rates;
    let [m, mut v] = member.moments();
    member.update(M, Lane::M, m);
    member.update(V, Lane::V, v);
    if member.s.p.has(MAX_V) {
        v = v.at_least(member.read(MAX_V));
        member.update(MAX_V, Lane::MaxV, v);
    }
    member
        .finish(member.read(PARAMS) * (1.0 - lr * weight_decay) - lr * (m / c1).over((v / c2).sqrt() + eps));
}
