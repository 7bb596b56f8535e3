//! LAMB and AdamW. Synapse has no kernel for LAMB, and its AdamW compiles the hyperparameters in.
//!
//! One small graph advances the call's step count and works out the numbers that every tensor shares. A graph for each
//! batch of tensors follows, which knows nothing of a tensor's place in the list.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::{BiasCorrection, adamw, lamb};

use super::noise::{self, Lane};
use super::tensor_list::batches;
use super::{OpGraph, countable};
use crate::graph::{Elem, Float, Home, Int, Mask, Region, Wide};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 2] {
    let lamb = {
        use lamb::*;
        let slots = OP.slots_through(TENSOR_STEPS);
        OpGraph::new("lamb/elementary", &OP, slots, |s| optimize(s, lamb_rates, lamb_update)).only_if(|p| {
            p.require_contiguous(&[SHARD_SQUARES, WHOLE_SQUARES])?;
            has_countable_noise(p)
        })
    };
    let adamw = {
        use adamw::*;
        let slots = OP.slots_through(TENSOR_STEPS);
        OpGraph::new("adamw/elementary", &OP, slots, |s| optimize(s, adamw_rates, adamw_update))
            .only_if(has_countable_noise)
    };
    [lamb, adamw]
}

fn has_countable_noise(p: &Problem) -> Result<(), Refusal> {
    let &Optimizer { params, stochastic_rounding, .. } = Optimizer::of(p.op());
    let longest = p.operands(params).iter().map(|param| param.layout.len()).max();
    match longest.filter(|_| p.has(stochastic_rounding)) {
        Some(len) => countable(params, "elements in a tensor for stochastic rounding", len),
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
    log_betas: [Float<'g>; 2],
    lr: Float<'g>,
    eps: Float<'g>,
    weight_decay: Float<'g>,
    trust_bounds: [Float<'g>; 2],
}

impl<'g> Rates<'g> {
    const COUNT: usize = 12;

    /// With no bounds on the trust.
    fn new(s: &'g Step<'_>, clip_eps: Float<'g>) -> Self {
        let &Optimizer { lr, lr_factor, eps, weight_decay, beta1, beta2, .. } = Optimizer::of(s.p.op());
        let &Optimizer {
            loss_scale: scale,
            loss_scale_factor: scale_factor,
            grad_norm: norm,
            max_grad_norm: limit,
            ..
        } = Optimizer::of(s.p.op());
        let times = |scalar, factor| s.vector(factor).into_iter().fold(s.scalar(scalar), |a, b| a * b);
        let mut divisor = times(scale, scale_factor);
        if let Some(norm) = s.vector(norm).filter(|_| s.p.has(limit)) {
            divisor =
                divisor * (norm.div_precise(divisor) + clip_eps).div_precise(s.scalar(limit)).at_least(1.0);
        }
        let betas = [beta1, beta2];
        Self {
            divisor,
            betas: betas.map(|beta| s.scalar(beta)),
            gains: betas.map(|beta| s.derived(beta, |beta| 1.0 - beta)),
            log_betas: betas.map(|beta| s.derived(beta, f64::ln)),
            lr: times(lr, lr_factor),
            eps: s.epsilon(eps),
            weight_decay: s.scalar(weight_decay),
            trust_bounds: [0.0, f32::INFINITY].map(|bound| s.constant(bound)),
        }
    }

    fn joined(self) -> Float<'g> {
        let Self { divisor, betas, gains, log_betas, lr, eps, weight_decay, trust_bounds } = self;
        Float::concat(
            0,
            &[betas, gains, log_betas, trust_bounds, [divisor, lr], [eps, weight_decay]].concat(),
        )
    }

    fn split(joined: Float<'g>) -> Self {
        let pair = |at: usize| [2 * at, 2 * at + 1].map(|at| joined.slice(0, at..at + 1));
        let [betas, gains, log_betas, trust_bounds, [divisor, lr], [eps, weight_decay]] =
            std::array::from_fn(pair);
        Self { divisor, betas, gains, log_betas, lr, eps, weight_decay, trust_bounds }
    }
}

/// The numbers that follow from counts of steps, with an element for each count.
#[derive(Clone, Copy)]
struct Progress<'g> {
    /// The low word of `t`.
    t: Int<'g>,
    /// What each moment is divided by.
    corrections: [Float<'g>; 2],
    lr: Float<'g>,
}

impl<'g> Progress<'g> {
    fn new(s: &Step<'_>, rates: Rates<'g>, t: Wide<'g>) -> Self {
        let [c1, c2] = rates.log_betas.map(|log_beta| -(t.float() * log_beta).expm1());
        let one = c1.graph().filled(1.0, &c1.shape());
        let (corrections, lr_factor) = match BiasCorrection::of(s.p, Optimizer::of(s.p.op()).bias_correction)
        {
            BiasCorrection::Moments => ([c1, c2], one),
            BiasCorrection::StepSize => ([one; 2], c2.sqrt() / c1),
            _ => ([one; 2], one),
        };
        Self { t: t.low, corrections, lr: rates.lr * lr_factor }
    }

    fn element(self, at: usize) -> Self {
        let Self { t, corrections, lr } = self;
        let range = || at..at + 1;
        Self {
            t: t.slice(0, range()),
            corrections: corrections.map(|c| c.slice(0, range())),
            lr: lr.slice(0, range()),
        }
    }
}

/// Advances the `counts`, and returns the number of this step for each.
fn count_step<'g>(s: &'g Step<'_>, counts: &[Region]) -> Wide<'g> {
    let words = Vec::from_iter(counts.iter().map(|count| s.load(count, &[1, 2]).int()));
    let taken = Wide::from_words(Int::concat(0, &words));
    let t = Wide::select(taken.high.less(0), Wide::constant(s, 0), taken).successor();
    // The first of LAMB's two calls on shards leaves the counting to the second.
    if !s.p.has(Optimizer::of(s.p.op()).shard_squares) {
        let words = is_taken(s).map_or(t, |is_taken| Wide::select(is_taken, t, taken)).words();
        counts.iter().enumerate().for_each(|(at, count)| s.put(count, words.slice(0, at..at + 1)));
    }
    t
}

/// One position in the lists.
struct Member<'g> {
    s: &'g Step<'g>,
    index: usize,
    rates: Rates<'g>,
    progress: Progress<'g>,
    /// Each element's noise, if rounding is stochastic.
    noise: Option<[Int<'g>; 4]>,
}

impl<'g> Member<'g> {
    fn read(&self, list: Slot) -> Float<'g> {
        let region = self.s.member(list, self.index);
        self.s.load(&region, &[region.len()]).float()
    }

    fn copy(&self) -> Option<Region> {
        let is_given = |&list: &Slot| {
            self.s.p.operands(list).get(self.index).is_some_and(|copy| !copy.layout.is_empty())
        };
        let slots = Optimizer::of(self.s.p.op());
        [slots.copies, slots.synced_copies]
            .into_iter()
            .find(is_given)
            .map(|list| self.s.member(list, self.index))
    }

    /// The parameters, with the elements of a synced copy that are no longer their rounding.
    fn synced_params(&self) -> Option<Float<'g>> {
        let &Optimizer { params, synced_copies: synced, .. } = Optimizer::of(self.s.p.op());
        let elem = self.copy().filter(|_| self.s.p.has(synced))?.elem;
        let (master, copy) = (self.read(params), self.read(synced));
        Some(master.rounded(elem).equals(copy).select(master, copy))
    }

    /// The new moments, before any rounding.
    fn moments(&self) -> [Float<'g>; 2] {
        let Rates { divisor, betas, gains, .. } = self.rates;
        let slots = Optimizer::of(self.s.p.op());
        let [grad, m, v] = [slots.grads, slots.m, slots.v].map(|list| self.read(list));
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
        let &Optimizer { params, .. } = Optimizer::of(self.s.p.op());
        self.update(params, Lane::Parameter, p);
        if let Some(copy) = self.copy() {
            self.write(&copy, p);
        }
    }

    fn write(&self, region: &Region, value: Float<'g>) {
        let (s, new) = (self.s, value.cast(region.elem));
        s.put(region, is_taken(s).map_or(new, |is_taken| is_taken.select(new, s.load(region, &new.shape()))));
    }
}

