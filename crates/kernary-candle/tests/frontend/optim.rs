//! AdamW and LAMB.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::{Init, Optimizer, ParamsAdamW, VarMap};
use kernary_candle::kernary;
use kernary_candle::optim::{AdamW, AdamWConfig, Lamb, LambConfig, sorted_vars};

use crate::memory::late_ones;
use crate::support::{FLOATS, assert_close, assert_error, on_each_device, place, random, tolerance, values};

const SHAPES: [&[usize]; 3] = [&[7, 33], &[5], &[]];

fn vars(dtype: DType, device: &Device) -> Result<Vec<Var>> {
    (SHAPES.iter().zip(0..))
        .map(|(shape, seed)| Var::from_tensor(&place(&random(shape, seed), dtype, device)?))
        .collect()
}

/// The gradients of step `step`, times `factor`.
fn grads(vars: &[Var], step: u64, factor: f64) -> Result<GradStore> {
    let mut store = GradStore::default();
    for (var, seed) in vars.iter().zip(10 * (step + 1)..) {
        store.insert(var, place(&(random(var.dims(), seed) * factor)?, var.dtype(), var.device())?);
    }
    Ok(store)
}

fn all_values(vars: &[Var]) -> Result<Vec<Vec<f64>>> {
    vars.iter().map(|var| values(var)).collect()
}

fn norm(vars: &[Var], store: &GradStore) -> Result<f64> {
    let squares = vars.iter().map(|var| store.get(var).unwrap().sqr()?.sum_all()?.to_scalar::<f64>());
    Ok(squares.sum::<Result<f64>>()?.sqrt())
}

