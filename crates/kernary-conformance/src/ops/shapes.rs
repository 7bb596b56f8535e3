//! Shapes that several ops share.

use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::Loss;

use crate::Tier::{self, Full, Huge, Quick};
use crate::case::Case;
use crate::spec::Place::{self, Dense, Padded, Ragged, Shifted};
use crate::spec::{Spec, tensor};

/// Three rows of 4096, so many times, are 524289 rows: the last starts at element 2³¹.
pub(super) const PAST_2_POW_31: usize = 174_763;

/// A row that the blocks of a GPU's cluster share, whether or not they hold it. A sanitizer must see that too.
pub(super) const SHARED_WIDTH: usize = (1 << 18) + 8;

/// One of `options`, by a count that goes round.
pub(super) fn pick<T: Copy>(turn: usize, options: &[T]) -> T {
    options[turn % options.len()]
}

/// Pairs each float dtype with each item, and a count that differs between the dtypes for one item.
pub(super) fn for_floats<T>(items: &[T]) -> impl Iterator<Item = (usize, DType, &T)> {
    (DType::FLOATS.iter().enumerate())
        .flat_map(move |(shift, &dtype)| (shift..).zip(items).map(move |(turn, item)| (turn, dtype, item)))
}

/// Each item in each float dtype, with a count for picking options. An item keeps its tier in one dtype, which
/// goes round, and is in the full tier in the others.
pub(super) fn sweep<T>(items: &[(Tier, T)]) -> impl Iterator<Item = (usize, DType, Tier, &T)> {
    (0..DType::FLOATS.len()).flat_map(move |round| {
        items.iter().enumerate().map(move |(index, (tier, item))| {
            (
                index + 2 * round,
                pick(index + round, DType::FLOATS),
                if round == 0 { *tier } else { Full },
                item,
            )
        })
    })
}

pub(super) type Sizes<'a> = &'a [(Tier, (&'a [usize], Place))];

pub(super) fn swept_rows(sizes: Sizes<'_>) -> impl Iterator<Item = Rows> {
    sweep(sizes).map(|(turn, dtype, tier, &(shape, place))| Rows {
        tier,
        ..Rows::new(turn, tensor(dtype, shape).placed(place))
    })
}

/// The data of an op over rows.
#[derive(Clone)]
pub(super) struct Rows {
    /// Picks the op's options.
    pub(super) turn: usize,
    pub(super) data: Spec,
    pub(super) tier: Tier,
    name: Option<&'static str>,
}

impl Rows {
    pub(super) fn new(turn: usize, data: Spec) -> Self {
        Self { turn, data, tier: Quick, name: None }
    }

    pub(super) fn named(name: &'static str, tier: Tier, data: Spec) -> Self {
        Self { turn: 0, data, tier, name: Some(name) }
    }

    pub(super) fn dtype(&self) -> DType {
        self.data.layout.dtype()
    }

    pub(super) fn width(&self) -> usize {
        self.data.layout.shape().last().copied().unwrap_or(1)
    }

    /// The position of each row's last element, where a large value makes a dropped tail show in a sum.
    pub(super) fn row_ends(&self) -> impl Iterator<Item = usize> + use<> {
        let (len, width) = (self.data.block_shape().iter().product(), self.width().max(1));
        (width - 1..len).step_by(width)
    }

    /// A case with the data in `first`, and a tensor that lies the same way in each of `alike`.
    pub(super) fn case(&self, op: &'static OpDef, first: Slot, alike: &[Slot]) -> Case {
        let mut blank = self.data.clone();
        blank.fill = None;
        let case = Case::new(op).tier(self.tier).tensor(first, self.data.clone());
        let case = self.name.into_iter().fold(case, Case::named);
        alike.iter().fold(case, |case, &slot| case.tensor(slot, blank.clone()))
    }

    /// A value for each column, now and then misaligned.
    pub(super) fn per_column(&self, dtype: DType) -> Spec {
        tensor(dtype, &[self.width()]).offset(usize::from(self.turn % 7 == 6))
    }
}

/// Empty, many and huge rows, for any op over rows.
fn row_pitfalls() -> [Rows; 4] {
    [
        Rows::named("pitfall-empty", Quick, tensor(F32, &[0, 8])),
        Rows::named("pitfall-empty", Quick, tensor(Bf16, &[2, 0])),
        Rows::named("pitfall-many-rows", Full, tensor(F32, &[81920, 4])),
        Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)),
    ]
}

/// Those and misaligned rows, for a norm with or without a residual.
pub(super) fn norm_pitfalls() -> impl Iterator<Item = Rows> {
    row_pitfalls().into_iter().chain([
        Rows::named("pitfall-misaligned", Quick, tensor(F16, &[2, 3584])),
        Rows::named("pitfall-misaligned", Quick, tensor(F16, &[2, 3584]).offset(1)),
        Rows::named("pitfall-misaligned", Quick, tensor(F16, &[3, 7])),
        Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[3, 4099]).tiled(PAST_2_POW_31)),
    ])
}