/// Whether the step is taken, if it can be skipped.
fn is_taken<'g>(s: &'g Step<'_>) -> Option<Mask<'g>> {
    let &Optimizer { grad_norm: norm, skip_non_finite: skips, .. } = Optimizer::of(s.p.op());
    s.vector(norm).filter(|_| s.flag(skips)).map(Float::is_finite)
}

fn optimize(s: &Step<'_>, rates: for<'g> fn(&'g Step<'_>) -> Rates<'g>, update: fn(&Member<'_>)) {
    let &Optimizer { params, grads, copies, synced_copies: synced, .. } = Optimizer::of(s.p.op());
    let &Optimizer { step, tensor_steps, stochastic_rounding: stochastic, seed, .. } =
        Optimizer::of(s.p.op());
    let (shared, shared_t) = (s.buffer(Elem::F32, Rates::COUNT), s.buffer(Elem::I32, 2));
    let positions = s.flag(stochastic).then(|| s.buffer(Elem::I32, s.p.operands(params).len()));
    s.earlier(|s| {
        s.put(&shared_t, count_step(s, &[s.region(step)]).words());
        s.put(&shared, rates(s).joined().raw());
        if let Some(positions) = &positions {
            s.put(positions, s.range(positions.len()).raw());
        }
    });
    for batch in batches(s.p, &[params, grads, copies, synced, tensor_steps]) {
        s.earlier(|s| {
            let rates = Rates::split(s.load(&shared, &[Rates::COUNT]).float());
            let of_call = Progress::new(s, rates, Wide::from_words(s.load(&shared_t, &[1, 2]).int()));
            let has_count = |index: usize| {
                s.p.operands(tensor_steps).get(index).is_some_and(|count| !count.layout.is_empty())
            };
            let counts =
                batch.iter().filter(|&&index| has_count(index)).map(|&index| s.member(tensor_steps, index));
            let counts = Vec::from_iter(counts);
            let own = (!counts.is_empty()).then(|| Progress::new(s, rates, count_step(s, &counts)));
            let mut own = own.into_iter().flat_map(|all| (0..).map(move |at| all.element(at)));
            for index in batch {
                let progress = has_count(index).then(|| own.next()).flatten().unwrap_or(of_call);
                let noise = positions.as_ref().map(|positions| {
                    let key = noise::keys(
                        s.p.integer(seed),
                        progress.t,
                        s.load(&positions.element(index), &[1]).int(),
                    );
                    noise::lanes(key, s.range(s.member(params, index).len()))
                });
                update(&Member { s, index, rates, progress, noise });
            }
        });
    }
}

