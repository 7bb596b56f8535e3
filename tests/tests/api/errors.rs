//! Each kind of mistake gets a clear error, and leaves the device usable.

use kernary::DType::{Bf16, F16, F32, I32, I64, U8};
use kernary::ops::{
    AdamW, AddLayerNorm, AddRmsNorm, AddRmsNormBackward, CopyInto, CrossEntropy, Embedding, Fp6Gemm, Geglu,
    Gemm, GroupNorm, Jsd, KlDiv, KlReduction, LinearCrossEntropy, Reduction, RmsNorm, Rope, Softmax, Swiglu,
    SwigluBackward, rms_norm, swiglu,
};
use kernary::{Error, FaultKind, Layout, View, ViewMut};

use crate::support::{device, layout};

#[test]
fn wrong_shapes() {
    let dev = device();
    let (x, mut y) = (dev.blank(F32, &[2, 4]), dev.blank(F32, &[2, 4]));
    let (short, mut tall) = (dev.blank(F32, &[3]), dev.blank(F32, &[4, 2]));
    dev.rejects(dev.run(RmsNorm::new(&x, &mut y).weight(&short)), &["rms_norm", "`weight`", "[3]", "[4]"]);
    dev.rejects(dev.run(Swiglu::new(&x, &x, &mut tall)), &["swiglu", "`y`", "[4, 2]", "[2, 4]"]);
    dev.rejects(dev.run(Gemm::new(&x, &x, &mut y)), &["gemm", "`b`", "[2, 4]"]);
    dev.rejects(dev.run(Gemm::new(&short, &x, &mut y)), &["gemm", "`a`", "2 dimensions"]);
    dev.rejects(dev.upload(&[0.0f32; 3], &[2, 2]), &["upload", "3 elements", "needs 4"]);
    dev.rejects(x.view().narrow(1, 3, 2), &["narrow", "3..5", "[2, 4]"]);
    dev.rejects(x.view().reinterpret(4, x.layout()), &["reinterpret", "36", "32"]);
}

#[test]
fn wrong_dtypes() {
    let dev = device();
    let (x, mut y, mut ints) = (dev.blank(Bf16, &[1, 4]), dev.blank(Bf16, &[1, 4]), dev.blank(I32, &[1, 4]));
    let (weight, mut loss) = (dev.blank(F16, &[4]), dev.blank(F32, &[]));
    dev.rejects(dev.run(RmsNorm::new(&ints, &mut y)), &["rms_norm", "`x` is i32", "f32 or f16 or bf16"]);
    dev.rejects(dev.run(RmsNorm::new(&x, &mut y).weight(&weight)), &["`weight` is f16", "bf16 or f32"]);
    dev.rejects(dev.run(CrossEntropy::new(&x, &weight, &mut loss)), &["`labels` is f16", "i32 or i64"]);
    dev.rejects(dev.run(CopyInto::new(&x, &mut ints)), &["copy", "`dst` is i32"]);
    dev.rejects(dev.run(Fp6Gemm::new(&x, &x, &loss, &mut y)), &["fp6_gemm", "`weight`", "Fp6Pack::layout"]);
    dev.rejects(dev.download::<f32>(&x), &["download", "f32", "bf16"]);
}

#[test]
fn mistakes_around_a_block() {
    let dev = device();
    let (x, mut y, mut sum) = (dev.blank(F32, &[2, 4]), dev.blank(F32, &[2, 4]), dev.blank(F32, &[2, 4]));
    let (mut odd, short, half) = (dev.blank(F32, &[2, 3]), dev.blank(F32, &[3]), dev.blank(F16, &[2, 4]));
    dev.rejects(
        dev.run(AddRmsNorm::new(&x, &odd, &mut sum, &mut y)),
        &["add_rms_norm", "`residual`", "[2, 3]", "[2, 4]"],
    );
    dev.rejects(
        dev.run(AddLayerNorm::new(&x, &x, &mut sum, &mut y).bias(&short)),
        &["add_layer_norm", "`bias`", "[3]", "[4]"],
    );
    dev.rejects(
        dev.run(AddRmsNormBackward::new(&x, &x, &mut y).branch_scale(0.5)),
        &["`branch_scale`", "needs `dx`"],
    );
    for groups in [3, 0, -2, i64::MIN] {
        dev.rejects(
            dev.run(GroupNorm::new(&x, groups, &mut y)),
            &["group_norm", "`groups`", &groups.to_string()],
        );
    }
    dev.rejects(dev.run(Geglu::halves(&odd, &mut y)), &["geglu", "`gate_up`", "[2, 3]", "even"]);
    dev.rejects(dev.run(Geglu::halves(&x, &mut y)), &["geglu", "`y`", "[2, 4]", "[2, 2]"]);
    dev.rejects(
        dev.run(SwigluBackward::halves(&x, &x, &mut odd)),
        &["swiglu_backward", "`dgate_up`", "even"],
    );
    dev.rejects(dev.run(Softmax::new(&half, &mut y)), &["softmax", "`y` is f32", "f16"]);
}

