//! Collectives between devices: all-reduce, reduce-scatter, all-gather and broadcast.
//!
//! A [`Communicator`] joins one device of each rank. The data travels by the vendor's own library, which is found at
//! run time, or by MPI between CPUs.
//!
//! | Device | Engine | Set-up |
//! | --- | --- | --- |
//! | `cuda` | NCCL | [`Communicator::new`] with a [`UniqueId`], or `Communicator::mpi` |
//! | `rocm` | RCCL | the same |
//! | `hpu` | HCCL | the same |
//! | `cpu` | MPI | `Communicator::mpi`, with the feature `mpi` |
//!
//! [`Communicator`] has an example.
#![warn(missing_debug_implementations)]

mod agreement;
mod communicator;
mod engine;
#[cfg(feature = "mpi")]
mod mpi;
mod unique_id;
mod vendor;

#[cfg(feature = "mpi")]
pub use self::mpi::mpi_local_rank;
pub use communicator::Communicator;
pub use engine::Reduction;
pub use unique_id::UniqueId;
