//! Values at which a card's arithmetic differs from IEEE 754's, or from integers that wrap.

mod support;

use kernary_core::ops::{AdamW, CopyInto, CrossEntropy, Fp6Gemm, Fp6Pack, Fp6Quantize, LayerNorm, RmsNorm};
use kernary_core::{DType, Device, Layout, Result, Tensor};

fn on_each_card(check: fn(&Device) -> Result<()>) {
    for card in support::each_card() {
        card.run(|| {
            check(&kernary_hpu::open(0).unwrap()).unwrap();
            assert_eq!(support::violations(), 0);
        });
    }
}

fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Tensor> {
    device.zeros(Layout::new(dtype, shape)?)
}

#[test]
fn a_norm_of_equal_elements_is_zero() {
    on_each_card(|device| {
        let mut y = zeros(device, DType::F32, &[1, 7])?;
        device.run(LayerNorm::new(&device.upload(&[3000.0f32; 7], &[1, 7])?, &mut y).eps(1e-12))?;
        assert_eq!(device.download::<f32>(&y)?, [0.0; 7]);
        device.run(RmsNorm::new(&zeros(device, DType::F32, &[1, 7])?, &mut y).eps(1e-40))?;
        assert_eq!(device.download::<f32>(&y)?, [0.0; 7]);
        Ok(())
    });
}

#[test]
fn a_step_count_passes_the_ends_of_its_words() {
    on_each_card(|device| {
        for taken in [i32::MAX.into(), u32::MAX.into(), i64::MAX - 1, i64::MAX] {
            let [mut p, g, mut m, mut v] = [(); 4].map(|()| zeros(device, DType::F32, &[1]).unwrap());
            let mut step = device.upload(&[taken], &[])?;
            device.run(AdamW::new([&mut p], [&g], [&mut m], [&mut v], &mut step))?;
            assert_eq!(device.download::<i64>(&step)?, [taken.saturating_add(1)]);
        }
        Ok(())
    });
}

#[test]
fn a_divisor_may_be_too_large_for_a_reciprocal() {
    on_each_card(|device| {
        let is_near = |tensor: &Tensor, expected: f32| {
            let found = device.download::<f32>(tensor).unwrap()[0];
            assert!((found - expected).abs() < 1e-6, "{found} is not {expected}");
        };
        let [mut p, mut m, mut v] = [(); 3].map(|()| zeros(device, DType::F32, &[1]).unwrap());
        let (scale, mut step) = (2f32.powi(127), device.upload(&[0i64], &[])?);
        let g = device.upload(&[scale / 2.0], &[1])?;
        device.run(AdamW::new([&mut p], [&g], [&mut m], [&mut v], &mut step).loss_scale(scale.into()))?;
        is_near(&m, 0.05);

        let mut logits = device.upload(&[1.0, 0.0, f32::NEG_INFINITY], &[1, 3])?;
        let (labels, mut loss) = (device.upload(&[0], &[1])?, zeros(device, DType::F32, &[])?);
        device.run(CrossEntropy::in_place(&mut logits, &labels, &mut loss).softcap(scale.into()))?;
        is_near(&loss, (-1f32).exp().ln_1p());
        Ok(())
    });
}

#[test]
fn a_subnormal_scale_serves_fp6_in_both_directions() {
    on_each_card(|device| {
        let (scale, activation) = (f32::from_bits(3), 2f32.powi(100));
        let (weight, scales) = (device.upload(&[-5.0 * scale], &[1, 1])?, device.upload(&[scale], &[1])?);
        let (mut codes, mut y) = (zeros(device, DType::E3m2, &[1, 1])?, zeros(device, DType::F32, &[1, 1])?);
        let mut packed = device.zeros(Fp6Pack::layout(device.target(), codes.layout())?)?;
        device.run(Fp6Quantize::with_scales(&weight, &scales, &mut codes))?;
        device.run(Fp6Pack::new(&codes, &mut packed))?;
        device.run(Fp6Gemm::new(&device.upload(&[activation], &[1, 1])?, &packed, &scales, &mut y))?;
        assert_eq!(device.download::<f32>(&y)?, [-5.0 * scale * activation]);
        Ok(())
    });
}

#[test]
fn an_infinite_activation_stays_infinite_at_every_block_scale() {
    on_each_card(|device| {
        let rows = [[1.0f32, 1.0], [-1e-38, 1.0], [1e-38, -3e38], [-3e38, 1e-38]];
        let weight = device.upload(&rows.map(|row| row.map(|w| [w; 32])).concat().concat(), &[4, 64])?;
        let (mut codes, mut scales) =
            (zeros(device, DType::E3m2, &[4, 64])?, zeros(device, DType::U8, &[4, 2])?);
        let mut packed = device.zeros(Fp6Pack::block_scaled_layout(device.target(), codes.layout())?)?;
        device.run(Fp6Quantize::block_scaled(&weight, &mut codes, &mut scales))?;
        device.run(Fp6Pack::new(&codes, &mut packed).block_scales(&scales))?;

        let mut activations = [0.0; 64];
        activations[0] = f32::INFINITY;
        let (activations, mut wide) =
            (device.upload(&activations, &[1, 64])?, zeros(device, DType::F32, &[1, 4])?);
        for &dtype in DType::FLOATS {
            let (mut x, mut y) = (zeros(device, dtype, &[1, 64])?, zeros(device, dtype, &[1, 4])?);
            device.run(CopyInto::new(&activations, &mut x))?;
            device.run(Fp6Gemm::block_scaled(&x, &packed, &mut y))?;
            device.run(CopyInto::new(&y, &mut wide))?;
            assert_eq!(device.download::<f32>(&wide)?, rows.map(|row| row[0] * f32::INFINITY), "{dtype}");
        }
        Ok(())
    });
}
