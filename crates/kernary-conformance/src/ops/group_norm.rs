use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::{group_norm as forward, group_norm_backward as backward};
use rayon::prelude::*;

use super::OpSuite;
use super::layer_norm::{normalize, row_gradients, with_backward_options, with_options};
use super::shapes::{PAST_2_POW_31, Rows, SHARED_WIDTH, pick, strided_gradients, sweep};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, repeated_sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::{Place, Spec, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

/// The tensor as rows, one for each group of each sample.
struct Groups {
    samples: usize,
    channels: usize,
    spatial: usize,
    rows: usize,
    width: usize,
}

impl Groups {
    fn of(args: &Args<'_>, x: Slot, groups: Slot) -> Self {
        let (shape, groups) = (&args.array(x).shape, args.integer(groups) as usize);
        let (samples, channels, spatial) = (shape[0], shape[1], shape[2..].iter().product());
        let width = channels / groups * spatial;
        Self { samples, channels, spatial, rows: if width == 0 { 0 } else { samples * groups }, width }
    }

    fn row<'a, T>(&self, values: &'a [T], row: usize) -> &'a [T] {
        &values[row * self.width..][..self.width]
    }

    fn channel(&self, row: usize, column: usize) -> usize {
        (row * self.width + column) / self.spatial % self.channels
    }

    fn channel_sums(&self, terms: &[Approx], repeats: usize) -> Vec<Approx> {
        let plane =
            |sample, channel| &terms[(sample * self.channels + channel) * self.spatial..][..self.spatial];
        let sum = |channel| {
            repeated_sum((0..self.samples).flat_map(|sample| plane(sample, channel)).copied(), repeats)
        };
        (0..self.channels).into_par_iter().map(sum).collect()
    }
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let (groups, x) = (Groups::of(args, X, GROUPS), args.exact_values(X));
    let (weight, bias) =
        (args.values_or(WEIGHT, 1.0, groups.channels), args.values_or(BIAS, 0.0, groups.channels));
    let [y] = by_row(groups.rows, |row| {
        let (_, unit) = normalize(groups.row(&x, row), args.scalar(EPS));
        let channels = (0..groups.width).map(|column| groups.channel(row, column));
        [unit
            .into_iter()
            .zip(channels)
            .map(|(unit, channel)| unit * weight[channel] + bias[channel])
            .collect()]
    });
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let (groups, x, dy) = (Groups::of(args, X, GROUPS), args.exact_values(X), args.values(DY));
    let weight = args.values_or(WEIGHT, 1.0, groups.channels);
    let [dx, terms] = by_row(groups.rows, |row| {
        let weight = |column| weight[groups.channel(row, column)];
        row_gradients(groups.row(&x, row), groups.row(&dy, row), weight, args.scalar(EPS))
    });
    let summed = |terms: &[Approx]| groups.channel_sums(terms, args.repeats(X, 0));
    Expected::default().near(DX, dx).near(DWEIGHT, summed(&terms)).near(DBIAS, summed(&args.exact_values(DY)))
}

