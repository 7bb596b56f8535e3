//! Both cross-entropies.

use candle_core::{D, DType, Device, Result, Tensor};
use kernary_candle::{CrossEntropy, LinearCrossEntropy, Reduction};

use crate::support::{assert_matches, place, random};

const CLASSES: usize = 37;
const LABELS: [[u32; 3]; 2] = [[5, 36, 0], [5, 17, 2]];
/// Two of the six rows have it.
const IGNORED: u32 = 5;

fn labels(dtype: DType, like: &Tensor) -> Result<Tensor> {
    place(&Tensor::new(&LABELS, &Device::Cpu)?, dtype, like.device())
}

fn candles_loss(logits: &Tensor) -> Result<Tensor> {
    candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &labels(DType::U32, logits)?.flatten_all()?)
}

/// Each row's loss, with [`IGNORED`] left out.
fn row_losses(logits: &Tensor) -> Result<Tensor> {
    let labels = labels(DType::U32, logits)?;
    let picked =
        candle_nn::ops::log_softmax(logits, D::Minus1)?.gather(&labels.unsqueeze(2)?, 2)?.squeeze(2)?;
    picked.neg()? * labels.ne(IGNORED)?.to_dtype(DType::F64)?
}

fn logits_of([x, weight, bias]: &[Tensor; 3]) -> Result<Tensor> {
    x.broadcast_matmul(&weight.t()?)?.broadcast_add(bias)
}

/// Checks both ops with the options against `unfused`, a function of the logits.
fn assert_both_match(
    options: impl Fn(&Tensor) -> Result<CrossEntropy>,
    unfused: impl Fn(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    assert_matches(
        [&[2, 3, CLASSES]],
        |[logits]| options(logits)?.forward(logits, &labels(DType::U32, logits)?),
        |[logits]| unfused(logits),
    )?;
    // The factor is exact, and keeps the logits so small that rounding them to 16 bits counts as one rounding.
    let shrink = |[x, weight, bias]: &[Tensor; 3]| {
        Ok::<_, candle_core::Error>([(x / 8.0)?, weight.clone(), (bias / 4.0)?])
    };
    assert_matches(
        [&[2, 3, 16], &[CLASSES, 16], &[CLASSES]],
        |inputs| {
            let [x, weight, bias] = shrink(inputs)?;
            LinearCrossEntropy::new(weight)
                .bias(bias)
                .loss(options(&x)?)
                .forward(&x, &labels(DType::I64, &x)?)
        },
        |inputs| unfused(&logits_of(&shrink(inputs)?)?),
    )
}

#[test]
fn the_defaults_match_candles_loss() -> Result<()> {
    assert_both_match(|_| Ok(CrossEntropy::new()), candles_loss)
}

#[test]
fn each_reduction_leaves_out_ignored_rows() -> Result<()> {
    let ignoring = CrossEntropy::new().ignore_index(IGNORED.into());
    assert_both_match(|_| Ok(ignoring.clone()), |logits| row_losses(logits)?.sum_all()? / 4.0)?;
    assert_both_match(
        |_| Ok(ignoring.clone().reduction(Reduction::Sum)),
        |logits| row_losses(logits)?.sum_all(),
    )?;
    assert_both_match(|_| Ok(ignoring.clone().reduction(Reduction::None)), row_losses)?;
    assert_both_match(
        |like| Ok(ignoring.clone().divisor(Tensor::new(10f32, like.device())?)),
        |logits| row_losses(logits)?.sum_all()? / 10.0,
    )
}

#[test]
fn scale_cap_smoothing_and_z_loss_follow_the_formula() -> Result<()> {
    let options = CrossEntropy::new().logit_scale(0.5).softcap(0.75).label_smoothing(0.25).z_loss(0.125);
    assert_both_match(
        |_| Ok(options.clone()),
        |logits| {
            let z = ((logits * (0.5 / 0.75))?.tanh()? * 0.75)?;
            let uniform = candle_nn::ops::log_softmax(&z, D::Minus1)?.mean_all()?.neg()?;
            let z_loss = z.exp()?.sum(2)?.log()?.sqr()?.mean_all()?;
            ((candles_loss(&z)? * 0.75)? + (uniform * 0.25)?)? + (z_loss * 0.125)?
        },
    )
}

#[test]
fn class_weights_weigh_the_mean() -> Result<()> {
    let weights = random(&[CLASSES], 5).abs()?;
    assert_both_match(
        |like| {
            Ok(CrossEntropy::new().ignore_index(IGNORED.into()).class_weight(place(
                &weights,
                DType::F32,
                like.device(),
            )?))
        },
        |logits| {
            let labels = labels(DType::U32, logits)?.flatten_all()?;
            let kept = (weights.index_select(&labels, 0)? * labels.ne(IGNORED)?.to_dtype(DType::F64)?)?;
            (row_losses(logits)?.flatten_all()? * &kept)?.sum_all()? / kept.sum_all()?
        },
    )
}

#[test]
fn views_of_logits_and_labels_are_taken() -> Result<()> {
    // The shift of a language model: neither view has one stride between its rows.
    let view = |logits: &Tensor| logits.narrow(1, 0, 3)?.narrow(2, 1, CLASSES);
    let shifted = [[9, 5, 36, 0], [9, 5, 17, 2i32]];
    assert_matches(
        [&[2, 4, CLASSES + 2]],
        |[logits]| {
            let labels = Tensor::new(&shifted, logits.device())?;
            CrossEntropy::new().forward(&view(logits)?, &labels.narrow(1, 1, 3)?)
        },
        |[logits]| candles_loss(&view(logits)?),
    )?;
    assert_matches(
        [&[3, 3, CLASSES + 2]],
        |[logits]| {
            let labels = Tensor::new(&[9, 5, 36, 0, 5, 17, 2i32], logits.device())?.narrow(0, 1, 6)?;
            CrossEntropy::new().forward(&view(&logits.narrow(0, 1, 2)?)?, &labels.reshape((2, 3))?)
        },
        |[logits]| candles_loss(&view(&logits.narrow(0, 1, 2)?)?),
    )
}

#[test]
fn the_largest_u32_can_be_the_ignored_label() -> Result<()> {
    let marked = LABELS.map(|row| row.map(|label| if label == IGNORED { u32::MAX } else { label }));
    assert_matches(
        [&[2, 3, CLASSES]],
        |[logits]| {
            CrossEntropy::new()
                .ignore_index(u32::MAX.into())
                .forward(logits, &Tensor::new(&marked, logits.device())?)
        },
        |[logits]| row_losses(logits)?.sum_all()? / 4.0,
    )
}

#[test]
fn kept_rows_alone_are_multiplied() -> Result<()> {
    assert_matches(
        [&[2, 3, 16], &[CLASSES, 16]],
        |[x, weight]| {
            let head = LinearCrossEntropy::new(weight.clone())
                .loss(CrossEntropy::new().ignore_index(IGNORED.into()));
            head.max_kept_rows(4).scratch_budget(1 << 16).forward(&(x / 8.0)?, &labels(DType::U32, x)?)
        },
        |[x, weight]| row_losses(&(x / 8.0)?.broadcast_matmul(&weight.t()?)?)?.sum_all()? / 4.0,
    )
}
