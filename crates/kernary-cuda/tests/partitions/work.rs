//! Calls that a whole sm_90 card runs in clusters of eight, or in one cooperative launch.

use kernary_core::ops::{CopyInto, Fp6Gemm, Fp6Pack, Lamb, LambConfig, RmsNorm, Softmax};
use kernary_core::policy::Overrides;
use kernary_core::{Call, DType, Device, Layout, Result, Tensor};

use crate::green::Green;

/// Where calls go: to a green context, or with `None` to the device's own queue.
#[derive(Clone, Copy)]
pub struct Place<'a>(pub &'a Device, pub Option<&'a Green>);

/// Runs a call, and gives the kernel that took it and an output.
pub type Work = fn(Place<'_>) -> Result<(&'static str, Tensor)>;

pub const IN_CLUSTERS: [Work; 3] = [wide_norm, wide_softmax, long_fp6_product];

pub fn with_clusters_of(blocks: usize) -> Device {
    kernary_cuda::open_with(0, &Overrides::new().set("cuda", "cluster_blocks", blocks)).unwrap()
}

impl Place<'_> {
    fn zeros(self, dtype: DType, shape: &[usize]) -> Result<Tensor> {
        self.0.zeros(Layout::new(dtype, shape)?)
    }

    /// Multiples of a half, from -1 to 1.
    fn noise(self, shape: &[usize], seed: u64) -> Result<Tensor> {
        let mut random = fastrand::Rng::with_seed(seed);
        let values = (0..shape.iter().product()).map(|_: usize| f32::from(random.i8(-2..=2)) / 2.0);
        self.0.upload(&Vec::from_iter(values), shape)
    }

    fn converted(self, from: &Tensor, dtype: DType) -> Result<Tensor> {
        let mut to = self.zeros(dtype, from.shape())?;
        self.0.run(CopyInto::new(from, &mut to)).map(|()| to)
    }

    fn run<'a>(self, call: impl Into<Call<'a>>) -> Result<&'static str> {
        let Self(device, green) = self;
        let plan = device.plan(call)?;
        let mut scratch = self.zeros(DType::U8, &[plan.scratch_bytes()])?;
        device.synchronize()?;
        // SAFETY: the tensors are borrowed until the waits have ended.
        let mut launch = |stream| unsafe { plan.launch(stream, Some(scratch.view_mut())) };
        match green {
            Some(green) => green.run(launch)?,
            None => launch(kernary_core::backend::Stream::Own)?,
        }
        device.synchronize().map(|()| plan.kernel())
    }
}

pub fn wide_norm(place: Place<'_>) -> Result<(&'static str, Tensor)> {
    let x = place.noise(&[3, 1 << 17], 1)?;
    let mut y = place.0.zeros(x.layout())?;
    Ok((place.run(RmsNorm::new(&x, &mut y))?, y))
}

fn wide_softmax(place: Place<'_>) -> Result<(&'static str, Tensor)> {
    let x = place.noise(&[3, 200_000], 2)?;
    let mut y = place.0.zeros(x.layout())?;
    Ok((place.run(Softmax::new(&x, &mut y).log(true))?, y))
}

fn long_fp6_product(place: Place<'_>) -> Result<(&'static str, Tensor)> {
    let ([m, n, k], mut random) = ([1, 64, 8192], fastrand::Rng::with_seed(3));
    let (x, scales) = (place.converted(&place.noise(&[m, k], 4)?, DType::F16)?, place.noise(&[n], 5)?);
    let mut codes = place.zeros(DType::FP6[0], &[n, k])?;
    place.0.write(&mut codes, &Vec::from_iter((0..n * k).map(|_| random.u8(..64))))?;
    let mut weight = place.0.zeros(Fp6Pack::layout(place.0.target(), codes.layout())?)?;
    place.0.run(Fp6Pack::new(&codes, &mut weight))?;
    let mut y = place.zeros(DType::F16, &[m, n])?;
    let kernel = place.run(Fp6Gemm::new(&x, &weight, &scales, &mut y))?;
    assert_eq!(kernel, "fp6_gemm/few_rows");
    Ok((kernel, place.converted(&y, DType::F32)?))
}

/// It has a chunk for every block of a whole card.
pub fn lamb(place: Place<'_>) -> Result<(&'static str, Tensor)> {
    let shape = [2_000_003];
    let (mut params, grads) = ([place.noise(&shape, 6)?], [place.noise(&shape, 7)?]);
    let (mut m, mut v) = ([place.zeros(DType::F32, &shape)?], [place.zeros(DType::F32, &shape)?]);
    let (mut step, config) = (place.0.upload(&[0i64], &[])?, LambConfig::deepspeed().lr(0.1));
    let kernel = place.run(Lamb::new(&mut params, &grads, &mut m, &mut v, &mut step).config(&config))?;
    let [param] = params;
    Ok((kernel, param))
}
