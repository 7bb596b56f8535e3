//! Cross-entropy over few classes, in [panels](crate::panels). Each lane works out one row, by the formulas of
//! [`Objective::kept_row`] in f32.

use std::ops::Range;

use super::Objective;
use crate::blocks::{Buffer, ONES, Reader};
use crate::operands::{Matrix, Tile};
use crate::panels::{Column, Panels};
use crate::simd::math::{abs, exp, ln, ln_1p};
use crate::simd::{LANES, Vector, vectorized};

/// What each row of a group brings beside its logits.
#[derive(Default)]
struct Labels {
    /// Negative for a row that is not kept.
    class: Column,
    weight: Column,
    /// The factor of its gradient.
    scale: Column,
}

/// One task. With no `logits`, they are in `gradient`. Passes each row's share of the loss to `report`, in order.
pub(super) fn band(
    objective: &Objective<'_>,
    rows: Range<usize>,
    logits: Option<Matrix<'_>>,
    mut gradient: Option<Tile<'_>>,
    mut report: impl FnMut(usize, f64),
) {
    let Objective { isa, classes, .. } = *objective;
    let mut weights = Reader::or(isa, objective.class_weight, &ONES);
    let (weights, scale) = (weights.get(0, 0..classes), objective.grad_scale * objective.logit_scale);
    let (first, mut panels, mut buffer) = (rows.start, Panels::new(isa, classes), Buffer::default());
    for rows in Panels::cut(rows, classes) {
        let panel = match (logits, &gradient) {
            (Some(logits), _) => panels.read(logits, rows.clone(), &mut buffer),
            (None, in_place) => {
                let band = in_place.as_ref().expect("logits in one slot or the other").as_matrix();
                panels.read(band, rows.start - first..rows.end - first, &mut buffer)
            }
        };
        for (group, start) in panel.chunks_exact_mut(classes).zip(rows.clone().step_by(LANES)) {
            let (rows, mut labels) = (start..rows.end.min(start + LANES), Labels::default());
            for (lane, row) in rows.clone().enumerate() {
                let class = objective.class(row);
                labels.class[lane] = class.map_or(-1.0, |class| class as u8 as f32);
                labels.weight[lane] = weights[class.unwrap_or(0)];
                labels.scale[lane] = (scale * objective.dloss(row)) as f32;
            }
            let losses = evaluate(isa, objective, weights, &labels, group, gradient.is_some());
            for ((row, loss), class) in rows.zip(losses).zip(labels.class) {
                report(row, if class < 0.0 { objective.dropped_loss(row) } else { loss.into() });
            }
        }
        if let Some(gradient) = &mut gradient {
            panels.write(gradient, rows, &mut buffer);
        }
    }
}

/// `then` in the lanes whose label is `class`.
#[inline(always)]
fn if_labelled<V: Vector>(labels: V, class: usize, then: V, otherwise: V) -> V {
    abs(labels - V::splat(class as u8 as f32)).if_below(V::splat(0.5), then, otherwise)
}

/// A term that is switched off stays 0 even where masking makes its factor infinite.
#[inline(always)]
fn term<V: Vector>(share: V, value: V) -> V {
    (share * value).unless_zero(share)
}

vectorized! {
    /// Gives the losses of a group of logits, and `with_gradient` turns the logits into their gradients.
    fn evaluate(
        objective: &Objective<'_>,
        weights: &[f32],
        labels: &Labels,
        group: &mut [Column],
        with_gradient: bool
    ) -> Column {
        let (squash, zero, unit) = (objective.squash, V::zero(), V::splat(objective.squash.unit));
        let (label, weight) = (V::from_array(labels.class), V::from_array(labels.weight));
        let (mut greatest, mut logit) = (V::splat(f32::NEG_INFINITY), zero);
        for (class, x) in group.iter().enumerate() {
            let x = V::from_array(*x);
            (greatest, logit) = (x.max(greatest), if_labelled(label, class, x, logit));
        }
        let (peak, (at_label, _)) = (squash.apply(greatest).0, squash.apply(logit));
        let (mut others, mut all_depth) = (zero, zero);
        for (class, (x, &weight)) in group.iter().zip(weights).enumerate() {
            let depth = peak - squash.apply(V::from_array(*x)).0;
            others = others + if_labelled(label, class, zero, exp(zero - depth * unit));
            let weighted = V::splat(weight) * depth;
            all_depth = all_depth + if_labelled(label, class, weighted.unless_zero(V::splat(weight)), weighted);
        }

        let label_share = V::splat(objective.label_share as f32) * weight;
        let smoothing_share = V::splat(objective.smoothing_share as f32);
        let z_share = V::splat(objective.z_share as f32);
        let (all_weights, label_depth) = (V::splat(objective.all_weights as f32), unit * (peak - at_label));
        let own = exp(zero - label_depth);
        let sum = own + others;
        let log_sum = zero.if_below(label_depth, ln(sum), ln_1p(others, sum));
        let log_sum_exp = unit.mul_add(peak, log_sum);
        let loss = term(label_share, log_sum + label_depth)
            + term(smoothing_share, all_weights.mul_add(log_sum, unit * all_depth))
            + term(z_share, log_sum_exp * log_sum_exp);
        if !with_gradient {
            return loss.to_array();
        }

        let soft_share = smoothing_share.mul_add(all_weights, term(z_share, log_sum_exp + log_sum_exp));
        let (factor, of_label) = ((label_share + soft_share) / sum, (soft_share * own - label_share * others) / sum);
        for (class, (x, &weight)) in group.iter_mut().zip(weights).enumerate() {
            let (t, slope) = squash.apply(V::from_array(*x));
            let share = if_labelled(label, class, of_label, factor * exp((t - peak) * unit));
            let gradient = (share - smoothing_share * V::splat(weight)) * V::from_array(labels.scale) * slope;
            *x = label.if_below(zero, zero, gradient).to_array();
        }
        loss.to_array()
    }
}
