//! The tensors of a checkpoint that are not in FP6.

use std::collections::HashMap;

use candle_core::{DType, Device, Error, Result, Tensor};
use kernary::checkpoint::{Checkpoint, Entry};

use crate::bridge::invalid;

/// Every tensor of `checkpoint` but its FP6 weights, as `candle_nn::VarBuilder::from_tensors` takes them.
///
/// ```
/// use candle_core::{Device::Cpu, Tensor};
/// use kernary_candle::kernary::checkpoint::Checkpoint;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
///
/// Tensor::new(&[1f32, 2.], &Cpu)?.save_safetensors("norm.weight", &path)?;
/// let tensors = kernary_candle::load_tensors(&Checkpoint::open(&path)?, &Cpu)?;
/// assert_eq!(tensors["norm.weight"].to_vec1::<f32>()?, [1., 2.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn load_tensors(checkpoint: &Checkpoint, device: &Device) -> Result<HashMap<String, Tensor>> {
    let plain = checkpoint.entries().filter(|entry| entry.fp6_format().is_none());
    plain.map(|entry| Ok((entry.name().into(), load_tensor(checkpoint, entry, device)?))).collect()
}

pub(crate) fn load_tensor(checkpoint: &Checkpoint, entry: &Entry, device: &Device) -> Result<Tensor> {
    let dtype = match entry.stored_dtype() {
        "BOOL" => DType::U8,
        "F8_E4M3" => DType::F8E4M3,
        name => name.to_lowercase().parse().map_err(|_| {
            invalid("load_tensors", format!("`{}` is {name}, a type that candle lacks", entry.name()))
        })?,
    };
    let bytes = checkpoint.bytes(entry.name()).map_err(Error::wrap)?;
    Tensor::from_raw_buffer(&bytes, dtype, entry.shape(), device)
}
