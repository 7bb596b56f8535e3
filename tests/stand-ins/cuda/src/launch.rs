//! Occupancy, and the launches that must keep to it.

use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicU8, Ordering};

use crate::context::Context;
use crate::{SUCCESS, Status, setting};

const COOPERATIVE_LAUNCH_TOO_LARGE: Status = 720;
const INVALID_CLUSTER_SIZE: Status = 912;

const COOPERATIVE: c_int = 2;
const CLUSTER_DIMENSION: c_int = 4;

static LAST_MULTIPROCESSORS: AtomicU8 = AtomicU8::new(0);

/// `CUlaunchAttribute`.
#[repr(C)]
struct Attribute {
    id: c_int,
    padding: c_int,
    value: [c_uint; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
struct Configuration {
    grid: [c_uint; 3],
    block: [c_uint; 3],
    shared_bytes: c_uint,
    stream: Context,
    attributes: *const Attribute,
    attribute_count: c_uint,
}

impl Configuration {
    fn attribute(&self, id: c_int) -> Option<c_uint> {
        // SAFETY: the driver's caller vouches for the list.
        let all = unsafe { std::slice::from_raw_parts(self.attributes, self.attribute_count as usize) };
        all.iter().find(|attribute| attribute.id == id).map(|attribute| attribute.value[0])
    }

    fn clusters_at_once(&self) -> c_uint {
        let (context, blocks) = (Context::of(self.stream), self.attribute(CLUSTER_DIMENSION).unwrap_or(1));
        if blocks > context.cluster_blocks.into() {
            return 0;
        }
        residents() as c_uint * c_uint::from(context.multiprocessors) / blocks
    }
}

fn residents() -> c_int {
    setting("RESIDENTS", 3)
}

always!(SUCCESS => cuModuleLoadData cuModuleGetFunction cuFuncGetAttribute cuFuncSetAttribute cuTensorMapEncodeTiled);

export! {
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks: &mut c_int, _: usize, _: c_int, _: usize) {
        *blocks = residents()
    }
    fn cuOccupancyMaxActiveClusters(clusters: &mut c_uint, _: usize, configuration: &Configuration) {
        *clusters = configuration.clusters_at_once()
    }
    fn cuLaunchKernelEx(configuration: &Configuration, _: usize, _: usize, _: usize) {
        let at_once = configuration.clusters_at_once();
        if at_once == 0 {
            return INVALID_CLUSTER_SIZE;
        }
        let most_cooperating = at_once * setting("COOPERATIVE", 1) as c_uint;
        if configuration.attribute(COOPERATIVE) == Some(1) && configuration.grid[0] > most_cooperating {
            return COOPERATIVE_LAUNCH_TOO_LARGE;
        }
        LAST_MULTIPROCESSORS.store(Context::of(configuration.stream).multiprocessors, Ordering::Relaxed)
    }
}

#[unsafe(no_mangle)]
extern "C" fn kernary_stand_in_last_multiprocessors() -> u8 {
    LAST_MULTIPROCESSORS.load(Ordering::Relaxed)
}
