//! Random inputs, made once on the host and tiled on the device.
//!
//! Constant data would flatter a card, which draws less power on it and so clocks higher.

use std::f32::consts::TAU;

use kernary::ops::CopyInto;
use kernary::{DType, Device, Layout, Result, Tensor};

/// A prime, so that the rows of a tiled tensor differ.
const PERIOD: usize = 1_048_583;
/// Each tensor starts at one of this many places in the block, `STEP` elements apart.
const STARTS: usize = 1024;
const STEP: usize = 256;

pub struct Noise {
    normal: Vec<f32>,
    standard: Distribution,
    rng: fastrand::Rng,
}

/// A block of values on the device, for tiling.
pub struct Distribution(Tensor);

impl Noise {
    pub fn new(device: &Device) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(0);
        let normal = |_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (TAU * rng.f32()).cos();
        let normal: Vec<f32> = (0..PERIOD + STARTS * STEP).map(normal).collect();
        let standard = Distribution(device.upload(&normal, &[normal.len()])?);
        Ok(Self { normal, standard, rng })
    }

    /// The distribution of `map(z)`, for a standard normal `z`.
    pub fn distribution(&self, map: impl Fn(f32) -> f32) -> Result<Distribution> {
        let values: Vec<f32> = self.normal.iter().copied().map(map).collect();
        self.standard.0.device().upload(&values, &[values.len()]).map(Distribution)
    }

    /// Fills a contiguous float tensor from a distribution, by default the standard normal.
    pub fn fill(&mut self, tensor: &mut Tensor, from: Option<&Distribution>) -> Result<()> {
        let Distribution(block) = from.unwrap_or(&self.standard);
        let (dtype, len) = (tensor.dtype(), tensor.layout().len());
        let start = self.rng.usize(..STARTS) * STEP * size_of::<f32>();
        let tail = len % PERIOD;
        for (first, shape) in [(0, [len / PERIOD, PERIOD]), (len - tail, [1, tail])] {
            if !shape.contains(&0) {
                let src = block.view().reinterpret(start, Layout::strided(DType::F32, &shape, &[0, 1])?)?;
                let dst = tensor.view_mut().reinterpret(first * dtype.size(), Layout::new(dtype, &shape)?)?;
                block.device().run(CopyInto::new(src, dst))?;
            }
        }
        Ok(())
    }

    /// `count` uniform values below `end`.
    pub fn indices(&mut self, count: usize, end: usize) -> Vec<i64> {
        (0..count).map(|_| self.rng.i64(0..end as i64)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tile_and_the_tail_are_standard_normal() -> Result<()> {
        let device = kernary::open("cpu")?;
        let mut tensor = device.zeros(Layout::new(DType::F32, &[2 * PERIOD + 100_000])?)?;
        Noise::new(&device)?.fill(&mut tensor, None)?;
        for tile in device.download::<f32>(&tensor)?.chunks(PERIOD) {
            let moment = |n| tile.iter().map(|&x| f64::from(x).powi(n)).sum::<f64>() / tile.len() as f64;
            assert!(moment(1).abs() < 0.02 && (moment(2) - 1.0).abs() < 0.02);
        }
        Ok(())
    }
}