/// The data, and its number of groups.
fn all_data() -> Vec<(Rows, i64)> {
    let sizes: &[(_, (&[usize], _))] = &[
        (Quick, (&[2, 6, 7], 3)),
        (Quick, (&[3, 32, 8, 8], 4)),
        (Quick, (&[5, 24], 2)),
        (Quick, (&[2, 4, 32, 32], 4)),
        (Quick, (&[1, 10, 1031], 2)),
        (Full, (&[3, 5, 1], 5)),
        (Full, (&[3, 256, 1, 1], 2)),
        (Full, (&[700, 128], 1)),
        (Full, (&[2, 256, 7], 2)),
        (Full, (&[33, 64, 64], 32)),
        (Full, (&[2, 320, 1024], 32)),
        (Full, (&[2, 128, 4, 16, 16], 1)),
        (Full, (&[2, 16, 64, 64], 4)),
        (Full, (&[2, 3, 65536], 3)),
        (Full, (&[1, 9, 256, 256], 1)),
        (Full, (&[1, 6, 200_001], 2)),
        (Full, (&[1, 10, 4099], 2)),
    ];
    let sized = sweep(sizes).map(|(turn, dtype, tier, &(shape, groups))| {
        // Small values make `eps` count, and large last ones make a dropped tail show.
        let (deviation, width) =
            (pick(turn, &[1.0, 0.003, 20.0]), shape[1..].iter().product::<usize>() / groups);
        let data = tensor(dtype, shape).offset(usize::from(turn % 7 == 4)).normal(deviation / 2.0, deviation);
        let ends = (width - 1..data.layout.len()).step_by(width).filter(|_| width > 1000);
        let mut rows = Rows::new(turn, data.with(ends, deviation * (width as f64).sqrt() / 4.0));
        rows.tier = tier;
        (rows, groups as i64)
    });
    let named = [
        (Rows::named("pitfall-empty", Quick, tensor(F32, &[0, 4, 3])), 2),
        (Rows::named("pitfall-empty", Quick, tensor(Bf16, &[2, 4, 0])), 2),
        (Rows::named("pitfall-empty", Full, tensor(F16, &[2, 0, 3])), 2),
        (Rows::named("pitfall-many-rows", Full, tensor(F32, &[40960, 4, 2])), 2),
        (Rows::named("pitfall-many-rows", Full, tensor(F32, &[1, 81920, 4])), 81920),
        (Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[1, 12, 1024]).tiled(PAST_2_POW_31)), 3),
        (Rows::named("cancellation", Quick, tensor(F32, &[2, 6, 64]).normal(1000.0, 1.0)), 2),
        (Rows::named("cancellation", Full, tensor(F16, &[2, 8, 1024]).normal(500.0, 2.0)), 2),
        (Rows::named("cancellation", Full, tensor(F32, &[1, 4, 65536]).normal(1000.0, 1.0)), 2),
        (Rows::named("squares-overflow-f16", Full, tensor(F16, &[2, 6, 64]).uniform(-65000.0, 65000.0)), 2),
    ];
    sized.chain(named).collect()
}

fn per_channel(rows: &Rows, dtype: kernary_core::DType) -> Spec {
    tensor(dtype, &rows.data.layout.shape()[1..2]).offset(usize::from(rows.turn % 7 == 6))
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case = |(rows, groups): (Rows, i64)| {
        with_options(rows.case(&OP, X, &[Y]).integer(GROUPS, groups), &rows, |dtype| {
            per_channel(&rows, dtype)
        })
    };
    let plain = case((Rows::new(0, tensor(F16, &[2, 6, 64])), 2));
    let special = [
        case((Rows::named("shared-row", Quick, tensor(Bf16, &[1, 1, SHARED_WIDTH + 1])), 1)),
        plain.clone().map(Y, |y| y.offset(1)).tier(Full),
        plain.clone().map(X, |x| x.placed(Place::Padded)).may_refuse().tier(Full),
        plain.map(X, |x| x.strides(&[384, 1, 6])).named("channels-last").may_refuse(),
    ];
    all_data().into_iter().map(case).chain(special).collect()
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    let case = |(rows, groups): (Rows, i64)| {
        let case = rows.case(&OP, X, &[DY, DX]).integer(GROUPS, groups);
        with_backward_options(case, &rows, |dtype| per_channel(&rows, dtype))
    };
    let plain = case((Rows::new(0, tensor(F16, &[2, 6, 64])), 2));
    let shifted = [DY, DX].map(|slot| plain.clone().map(slot, |spec| spec.offset(1)).tier(Full));
    let strided = strided_gradients(&case((Rows::new(0, tensor(F32, &[2, 4])), 1)).tier(Full), DY);
    let shared = case((Rows::named("shared-row", Quick, tensor(F32, &[1, 2, 8192])), 1));
    all_data().into_iter().map(case).chain(shifted).chain(strided).chain([shared]).collect()
}
