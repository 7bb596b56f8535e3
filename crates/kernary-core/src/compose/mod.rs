//! Ops that are made of calls of other ops. Every target lists them after its own kernels.
//!
//! An op's function records its steps on [`Variable`]s in a [`Program`]. Choosing checks the `dataflow`, finds each
//! step's kernel and the `placement` of the temporaries, and gives a [`Draft`]. Building that gives a kernel, which
//! follows the [`Schedule`].

mod chunking;
mod dataflow;
mod draft;
pub(crate) mod experts;
pub(crate) mod fp8;
mod head;
pub(crate) mod linear;
pub(crate) mod linear_cross_entropy;
pub(crate) mod linear_jsd;
pub(crate) mod linear_log_probs;
mod placement;
mod program;
mod schedule;
mod tempered;
mod variable;

pub(crate) use draft::Draft;
pub use program::{Program, Step};
pub(crate) use schedule::Schedule;
pub use variable::Variable;
