//! The FP6 layer.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use kernary_candle::kernary::DType::{self as Format, E2m3, E3m2};
use kernary_candle::kernary::checkpoint::{Checkpoint, Quantizer};
use kernary_candle::kernary::ops::ScaleRule;
use kernary_candle::kernary::{self, Fp6Scheme};
use kernary_candle::{Fp6Linear, load_tensors};

use crate::memory::late_ones;
use crate::support::{FLOATS, assert_close, assert_error, on_each_device, place, random, tolerance, values};

fn decode(code: u8, format: Format) -> f64 {
    let (mantissa_bits, bias) = if format == E3m2 { (2, 3) } else { (3, 1) };
    let (exponent, steps) = (i32::from((code & 31) >> mantissa_bits), 1 << mantissa_bits);
    let significand = f64::from(code % steps) / f64::from(steps) + f64::from(exponent > 0);
    significand * 2f64.powi(exponent.max(1) - bias) * if code < 32 { 1.0 } else { -1.0 }
}

fn dequantize((codes, scales): &(Tensor, Tensor), format: Format) -> Result<Tensor> {
    let decoded = codes.flatten_all()?.to_vec1::<u8>()?.into_iter().map(|code| decode(code, format));
    let decoded = Tensor::from_vec(decoded.collect(), codes.shape(), &Device::Cpu)?;
    if scales.dtype() != DType::U8 {
        return decoded.broadcast_mul(&scales.to_dtype(DType::F64)?.unsqueeze(1)?);
    }
    let (blocks, (n, k)) = (scales.to_vec2::<u8>()?, codes.dims2()?);
    let scales = (0..n * k).map(|at| 2f64.powi(i32::from(blocks[at / k][at % k / 32]) - 127));
    decoded * Tensor::from_vec(scales.collect(), (n, k), &Device::Cpu)?
}

#[test]
fn the_layer_is_candles_linear_on_the_rounded_weight() -> Result<()> {
    let (weight, bias, x) = (random(&[50, 21], 0), random(&[21], 1), random(&[2, 3, 53], 2));
    on_each_device(|device| {
        for (format, half_a_step) in [(E3m2, 2.0 / 28.0), (E2m3, 0.25 / 7.5)] {
            for dtype in FLOATS {
                let layer = Fp6Linear::quantize(&place(&weight, dtype, device)?.t()?, format)?;
                let rounded = dequantize(&layer.to_codes()?, format)?;
                assert_close(&rounded, &weight.t()?, half_a_step + 1e-6, "weight");

                let y = layer
                    .bias(place(&bias, dtype, device)?)
                    .forward(&place(&x, dtype, device)?.narrow(2, 3, 50)?)?;
                let expected = candle_nn::Linear::new(rounded, Some(bias.clone()))
                    .forward(&x.narrow(2, 3, 50)?.contiguous()?)?;
                assert_eq!(y.dtype(), dtype);
                assert_close(
                    &y,
                    &expected,
                    tolerance(dtype),
                    &format!("{format} and {dtype:?} on {device:?}"),
                );
            }
        }
        Ok(())
    })
}

#[test]
fn codes_from_any_device_come_back_as_they_were() -> Result<()> {
    let saved = (
        Tensor::arange(0u8, 64, &Device::Cpu)?.reshape((2, 32))?,
        Tensor::new(&[0.5f32, 4.0], &Device::Cpu)?,
    );
    on_each_device(|device| {
        let layer = Fp6Linear::from_codes(&saved.0.to_device(device)?, &saved.1.to_device(device)?, E3m2)?;
        let (codes, scales) = layer.to_codes()?;
        assert_eq!((values(&codes)?, values(&scales)?), (values(&saved.0)?, values(&saved.1)?));
        let identity = Tensor::eye(32, DType::F32, &Device::Cpu)?.to_device(device)?;
        assert_close(&layer.forward(&identity)?, &dequantize(&saved, E3m2)?.t()?, 0.0, "product");
        Ok(())
    })
}

#[test]
fn block_scales_multiply_and_come_back() -> Result<()> {
    let (weight, x) = (random(&[5, 70], 0), random(&[3, 70], 1));
    on_each_device(|device| {
        let scheme = Fp6Scheme::per_block(E2m3, ScaleRule::Even);
        let saved = Fp6Linear::quantize(&place(&weight, DType::F32, device)?, scheme)?.to_codes()?;
        assert_eq!((saved.1.dtype(), saved.1.dims()), (DType::U8, &[5, 3][..]));
        let rounded = dequantize(&saved, E2m3)?;
        assert_close(&rounded, &weight, 1.0 / 16.0, "weight");
        let layer = Fp6Linear::from_codes(&saved.0.to_device(device)?, &saved.1.to_device(device)?, E2m3)?;
        let y = layer.forward(&place(&x, DType::F32, device)?)?;
        assert_close(&y, &x.matmul(&rounded.t()?)?, tolerance(DType::F32), "product");
        Ok(())
    })
}

