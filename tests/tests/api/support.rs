//! What the tests share.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use kernary::ops::CopyInto;
use kernary::optim::{Config, Optimizer};
use kernary::{DType, Device, Layout, Result, Tensor, View};
use tempfile::TempDir;

/// The best device, for one test at a time: a fault goes to whichever thread next waits for the device.
pub struct Exclusive {
    device: Device,
    _turn: MutexGuard<'static, ()>,
}

pub fn device() -> Exclusive {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Exclusive { device: kernary::best().unwrap(), _turn }
}

impl Deref for Exclusive {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.device
    }
}

pub fn layout(dtype: DType, shape: &[usize]) -> Layout {
    Layout::new(dtype, shape).unwrap()
}

impl Exclusive {
    pub fn blank(&self, dtype: DType, shape: &[usize]) -> Tensor {
        self.zeros(layout(dtype, shape)).unwrap()
    }

    /// A vector of `values`, rounded to `dtype`.
    pub fn vector(&self, dtype: DType, values: &[f32]) -> Tensor {
        let mut tensor = self.blank(dtype, &[values.len()]);
        self.run(CopyInto::new(&self.upload(values, &[values.len()]).unwrap(), &mut tensor)).unwrap();
        tensor
    }

    /// Seeded vectors of these dtypes and lengths.
    pub fn random(&self, seed: u64, vectors: &[(DType, usize)]) -> Vec<Tensor> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut values = |len| (0..len).map(|_| rng.f32() - 0.5).collect::<Vec<_>>();
        vectors.iter().map(|&(dtype, len)| self.vector(dtype, &values(len))).collect()
    }

    /// The elements of a tensor of any float dtype.
    pub fn floats<'a>(&self, tensor: impl Into<View<'a>>) -> Vec<f32> {
        let tensor = tensor.into();
        let mut wide = self.blank(DType::F32, tensor.layout().shape());
        self.run(CopyInto::new(tensor, &mut wide)).unwrap();
        self.download(&wide).unwrap()
    }

    pub fn bits(&self, tensors: &[Tensor]) -> Vec<u32> {
        tensors.iter().flat_map(|tensor| self.floats(tensor)).map(f32::to_bits).collect()
    }

    /// `result` is an error that mentions each of `words`, and the device still computes.
    #[track_caller]
    pub fn rejects<T>(&self, result: Result<T>, words: &[&str]) {
        let message = result.err().expect("this should have failed").to_string();
        assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks some of {words:?}");
        assert_eq!(self.floats(&self.vector(DType::Bf16, &[1.5])), [1.5]);
    }
}

pub fn scratch_file() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("état lamb.safetensors");
    (folder, path)
}

pub fn saved(optimizer: &Optimizer<impl Config>, path: &Path) -> Vec<u8> {
    optimizer.save(path).unwrap();
    std::fs::read(path).unwrap()
}

#[track_caller]
pub fn assert_close(found: f32, expected: f32) {
    assert!((found - expected).abs() <= 2e-6 * expected.abs(), "found {found}, expected {expected}");
}

/// The first element of `[3, 4]` after so many steps with the gradient `[0.6, 0.8]`.
pub fn first_after<C: Config>(dev: &Exclusive, config: C, steps: usize) -> f32 {
    let (mut p, grad) = (dev.vector(DType::F32, &[3.0, 4.0]), dev.vector(DType::F32, &[0.6, 0.8]));
    let mut optimizer = Optimizer::new(dev, [&p], config).unwrap();
    (0..steps).for_each(|_| optimizer.step([&mut p], [&grad]).unwrap());
    dev.floats(&p)[0]
}
