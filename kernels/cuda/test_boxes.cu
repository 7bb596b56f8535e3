// A test of TMA at each rank: one thread copies a box from one tensor to another, through shared memory.
//
// Host defines: BOX_BYTES, DIMENSIONS.

#include "tma.h"

struct Params {
    TensorMap from, to;
    int from_at[DIMENSIONS], to_at[DIMENSIONS];
};

KERNEL(test_boxes, 1, 1) {
    __shared__ __align__(128) u8 box[BOX_BYTES];
    __shared__ Barrier full;
    full.init(1);
    fence_async_proxy();
    p.from.prefetch_box(p.from_at);
    await_earlier_kernels();
    full.arrive_expecting(BOX_BYTES);
    p.from.load_box(box, p.from_at, full);
    full.wait(0);
    p.to.store_box(box, p.to_at);
    tma_store_wait();
}
