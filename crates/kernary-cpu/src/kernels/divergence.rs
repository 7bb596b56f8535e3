//! The KL and Jensen-Shannon divergences. Each is a sum over elements, found with its gradient in one pass.

use kernary_core::Result;
use kernary_core::ops::{jsd, kl_div};

use super::{CpuKernel, wide};
use crate::blocks::{Buffer, ONES, Reader, pieces, store, sum_blocks};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, or_none};
use crate::prefetch::Ahead;
use crate::simd::math::{abs, exp, exp_m1, ln, ln_1p};
use crate::simd::{Isa, Vector, vectorized};

pub(super) static KL_DIV: CpuKernel = {
    use kl_div::*;
    CpuKernel {
        name: "kl_div/rows",
        op: &OP,
        last_slot: GRAD_SCALE,
        accept: |p| wide(p, &[X, TARGET, LOSS, DX, DLOSS], &[]),
        run: run_kl_div,
    }
};

pub(super) static JSD: CpuKernel = {
    use jsd::*;
    CpuKernel {
        name: "jsd/rows",
        op: &OP,
        last_slot: GRAD_SCALE,
        accept: |p| wide(p, &[X, LOG_TARGET, DX], &[LABELS]),
        run: run_jsd,
    }
};

fn run_kl_div(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use kl_div::*;
    let (x, dx) = (operands.rows(X), operands.optional_mut(DX));
    let mut divergence = Divergence {
        isa,
        form: if operands.flag(LOG_TARGET) { Form::LogTarget } else { Form::Target },
        inputs: [x, operands.rows(TARGET)],
        dlosses: None,
        grad_scale: operands.scalar(GRAD_SCALE),
        keeps: &|_| true,
    };
    let count = match KlReduction::of(operands.problem, REDUCTION) {
        KlReduction::None => {
            divergence.dlosses = operands.optional(DLOSS);
            divergence.sum(operands.optional_mut(LOSS), dx);
            return Ok(());
        }
        KlReduction::BatchMean => x.height(),
        KlReduction::Mean => x.len(),
        _ => 1,
    };
    operands.slice_mut(LOSS)[0] = divergence.mean(count, operands.single(DLOSS), dx);
    Ok(())
}

fn run_jsd(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use jsd::*;
    let (x, ignore_index) = (operands.rows(X), operands.problem.integer(IGNORE_INDEX));
    let labels = operands.problem.has(LABELS).then(|| operands.indices(LABELS));
    let kept =
        labels.map_or(x.height(), |labels| labels.iter().filter(|label| *label != ignore_index).count());
    let divergence = Divergence {
        isa,
        form: match operands.scalar(BETA) {
            0.0 => Form::LogTarget,
            1.0 => Form::Reverse,
            beta => Form::Mixture { student: (1.0 - beta) as f32, teacher: beta as f32 },
        },
        inputs: [x, operands.rows(LOG_TARGET)],
        dlosses: None,
        grad_scale: operands.scalar(GRAD_SCALE),
        keeps: &|row| labels.is_none_or(|labels| labels.get(row) != ignore_index),
    };
    operands.slice_mut(LOSS)[0] = divergence.mean(kept, operands.single(DLOSS), operands.optional_mut(DX));
    Ok(())
}

/// Which divergence. `x` is always `ln Q`.
#[derive(Clone, Copy)]
enum Form {
    /// `KL(P‖Q)`, from `P`.
    Target,
    /// `KL(P‖Q)`, from `ln P`.
    LogTarget,
    /// `KL(Q‖P)`, from `ln P`.
    Reverse,
    /// Jensen-Shannon with these shares of the mixture, from `ln P`.
    Mixture { student: f32, teacher: f32 },
}

/// An element's loss, and its slope in `x`.
#[inline(always)]
fn forward<V: Vector>(x: V, p: V, log_p: V) -> (V, V) {
    ((p * (log_p - x)).unless_zero(p), V::zero() - p)
}

#[inline(always)]
fn reverse<V: Vector>(x: V, target: V) -> (V, V) {
    let (q, log_ratio) = (exp(x), x - target);
    ((q * log_ratio).unless_zero(q), (q * (log_ratio + V::splat(1.0))).unless_zero(q))
}

/// The logarithm of the lesser probability over the greater. Their ratio stays a normal number, and that of two masked
/// elements is 1.
#[inline(always)]
fn gap<V: Vector>(x: V, target: V) -> V {
    V::splat(-87.0).max(V::zero() - abs(V::splat(f32::MIN).max(x) - V::splat(f32::MIN).max(target)))
}

struct Divergence<'a> {
    isa: Isa,
    form: Form,
    /// `x` and the target.
    inputs: [Matrix<'a>; 2],
    /// The gradient of each element's loss.
    dlosses: Option<Matrix<'a>>,
    grad_scale: f64,
    /// Whether a row counts.
    keeps: &'a (dyn Fn(usize) -> bool + Sync),
}

