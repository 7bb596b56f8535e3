//! Norms, SwiGLU, RoPE and softmax.

use candle_core::{D, DType, Module, Result, Tensor, Var};
use candle_nn::ops::{layer_norm_slow, rms_norm_slow};
use candle_nn::rotary_emb::{rope_i_slow, rope_slow};
use kernary_candle::{
    Attention, Casting, LayerNorm, RmsNorm, Rope, fp8_linear, log_softmax, softmax, swiglu, swiglu_halves,
};

use crate::support::{assert_close, assert_error, assert_matches, on_each_device, place, random, values};

type Viewer = fn(&Tensor) -> Result<Tensor>;

/// Views of a `[4, 6, 40]`, with their widths. Kernels take the first four as they are.
const VIEWS: [(Viewer, usize); 6] = [
    (|x| Ok(x.clone()), 40),
    (|x| x.narrow(0, 1, 2), 40),
    (|x| x.narrow(2, 3, 34), 34),
    (|x| x.get(2)?.narrow(0, 5, 1)?.broadcast_as((3, 40)), 40),
    (|x| x.narrow(1, 1, 3), 40),
    (|x| x.transpose(1, 2), 6),
];
const SHAPE: &[usize] = &[4, 6, 40];

#[test]
fn rms_norm_matches_candle() -> Result<()> {
    VIEWS.into_iter().try_for_each(|(view, width)| {
        assert_matches(
            [SHAPE, &[width]],
            |[x, weight]| RmsNorm::new().weight(weight.clone()).eps(0.25).forward(&view(x)?),
            |[x, weight]| rms_norm_slow(&view(x)?, weight, 0.25),
        )
    })
}

#[test]
fn rms_norm_takes_an_offset_an_f32_weight_or_none() -> Result<()> {
    assert_matches(
        [SHAPE, &[40]],
        |[x, weight]| {
            RmsNorm::new().weight(weight.to_dtype(DType::F32)?).offset(1.0).casting(Casting::Gemma).forward(x)
        },
        |[x, weight]| rms_norm_slow(x, &(weight + 1.0)?, 1e-6),
    )?;
    assert_matches(
        [SHAPE],
        |[x]| RmsNorm::new().forward(x),
        |[x]| rms_norm_slow(x, &x.get(0)?.get(0)?.ones_like()?, 1e-6),
    )
}

#[test]
fn casting_moves_the_rounding() -> Result<()> {
    on_each_device(|device| {
        let (x, weight) =
            (place(&random(SHAPE, 0), DType::BF16, device)?, place(&random(&[40], 1), DType::BF16, device)?);
        let weighted = |casting| values(&RmsNorm::new().weight(weight.clone()).casting(casting).forward(&x)?);
        let rounded_first = values(&RmsNorm::new().forward(&x)?.broadcast_mul(&weight)?)?;
        assert_eq!(weighted(Casting::Llama)?, rounded_first);
        assert_ne!(weighted(Casting::Gemma)?, rounded_first);
        Ok(())
    })
}

#[test]
fn layer_norm_matches_candle() -> Result<()> {
    VIEWS.into_iter().try_for_each(|(view, width)| {
        assert_matches(
            [SHAPE, &[width], &[width]],
            |[x, weight, bias]| {
                LayerNorm::new().weight(weight.clone()).bias(bias.clone()).eps(0.25).forward(&view(x)?)
            },
            |[x, weight, bias]| layer_norm_slow(&view(x)?, weight, bias, 0.25),
        )
    })
}

#[test]
fn layer_norm_takes_a_bias_alone() -> Result<()> {
    assert_matches(
        [SHAPE, &[40]],
        |[x, bias]| LayerNorm::new().bias(bias.clone()).forward(x),
        |[x, bias]| layer_norm_slow(x, &bias.ones_like()?, bias, 1e-5),
    )
}

#[test]
fn swiglu_matches_candle() -> Result<()> {
    VIEWS.into_iter().try_for_each(|(view, _)| {
        assert_matches(
            [SHAPE, SHAPE],
            |[gate, up]| swiglu(&view(gate)?, &view(up)?),
            |[gate, up]| view(gate)?.silu()? * view(up)?,
        )?;
        assert_matches([SHAPE], |[x]| swiglu_halves(&view(x)?), |[x]| candle_nn::ops::swiglu(&view(x)?))
    })
}

#[test]
fn one_tensor_may_be_two_arguments() -> Result<()> {
    assert_matches([SHAPE], |[x]| swiglu(x, x), |[x]| x.silu()? * x)
}

#[test]
fn softmax_matches_candle() -> Result<()> {
    VIEWS.into_iter().try_for_each(|(view, _)| {
        assert_matches(
            [SHAPE],
            |[x]| softmax(&view(x)?),
            |[x]| candle_nn::ops::softmax(&view(x)?, D::Minus1),
        )?;
        assert_matches(
            [SHAPE],
            |[x]| log_softmax(&view(x)?),
            |[x]| candle_nn::ops::log_softmax(&view(x)?, D::Minus1),
        )
    })
}

