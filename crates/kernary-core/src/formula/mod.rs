//! An op's mathematics, written once and fused into a kernel on every backend.
//!
//! ```
//! mod huber {
//!     /// The mean Huber loss, and its gradient in the same pass.
//!     #[kernary::op("huber", formula)]
//!     pub struct Huber {
//!         #[slot(rows)]
//!         x: Input,
//!         #[slot(like(x))]
//!         target: Input,
//!         #[slot(single)]
//!         loss: Output,
//!         #[slot(like(x))]
//!         dx: Option<Output>,
//!         #[slot(default(1.0, Positive))]
//!         delta: f64,
//!     }
//!
//!     fn formula(op: Terms<'_>) {
//!         let error = op.x - op.target;
//!         let slope = error.clamp(-op.delta, op.delta);
//!         op.loss.set((slope * (error - slope * 0.5)).mean());
//!         op.dx.set(slope / error.count());
//!     }
//! }
//!
//! let dev = kernary::best()?;
//! let (x, target) = (dev.upload(&[1.0f32, 5.0], &[1, 2])?, dev.upload(&[0.0f32; 2], &[1, 2])?);
//! let (mut loss, mut dx) = (dev.upload(&[0.0f32], &[])?, dev.zeros(x.layout())?);
//! dev.run(huber::Huber::new(&x, &target, &mut loss).dx(&mut dx).delta(2.0))?;
//! assert_eq!(dev.download::<f32>(&loss)?, [4.25]);
//! assert_eq!(dev.download::<f32>(&dx)?, [0.5, 1.0]);
//! # Ok::<(), kernary::Error>(())
//! ```
//!
//! A formula sees its data as a matrix. A [`Float`] has a value for each element, each row or each column, or one in
//! all, and operators broadcast. The function runs on the host, once for each set of layouts and options, so `if` on
//! a flag or a missing tensor is free. Whatever no output needs is dropped, and what is written twice is computed once.
//!
//! Arithmetic is in f32, and sums have a fixed order. What depends only on scalars is computed on the host, in f64.
//! A magnitude below 2⁻¹²⁶ may count as zero. A formula has no loops or gradients of its own: a backward pass is
//! another formula. It may take [`MAX_NODES`] operations on [`MAX_TENSORS`] tensors.

mod float;
mod functions;
pub mod lowering;
mod minifloat;
mod passes;
mod sweeps;
mod tracer;
mod uniform;

pub use float::{Float, Labels, Mask, Out, Term};
pub(crate) use minifloat::Minifloat;
#[doc(hidden)]
pub use tracer::Tracer;

/// The most operations in a formula.
pub const MAX_NODES: usize = 4096;
/// The most tensors that a call of a formula may set, counting each element of a short vector.
pub const MAX_TENSORS: usize = 32;
