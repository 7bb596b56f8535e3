//! FP6 weights in safetensors files and Hugging Face model folders.
//!
//! [`Quantizer`] writes them and [`Checkpoint`] reads them. Weights with block scales (MXFP6) are in AMD Quark's
//! layout, and those with a scale for each row are packed in the same way under a versioned scheme of kernary's.
//!
//! ```no_run
//! use kernary::DType;
//! use kernary::checkpoint::{Checkpoint, Quantizer};
//!
//! let dev = kernary::best()?;
//! Quantizer::new(DType::E2m3).exclude("*.down_proj").run(&dev, "model", "model-fp6")?;
//!
//! let checkpoint = Checkpoint::open("model-fp6")?;
//! let weight = checkpoint.fp6_weight(&dev, "model.layers.0.mlp.up_proj.weight")?;
//! let norm = checkpoint.tensor(&dev, "model.norm.weight")?;
//! # Ok::<(), kernary::Error>(())
//! ```

mod bits;
mod files;
mod json;
mod output;
mod quantizer;
mod reader;
mod rounding;
mod scheme;
mod selection;

pub use quantizer::{Quantizer, Report, TensorReport};
pub use reader::{Checkpoint, Entry};

/// For a header, a config or an index. It leaves room for 400,000 tensors.
const MAX_JSON_BYTES: u64 = 64 << 20;