/// Rows for the norms. Kernels pick a variant by width and alignment, and split many rows over blocks.
pub(super) fn norm_rows() -> Vec<Rows> {
    let sizes: &[(Tier, &[usize], Place)] = &[
        (Quick, &[3, 1], Dense),
        (Quick, &[5, 7], Ragged),
        (Quick, &[2, 19, 128], Dense),
        (Quick, &[4, 275], Padded),
        (Quick, &[768], Shifted),
        (Quick, &[3, 4096], Padded),
        (Quick, &[2, 20001], Dense),
        (Full, &[3001, 7], Dense),
        (Full, &[4099, 128], Padded),
        (Full, &[2050, 275], Dense),
        (Full, &[1031, 768], Dense),
        (Full, &[5, 2048], Dense),
        (Full, &[5, 3584], Dense),
        (Full, &[601, 4096], Dense),
        (Full, &[3, 4096], Ragged),
        (Full, &[5, 8192], Dense),
        (Full, &[3, 16384], Padded),
        (Full, &[2, 16384], Shifted),
        (Full, &[150, 20001], Ragged),
        (Full, &[3, 32768], Dense),
        (Full, &[3, 70000], Dense),
        (Quick, &[2, 16400], Dense),
        (Quick, &[2, 16383], Dense),
        (Full, &[300_001, 7], Dense),
        (Full, &[9001, 65], Shifted),
        (Full, &[1100, 4095], Dense),
        (Full, &[700, 1026], Dense),
        (Full, &[150, 16400], Dense),
        (Full, &[140, 8193], Dense),
        (Full, &[140, 36863], Dense),
        (Full, &[3, 65535], Dense),
        (Full, &[2, 131_080], Dense),
    ];
    let sized = for_floats(sizes).map(|(turn, dtype, &(tier, shape, place))| {
        // Small values make `eps` count.
        let data = tensor(dtype, shape).placed(place).normal(0.0, pick(turn / 2, &[1.0, 0.003, 20.0]));
        Rows { tier, ..Rows::new(turn, data) }
    });
    let named = [
        Rows::named("pitfall-many-rows", Full, tensor(F32, &[65536, 4])),
        Rows::named("squares-overflow-f16", Quick, tensor(F16, &[3, 128]).uniform(-65000.0, 65000.0)),
        Rows::named("subnormal-f16", Quick, tensor(F16, &[3, 128]).normal(0.0, 2e-6)),
        Rows::named("large-values", Quick, tensor(Bf16, &[3, 128]).normal(0.0, 1e17)),
        Rows::named("tiny-values", Quick, tensor(F32, &[3, 128]).normal(0.0, 1e-25)),
        Rows::named("zeros", Quick, tensor(F32, &[3, 128]).values(&[0.0])),
        Rows::named("cancellation", Quick, tensor(F32, &[3, 275]).normal(1000.0, 1.0)),
        Rows::named("cancellation", Quick, tensor(F16, &[2, 4096]).normal(500.0, 2.0)),
        Rows::named("cancellation", Full, tensor(F32, &[2, 70000]).normal(1000.0, 1.0)),
    ];
    sized.chain(norm_pitfalls()).chain(named).collect()
}

/// Rows for the ops over distributions, from a router's few experts to the largest vocabularies.
pub(super) fn distribution_rows() -> Vec<Rows> {
    let sizes: Sizes<'_> = &[
        (Quick, (&[7, 5], Ragged)),
        (Quick, (&[2, 19, 128], Dense)),
        (Quick, (&[3, 1000], Padded)),
        (Quick, (&[3, 4099], Shifted)),
        (Quick, (&[2, 32000], Dense)),
        (Full, (&[3, 1], Dense)),
        (Full, (&[9001, 5], Dense)),
        (Full, (&[4099, 128], Padded)),
        (Full, (&[1000], Dense)),
        (Full, (&[300, 4096], Dense)),
        (Full, (&[3, 50257], Dense)),
        (Full, (&[3, 128_256], Dense)),
        (Full, (&[2, 128_256], Ragged)),
        (Full, (&[2, 600_001], Padded)),
        (Full, (&[1025, 65], Dense)),
        (Full, (&[37, 1023], Dense)),
        (Full, (&[700, 10], Dense)),
    ];
    let narrow = Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[12, 1024]).tiled(PAST_2_POW_31));
    swept_rows(sizes).chain(row_pitfalls()).chain([narrow]).collect()
}

/// One f32 in `slot`.
pub(super) fn single(case: Case, slot: Slot, value: f64) -> Case {
    case.tensor(slot, tensor(F32, &[]).values(&[value]))
}

/// An upstream gradient shaped like the case's loss.
pub(super) fn with_dloss(case: Case) -> Case {
    let Loss { loss, dloss, .. } = *Loss::of(case.op);
    let layout = case.specs_in(loss).expect("every case has a loss")[0].layout;
    case.tensor(dloss, layout.into())
}

/// `case`, of shape `[2, 4]`, with a broadcast row and with every second column in `slot`.
pub(super) fn strided_gradients(case: &Case, slot: Slot) -> [Case; 2] {
    let strided =
        |strides| case.clone().map(slot, |dy| dy.strides(strides)).named("pitfall-strided-gradient");
    [strided(&[0, 1]).may_refuse(), strided(&[8, 2]).may_refuse()]
}

/// Lists of lengths for the multi-tensor ops. Kernels split a list into launches and a tensor into chunks.
pub(super) fn tensor_lists() -> Vec<(Tier, Vec<usize>)> {
    vec![
        (Quick, vec![275]),
        (Quick, vec![1, 0, 7, 4096, 33, 20001, 0]),
        (Full, vec![100_000, 3, 65536, 0, 131_073]),
        (Full, (0..1500).map(|index| index * 37 % 211).collect()),
        (Full, vec![3_000_001, 1024]),
    ]
}

/// 2,359,332,864 elements, as a block's length and its repeats.
pub(super) const HUGE_TENSOR: (usize, usize) = (36_864, 64_001);