impl Divergence<'_> {
    /// Writes the gradient of the sum over `count`, and returns that quotient.
    fn mean(mut self, count: usize, dloss: Option<f64>, dx: Option<Tile<'_>>) -> f32 {
        let share = (count.max(1) as f64).recip();
        self.grad_scale *= share * dloss.unwrap_or(1.0);
        (share * self.sum(None, dx)) as f32
    }

    /// Writes each element's loss and gradient where they are wanted, and returns the sum of the losses.
    fn sum(&self, losses: Option<Tile<'_>>, dx: Option<Tile<'_>>) -> f64 {
        let Self { isa, form, inputs: [x, target], .. } = *self;
        let (rows, width) = (x.height(), x.width());
        let height = parallel::part_len(rows, parallel::rows_per_task(width));
        let mut outputs = [losses, dx].map(|tile| or_none(tile.map(|tile| tile.bands(height))));
        let tasks = pieces(0..rows, height).map(|rows| (rows, outputs.each_mut().map(|bands| bands.next()?)));
        let [total] = parallel::sum(x.len().saturating_mul(4), tasks, |(rows, mut outputs)| {
            let mut readers =
                [Some(x), Some(target), self.dlosses].map(|input| Reader::or(isa, input, &ONES));
            let (mut buffers, mut total) = ([Buffer::default(), Buffer::default()], 0.0);
            for row in rows {
                total += sum_blocks(0..width, |cols| {
                    let results = buffers.each_mut().map(|buffer| buffer.first(cols.len()));
                    let sum = if (self.keeps)(row) {
                        let given = readers.each_mut().map(|reader| reader.get(row, cols.clone()));
                        let ahead = [x, target].map(|input| input.ahead(row, cols.end));
                        evaluate(isa, form, self.grad_scale as f32, ahead, given, results)
                    } else {
                        results.into_iter().for_each(|values| values.fill(0.0));
                        [0.0]
                    };
                    for (output, buffer) in outputs.iter_mut().zip(&mut buffers) {
                        if let Some(output) = output {
                            store(isa, output, row, cols.clone(), buffer.first(cols.len()));
                        }
                    }
                    sum
                })[0];
            }
            [total]
        });
        total
    }
}

vectorized! {
    /// Sets each element's loss and gradient, and sums the losses.
    fn evaluate(form: Form, grad_scale: f32, ahead: [Ahead; 2], given: [&[f32]; 3], results: [&mut [f32]; 2]) -> [f32; 1] {
        macro_rules! each {
            ($ahead:expr, $results:expr, |$x:ident, $target:ident, $held:pat_param| $value_and_slope:expr) => {
                V::each_fetching($ahead, given, $results, #[inline(always)] |[$x, $target, dloss], results| {
                    let $held = *results;
                    let (value, slope): (V, V) = $value_and_slope;
                    *results = [value, slope * (dloss * V::splat(grad_scale))];
                    [value]
                })
            };
        }
        let (student, teacher) = match form {
            Form::Target => return each!(ahead, results, |x, p, _| forward(x, p, ln(p))),
            Form::LogTarget => return each!(ahead, results, |x, log_p, _| forward(x, exp(log_p), log_p)),
            Form::Reverse => return each!(ahead, results, |x, log_p, _| reverse(x, log_p)),
            Form::Mixture { student, teacher } => (V::splat(student), V::splat(teacher)),
        };
        // The mixture is taken relative to each probability, by way of their ratio, so nothing underflows before its
        // logarithm is taken, and nearly equal probabilities do not cancel. As one loop, it would wait on its own chain.
        let ([x, target, _], [first, second], one) = (given, results, V::splat(1.0));
        V::each_fetching([ahead[0]], [x, target], [first, second], |[x, target], [ratio, shortfall]| {
            (*ratio, *shortfall) = (exp(gap(x, target)), exp_m1(gap(x, target)));
        });
        // The two logarithms differ by the gap. The smaller is found, and gives the larger without cancelling.
        V::each([x, target], [first, second], #[inline(always)] |[x, target], results| {
            let ([ratio, shortfall], gap) = (*results, gap(x, target));
            let (of_lesser, of_greater) = (x.if_below(target, student, teacher), x.if_below(target, teacher, student));
            let whole = of_lesser.mul_add(ratio, of_greater);
            let pick = |near_lesser, near_greater| (whole * whole).if_below(ratio, near_lesser, near_greater);
            let excess = pick(V::zero() - of_greater / ratio, of_lesser) * shortfall;
            let smaller = ln_1p(excess, pick(excess + one, whole));
            let (over_lesser, over_greater) = (pick(smaller, smaller - gap), pick(smaller + gap, smaller));
            *results = [x.if_below(target, over_lesser, over_greater), x.if_below(target, over_greater, over_lesser)];
        });
        each!([ahead[1]], [first, second], |x, target, [over_student, over_teacher]| {
            let slope = V::zero() - student * exp(x) * over_student;
            (slope - teacher * exp(target) * over_teacher, slope)
        })
    }
}
