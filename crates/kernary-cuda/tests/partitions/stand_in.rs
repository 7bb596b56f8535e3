//! Launches keep to the limits that a partitioned card's driver reports.

use kernary_core::ops::RmsNorm;
use kernary_core::{DType, Device, Layout};
use stand_in_setup::cuda;

use crate::green::{Green, driver_library};
use crate::work::{IN_CLUSTERS, Place, lamb, wide_norm, with_clusters_of};

fn open() -> Device {
    kernary_cuda::open(0).unwrap()
}

fn last_multiprocessors() -> u8 {
    // SAFETY: this is the function's signature.
    unsafe {
        driver_library()
            .symbol::<unsafe extern "C" fn() -> u8>("kernary_stand_in_last_multiprocessors")
            .unwrap()()
    }
}

#[test]
fn clusters_are_no_larger_than_the_device_has_room_for() {
    for (blocks, norm) in [("8", "rms_norm/row"), ("6", "rms_norm/formula"), ("1", "rms_norm/formula")] {
        cuda::stand_in().with("CUDA_STAND_IN_CLUSTER_BLOCKS", blocks).run(|| {
            let (device, rows) = (open(), Layout::new(DType::F32, &[3, 1 << 17]).unwrap());
            assert_eq!(device.query(RmsNorm::new(rows, rows)).unwrap().kernel(), Some(norm));
            assert_eq!(IN_CLUSTERS.map(|work| work(Place(&device, None)).unwrap().0)[0], norm);
        });
    }
}

#[test]
fn a_cooperative_launch_has_only_the_blocks_that_run_at_once() {
    cuda::stand_in().with("CUDA_STAND_IN_RESIDENTS", "2").run(|| {
        let (device, group) = (open(), Green::one_group());
        for green in [None, Some(&group)] {
            assert_eq!(lamb(Place(&device, green)).unwrap().0, "lamb/on_chip");
        }
    });
    cuda::stand_in().with("CUDA_STAND_IN_COOPERATIVE", "0").run(|| {
        assert_eq!(lamb(Place(&open(), None)).unwrap().0, "lamb/two_pass");
    });
}

#[test]
fn the_default_stream_is_that_of_the_callers_green_context() {
    cuda::stand_in().run(|| {
        wide_norm(Place(&open(), Some(&Green::one_group().with_default_stream()))).unwrap();
        assert_eq!(last_multiprocessors(), 8);
    });
}

#[test]
fn a_green_context_too_small_for_a_cluster_names_the_way_out() {
    cuda::stand_in().run(|| {
        let (whole, limited, pair) = (open(), with_clusters_of(1), Green::one_pair());
        for (work, blocks) in IN_CLUSTERS.into_iter().zip([8, 8, 4]) {
            let message = work(Place(&whole, Some(&pair))).unwrap_err().to_string();
            assert!(
                message.contains(&format!("no room for a cluster of {blocks} blocks"))
                    && message.contains("`cluster_blocks = 1`"),
                "{message}"
            );
            work(Place(&limited, Some(&pair))).unwrap();
        }
    });
}
