//! RCCL and HCCL on their stand-ins, where the ranks are threads.
#![allow(unsafe_code, reason = "the stand-in's counters come from a C function")]

use std::ffi::{CStr, c_char};
use std::thread;

use kernary::backend::Library;
use kernary::collective::{Communicator, Reduction, UniqueId};
use kernary::{DType, Device, Layout};
use stand_in_setup::{StandIn, cuda, hip, synapse};

use crate::checks::{self, assert_fails};

pub fn rccl() -> StandIn {
    hip::stand_in_with_rccl("gfx942")
}

pub fn hccl() -> StandIn {
    synapse::stand_in("gaudi2")
}

pub fn amd_device(rank: usize) -> Device {
    kernary::open(&format!("rocm:{rank}")).unwrap()
}

/// Synapse gives a process one card, so each rank has an instance of that, with its own stream.
pub fn gaudi_device(_rank: usize) -> Device {
    kernary_hpu::open(0).unwrap()
}

/// What `body` returns on each rank. The id travels as text.
pub fn on_ranks<T: Send>(
    ranks: usize,
    open: impl Fn(usize) -> Device,
    body: impl Fn(&Communicator) -> T + Sync,
) -> Vec<T> {
    let devices: Vec<_> = (0..ranks).map(open).collect();
    let id = UniqueId::new(&devices[0]).unwrap().to_string();
    let run = |rank| body(&Communicator::new(&devices[rank], &id.parse().unwrap(), rank, ranks).unwrap());
    thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || run(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// One of the Synapse stand-in's counters, such as `calls hcclAllReduce`.
pub fn synapse_counter(name: &str) -> u64 {
    let folder = std::path::PathBuf::from(std::env::var_os("KERNARY_LIBRARY_PATH").unwrap());
    // SAFETY: the stand-in is loaded already. This is its function's signature, and the text lasts until the next call.
    let text = unsafe {
        let library = Library::open(&folder.join("libSynapse.so")).unwrap();
        let counters: unsafe extern "C" fn() -> *const c_char =
            library.symbol("kernary_stand_in_counters").unwrap();
        CStr::from_ptr(counters()).to_str().unwrap()
    };
    text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0)
}

#[test]
fn rccl_passes_with_one_and_two_ranks() {
    rccl().run(|| {
        for ranks in [1, 2] {
            on_ranks(ranks, amd_device, |comm| {
                assert!(comm.engine().starts_with("RCCL 2.26.6 at "), "{comm:?}");
                checks::all(comm);
            });
        }
        assert_eq!((hip::refusals(), hip::live("communicators")), (0, 0));
    });
}

#[test]
fn hccl_passes_with_one_to_three_ranks() {
    hccl().run(|| {
        for ranks in [1, 2, 3] {
            on_ranks(ranks, gaudi_device, |comm| {
                assert!(comm.engine().starts_with("HCCL 2.6.4 at "), "{comm:?}");
                checks::all(comm);
                let mut bytes = comm.device().upload(&[1u8], &[1]).unwrap();
                assert_fails(
                    comm.broadcast(&mut bytes, 0),
                    "the tensor is u8, but HCCL needs 2 or more bytes",
                );
            });
        }
        assert_eq!(synapse_counter("calls hcclCommDestroy"), 6);
        assert_eq!((synapse_counter("misuses all"), synapse_counter("live Communicator")), (0, 0));
    });
}

#[test]
fn hccl_moves_integers_in_every_release_and_reduces_them_from_1_20_on() {
    for (version, reduces) in [("1.19.0", false), ("1.20.0", true)] {
        hccl().with("SYNAPSE_STAND_IN_VERSION", version).run(|| {
            on_ranks(2, gaudi_device, |comm| {
                comm.agree("set_up", [("ranks", 2)]).unwrap();
                // As f32, these are a signalling NaN and a subnormal number.
                let (device, words) = (comm.device(), [0x7f80_0001, comm.rank() as i32 + 1]);
                let mut tensor = device.upload(&words, &[2]).unwrap();
                comm.broadcast(&mut tensor, 1).unwrap();
                assert_eq!(device.download::<i32>(&tensor).unwrap(), [0x7f80_0001, 2]);
                let mut count = device.upload(&words[1..], &[1]).unwrap();
                match comm.all_reduce(&mut count, Reduction::Sum) {
                    sum if reduces => sum.unwrap(),
                    sum => assert_fails(sum, "all_reduce: the tensor is i32, but HCCL needs Synapse 1.20"),
                }
                assert_eq!(device.download::<i32>(&count).unwrap(), [if reduces { 3 } else { words[1] }]);
            });
            assert_eq!(synapse_counter("misuses all"), 0);
        });
    }
}

#[test]
fn one_rank_issues_each_collective_and_waits_for_none() {
    let check =
        |open: fn(usize) -> Device, prefix: &str, [wait, record]: [&str; 2], calls: fn(&str) -> u64| {
            on_ranks(1, open, |comm| {
                let mut tensor = comm.device().zeros(Layout::new(DType::F32, &[4]).unwrap()).unwrap();
                let (waits, records) = (calls(wait), calls(record));
                comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
                comm.reduce_scatter_in_place(&mut tensor, Reduction::Sum).unwrap();
                comm.all_gather_in_place(&mut tensor).unwrap();
                comm.broadcast(&mut tensor, 0).unwrap();
                let names = ["AllReduce", "ReduceScatter", "AllGather", "Broadcast"];
                assert_eq!(names.map(|name| calls(&format!("{prefix}{name}"))), [1; 4]);
                // Each collective records an event, and so does a wait that polls.
                assert_eq!((calls(wait), calls(record)), (waits, records + 4));
                comm.device().synchronize().unwrap();
                assert!(calls(record) > records + 4);
            });
        };
    rccl().run(|| check(amd_device, "nccl", ["hipStreamSynchronize", "hipEventRecord"], hip::calls));
    let synapse_calls = |function: &str| synapse_counter(&format!("calls {function}"));
    hccl().run(|| check(gaudi_device, "hccl", ["synStreamSynchronize", "synEventRecord"], synapse_calls));
}

#[test]
fn threads_reach_each_others_tensors_with_an_nccl_that_needs_it() {
    cuda::stand_in().with("CUDA_STAND_IN_NCCL", "22203").run(|| {
        let devices = [0, 1].map(|rank| kernary::open(&format!("cuda:{rank}")).unwrap());
        let (open, joined) = (|rank: usize| devices[rank].clone(), std::sync::Barrier::new(2));
        on_ranks(2, open, |comm| {
            // The stand-in's collective waits for no rank, so one could otherwise leave before the other has joined.
            joined.wait();
            let mut tensor = comm.device().zeros(Layout::new(DType::F32, &[4]).unwrap()).unwrap();
            comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
        });
    });
}

#[test]
fn a_missing_rccl_says_what_to_install() {
    hip::stand_in("gfx942", false).run(|| {
        let message = UniqueId::new(&amd_device(0)).unwrap_err().to_string();
        let says = |text| message.contains(text);
        assert!(says("RCCL is unavailable") && says("librccl.so") && says("from ROCm 7.0"), "{message}");
    });
}

#[test]
fn bad_set_up_is_named() {
    rccl().run(|| {
        let device = amd_device(0);
        let id = UniqueId::new(&device).unwrap();
        assert_fails(Communicator::new(&device, &id, 0, 0), "`ranks` is 0, but must be from 1");
        assert_fails(Communicator::new(&device, &id, 2, 2), "`rank` is 2, but must be below `ranks`");
        let foreign = id.to_string().replace("RCCL", "NCCL").parse().unwrap();
        assert_fails(
            Communicator::new(&device, &foreign, 0, 1),
            "an id of NCCL, but rocm:0 needs one of RCCL",
        );
        assert_eq!(hip::calls("ncclCommInitRank"), 0);
    });
}

#[test]
fn a_failure_of_the_library_names_the_call() {
    let fails_once = |open: fn(usize) -> Device, expected| {
        on_ranks(1, open, |comm| {
            let mut tensor = comm.device().upload(&[1.0f32], &[1]).unwrap();
            assert_fails(comm.all_reduce(&mut tensor, Reduction::Sum), expected);
            comm.all_reduce(&mut tensor, Reduction::Sum).unwrap();
        });
    };
    let expected = "ncclAllReduce failed: an injected failure (RCCL status 3)";
    rccl().with("HIP_STAND_IN_FAIL", "ncclAllReduce:1:3").run(|| fails_once(amd_device, expected));
    let expected = "hcclAllReduce failed: invalid usage (HCCL status 8): an injected failure";
    hccl().with("SYNAPSE_STAND_IN_FAIL", "hcclAllReduce:1:8").run(|| fails_once(gaudi_device, expected));
}
