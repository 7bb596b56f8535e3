//! Tensors, op definitions and the [`Accelerator`](backend::Accelerator) trait behind kernary.
//!
//! Programs depend on the `kernary` crate, which adds the backends. This one is for writing a backend.
//!
//! An op is a table of named arguments ([`ops`]). A backend is memory, one in-order queue and a list of
//! kernels ([`backend`]). Every call takes three steps: **choose** (pure, may refuse), **build** (cached)
//! and **launch** (only enqueues). A capability query is the first step alone, so it agrees with a run.
//! The [`backend`] module has an example of the first two.
#![warn(missing_debug_implementations)]

// The paths that `op` writes.
extern crate self as kernary;

mod aliasing;
mod assessment;
pub mod backend;
mod call;
mod compose;
mod cost;
mod device;
mod dtype;
#[doc(hidden)]
pub mod env;
mod error;
mod fault;
pub mod formula;
mod layout;
#[doc(hidden)]
pub mod notation;
pub mod ops;
mod plan;
mod plan_cache;
pub mod policy;
mod print;
#[doc(hidden)]
pub mod probation;
mod problem;
#[doc(hidden)]
pub mod record;
mod region;
mod replays;
mod rule;
mod slot;
mod support;
mod target;
mod tensor;
mod view;

pub use call::{Call, Input, Output};
pub use compose::{Program, Step, Variable};
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Refusal, Result};
pub use fault::{Fault, FaultKind};
pub use half::{bf16, f16};
/// Declares an op, as a struct with a field for each slot. [`formula`] has an example.
///
/// The struct becomes the op's builder. Beside it come a constant for each slot, the definition `OP`, `Arguments` for
/// kernels and `Terms` for the formula, so each op needs a module of its own.
///
/// | Field's type | Slot |
/// | --- | --- |
/// | `Input`, `Output`, `Update` | A tensor. In an `Option` it may be left out, and in a `Vec` it is a list |
/// | `f64` | A scalar, with its [domain](backend::Domain): `#[slot(default(1.0, Positive))]`. A new value compiles nothing |
/// | `i64`, `bool` | An integer with `#[slot(default(0))]`, or a flag that is off. Each value has its own kernel |
/// | An enum of [`ops`], such as `Reduction` | A choice, whose first variant is the default |
/// | `slots![..]` | Slots of the op in the sibling module that the field names, with their docs and rules: `forward: slots![x, eps]` |
///
/// The other items of `#[slot(..)]` are the methods of [`Rule`](backend::Rule), such as `rows` and `like(x)`. The
/// builder's `new` takes the required tensors in order, and every other slot has a method unless it has `no_method`.
///
/// | After the name | Means |
/// | --- | --- |
/// | `formula` | `fn formula(op: Terms<'_>)` computes the op on every backend |
/// | `program` | `fn program(p: &mut Program<'_>) -> Result<()>` makes it of calls of other ops; see [`Program`] |
/// | `check` | `fn check(p: &Problem) -> Result<()>` has further rules |
/// | `check_scalars` | `fn check_scalars(frame: &Frame<'_>) -> Result<()>` relates one scalar to another |
/// | `no_new` | The builder's `new` is written by hand |
#[doc(inline)]
pub use kernary_macros::op;
pub use layout::{Layout, Rows};
pub use plan::{Graph, Plan};
pub use replays::Replays;
pub use support::{Evidence, Grade, Support};
pub use target::Target;
pub use tensor::Tensor;
pub use view::{View, ViewMut};
