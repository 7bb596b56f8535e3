//! A rank that dies is an error on the others, and never a hang or a wrong result. The stand-ins count a wait that
//! would never end as a misuse.

use std::thread;
use std::time::{Duration, Instant};

use kernary::collective::{Communicator, Reduction, UniqueId};
use kernary::policy::{self, Overrides};
use kernary::{Device, Error, Result};
use stand_in_setup::hip;

use crate::checks::assert_fails;
use crate::stand_ins::{amd_device, gaudi_device, hccl, rccl, synapse_counter};

const LATE: &str = "all_reduce failed: the other ranks have not finished it in 1s";

fn impatient(backend: &str) -> Device {
    policy::open_with(backend, &Overrides::new().set(backend, "collective_timeout_seconds", 1)).unwrap()
}

/// Rank 0 of two, and the other rank.
fn pair(device: &Device, other: &Device) -> (Communicator, Communicator) {
    let id = UniqueId::new(device).unwrap();
    thread::scope(|scope| {
        let other = scope.spawn(|| Communicator::new(other, &id, 1, 2).unwrap());
        (Communicator::new(device, &id, 0, 2).unwrap(), other.join().unwrap())
    })
}

fn assert_lost<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.map(drop).unwrap_err();
    assert!(matches!(error, Error::Driver { .. }) && error.to_string().contains(cause), "{error}");
}

/// Queues a collective that the other rank has left, and then tries everything that waits.
fn every_wait_fails(device: Device, other: Device, cause: &str) {
    let (comm, _) = pair(&device, &other);
    let (mut tensor, start) = (device.upload(&[1.0f32], &[1]).unwrap(), Instant::now());
    comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_lost(device.synchronize(), cause));
        scope.spawn(|| assert_lost(device.time(|| Ok(())), cause));
        assert_lost(device.download::<f32>(&tensor), cause);
    });
    assert_lost(comm.all_reduce(&mut tensor, Reduction::Sum), cause);
    assert_lost(comm.agree("model", [("size", 1)]), cause);
    other.synchronize().unwrap();
    drop((tensor, comm, device));
    assert!(start.elapsed() < Duration::from_secs(60));
}

#[test]
fn a_silent_death_ends_every_wait_at_the_timeout() {
    rccl().run(|| {
        every_wait_fails(impatient("rocm"), amd_device(1), LATE);
        assert_eq!(hip::refusals(), 0);
    });
    hccl().run(|| {
        every_wait_fails(impatient("hpu"), gaudi_device(1), LATE);
        assert_eq!(synapse_counter("misuses all"), 0);
    });
}

#[test]
fn an_asynchronous_error_ends_every_wait_at_once() {
    rccl().with("HIP_STAND_IN_FAIL", "ncclCommGetAsyncError:1:6").run(|| {
        every_wait_fails(amd_device(0), amd_device(1), "(RCCL status 6)");
        // The other ranks must first have had time to fail too.
        assert_eq!((hip::calls("ncclCommAbort"), hip::refusals()), (0, 0));
    });
    hccl().with("SYNAPSE_STAND_IN_FAIL", "hcclCommGetAsyncError:1:8").run(|| {
        every_wait_fails(gaudi_device(0), gaudi_device(1), "(HCCL status 8)");
        assert_eq!(synapse_counter("misuses all"), 0);
    });
}

#[test]
fn an_abort_releases_a_call_that_is_stuck_and_what_it_leaves_cannot_be_read() {
    rccl().run(|| {
        let device = impatient("rocm");
        // The stand-in's call waits for the other rank's, as a first call does while it connects.
        let (comm, _idle) = pair(&device, &amd_device(1));
        let mut tensor = device.upload(&[1.0f32], &[1]).unwrap();
        assert_lost(comm.all_reduce(&mut tensor, Reduction::Sum), LATE);
        assert_eq!(hip::calls("ncclCommAbort"), 1);
        assert_lost(device.download::<f32>(&tensor), LATE);
    });
}

#[test]
fn a_collective_is_still_watched_after_its_communicator_is_dropped() {
    rccl().run(|| {
        let device = impatient("rocm");
        let (comm, _) = pair(&device, &amd_device(1));
        comm.all_reduce(&mut device.upload(&[1.0f32], &[1]).unwrap(), Reduction::Sum).unwrap();
        drop(comm);
        assert_lost(device.synchronize(), LATE);
    });
}

#[test]
fn time_between_collectives_does_not_count() {
    rccl().run(|| {
        let device = impatient("rocm");
        let comm = Communicator::new(&device, &UniqueId::new(&device).unwrap(), 0, 1).unwrap();
        let mut tensor = device.upload(&[1.0f32], &[1]).unwrap();
        comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
        thread::sleep(Duration::from_millis(1200));
        comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
        assert_eq!(device.download::<f32>(&tensor).unwrap(), [1.0]);
    });
}

#[test]
fn a_rank_that_never_joins_is_an_error_that_leaves_the_device_usable() {
    rccl().run(|| {
        let device = impatient("rocm");
        let joined = Communicator::new(&device, &UniqueId::new(&device).unwrap(), 0, 2);
        assert_fails(
            joined,
            "have not joined in 1s. If one is only slow, raise `collective_timeout_seconds`",
        );
        device.synchronize().unwrap();
    });
}
