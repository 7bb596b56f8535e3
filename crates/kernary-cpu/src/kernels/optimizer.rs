//! What LAMB and AdamW share: Adam's moments and direction, and state in f32 or bf16.

use std::ops::Range;

use kernary_core::ops::families::Optimizer;
use kernary_core::ops::{BiasCorrection, rounding_noise};

use crate::blocks::{Buffer, Reader, Writer, load, store};
use crate::float::Float;
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::or_none;
use crate::prefetch::Ahead;
use crate::simd::{Isa, Vector, vectorized};

/// The cost of a parameter, in elements of a simple op.
pub(super) const COST: usize = 4;

/// The constants of one step, worked out in f64.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub(super) isa: Isa,
    pub(super) lr: f64,
    betas: [f64; 2],
    pub(super) bias_correction: BiasCorrection,
    pub(super) moments: Moments,
    pub(super) direction: Direction,
    /// The seed of stochastic rounding.
    seed: Option<i64>,
    syncs_copies: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Moments {
    pub(super) grad_factor: f32,
    decay: [f32; 2],
    pub(super) intake: [f32; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Direction {
    correction: [f32; 2],
    pub(super) inner_eps: f32,
    pub(super) outer_eps: f32,
    weight_decay: f32,
}

impl Direction {
    #[inline(always)]
    pub(super) fn at<V: Vector>(self, p: V, m: V, v: V) -> V {
        let root = v.mul_add(V::splat(self.correction[1]), V::splat(self.inner_eps)).sqrt();
        let denominator = root + V::splat(self.outer_eps);
        let quotient = m * V::splat(self.correction[0]) / denominator;
        p.mul_add(V::splat(self.weight_decay), quotient.unless_zero(denominator))
    }
}

impl Step {
    /// Counts the step and gives AdamW's constants for it, unless it is to be skipped.
    pub(super) fn begin(isa: Isa, operands: &Operands<'_>, clip_eps: f64) -> Option<(Self, Counts)> {
        let slots = Optimizer::of(operands.problem.op());
        let (scalar, single) = (|slot| operands.scalar(slot), |slot| operands.single(slot));
        if operands.flag(slots.skip_non_finite) && !single(slots.grad_norm).is_some_and(f64::is_finite) {
            return None;
        }
        // The first of LAMB's two calls on shards leaves the counting to the second.
        let advances = !operands.problem.has(slots.shard_squares);
        let next = |count: Tile<'_>| {
            count.into_row::<i64>(0).first_mut().map_or(1, |taken| {
                let next = (*taken).max(0).saturating_add(1);
                *taken = if advances { next } else { *taken };
                next
            })
        };
        let counts = [slots.step, slots.tensor_steps].into_iter().flat_map(|slot| operands.flat_mut(slot));

        let betas = [slots.beta1, slots.beta2].map(scalar);
        let loss_scale = scalar(slots.loss_scale) * single(slots.loss_scale_factor).unwrap_or(1.0);
        let clip = single(slots.grad_norm)
            .map_or(1.0, |norm| ((norm / loss_scale + clip_eps) / scalar(slots.max_grad_norm)).max(1.0));
        let step = Self {
            isa,
            lr: scalar(slots.lr) * single(slots.lr_factor).unwrap_or(1.0),
            betas,
            bias_correction: BiasCorrection::Moments,
            moments: Moments {
                grad_factor: (loss_scale * clip).recip() as f32,
                decay: betas.map(|beta| beta as f32),
                intake: betas.map(|beta| (1.0 - beta) as f32),
            },
            direction: Direction {
                correction: [1.0; 2],
                inner_eps: 0.0,
                outer_eps: scalar(slots.eps) as f32,
                weight_decay: scalar(slots.weight_decay) as f32,
            },
            seed: operands.flag(slots.stochastic_rounding).then(|| operands.problem.integer(slots.seed)),
            syncs_copies: operands.problem.has(slots.synced_copies),
        };
        Some((step, Counts(counts.map(next).collect())))
    }

    /// With the bias correction of `tensor`.
    pub(super) fn corrected(mut self, tensor: &Parameter<'_>) -> Self {
        let [c1, c2] = self.betas.map(|beta| 1.0 - beta.powf(tensor.t as f64));
        match self.bias_correction {
            BiasCorrection::Moments => self.direction.correction = [c1, c2].map(|c| c.recip() as f32),
            BiasCorrection::StepSize => self.lr *= c2.sqrt() / c1,
            _ => {}
        }
        self
    }
}

/// The number of this step for the call, and then for each tensor if they have counts of their own.
pub(super) struct Counts(Vec<i64>);

/// One tensor of the list with its state, or a part of one.
pub(super) struct Parameter<'a> {
    position: usize,
    /// The number of its step.
    t: i64,
    grad: Matrix<'a>,
    p: Tile<'a>,
    /// `m`, `v`, and those of `max_v` and the copy that there are.
    others: [Option<Tile<'a>>; 4],
}

impl<'a> Parameter<'a> {
    pub(super) fn all(
        operands: &Operands<'a>,
        Counts(counts): Counts,
    ) -> impl Iterator<Item = Self> + Send + use<'a> {
        let slots = Optimizer::of(operands.problem.op());
        let copies = if operands.problem.has(slots.copies) { slots.copies } else { slots.synced_copies };
        let mut others =
            [slots.m, slots.v, slots.max_v, copies].map(|slot| or_none(Some(operands.flat_mut(slot))));
        let tensors = operands.flat_mut(slots.params).zip(operands.flat(slots.grads));
        tensors.enumerate().map(move |(position, (p, grad))| Self {
            position,
            t: *counts.get(1 + position).unwrap_or(&counts[0]),
            grad,
            p,
            others: others.each_mut().map(|tiles| tiles.next()?),
        })
    }

    pub(super) fn len(&self) -> usize {
        self.p.len()
    }

    pub(super) fn reborrow(&mut self) -> Parameter<'_> {
        let others = self.others.each_mut().map(|tile| tile.as_mut().map(Tile::reborrow));
        Parameter { position: self.position, t: self.t, grad: self.grad, p: self.p.reborrow(), others }
    }

    /// Cuts into parts of up to `len` elements.
    pub(super) fn split(self, len: usize) -> impl Iterator<Item = Self> + Send {
        let Self { position, t, grad, p, others } = self;
        let mut others = others.map(|tile| or_none(tile.map(|tile| tile.split([1, len]))));
        p.split([1, len]).map(move |p| Self {
            position,
            t,
            grad,
            p,
            others: others.each_mut().map(|tiles| tiles.next()?),
        })
    }
}