#[test]
fn a_checkpoint_gives_its_layers_and_its_other_tensors() -> anyhow::Result<()> {
    let (folder, x) = (tempfile::tempdir()?, random(&[3, 64], 3));
    let tensor = |shape, seed| random(shape, seed).to_dtype(DType::BF16);
    let model = HashMap::from([
        ("up.weight", tensor(&[5, 64], 0)?),
        ("up.bias", tensor(&[5], 1)?),
        ("embed.weight", tensor(&[7, 64], 2)?),
    ]);
    let input = folder.path().join("in");
    candle_core::safetensors::save(&model, &input)?;
    for (name, scheme) in [("channel", E3m2.into()), ("mx", Fp6Scheme::per_block(E2m3, ScaleRule::Floor))] {
        Quantizer::new(scheme).run(&kernary::open("cpu")?, &input, folder.path().join(name))?;
        let checkpoint = Checkpoint::open(folder.path().join(name))?;
        on_each_device(|device| {
            let x = place(&x, DType::F16, device)?;
            let expected = Fp6Linear::quantize(&model["up.weight"].to_device(device)?, scheme)?
                .bias(model["up.bias"].to_dtype(DType::F32)?.to_device(device)?);
            let layer = Fp6Linear::load(&checkpoint, "up", device)?;
            assert_eq!(values(&layer.forward(&x)?)?, values(&expected.forward(&x)?)?);
            assert_error(Fp6Linear::load(&checkpoint, "embed", device), "not an FP6 weight");

            let others = load_tensors(&checkpoint, device)?;
            assert_eq!((others.len(), others["embed.weight"].dtype()), (2, DType::BF16));
            assert_eq!(values(&others["embed.weight"])?, values(&model["embed.weight"])?);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn making_and_dropping_a_layer_keep_candles_order() -> Result<()> {
    on_each_device(|device| {
        for scale in [7.5, 15.0] {
            let layer = Fp6Linear::quantize(&(late_ones((4, 8), device)? * scale)?, E2m3)?;
            let y = layer.forward(&late_ones((2, 8), device)?)?;
            drop(layer);
            assert_eq!(values(&y)?, [8.0 * scale; 8]);
        }
        Ok(())
    })
}

#[test]
fn the_checkpoints_of_version_0_1_give_the_weights_that_they_gave() -> Result<()> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/v1/fp6");
    let expected = candle_core::safetensors::load(data.join("expected.safetensors"), &Device::Cpu)?;
    on_each_device(|device| {
        for variant in ["e2m3-block", "e2m3-channel", "e3m2-block", "e3m2-channel"] {
            let (checkpoint, name) =
                (Checkpoint::open(data.join(variant)).unwrap(), "model.layers.0.self_attn.k_proj");
            let found =
                Fp6Linear::load(&checkpoint, name, device)?.forward(&Tensor::eye(32, DType::F32, device)?)?;
            let weight = &expected[&format!("{variant}/weights/{name}.weight")];
            assert_eq!(values(&found.t()?)?, values(weight)?, "{variant}");
            assert_eq!(load_tensors(&checkpoint, device)?.len(), 9);
        }
        Ok(())
    })
}

#[test]
fn a_loaded_layer_rounds_its_input_as_the_config_asks() -> Result<()> {
    let (folder, mx) = (
        tempfile::tempdir()?,
        r#""qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0""#,
    );
    let config = format!(
        r#"{{"quantization_config": {{"quant_method": "quark", "global_quant_config": {{
            "weight": {{"dtype": "fp6_e2m3", {mx}}}, "input_tensors": {{"dtype": "fp6_e3m2", "is_dynamic": true, {mx}}}
        }}}}}}"#
    );
    std::fs::write(folder.path().join("config.json"), config)?;
    // Each code is 8, which means 1.
    let ones = Tensor::from_vec([0x08u8, 0x82, 0x20].repeat(8), (1, 24), &Device::Cpu)?;
    let tensors =
        HashMap::from([("up.weight", ones), ("up.weight_scale", Tensor::new(&[[127u8]], &Device::Cpu)?)]);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors"))?;
    on_each_device(|device| {
        let layer = Fp6Linear::load(&Checkpoint::open(folder.path()).unwrap(), "up", device)?;
        let x = Tensor::new(&[1.125f32; 32], device)?;
        assert_eq!(values(&layer.forward(&x)?)?, [32.0]);
        assert_eq!(
            values(&layer.with_activations(kernary::ActivationScheme::default()).forward(&x)?)?,
            [36.0]
        );
        Ok(())
    })
}

#[test]
fn bad_input_is_an_error() -> Result<()> {
    on_each_device(|device| {
        let (weight, scales) =
            (Tensor::ones((2, 4), DType::F32, device)?, Tensor::ones(2, DType::F32, device)?);
        let codes = Tensor::new(&[[0u8, 1], [64, 3]], device)?;
        assert_error(Fp6Linear::quantize(&weight, Format::F16), "fp6_quantize: `format` is f16");
        assert_error(Fp6Linear::quantize(&scales, E3m2), "fp6_quantize: `weight` ");
        assert_error(
            Fp6Linear::quantize(&Tensor::new(&[[f32::NAN]], device)?, E3m2),
            "row 0 of `weight` holds",
        );
        assert_error(Fp6Linear::from_codes(&weight, &scales, E3m2), "fp6_pack: `codes` is f32");
        assert_error(Fp6Linear::from_codes(&codes, &scales, Format::U8), "fp6_pack: `format` is u8");
        assert_error(Fp6Linear::from_codes(&codes, &weight, E3m2), "fp6_pack: `scales` is");
        assert_error(Fp6Linear::from_codes(&codes, &scales, E3m2), "row 1 of `codes` holds 64");

        let layer = Fp6Linear::quantize(&weight, E3m2)?;
        assert_error(layer.forward(&scales), "fp6_gemm: `x` ");
        assert_error(layer.forward(&weight.to_dtype(DType::F64)?), "fp6_gemm: `x` is f64");
        assert_error(layer.forward(Var::from_tensor(&weight)?.as_tensor())?.backward(), "no backward pass");
        Ok(())
    })
}
