//! NCCL, between threads that each have a card. A communicator's handle is its number of ranks.

use std::ffi::{c_char, c_int};

use stand_in_shared::{Member, new_group};

use crate::context::Context;
use crate::memory::can_reach;
use crate::{SUCCESS, Status, setting};

const UNHANDLED_CUDA_ERROR: Status = 1;
const INVALID_USAGE: Status = 5;

#[repr(C)]
struct UniqueId([u64; 16]);

fn version() -> c_int {
    setting("NCCL", 22803)
}

always!(SUCCESS => ncclCommDestroy ncclCommGetAsyncError);
always!(INVALID_USAGE => ncclReduceScatter ncclAllGather ncclBroadcast);

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(status: Status) -> *const c_char {
    if status == UNHANDLED_CUDA_ERROR { c"another rank cannot reach a buffer" } else { c"invalid usage" }
        .as_ptr()
}

export! {
    fn ncclGetVersion(code: &mut c_int) { *code = version() }
    fn ncclGetUniqueId(id: &mut UniqueId) { id.0[0] = new_group() }
    fn ncclCommInitRank(comm: &mut usize, ranks: c_int, id: UniqueId, rank: c_int) {
        let device = Context::of(Context::default()).device;
        let Ok(_) = Member::join(id.0[0], rank, ranks, device.into()) else { return INVALID_USAGE };
        *comm = ranks as usize
    }
    fn ncclAllReduce(from: u64, to: u64, _: usize, _: c_int, _: c_int, ranks: usize, stream: Context) {
        let other = usize::from(1 - Context::of(stream).device);
        if version() < 22300 && ranks > 1 && !(can_reach(other, from) && can_reach(other, to)) {
            return UNHANDLED_CUDA_ERROR;
        }
    }
}
