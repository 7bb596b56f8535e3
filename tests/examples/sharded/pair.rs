//! One model trained twice: sharded over the ranks, and by each rank alone on the whole batch.

use std::hash::{DefaultHasher, Hasher};

use kernary::collective::Communicator;
use kernary::ops::CopyInto;
use kernary::optim::{Builder, Config, Optimizer, Sharded};
use kernary::{DType, Device, Layout, Result, Tensor, View, ViewMut};

/// Some are smaller than the number of ranks, and none divides among them evenly.
const SHAPES: [&[usize]; 8] = [&[], &[7, 331], &[2], &[0, 3], &[1501], &[3, 43], &[5003], &[65]];
/// The samples of a batch. Each rank takes an equal share.
pub const BATCH: usize = 6;

pub struct Pair<C> {
    pub sharded: Sharded<C>,
    pub alone: Optimizer<C>,
    pub params: Vec<Tensor>,
    ranks: Communicator,
}

/// A multiple of 1/64 from -1/8 to 1/8, so that sums over a batch are exact even in bf16.
fn draw(key: [usize; 4]) -> f32 {
    let scrambled = |word: usize| (word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
    (scrambled(scrambled(key[0] + 16 * (key[1] + 16 * (key[2] + 16 * key[3]))) as usize) % 17) as f32 / 64.0
        - 0.125
}

fn write(dev: &Device, tensor: ViewMut<'_>, value: impl Fn(usize) -> f32) -> Result<()> {
    let layout = tensor.layout();
    dev.run(CopyInto::new(
        &dev.upload(&Vec::from_iter((0..layout.len()).map(value)), layout.shape())?,
        tensor,
    ))
}

fn read(tensor: View<'_>) -> Result<Vec<f32>> {
    let dev = tensor.device();
    let mut wide = dev.zeros(Layout::new(DType::F32, tensor.layout().shape())?)?;
    dev.run(CopyInto::new(tensor, &mut wide))?;
    dev.download(&wide)
}

/// The values grow along a tensor, so that a shard's trust ratio is far from the whole tensor's.
pub fn params(dev: &Device, dtypes: &[DType], seed: usize) -> Result<Vec<Tensor>> {
    let param = |(index, (shape, &dtype)): (usize, (&[usize], _))| {
        let mut param = dev.zeros(Layout::new(dtype, shape)?)?;
        let len = param.layout().len() as f32;
        write(dev, param.view_mut(), |at| draw([seed, BATCH, index, at]) + 2.0 * at as f32 / len)?;
        Ok(param)
    };
    SHAPES.into_iter().zip(dtypes.iter().cycle()).enumerate().map(param).collect()
}

/// Matrices are in group 0, and the rest in group 1.
pub fn grouped(params: &[Tensor]) -> impl Iterator<Item = (&Tensor, usize)> {
    params.iter().map(|param| (param, usize::from(param.shape().len() != 2)))
}

impl<C: Config> Pair<C> {
    /// Each rank offers other values, and must end up with those of rank 0.
    pub fn new(ranks: &Communicator, builder: &Builder<C>, dtypes: &[DType]) -> Result<Self> {
        let dev = ranks.device();
        let (offered, params) = (params(dev, dtypes, ranks.rank())?, params(dev, dtypes, 0)?);
        let mut sharded = builder.clone().build_sharded(ranks, grouped(&offered))?;
        let mut alone = builder.clone().build(dev, grouped(&params))?;
        // The gradients are then means over the samples.
        sharded.set_loss_scale(BATCH as f64);
        alone.set_loss_scale(BATCH as f64);
        Ok(Self { sharded, alone, params, ranks: ranks.clone() })
    }

    /// Steps both on batch `batch`. The last sample, which only the last rank sees, may have a NaN in its gradient.
    pub fn step(&mut self, batch: usize, has_nan: bool) -> Result<()> {
        let dev = self.ranks.device().clone();
        let gradient = |index: usize, at: usize, rank: usize, ranks: usize| {
            let samples = rank * BATCH / ranks..(rank + 1) * BATCH / ranks;
            let is_nan = has_nan && (index, at, samples.end) == (1, 0, BATCH);
            let sum: f32 = samples.map(|sample| draw([batch, sample, index, at])).sum();
            if is_nan { f32::NAN } else { sum * ranks as f32 }
        };
        let mut grads = Vec::new();
        for (index, own) in self.sharded.params_and_grads()?.1.into_iter().enumerate() {
            let mut whole = dev.zeros(own.layout())?;
            write(&dev, whole.view_mut(), |at| gradient(index, at, 0, 1))?;
            write(&dev, own, |at| gradient(index, at, self.ranks.rank(), self.ranks.ranks()))?;
            grads.push(whole);
        }
        self.alone.step(&mut self.params, &grads)?;
        self.sharded.step()
    }

    /// Gives both the parameters that `trained` has.
    pub fn take_params(&mut self, trained: &Self) -> Result<()> {
        let places = self.sharded.params_mut()?.into_iter().zip(&mut self.params);
        for ((sharded, alone), param) in places.zip(&trained.params) {
            param.device().run(CopyInto::new(param, sharded))?;
            param.device().run(CopyInto::new(param, alone))?;
        }
        Ok(())
    }

    /// Panics unless the two runs agree to rounding, and the ranks agree to the bit.
    pub fn assert_same(&self, what: &str) -> Result<()> {
        let (found, expected) = (self.sharded.last_step()?, self.alone.last_step()?);
        assert_eq!(self.sharded.step_count()?, self.alone.step_count()?, "{what}");
        assert_eq!(
            (found.skipped, found.grad_norm.is_some()),
            (expected.skipped, expected.grad_norm.is_some())
        );
        if !found.skipped {
            assert_close(found.grad_norm.as_slice(), expected.grad_norm.as_slice(), 1e-5, what);
        }
        let mut bits = DefaultHasher::new();
        for (index, (found, expected)) in self.sharded.params()?.into_iter().zip(&self.params).enumerate() {
            // Without a master weight, each step's rounding may go the other way.
            let in_bf16 = if self.alone.master_weight(index).is_some() { 8e-3 } else { 4e-2 };
            let tolerances = [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::Bf16, in_bf16)];
            let listed = tolerances.into_iter().find(|(dtype, _)| *dtype == expected.dtype());
            let (_, tolerance) = listed.expect("the parameters have these dtypes");
            let found = read(found)?;
            assert_close(&found, &read(expected.view())?, tolerance, &format!("{what}, parameter {index}"));
            found.into_iter().for_each(|value| bits.write_u32(value.to_bits()));
        }
        self.ranks.agree("sharded", [(what, bits.finish())])
    }
}

pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(is_close, "{what}: element {at} is {found}, but one process has {expected}");
    }
}
