//! MPI between CPUs. `cargo xtask test` starts each of these alone under `mpirun`.

use kernary::bf16;
use kernary::collective::{Communicator, Reduction, mpi_local_rank};

use crate::checks;

fn world() -> Communicator {
    Communicator::mpi(&kernary::open("cpu").unwrap()).unwrap()
}

#[test]
#[ignore = "needs mpirun"]
fn every_collective() {
    let comm = world();
    let started = std::env::var("OMPI_COMM_WORLD_SIZE").expect("Open MPI's mpirun starts this");
    assert_eq!((comm.ranks().to_string(), mpi_local_rank().unwrap()), (started, comm.rank()));
    checks::all(&comm);
    // More than one call of MPI carries, and not a whole number of such pieces.
    checks::every_collective(&comm, (1 << 20) / comm.ranks() + 3, |value| bf16::from_f32(value as f32));
    // MPI outlives a communicator, and serves any thread.
    drop(comm);
    std::thread::spawn(|| checks::every_collective(&world(), 1, |value| value)).join().unwrap();
}

/// The job must end with this failure, and not wait for ever in the all-reduce.
#[test]
#[ignore = "needs mpirun, and fails on purpose"]
fn one_rank_fails() {
    let comm = world();
    assert_ne!(comm.rank(), 1, "this rank fails on purpose");
    comm.all_reduce(&mut comm.device().upload(&[1], &[1]).unwrap(), Reduction::Sum).unwrap();
}
