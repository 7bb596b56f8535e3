//! Safetensors files and Hugging Face model folders, with or without FP6 weights.
//!
//! [`Checkpoint`] reads them, [`save`] writes plain tensors, and [`Quantizer`] writes FP6. Weights with block scales
//! (MXFP6) are in AMD Quark's layout, and those with a scale for each row are packed in the same way under a versioned
//! scheme of kernary's.
//!
//! ```
//! use kernary::Fp6Scheme;
//! use kernary::checkpoint::{Checkpoint, Quantizer};
//! # use safetensors::{Dtype, tensor::TensorView};
//! # let (folder, ones) = (tempfile::tempdir()?, 1f32.to_le_bytes().repeat(64));
//! # let (input, output) = (folder.path().join("in.safetensors"), folder.path().join("out.safetensors"));
//! # let layer = |name| (name, TensorView::new(Dtype::F32, vec![2, 32], &ones).unwrap());
//! # safetensors::serialize_to_file(["mlp.up_proj.weight", "mlp.down_proj.weight"].map(layer), None, &input)?;
//!
//! // `input` is a safetensors file or a model's folder.
//! let dev = kernary::best()?;
//! let report = Quantizer::new(Fp6Scheme::default()).exclude("*.down_proj").run(&dev, &input, &output)?;
//! assert_eq!(report.tensors.iter().filter(|tensor| tensor.left.is_none()).count(), 1);
//!
//! let checkpoint = Checkpoint::open(&output)?;
//! assert!(checkpoint.fp6_weight(&dev, "mlp.up_proj.weight")?.has_block_scales());
//! assert_eq!(checkpoint.tensor(&dev, "mlp.down_proj.weight")?.shape(), [2, 32]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod activations;
mod bits;
mod files;
mod json;
mod other_files;
mod output;
mod quantizer;
mod reader;
mod rounding;
mod save;
mod scheme;
mod selection;

pub use quantizer::{Progress, Quantizer, Report, TensorReport};
pub use reader::{Checkpoint, Entry};
pub use save::save;
#[doc(hidden)]
pub use scheme::describe;

/// For a header, a config or an index. It leaves room for 400,000 tensors.
const MAX_JSON_BYTES: u64 = 64 << 20;
