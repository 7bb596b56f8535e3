//! Bad input.

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use kernary_candle::{
    CrossEntropy, LayerNorm, LinearCrossEntropy, RmsNorm, Rope, softmax, swiglu, swiglu_halves, synchronize,
};

use crate::support::{assert_error, on_each_device, values};

#[test]
fn errors_name_the_op_and_the_argument() -> Result<()> {
    on_each_device(|device| {
        let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, device).unwrap();
        let (x, labels) = (ones(&[2, 4]), Tensor::new(&[0u32, 1], device)?);
        assert_error(RmsNorm::new().weight(ones(&[3])).forward(&x), "rms_norm: `weight` ");
        assert_error(RmsNorm::new().offset(1.0).forward(&x), "rms_norm: `offset` ");
        assert_error(LayerNorm::new().eps(f64::NAN).forward(&x), "layer_norm: `eps` is NaN");
        assert_error(softmax(&x.to_dtype(DType::F64)?), "softmax: `x` is f64, but must be f32, f16 or bf16");
        assert_error(softmax(&labels), "softmax: `x` is u32");
        assert_error(softmax(&ones(&[])), "softmax: `x` is a scalar");
        assert_error(softmax(&ones(&[1; 7])), "softmax: `x` has an unusable layout");
        assert_error(swiglu(&x, &ones(&[2, 5])), "swiglu: `up` ");
        assert_error(swiglu(&x, &x.to_dtype(DType::F16)?), "swiglu: `up` ");
        assert_error(swiglu_halves(&ones(&[2, 5])), "swiglu: `gate_up` has shape [2, 5]");
        assert_error(Rope::new(ones(&[3, 2]), ones(&[3, 2])).forward(&ones(&[1, 1, 2, 4])), "rope: `cos` ");
        assert_error(CrossEntropy::new().forward(&x, &labels.narrow(0, 0, 1)?), "cross_entropy: `labels` ");
        assert_error(CrossEntropy::new().forward(&x, &ones(&[2])), "cross_entropy: `labels` ");
        assert_error(
            LinearCrossEntropy::new(ones(&[3, 5])).forward(&x, &labels),
            "linear_cross_entropy: `weight` ",
        );
        assert_error(
            LinearCrossEntropy::new(ones(&[3, 4])).scratch_budget(1).forward(&x, &labels),
            "`scratch_budget`",
        );
        if !device.is_cpu() {
            assert_error(swiglu(&x, &x.to_device(&Device::Cpu)?), "swiglu: `up` is on Cpu");
            assert_error(swiglu(&x.to_device(&Device::Cpu)?, &x), "swiglu: `up` is on Cuda");
        }
        Ok(())
    })
}

#[test]
fn a_gradient_is_never_dropped_silently() -> Result<()> {
    let var = |shape: &[usize]| Var::ones(shape, DType::F32, &Device::Cpu).unwrap().into_inner();
    let rope = Rope::new(var(&[1, 1]).detach(), var(&[1, 1]));
    assert_error(rope.forward(&var(&[1, 1, 1, 2])), "rope: `sin` depends on a variable");
    let (logits, label) = (var(&[2]), Tensor::new(0u32, &Device::Cpu)?);
    assert_error(
        CrossEntropy::new().class_weight(var(&[2])).forward(&logits, &label),
        "`class_weight` depends on",
    );
    assert_error(CrossEntropy::new().divisor(var(&[])).forward(&logits, &label), "`divisor` depends on");
    Ok(())
}

#[test]
fn a_fault_is_an_error_once() -> Result<()> {
    on_each_device(|device| {
        let x = Tensor::ones((2, 4), DType::F32, device)?;
        let (good, bad) = (Tensor::new(&[0u32, 1], device)?, Tensor::new(&[0u32, 4], device)?);
        let waited = |loss: Result<Tensor>| loss.and_then(|_| synchronize(device));
        assert_error(waited(CrossEntropy::new().forward(&x, &bad)), "`labels` holds 4 at position 1");
        assert_error(
            waited(LinearCrossEntropy::new(x.clone()).max_kept_rows(1).forward(&x, &good)),
            "`max_kept_rows`",
        );
        if !device.is_cpu() {
            assert!(values(&CrossEntropy::new().forward(&x, &bad)?)?[0].is_nan());
            assert_error(softmax(&x), "`labels` holds 4 at position 1");
        }
        waited(CrossEntropy::new().forward(&x, &good))
    })
}

#[test]
fn a_shape_larger_than_its_storage_is_refused() {
    let storage = candle_core::Storage::Cpu(candle_core::CpuStorage::F32(vec![0.0; 3]));
    let x = Tensor::from_storage(storage, 4, candle_core::op::BackpropOp::none(), false);
    assert_error(softmax(&x), "softmax: `x` is f32[4], but its storage does not hold that much");
}

/// Every op picks its backend as `synchronize` does, and a build without Metal can make no tensor there.
#[test]
fn devices_that_cannot_be_served_are_refused() {
    assert_error(
        synchronize(&Device::Metal(candle_core::MetalDevice)),
        "is Metal, but must be the CPU or CUDA",
    );
    #[cfg(not(feature = "cuda"))]
    assert_error(
        synchronize(&Device::Cuda(candle_core::CudaDevice)),
        "needs kernary-candle's `cuda` feature",
    );
}
