//! One device, used from several threads at once.

use std::thread;

use kernary::DType::F32;
use kernary::ops::RmsNormBackward;
use kernary::optim::{Lamb, LambConfig};

use crate::support::{Exclusive, device};

/// Work that allocates, needs scratch, fails, and waits.
fn work(dev: &Exclusive, seed: u64) -> Vec<u32> {
    let width = 100 + seed as usize;
    let tensors = dev.random(seed, &[(F32, 64 * width); 2]);
    let [x, dy] = [0, 1].map(|index| tensors[index].view().reshape(&[64, width]).unwrap());
    let mut weight = dev.random(seed, &[(F32, width)]);
    let mut lamb = Lamb::new(dev, &weight, LambConfig::apex().lr(0.1)).unwrap();
    for _ in 0..20 {
        let (mut dx, mut grad) = (dev.blank(F32, &[64, width]), dev.blank(F32, &[width]));
        dev.run(RmsNormBackward::new(x, dy, &mut dx).weight(&weight[0]).dweight(&mut grad)).unwrap();
        dev.rejects(lamb.step(&mut weight, [&dx]), &["`grads[0]`"]);
        lamb.step(&mut weight, [&grad]).unwrap();
    }
    dev.bits(&weight)
}

#[test]
fn threads_get_the_bits_that_one_thread_gets() {
    let (dev, seeds) = (&device(), [0, 1, 2, 3, 3, 3]);
    let together = thread::scope(|scope| {
        seeds.map(|seed| scope.spawn(move || work(dev, seed))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(together, seeds.map(|seed| work(dev, seed)));
}

#[test]
fn tensors_and_optimizers_move_between_threads() {
    let dev = device();
    let (mut params, grads) = ([dev.vector(F32, &[3.0, 4.0])], [dev.vector(F32, &[0.6, 0.8])]);
    let mut lamb = Lamb::new(&dev, &params, LambConfig::optax()).unwrap();
    let stepper = thread::spawn(move || lamb.step(&mut params, &grads).map(|()| params));
    assert!(dev.floats(&stepper.join().unwrap().unwrap()[0])[0] < 3.0);
}