/// One task's views of a [`Parameter`].
pub(super) struct State<'a> {
    pub(super) cols: Range<usize>,
    pub(super) grad: Reader<'a>,
    pub(super) p: Stored<'a>,
    pub(super) m: Stored<'a>,
    pub(super) v: Stored<'a>,
    pub(super) max_v: Option<Stored<'a>>,
    pub(super) noise: Noise,
}

impl<'a> State<'a> {
    #[inline]
    pub(super) fn new(step: &Step, Parameter { position, t, grad, p, others }: Parameter<'a>) -> Self {
        let [Some(m), Some(v), max_v, copy] = others else { unreachable!("the moments are required") };
        let (isa, cols) = (step.isa, p.cols());
        let stored = |stream, tile, copy| Stored {
            isa,
            values: Writer::new(isa, tile),
            copy,
            is_synced: step.syncs_copies,
            stream,
        };
        Self {
            cols,
            grad: Reader::new(isa, grad),
            p: stored(0, p, copy),
            m: stored(1, m, None),
            v: stored(2, v, None),
            max_v: max_v.map(|max_v| stored(3, max_v, None)),
            noise: Noise { isa, key: step.seed.map(|seed| (seed, t, position)), words: Default::default() },
        }
    }
}

/// A tensor that the optimizer changes a block at a time.
pub(super) struct Stored<'a> {
    isa: Isa,
    values: Writer<'a>,
    copy: Option<Tile<'a>>,
    is_synced: bool,
    /// Which of the four results of [`rounding_noise`] is its own.
    stream: usize,
}

/// The noise of a block, which is drawn once for all of its tensors.
pub(super) struct Noise {
    isa: Isa,
    /// The arguments of [`rounding_noise`], if rounding is stochastic.
    key: Option<(i64, i64, usize)>,
    /// Each holds two of its four results, as bits.
    words: [Buffer; 2],
}