#[test]
fn mistakes_in_rope() {
    let dev = device();
    let (mut q, mut k) = (dev.blank(F32, &[2, 4, 3, 8]), dev.blank(F32, &[2, 1, 5, 8]));
    let [table, wide, short] = [[1, 3, 4], [1, 3, 8], [1, 2, 4]].map(|shape| dev.blank(F32, &shape));
    dev.rejects(dev.run(Rope::in_place(&mut q, &wide, &wide)), &["rope", "`cos`", "[1, 3, 8]", "[1, 3, 4]"]);
    dev.rejects(dev.run(Rope::in_place(&mut q, &table, &short)), &["`sin`", "[1, 2, 4]", "[1, 3, 4]"]);
    dev.rejects(
        dev.run(Rope::in_place(&mut q, &table, &table).keys_in_place(&mut k)),
        &["`k_in_place`", "[2, 1, 3, 8]"],
    );
    dev.rejects(
        dev.run(Rope::in_place(&mut dev.blank(F32, &[3, 8]), &table, &table)),
        &["rope", "4 dimensions"],
    );
}

#[test]
fn mistakes_in_losses() {
    let dev = device();
    let (x, weight, mut loss) = (dev.blank(F32, &[2, 4]), dev.blank(F32, &[3, 4]), dev.blank(F32, &[]));
    let (labels, one, mut dweight) =
        (dev.upload(&[0, 3], &[2]).unwrap(), dev.blank(F32, &[]), dev.blank(F16, &[3, 4]));
    let transposed = weight.view().transpose(0, 1).unwrap();
    dev.rejects(
        dev.run(LinearCrossEntropy::new(&x, transposed, &labels, &mut loss)),
        &["linear_cross_entropy", "`weight`", "[4, 3]"],
    );
    dev.rejects(
        dev.run(LinearCrossEntropy::new(&x, &weight, &labels, &mut loss).dweight(&mut dweight)),
        &["`dweight` is f16", "f32"],
    );
    dev.rejects(
        dev.run(LinearCrossEntropy::new(&x, &weight, &labels, &mut loss).accumulate(true)),
        &["`accumulate`", "`dweight`"],
    );
    let summed = LinearCrossEntropy::new(&x, &weight, &labels, &mut loss).reduction(Reduction::Sum);
    dev.rejects(dev.run(summed.divisor(&one)), &["`divisor`", "mean"]);
    dev.run(LinearCrossEntropy::new(&x, &weight, &labels, &mut loss)).unwrap();
    dev.rejects(dev.synchronize(), &["holds 3 at position 1", "0..3"]);

    dev.rejects(
        dev.run(KlDiv::new(&x, &x, &mut loss).reduction(KlReduction::None)),
        &["kl_div", "`loss`", "[2, 4]"],
    );
    dev.rejects(dev.run(Jsd::new(&x, &x, &mut loss).beta(1.5)), &["jsd", "`beta` is 1.5", "from 0 to 1"]);
    dev.rejects(dev.run(Jsd::new(&x, &x, &mut loss).ignore_index(0)), &["`ignore_index`", "needs `labels`"]);
}

#[test]
fn mistakes_in_an_optimizer_op() {
    let dev = device();
    let [mut p, grad, mut m, mut v] = [0; 4].map(|_| dev.blank(F32, &[2]));
    let (mut step, mut narrow) = (dev.blank(I64, &[]), dev.blank(Bf16, &[2]));
    dev.rejects(
        dev.run(AdamW::new([&mut narrow], [&grad], [&mut m], [&mut v], &mut step)),
        &["adamw", "`m", "f32", "bf16"],
    );
    let call = AdamW::new([&mut p], [&grad], [&mut m], [&mut v], &mut step);
    dev.rejects(dev.run(call.stochastic_rounding(1)), &["`stochastic_rounding`", "in bf16, not f32"]);
}

#[test]
fn wrong_devices() {
    let (dev, other) = (device(), kernary_cpu::open().unwrap());
    let (x, mut y) = (other.zeros(layout(F32, &[4])).unwrap(), dev.blank(F32, &[4]));
    dev.rejects(dev.run(RmsNorm::new(&x, &mut y)), &["rms_norm", "`x` is on", "cpu", dev.name()]);
    dev.rejects(dev.download::<f32>(&x), &["download", dev.name()]);
    dev.rejects(dev.run(RmsNorm::new(x.layout(), &mut y)), &["`x` is a bare layout"]);
    dev.rejects(kernary::open("cpu:1"), &["cpu:1", "only cpu:0"]);
    dev.rejects(kernary::open("gpu"), &["\"gpu\"", "cuda", "cpu"]);
}

