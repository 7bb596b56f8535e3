//! The portable GPU kernels of kernary and their host side, for backends with a CUDA-like driver.
//!
//! This crate serves kernary's own backends and changes with them: programs use the `kernary` crate.
//!
//! A kernel's choose step reads an `Arch` and returns a `Recipe`: plain data that says what to compile
//! and launch. Only building and launching it touch the `Driver`. The rest of a backend that is not its vendor's
//! own is in `device`.

mod arch;
#[doc(hidden)]
pub mod blas;
#[doc(hidden)]
pub mod device;
mod driver;
mod fault;
mod formula;
mod ops;
mod params;
mod recipe;
mod source;

#[doc(hidden)]
pub use arch::Arch;
#[doc(hidden)]
pub use driver::{Driver, Function, Gpu, Launch};
#[doc(hidden)]
pub use fault::FaultRecord;
#[doc(hidden)]
pub use include_dir;
#[doc(hidden)]
pub use ops::{
    Heads, attention, fp6_gemm, fp6_grouped, fp6_round_rows, fp6_scaled, fp6_widened, gemm, grouped, kernels,
    lamb_on_chip,
};
#[doc(hidden)]
pub use params::{Aligned, Args, Description, Param, Params};
#[doc(hidden)]
pub use recipe::Recipe;
#[doc(hidden)]
pub use source::{Folder, Source};