fn lamb_rates<'g>(s: &'g Step<'_>) -> Rates<'g> {
    use lamb::*;
    let mut rates = Rates::new(s, s.scalar(CLIP_EPS));
    if s.flag(NO_GRAD_AVERAGING) {
        rates.gains[0] = s.constant(1.0);
    }
    Rates { trust_bounds: [MIN_TRUST, MAX_TRUST].map(|bound| s.scalar(bound)), ..rates }
}

fn lamb_update(member: &Member<'_>) {
    use lamb::*;
    let Rates { eps, weight_decay, trust_bounds: [least, most], .. } = member.rates;
    let (s, Progress { corrections: [c1, c2], lr, .. }) = (member.s, member.progress);
    let synced = member.synced_params().filter(|_| !s.p.has(WHOLE_SQUARES));
    let p = synced.unwrap_or_else(|| member.read(PARAMS));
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
        if synced.is_some() {
            member.update(PARAMS, Lane::Parameter, p);
        }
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

fn adamw_rates<'g>(s: &'g Step<'_>) -> Rates<'g> {
    let rates = Rates::new(s, s.constant(adamw::CLIP_EPS as f32));
    if s.flag(adamw::MAXIMIZE) { Rates { divisor: -rates.divisor, ..rates } } else { rates }
}

fn adamw_update(member: &Member<'_>) {
    use adamw::*;
    let (Rates { eps, weight_decay, .. }, Progress { corrections: [c1, c2], lr, .. }) =
        (member.rates, member.progress);
    let [m, mut v] = member.moments();
    member.update(M, Lane::M, m);
    member.update(V, Lane::V, v);
    if member.s.p.has(MAX_V) {
        v = v.at_least(member.read(MAX_V));
        member.update(MAX_V, Lane::MaxV, v);
    }
    let p = member.synced_params().unwrap_or_else(|| member.read(PARAMS));
    member.finish(p * (1.0 - lr * weight_decay) - lr * (m / c1).over((v / c2).sqrt() + eps));
}
