//! A residual connection in front of either norm.

use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::Norm;
use kernary_core::ops::{add_layer_norm, add_layer_norm_backward, add_rms_norm, add_rms_norm_backward};

use super::shapes::{Rows, Sizes, norm_pitfalls, pick, strided_gradients, swept_rows};
use super::{OpSuite, layer_norm, rms_norm};
use crate::Tier::{Full, Quick};
use crate::approx::{Approx, STEP, exact, round};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::tensor;

pub(super) static RMS_FORWARD: OpSuite = OpSuite {
    op: &add_rms_norm::OP,
    cases: || forward_cases(&add_rms_norm::OP, rms_norm::with_options),
    oracle: |args| forward_oracle(args, rms_norm::norm),
};
pub(super) static RMS_BACKWARD: OpSuite = OpSuite {
    op: &add_rms_norm_backward::OP,
    cases: || backward_cases(&add_rms_norm_backward::OP, rms_norm::with_backward_options),
    oracle: |args| backward_oracle(args, rms_norm::gradients(args, add_rms_norm_backward::SUM)),
};
pub(super) static LAYER_FORWARD: OpSuite = OpSuite {
    op: &add_layer_norm::OP,
    cases: || {
        forward_cases(&add_layer_norm::OP, |case, rows| {
            layer_norm::with_options(case, rows, |dtype| rows.per_column(dtype))
        })
    },
    oracle: |args| forward_oracle(args, layer_norm::norm),
};
pub(super) static LAYER_BACKWARD: OpSuite = OpSuite {
    op: &add_layer_norm_backward::OP,
    cases: || {
        backward_cases(&add_layer_norm_backward::OP, |case, rows| {
            layer_norm::with_backward_options(case, rows, |dtype| rows.per_column(dtype))
        })
    },
    oracle: |args| backward_oracle(args, layer_norm::gradients(args, add_layer_norm_backward::SUM)),
};

fn forward_oracle(args: &Args<'_>, norm: fn(&Args<'_>, Slot, &[Approx]) -> Vec<Approx>) -> Expected {
    let Norm { x, residual, sum, y, branch_scale: scale, .. } = *Norm::of(args.case.op);
    let (scale, dtype) = (args.scalar(scale), args.dtype(x));
    // Sums of 16-bit numbers are often ties, which the usual margin would let go either way. So the only
    // freedom here is to fuse the product or not.
    let add = |(x, residual): (f64, f64)| {
        let branch = round(round(scale.value, F32) * x, F32);
        let error = (branch - scale.value * x).abs().max(scale.error * x.abs());
        // A fused sum lies at the very end of that range, where f64's own rounding must not decide a tie.
        let own_rounding = (residual.abs() + branch.abs()) * f64::EPSILON * f64::from(error > 0.0);
        exact(residual + scale.value * x).widened(error + own_rounding)
    };
    let sums: Vec<_> = args.values(x).into_iter().zip(args.values(residual)).map(add).collect();
    let stored =
        |sum: &Approx| if dtype == F32 { sum.widened(sum.value.abs() * STEP) } else { sum.rounded(dtype) };
    Expected::default().near(y, norm(args, x, &sums.iter().map(stored).collect::<Vec<_>>())).near(sum, sums)
}

fn backward_oracle(args: &Args<'_>, (through_norm, expected): (Vec<Approx>, Expected)) -> Expected {
    let Norm { dsum, dresidual, dx, branch_scale: scale, .. } = *Norm::of(args.case.op);
    let (dsum, scale) = (args.values_or(dsum, 0.0, through_norm.len()), args.scalar(scale));
    let total: Vec<_> = through_norm.into_iter().zip(dsum).map(|(own, later)| own + later).collect();
    expected.near(dx, total.iter().map(|&total| total * scale).collect()).near(dresidual, total)
}

fn all_rows() -> impl Iterator<Item = Rows> {
    let sizes: Sizes<'_> = &[
        (Quick, (&[2, 19, 128], Dense)),
        (Quick, (&[5, 7], Ragged)),
        (Quick, (&[3, 4096], Padded)),
        (Quick, (&[2, 20001], Dense)),
        (Full, (&[3, 1], Dense)),
        (Full, (&[3001, 7], Dense)),
        (Full, (&[1031, 768], Dense)),
        (Full, (&[768], Shifted)),
        (Full, (&[5, 3584], Dense)),
        (Full, (&[301, 4096], Dense)),
        (Full, (&[5, 8192], Dense)),
        (Full, (&[3, 16384], Padded)),
        (Full, (&[40, 20001], Ragged)),
        (Full, (&[3, 70000], Dense)),
        (Quick, (&[2, 16400], Dense)),
        (Full, (&[300_001, 7], Dense)),
        (Full, (&[1100, 4095], Dense)),
        (Full, (&[150, 16400], Dense)),
    ];
    // Small values make `eps` count.
    let sized = swept_rows(sizes).map(|mut rows| {
        rows.data = rows.data.normal(0.0, pick(rows.turn, &[1.0, 0.003, 20.0]));
        rows
    });
    sized.chain(norm_pitfalls()).chain([
        Rows::named("pitfall-misaligned", Quick, tensor(Bf16, &[9, 275])),
        Rows::named("squares-overflow-f16", Full, tensor(F16, &[3, 128]).uniform(-30000.0, 30000.0)),
        Rows::named("cancellation", Full, tensor(F32, &[3, 275]).normal(1000.0, 1.0)),
    ])
}

/// `case` with each of `slots` in turn lying otherwise than the rest.
fn each_apart<const N: usize>(case: &Case, slots: [Slot; N]) -> [Case; N] {
    slots.map(|slot| case.clone().map(slot, |spec| spec.placed(Ragged)).tier(Full))
}

fn forward_cases(op: &'static OpDef, with_options: fn(Case, &Rows) -> Case) -> Vec<Case> {
    let Norm { x, residual, sum, y, branch_scale: scale, .. } = *Norm::of(op);
    let case = |rows: Rows| {
        let case = rows.case(op, x, &[sum, y]).tensor(residual, rows.data.clone());
        with_options(case, &rows).scalar(scale, pick(rows.turn, &[1.0, 1.0, 0.2237, -1.4113]))
    };
    let apart = each_apart(&case(Rows::new(0, tensor(Bf16, &[5, 128]))), [x, residual, sum, y]);
    all_rows().map(case).chain(apart).collect()
}

fn backward_cases(op: &'static OpDef, with_options: fn(Case, &Rows) -> Case) -> Vec<Case> {
    let Norm { sum, dy, dresidual, dsum, dx, branch_scale: scale, .. } = *Norm::of(op);
    let case = |rows: Rows| {
        let (optional, factor): (&[_], _) = match rows.turn % 4 {
            0 => (&[dsum, dx], 0.2237),
            1 => (&[], 1.0),
            2 => (&[dsum], 1.0),
            _ => (&[dx], pick(rows.turn / 4, &[-1.4113, 1.0])),
        };
        with_options(rows.case(op, sum, &[&[dy, dresidual], optional].concat()), &rows).scalar(scale, factor)
    };
    let apart = each_apart(&case(Rows::new(0, tensor(Bf16, &[5, 128]))), [dy, dresidual, dsum, dx]);
    let strided = strided_gradients(&case(Rows::new(0, tensor(F32, &[2, 4]))).tier(Full), dsum);
    let shared = case(Rows::named("shared-row", Quick, tensor(Bf16, &[2, 8192])));
    all_rows().map(case).chain(apart).chain(strided).chain([shared]).collect()
}
