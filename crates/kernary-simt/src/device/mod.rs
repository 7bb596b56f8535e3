//! A device on any runtime like CUDA's: its queue, memory, graphs and modules.
//!
//! A backend wraps each of its vendor's functions once, in a [`Runtime`] and a [`Toolchain`]. The order of the
//! calls, and who frees what when one fails, is decided here.
#![allow(unsafe_code, reason = "a vendor's C interface lies behind the traits")]

mod accelerator;
mod context;
mod event;
mod graph;
mod idle_blocks;
mod memory;
mod modules;
mod rtc;
mod runtime;

pub use accelerator::GpuAccelerator;
pub use context::Context;
pub use modules::{Modules, NoDevice, Toolchain};
pub use rtc::{Getter, Rtc, Texts};
pub use runtime::{Handle, Object, Pool, Runtime, Version};
