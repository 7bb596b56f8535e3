//! An optimizer's state stays with its own parameter, whatever is done to that between steps.

use kernary::DType::{self, Bf16, F16, F32};
use kernary::ops::CopyInto;
use kernary::optim::{AdamW, AdamWConfig, Config, Lamb, LambConfig, Optimizer};
use kernary::{Layout, Tensor, ViewMut};

use crate::support::{Exclusive, device, layout, scratch_file};

fn for_both(adamw: fn(AdamWConfig), lamb: fn(LambConfig)) {
    adamw(AdamWConfig::default().lr(0.01));
    lamb(LambConfig::deepspeed().lr(0.01));
}

fn write_survives<C: Config>(config: C) {
    let dev = device();
    for dtype in [Bf16, F16] {
        let mut params = [dtype, F32].map(|dtype| dev.vector(dtype, &[1.0; 6]));
        let grad = dev.vector(F32, &[0.5, -1.0, 2.0, 0.1, -0.3, 1.0]);
        let mut optimizer = Optimizer::new(&dev, &params, config).unwrap();
        for step in 0..4 {
            optimizer.step(&mut params, [&grad; 2]).unwrap();
            for param in params.iter_mut().filter(|_| step == 1) {
                let written = param.view_mut().narrow(0, 1, 2).unwrap();
                dev.run(CopyInto::new(&dev.vector(F32, &[5.0, 0.0]), written)).unwrap();
            }
        }
        // The elements that were not written keep their low bits too.
        assert_eq!(dev.floats(optimizer.master_weight(0).unwrap()), dev.floats(&params[1]), "{dtype}");
        assert!((dev.floats(&params[0])[1] - 5.0).abs() < 0.2);
    }
}

#[test]
fn a_write_to_a_parameter_survives_the_next_step() {
    for_both(write_survives, write_survives);
}

#[allow(unsafe_code)]
fn step_some<C: Config>(
    dev: &Exclusive,
    optimizer: &mut Optimizer<C>,
    params: &mut [Tensor],
    grads: &[Option<&Tensor>],
) {
    let plans =
        optimizer.partial_plans(params, grads.iter().map(|grad| grad.map(Tensor::view)), None).unwrap();
    // SAFETY: the optimizer and every tensor are alive, and this thread alone uses them.
    unsafe { dev.capture(plans).unwrap().replay() }.unwrap();
}

fn late_start<C: Config>(config: C) {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let [mut both, mut alone, grads] = [0, 0, 1].map(|seed| dev.random(seed, &[(F32, 9), (Bf16, 9)]));
    let mut optimizer = Optimizer::new(&dev, &both, config).unwrap();
    (0..5).for_each(|_| step_some(&dev, &mut optimizer, &mut both, &[Some(&grads[0]), None]));
    optimizer.save(&path).unwrap();
    let mut resumed = Optimizer::new(&dev, &both, config).unwrap();
    resumed.load(&path).unwrap();
    let mut fresh = Optimizer::new(&dev, &alone[1..], config).unwrap();
    for _ in 0..2 {
        resumed.step(&mut both, &grads).unwrap();
        fresh.step(&mut alone[1..], &grads[1..]).unwrap();
    }
    assert_eq!(dev.floats(resumed.master_weight(1).unwrap()), dev.floats(fresh.master_weight(0).unwrap()));
    assert_eq!(resumed.step_count().unwrap(), 7);
}

#[test]
fn a_parameter_that_starts_late_takes_its_own_first_step() {
    for_both(late_start, late_start);
}

fn strided<C: Config>(config: C) {
    let dev = device();
    // The left half of each row of a [3, 4] matrix, transposed.
    fn layout_of(dtype: DType) -> Layout {
        Layout::strided(dtype, &[2, 3], &[1, 4]).unwrap()
    }
    fn part_mut(whole: &mut Tensor) -> ViewMut<'_> {
        let layout = layout_of(whole.dtype());
        whole.view_mut().reinterpret(0, layout).unwrap()
    }
    for dtype in [F32, Bf16] {
        let [mut whole, grads]: [Tensor; 2] = dev.random(0, &[(dtype, 12); 2]).try_into().unwrap();
        let (before, grad) = (dev.floats(&whole), grads.view().reinterpret(0, layout_of(dtype)).unwrap());
        let [mut dense, mut dense_grad] = [0; 2].map(|_| dev.zeros(layout(dtype, &[2, 3])).unwrap());
        dev.run(CopyInto::new(part_mut(&mut whole).view(), &mut dense)).unwrap();
        dev.run(CopyInto::new(grad, &mut dense_grad)).unwrap();

        let mut optimizer = Optimizer::new(&dev, [part_mut(&mut whole).view()], config).unwrap();
        let mut reference = Optimizer::new(&dev, [&dense], config).unwrap();
        for _ in 0..3 {
            optimizer.step([part_mut(&mut whole)], [grad]).unwrap();
            reference.step([&mut dense], [&dense_grad]).unwrap();
        }
        assert_eq!(dev.floats(part_mut(&mut whole).view()), dev.floats(&dense));
        let after = dev.floats(&whole);
        assert!((0..12).filter(|at| at % 4 > 1).all(|at| after[at] == before[at]) && after != before);
    }
}

#[test]
fn strided_tensors_step_like_dense_ones() {
    for_both(strided, strided);
}

#[test]
fn a_state_finds_its_parameters_by_name() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let vectors = [(Bf16, 5), (Bf16, 5), (F32, 2)];
    let make = |params: &[Tensor], names: [&str; 3], groups: [usize; 3]| {
        let builder = AdamW::builder(&[AdamWConfig::default().lr(0.1); 2]).names(names);
        builder.build(&dev, params.iter().zip(groups)).unwrap()
    };
    let (mut params, mut reversed, grads) =
        (dev.random(0, &vectors), dev.random(0, &vectors), dev.random(1, &vectors));
    let mut original = make(&params, ["q", "k", "bias"], [0, 0, 1]);
    original.step(&mut params, &dev.random(2, &vectors)).unwrap();
    original.save(&path).unwrap();
    params.iter().zip(&mut reversed).for_each(|(from, to)| dev.run(CopyInto::new(from, to)).unwrap());
    reversed.reverse();

    dev.rejects(make(&reversed, ["bias", "v", "q"], [1, 0, 0]).load(&path), &["no parameter named \"v\""]);
    dev.rejects(
        make(&reversed, ["bias", "k", "q"], [1, 1, 0]).load(&path),
        &["\"k\" in group 0", "in group 1"],
    );
    let mut resumed = make(&reversed, ["bias", "k", "q"], [1, 0, 0]);
    resumed.load(&path).unwrap();
    original.step(&mut params, &grads).unwrap();
    resumed.step(&mut reversed, grads.iter().rev()).unwrap();
    reversed.reverse();
    assert_eq!(dev.bits(&reversed), dev.bits(&params));
}

#[test]
fn a_state_in_another_order_never_swaps_the_weights() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let mut params = [1.0, -7.0].map(|value| dev.vector(Bf16, &[value; 3]));
    Lamb::new(&dev, &params, LambConfig::optax().lr(0.0)).unwrap().save(&path).unwrap();
    params.reverse();
    let mut lamb = Lamb::new(&dev, &params, LambConfig::optax()).unwrap();
    lamb.load(&path).unwrap();
    lamb.step(&mut params, [&dev.vector(F32, &[1.0; 3]); 2]).unwrap();
    assert_eq!(params.map(|param| dev.floats(&param)[0]), [-7.0, 1.0]);
}
