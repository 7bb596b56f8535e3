//! Devices, data and comparisons.

use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Tensor, Var};

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

/// Runs `test` on the CPU, and with the `cuda` feature on both of candle's kinds of stream.
pub fn on_each_device(test: impl Fn(&Device) -> Result<()>) -> Result<()> {
    // A GPU has one record of faults, so tests take turns with it.
    static GPUS: LazyLock<Mutex<Vec<Device>>> = LazyLock::new(|| {
        let openers: &[fn(usize) -> Result<Device>] =
            if cfg!(feature = "cuda") { &[Device::new_cuda, Device::new_cuda_with_stream] } else { &[] };
        Mutex::new(openers.iter().map(|open| open(0).expect("the `cuda` feature needs a GPU")).collect())
    });
    test(&Device::Cpu)?;
    for device in GPUS.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        println!("on {device:?}");
        test(device)?;
        kernary_candle::synchronize(device)?;
    }
    Ok(())
}

/// Values from −2 to 2, in f64 on the CPU, that every float dtype holds exactly.
pub fn random(shape: &[usize], seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..shape.iter().product()).map(|_| f64::from(rng.i32(-256..=256)) / 128.0).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

pub fn place(tensor: &Tensor, dtype: DType, device: &Device) -> Result<Tensor> {
    tensor.to_dtype(dtype)?.to_device(device)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()
}

/// The error allowed, as a share of the largest value: four roundings in 16 bits, and those of a long sum in f32.
pub fn tolerance(dtype: DType) -> f64 {
    let tolerances = [(DType::F32, 1e-5), (DType::F16, 4.0 / 2048.0), (DType::BF16, 4.0 / 256.0)];
    tolerances.into_iter().find(|(known, _)| *known == dtype).expect("a dtype that ops compute in").1
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor, tolerance: f64, what: &str) {
    assert_eq!(found.dims(), expected.dims(), "{what}");
    let (found, expected) = (values(found).unwrap(), values(expected).unwrap());
    let bound = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= bound, "{what}: element {index} is {found}, not {expected}");
    }
}

#[track_caller]
pub fn assert_error<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("no error, but one with {expected:?} was expected") };
    assert!(error.to_string().contains(expected), "{error} lacks {expected:?}");
}

/// Compares the value and gradients of `fused`, in each dtype and on each device, with those of `unfused` in f64.
///
/// Both receive a tensor for each of `shapes`. All are variables at first, and then each alone.
pub fn assert_matches<const N: usize>(
    shapes: [&[usize]; N],
    fused: impl Fn(&[Tensor; N]) -> Result<Tensor>,
    unfused: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) -> Result<()> {
    let inputs: [Tensor; N] = std::array::from_fn(|index| random(shapes[index], index as u64));
    let (expected, gradients) = differentiate(&inputs, |_| true, &unfused)?;
    on_each_device(|device| {
        for dtype in FLOATS {
            let placed = inputs.each_ref().map(|input| place(input, dtype, device).unwrap());
            let what = format!("{dtype:?} on {device:?}");
            assert_close(
                &fused(&placed)?,
                &expected,
                tolerance(dtype),
                &format!("value of constants, {what}"),
            );
            for only in [None].into_iter().chain((0..N).filter(|_| N > 1).map(Some)) {
                let is_variable = |index| only.is_none_or(|only| only == index);
                let (value, found) = differentiate(&placed, is_variable, &fused)?;
                assert_close(&value, &expected, tolerance(dtype), &format!("value, {what}"));
                for (index, gradient) in found {
                    let what = format!("gradient {index}, {what}");
                    assert_close(&gradient, &gradients[index].1, tolerance(dtype), &what);
                }
            }
        }
        Ok(())
    })
}

/// The result, and each variable's gradient of a randomly weighted sum of it.
fn differentiate<const N: usize>(
    inputs: &[Tensor; N],
    is_variable: impl Fn(usize) -> bool,
    function: impl Fn(&[Tensor; N]) -> Result<Tensor>,
) -> Result<(Tensor, Vec<(usize, Tensor)>)> {
    let (mut inputs, variables): (_, Vec<_>) = (inputs.clone(), (0..N).filter(|&i| is_variable(i)).collect());
    for &index in &variables {
        inputs[index] = Var::from_tensor(&inputs[index])?.into_inner();
    }
    let result = function(&inputs)?;
    let weights = place(&random(result.dims(), 99), result.dtype(), result.device())?;
    let gradients = (&result * weights)?.backward()?;
    let gradient = |index| (index, gradients.get(&inputs[index] as &Tensor).expect("a gradient").clone());
    Ok((result, variables.into_iter().map(gradient).collect()))
}