#[test]
fn adamw_matches_candles_with_a_schedule_and_clipping() -> Result<()> {
    for limit in [None, Some(0.5)] {
        let expected = vars(DType::F64, &Device::Cpu)?;
        // So large an `eps` makes the update depend on the size of the gradient.
        let params = ParamsAdamW { eps: 0.05, weight_decay: 0.1, ..ParamsAdamW::default() };
        let (mut candles, mut last_norm) = (candle_nn::AdamW::new(expected.clone(), params)?, 0.0);
        for step in 0..5 {
            last_norm = norm(&expected, &grads(&expected, step, 1.0)?)?;
            candles.set_learning_rate(0.1 * (step + 1) as f64);
            candles.step(&grads(&expected, step, limit.map_or(1.0, |limit| limit / (last_norm + 1e-6)))?)?;
        }

        let mut config = AdamWConfig::default().weight_decay(0.1).max_grad_norm(limit);
        config.eps = 0.05;
        on_each_device(|device| {
            for dtype in FLOATS {
                let found = vars(dtype, device)?;
                let mut adamw = AdamW::new(found.clone(), config)?;
                adamw.set_loss_scale(4.0);
                for step in 0..5 {
                    adamw.set_learning_rate(0.1 * (step + 1) as f64);
                    adamw.step(&grads(&found, step, 4.0)?)?;
                }
                for (found, expected) in found.iter().zip(&expected) {
                    assert_close(found, expected, tolerance(dtype), &format!("{dtype:?} on {device:?}"));
                }
                assert_eq!((adamw.step_count()?, adamw.learning_rate()), (5, 0.5));
                let measured =
                    adamw.last_step()?.grad_norm.map(|norm| (f64::from(norm) / last_norm - 1.0).abs() < 1e-5);
                assert_eq!(measured, limit.map(|_| true));
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_variable_counts_only_the_steps_in_which_it_has_a_gradient() -> Result<()> {
    const MISSING: [&[usize]; 5] = [&[0], &[], &[0, 1, 2], &[1, 2], &[]];
    fn train(optimizer: &mut impl Optimizer, vars: &[Var]) -> Result<()> {
        for (missing, step) in MISSING.into_iter().zip(0..) {
            let mut store = grads(vars, step, 1.0)?;
            missing.iter().for_each(|&index: &usize| drop(store.remove(&vars[index])));
            optimizer.step(&store)?;
        }
        Ok(())
    }
    let expected = vars(DType::F64, &Device::Cpu)?;
    let params = ParamsAdamW { lr: 0.3, weight_decay: 0.5, ..ParamsAdamW::default() };
    for (index, var) in expected.iter().enumerate() {
        let mut alone = candle_nn::AdamW::new(vec![var.clone()], params.clone())?;
        for (_, step) in MISSING.into_iter().zip(0..).filter(|(missing, _)| !missing.contains(&index)) {
            alone.step(&grads(&expected, step, 1.0)?)?;
        }
    }

    // The limit is never reached, but has the norm of the gradients computed.
    let config = AdamWConfig::default().lr(0.3).weight_decay(0.5).max_grad_norm(Some(1e3));
    on_each_device(|device| {
        for dtype in FLOATS {
            let found = vars(dtype, device)?;
            train(&mut AdamW::with_groups(found.iter().cloned().zip([0, 1, 0]), &[config; 2])?, &found)?;
            for (found, expected) in found.iter().zip(&expected) {
                assert_close(found, expected, tolerance(dtype), &format!("{dtype:?} on {device:?}"));
            }
        }
        Ok(())
    })
}

#[test]
fn a_variable_that_never_has_a_gradient_is_as_if_left_out() -> Result<()> {
    on_each_device(|device| {
        for pure_bf16 in [false, true] {
            let (all, fewer) = (vars(DType::BF16, device)?, vars(DType::BF16, device)?);
            let builder = Lamb::builder(&[LambConfig::apex().lr(0.1)]).pure_bf16(pure_bf16);
            let make =
                |vars: &[Var]| Lamb::from_builder(vars.iter().map(|var| (var.clone(), 0)), builder.clone());
            let (mut of_all, mut of_fewer) = (make(&all)?, make(&fewer[1..])?);
            // As BatchNorm sets its running statistics. The master weight must not come back.
            [&all[0], &fewer[0]].into_iter().try_for_each(|var| var.set(&var.ones_like()?))?;
            of_all.step(&grads(&all[1..], 0, 1.0)?)?;
            of_fewer.step(&grads(&fewer[1..], 0, 1.0)?)?;
            assert_eq!(all_values(&all)?, all_values(&fewer)?);
            assert_eq!(of_all.trust_ratios()?, [vec![1.0], of_fewer.trust_ratios()?].concat());
        }
        Ok(())
    })
}

#[test]
fn lamb_matches_kernarys_own_with_groups() -> anyhow::Result<()> {
    let (cpu, start) = (kernary::open("cpu")?, vars(DType::F32, &Device::Cpu)?);
    let upload =
        |tensor: &Tensor| cpu.upload(&tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap(), tensor.dims());
    for preset in [LambConfig::optax(), LambConfig::apex(), LambConfig::deepspeed()] {
        let (configs, groups) =
            ([preset.lr(0.1).weight_decay(0.1), preset.lr(0.05).weight_decay(0.0)], [0, 1, 0]);
        let mut params = start.iter().map(|var| upload(var)).collect::<kernary::Result<Vec<_>>>()?;
        let mut own = kernary::optim::Lamb::with_groups(&cpu, params.iter().zip(groups), &configs)?;
        for step in 0..3 {
            let store = grads(&start, step, 1.0)?;
            own.step(
                &mut params,
                &start
                    .iter()
                    .map(|var| upload(store.get(var).unwrap()))
                    .collect::<kernary::Result<Vec<_>>>()?,
            )?;
        }
        let on_host = |values: Vec<f32>| Tensor::new(values, &Device::Cpu);
        on_each_device(|device| {
            let found = vars(DType::F32, device)?;
            let mut lamb = Lamb::with_groups(found.iter().cloned().zip(groups), &configs)?;
            (0..3).try_for_each(|step| lamb.step(&grads(&found, step, 1.0)?))?;
            for (found, param) in found.iter().zip(&params) {
                assert_close(
                    &found.flatten_all()?,
                    &on_host(cpu.download(param).unwrap())?,
                    1e-5,
                    "parameter",
                );
            }
            assert_close(
                &on_host(lamb.trust_ratios()?)?,
                &on_host(own.trust_ratios().unwrap())?,
                1e-5,
                "ratios",
            );
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_resumed_run_has_the_same_bits() -> Result<()> {
    on_each_device(|device| {
        let folder = tempfile::tempdir()?;
        let (path, config) = (folder.path().join("state.safetensors"), AdamWConfig::default().lr(0.01));
        for builder in [
            AdamW::builder(&[config]).amsgrad(true),
            AdamW::builder(&[config]).pure_bf16(true).stochastic_rounding(1),
        ] {
            let make =
                |vars: &[Var]| AdamW::from_builder(vars.iter().map(|var| (var.clone(), 0)), builder.clone());
            let (first, second) = (vars(DType::BF16, device)?, vars(DType::BF16, device)?);
            let (mut original, mut resumed) = (make(&first)?, make(&second)?);
            original.configs_mut()[0].lr = 0.02;
            (0..2).try_for_each(|step| original.step(&grads(&first, step, 1.0)?))?;
            original.save(&path)?;
            second.iter().zip(&first).try_for_each(|(var, saved)| var.set(saved))?;
            resumed.load(&path)?;
            for step in 2..4 {
                original.step(&grads(&first, step, 1.0)?)?;
                resumed.step(&grads(&second, step, 1.0)?)?;
            }
            assert_eq!(all_values(&second)?, all_values(&first)?);
            assert_eq!(resumed.step_count()?, 4);
        }
        assert_error(Lamb::new(vars(DType::BF16, device)?, LambConfig::apex())?.load(&path), "kernary.lamb");
        Ok(())
    })
}

#[test]
fn master_weights_follow_candles_work() -> Result<()> {
    on_each_device(|device| {
        let late = |value: f64| (late_ones((2, 4), device)? * value)?.to_dtype(DType::BF16);
        for value in [2.0, 3.0] {
            let vars = [Var::from_tensor(&late(value)?)?];
            let mut adamw = AdamW::new(vars.to_vec(), AdamWConfig::default().lr(0.0))?;
            adamw.step(&grads(&vars, 0, 1.0)?)?;
            assert_eq!(values(&vars[0])?, [value; 8]);

            vars[0].set(&late(-value)?)?;
            adamw.step(&grads(&vars, 0, 1.0)?)?;
            assert_eq!(values(&vars[0])?, [-value; 8]);
            adamw.reset_master_weights()?;
            adamw.step(&grads(&vars, 0, 1.0)?)?;
            drop(adamw);
            assert_eq!(values(&vars[0])?, [-value; 8]);
        }
        Ok(())
    })
}

#[test]
fn a_step_that_fails_or_is_skipped_changes_nothing() -> Result<()> {
    on_each_device(|device| {
        let vars = vars(DType::F32, device)?;
        let (before, mut lamb) = (all_values(&vars)?, Lamb::new(vars.clone(), LambConfig::apex())?);
        let mut store = grads(&vars, 0, 1.0)?;
        store.remove(&vars[0]);
        store.insert(&vars[1], Tensor::ones(5, DType::F64, device)?);
        assert_error(lamb.step(&store), "lamb: `grads[1]` is f64");
        store.insert(&vars[1], Tensor::ones(4, DType::F32, device)?);
        assert_error(lamb.step(&store), "lamb: `grads[1]` is f32[4]");
        store.insert(&vars[1], vars[1].detach());
        assert_error(lamb.step(&store), "overlap");

        store.insert(&vars[1], Tensor::new(f32::INFINITY, device)?.broadcast_as(5)?);
        lamb.set_skip_non_finite(true);
        lamb.step(&store)?;
        assert!(lamb.last_step()?.skipped);
        lamb.set_learning_rate(-1.0);
        assert_error(lamb.step(&store), "lamb: `lr` is -1");
        assert_eq!((all_values(&vars)?, lamb.step_count()?), (before, 0));
        Ok(())
    })
}

#[test]
fn only_variables_of_narrow_floats_are_taken() -> Result<()> {
    let of = |dtypes: &[DType]| {
        AdamW::new(
            dtypes.iter().map(|&dtype| Var::zeros(2, dtype, &Device::Cpu).unwrap()).collect(),
            AdamWConfig::default(),
        )
    };
    assert_error(of(&[DType::I64]), "adamw: `vars` has no variable of floats");
    assert_error(of(&[DType::F32, DType::F64]), "adamw: `params[1]` is f64");
    of(&[DType::U32, DType::F16]).map(drop)
}

#[test]
fn a_maps_variables_are_known_by_name() -> Result<()> {
    let map = VarMap::new();
    for len in [3, 7, 1, 5, 2, 6, 4] {
        map.get(len, &format!("layer.{len}"), Init::Const(0.0), DType::F32, &Device::Cpu)?;
    }
    assert!(sorted_vars(&map).iter().map(|var| var.elem_count()).eq(1..=7));

    let folder = tempfile::tempdir()?;
    let (path, config) = (folder.path().join("state.safetensors"), AdamWConfig::default());
    AdamW::from_map(&map, config)?.save(&path)?;
    let builder = AdamW::builder(&[config]).names((1..=7).rev().map(|len| format!("layer.{len}")));
    AdamW::from_builder(sorted_vars(&map).into_iter().rev().zip([0; 7]), builder)?.load(&path)?;
    Ok(())
}
