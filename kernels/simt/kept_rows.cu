// Lists the kept rows with one block: each thread counts a run of labels, learns how many come before its
// run, and writes its own. A batch's labels are few, so this is limited by latency.
//
// Host defines: LABEL_T.

#include "fault.h"

struct Params {
    const LABEL_T* labels;
    i32 *rows, *places;
    i64* kept_labels;
    Fault* fault;
    i64 count, capacity, ignore_index;
};

KERNEL(kept_rows, 1024, 1) {
    await_earlier_kernels();
    __shared__ int counts[1024], counts_of_32[32], first_kept;
    const i64 each = (p.count + 1023) / 1024, first = threadIdx.x * each, end = least(first + each, p.count);
    int own = 0;
    for (i64 row = first; row < end; row++) own += p.labels[row] != p.ignore_index;
    counts[threadIdx.x] = own;
    if (threadIdx.x == 0) first_kept = 0;
    __syncthreads();
    int place = 0, kept = 0;
    for (int other = threadIdx.x / 32 * 32; other < threadIdx.x; other++) place += counts[other];
    if (threadIdx.x % 32 == 31) counts_of_32[threadIdx.x / 32] = place + own;
    __syncthreads();
    for (int other = 0; other < 32; other++) {
        kept += counts_of_32[other];
        if (other < threadIdx.x / 32) place += counts_of_32[other];
    }

    const bool overflows = kept > p.capacity;
    if (overflows && threadIdx.x == 0) report(p.fault, TOO_MANY_KEPT, 0, kept, p.capacity);
    for (i64 row = first; row < end; row++) {
        const i64 label = p.labels[row];
        const bool fits = label != p.ignore_index && place < p.capacity;
        p.places[row] = fits ? place : p.capacity;
        if (!fits) continue;
        if (place == 0) first_kept = row;
        p.rows[place] = row;
        p.kept_labels[place++] = !overflows ? label : p.ignore_index == -1 ? -2 : -1;
    }
    __syncthreads();
    for (i64 spare = (i64)kept + threadIdx.x; spare < p.capacity; spare += 1024) {
        p.rows[spare] = first_kept;
        p.kept_labels[spare] = p.ignore_index;
    }
}