/// The cosines and sines of random angles, where `like` is, and in f32 unless that is f64.
fn tables(shape: &[usize], like: &Tensor) -> Result<(Tensor, Tensor)> {
    let (angles, dtype) =
        (random(shape, 7), if like.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    Ok((place(&angles.cos()?, dtype, like.device())?, place(&angles.sin()?, dtype, like.device())?))
}

#[test]
fn rope_matches_candle() -> Result<()> {
    // Two of the heads of a `[batch, seq, heads, dim]`.
    let view = |x: &Tensor| x.transpose(1, 2)?.narrow(1, 1, 2);
    for (interleaved, slow) in [(false, rope_slow as fn(&Tensor, &Tensor, &Tensor) -> _), (true, rope_i_slow)]
    {
        assert_matches(
            [&[2, 5, 3, 16]],
            |[x]| {
                tables(&[5, 8], x)
                    .and_then(|(cos, sin)| Rope::new(cos, sin).interleaved(interleaved).forward(&view(x)?))
            },
            |[x]| tables(&[5, 8], x).and_then(|(cos, sin)| slow(&view(x)?, &cos, &sin)),
        )?;
    }
    Ok(())
}

#[test]
fn rope_takes_a_table_for_each_sample_and_turns_part_of_a_head() -> Result<()> {
    let unfused = |[x]: &[Tensor; 1]| {
        let (cos, sin) = tables(&[2, 5, 4], x)?;
        let sample = |i| rope_slow(&x.narrow(0, i, 1)?.narrow(3, 0, 8)?, &cos.get(i)?, &sin.get(i)?);
        Tensor::cat(&[Tensor::cat(&[sample(0)?, sample(1)?], 0)?, x.narrow(3, 8, 4)?], 3)
    };
    assert_matches(
        [&[2, 3, 5, 12]],
        |[x]| tables(&[2, 5, 4], x).and_then(|(cos, sin)| Rope::new(cos, sin).forward(x)),
        unfused,
    )
}

#[test]
fn a_batch_may_have_no_rows() -> Result<()> {
    on_each_device(|device| {
        let weight = Var::ones(8, DType::F32, device)?;
        let x = weight.detach().unsqueeze(0)?.narrow(0, 1, 0)?;
        let y = RmsNorm::new().weight(weight.as_tensor().clone()).forward(&x)?;
        assert_eq!(y.dims(), [0, 8]);
        // On CUDA candle's backward pass would launch its own kernels on empty tensors.
        if device.is_cpu() {
            assert_eq!(values(y.backward()?.get(&weight).unwrap())?, [0.0; 8]);
        }
        Ok(())
    })
}

#[test]
fn fp8_linear_is_exact_on_values_that_fp8_holds() -> Result<()> {
    on_each_device(|device| {
        let small = |shape: &[usize], seed| (random(shape, seed) * 2.0)?.round()?.clamp(-4.0, 4.0);
        for (width, count) in [(32, 16), (5, 3)] {
            let placed = |shape: &[usize], seed| place(&small(shape, seed)?, DType::F32, device);
            let (x, weight) = (
                Var::from_tensor(&placed(&[3, 7, width], 0)?)?,
                Var::from_tensor(&placed(&[count, width], 1)?)?,
            );
            let dy = placed(&[3, 7, count], 2)?;
            let results = [fp8_linear(&x, &weight)?, x.broadcast_matmul(&weight.t()?)?];
            assert_close(&results[0], &results[1], 0.0, "y");
            let [found, expected] = results.map(|y| (y * &dy)?.sum_all()?.backward());
            let (found, expected) = (found?, expected?);
            for (name, var) in [("dx", &x), ("dweight", &weight)] {
                assert_close(found.get(var).unwrap(), expected.get(var).unwrap(), 0.0, name);
            }
            assert_error(fp8_linear(&x, &weight.t()?), "but needs rows of");
        }
        Ok(())
    })
}

#[test]
fn attention_matches_candle() -> Result<()> {
    let by_head = |x: &Tensor| x.transpose(1, 2);
    assert_matches(
        [&[2, 5, 4, 8], &[2, 5, 1, 8], &[2, 5, 1, 8]],
        |[q, k, v]| {
            Attention::new().causal(true).window(3).scale(0.5).forward(
                &by_head(q)?,
                &by_head(k)?,
                &by_head(v)?,
            )
        },
        |[q, k, v]| {
            let hidden = (0..25).map(|at| if (0..3).contains(&(at / 5 - at % 5)) { 0f32 } else { -1e4 });
            let mask = Tensor::from_iter(hidden, q.device())?.reshape((5, 5))?.to_dtype(q.dtype())?;
            let scores = (by_head(q)?.contiguous()?.broadcast_matmul(&by_head(k)?.t()?)? * 0.5)?
                .broadcast_add(&mask)?;
            candle_nn::ops::softmax(&scores, D::Minus1)?.broadcast_matmul(&by_head(v)?)
        },
    )
}