/// What [`Noise`] has drawn, if anything.
pub(super) type Drawn<'a> = Option<[&'a [u32]; 2]>;

impl Noise {
    #[inline]
    pub(super) fn draw(&mut self, cols: &Range<usize>) -> Drawn<'_> {
        let key = self.key?;
        let [first, second] =
            self.words.each_mut().map(|words| bytemuck::cast_slice_mut(words.first(cols.len())));
        draw(self.isa, key, cols.start, first, second);
        Some([first, second])
    }
}

impl Stored<'_> {
    /// A block as it is stored.
    #[inline]
    pub(super) fn get(&mut self, cols: &Range<usize>) -> &mut [f32] {
        self.values.get(0, cols.clone())
    }

    /// Takes over the elements of a synced copy that are no longer the rounded master weight.
    #[inline]
    pub(super) fn follow_copy(&mut self, cols: &Range<usize>) {
        let Some(copy) = self.copy.as_ref().filter(|_| self.is_synced) else { return };
        let mut buffer = Buffer::default();
        let found = buffer.first(cols.len());
        load(self.isa, copy.segment(0, cols.clone()), 0, 0..cols.len(), found);
        self.values
            .update(0, cols.clone(), |master| follow(self.isa, Float::of(copy.dtype()), found, master));
    }

    /// Where the block after `cols` is.
    #[inline]
    pub(super) fn ahead(&self, cols: &Range<usize>) -> Ahead {
        self.values.ahead(0, cols.end)
    }

    /// Rounds and stores the block that was last got and has since been changed.
    #[inline]
    pub(super) fn keep(&mut self, cols: &Range<usize>, noise: Drawn<'_>) {
        if let Some(words) = noise {
            let (values, stored) = self.values.unrounded(0, cols.clone());
            return round_stochastically(
                self.isa,
                words[self.stream / 2],
                self.stream % 2 * 16,
                values,
                stored,
            );
        }
        self.values.put(0, cols.clone(), |values| {
            if let Some(copy) = &mut self.copy {
                store(self.isa, copy, 0, cols.clone(), values);
            }
        });
    }
}

vectorized! {
    pub(super) fn advance(moments: Moments, ahead: [Ahead; 2], grad: &[f32], state: [&mut [f32]; 2]) {
        V::each_fetching(ahead, [grad], state, |[grad], [m, v]| {
            let g = grad * V::splat(moments.grad_factor);
            *m = m.mul_add(V::splat(moments.decay[0]), g * V::splat(moments.intake[0]));
            *v = v.mul_add(V::splat(moments.decay[1]), g * V::splat(moments.intake[1]) * g);
        });
    }

    pub(super) fn descend(direction: Direction, size: f32, ahead: [Ahead; 2], moments: [&[f32]; 2], p: &mut [f32]) {
        V::each_fetching(ahead, moments, [p], |[m, v], [p]| *p = direction.at(*p, m, v).mul_add(V::splat(-size), *p));
    }

    fn follow(dtype: Float, copy: &[f32], master: &mut [f32]) {
        V::each([copy], [master], |[copy], [master]| {
            *master = master.round_to(dtype).if_equal(copy, *master, copy);
        });
    }

    /// `start` is the position of the first element in its tensor.
    fn draw(key: (i64, i64, usize), start: usize, first: &mut [u32], second: &mut [u32]) {
        let draw = rounding_noise(key.0, key.1, key.2);
        for (offset, (first, second)) in first.iter_mut().zip(second).enumerate() {
            // A check for overflow would keep the loop from being vectorized.
            let [a, b, c, d] = draw((start as u32).wrapping_add(offset as u32) as usize);
            (*first, *second) = (u32::from(a) | u32::from(b) << 16, u32::from(c) | u32::from(d) << 16);
        }
    }

    /// Rounds to bf16 by the 16 bits of `noise` from `shift` up.
    fn round_stochastically(noise: &[u32], shift: usize, values: &[f32], words: &mut [u16]) {
        for ((word, value), noise) in words.iter_mut().zip(values).zip(noise) {
            // Noise leaves an infinity as it is.
            let rounded = value.to_bits().wrapping_add(noise >> shift & 0xffff);
            *word = (if value.is_nan() { f32::NAN.to_bits() } else { rounded } >> 16) as u16;
        }
    }
}