#[test]
#[allow(unsafe_code)]
fn aliasing() {
    let dev = device();
    let memory = dev.upload(&[1.0f32, 2.0, 3.0, 4.0], &[4]).unwrap();
    let (base, pair) = (memory.view().address(), layout(F32, &[2]));
    // SAFETY: every view lies within `memory`, which nothing else touches.
    let views = |dst_offset| unsafe {
        (View::from_raw(&dev, base, pair).unwrap(), ViewMut::from_raw(&dev, base + dst_offset, pair).unwrap())
    };
    for (src, dst) in [views(0), views(4)] {
        dev.rejects(dev.run(CopyInto::new(src, dst)), &["copy", "`src`", "`dst`", "overlap"]);
    }
    let (src, dst) = views(8);
    dev.run(CopyInto::new(src, dst)).unwrap();
    assert_eq!(dev.floats(&memory), [1.0, 2.0, 1.0, 2.0]);

    // SAFETY: no view is made.
    dev.rejects(unsafe { View::from_raw(&dev, base + 1, pair) }, &["from_raw", "multiple of 4"]);
    let mut one = dev.zeros(pair).unwrap();
    let broadcast = one.view_mut().reinterpret(0, Layout::strided(F32, &[4], &[0]).unwrap()).unwrap();
    dev.rejects(dev.run(CopyInto::new(&memory, broadcast)), &["`dst`", "must not overlap itself"]);
}

#[test]
fn labels_and_indices_out_of_range() {
    let dev = device();
    let (matrix, mut loss, mut y) = (dev.blank(F32, &[2, 3]), dev.blank(F32, &[]), dev.blank(F32, &[2, 3]));
    for bad in [3, -1, 1000, i64::MAX, i64::MIN, 1 << 32] {
        let (labels, found) = (dev.upload(&[0, bad], &[2]).unwrap(), format!("holds {bad} at position 1"));
        dev.run(CrossEntropy::new(&matrix, &labels, &mut loss)).unwrap();
        let outcome = dev.download::<f32>(&loss);
        assert!(matches!(&outcome, Err(Error::Fault(fault)) if fault.kind() == FaultKind::Label));
        dev.rejects(outcome, &["cross_entropy", &found, "0..3"]);
        assert!(dev.floats(&loss)[0].is_nan());

        dev.run(Embedding::new(&matrix, &labels, &mut y)).unwrap();
        dev.rejects(dev.synchronize(), &["embedding", &found, "0..2"]);
    }
}

#[test]
fn bad_scalars() {
    let dev = device();
    let (x, mut y) = (dev.blank(F32, &[1, 4]), dev.blank(F32, &[1, 4]));
    let (labels, mut loss) = (dev.blank(I32, &[1]), dev.blank(F32, &[]));
    for bad in [f64::NAN, -1.0, f64::INFINITY, 1e39] {
        dev.rejects(dev.run(RmsNorm::new(&x, &mut y).eps(bad)), &["rms_norm", "`eps`", &format!("{bad:?}")]);
        let call = CrossEntropy::new(&x, &labels, &mut loss).label_smoothing(bad);
        dev.rejects(dev.run(call), &["`label_smoothing`", "from 0 to 1"]);
    }
    dev.rejects(dev.run(RmsNorm::new(&x, &mut y).offset(1.0)), &["`offset`", "needs `weight`"]);

    let mut plan = dev.plan(RmsNorm::new(&x, &mut y).eps(0.5)).unwrap();
    dev.rejects(plan.set_scalar(rms_norm::EPS, f64::NAN), &["`eps` is NaN"]);
    dev.rejects(plan.set_scalar(rms_norm::OFFSET, 1.0), &["`offset`", "new plan"]);
    dev.rejects(plan.set_scalar(swiglu::GATE, 1.0), &["`gate`", "another op"]);
    dev.rejects(plan.set_scalar(rms_norm::X, 1.0), &["`x`", "does not take a scalar"]);
}

#[test]
fn sizes_that_overflow() {
    let dev = device();
    dev.rejects(Layout::new(F32, &[usize::MAX / 2, 2]), &["overflows"]);
    dev.rejects(Layout::strided(F32, &[3], &[usize::MAX / 2]), &["overflows"]);
    dev.rejects(dev.upload::<f32>(&[], &[usize::MAX / 2 + 1, 2]), &["overflows"]);
    dev.rejects(dev.blank(F32, &[4]).view().narrow(0, usize::MAX, 2), &["lies outside"]);
}

#[test]
fn exhausted_memory() {
    let dev = device();
    for bytes in [isize::MAX as usize, isize::MAX as usize / 16 * 15] {
        let outcome = dev.zeros(layout(U8, &[bytes]));
        assert!(matches!(outcome, Err(Error::OutOfMemory { .. })), "{outcome:?}");
        dev.rejects(outcome, &[dev.name(), "out of memory"]);
    }
}
