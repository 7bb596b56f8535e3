//! The communicator, with the same checks on every engine.
#![allow(clippy::explicit_write, reason = "the test harness would swallow `eprintln!`")]

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod against_cpu;
mod card;
mod checks;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod dead_rank;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod first_use;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod sharded;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod stand_ins;

use kernary::collective::UniqueId;

#[test]
fn the_cpu_is_sent_to_mpi() {
    let message = UniqueId::new(&kernary::open("cpu").unwrap()).unwrap_err().to_string();
    assert!(message.contains("feature `mpi`") && message.contains("Communicator::mpi"), "{message}");
}
