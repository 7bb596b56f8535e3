// The norm of a list of tensors: a sum of squares for each chunk, then one block adds those in order.
//
// Host defines: CAPACITY.

#include "tensor_list.h"

struct Entry {
    const void* data;
    i64 count;
    u32 first_chunk;
    u8 dtype, is_aligned;
};

struct Params {
    f32 *partials, *norm;
    i64 earlier_chunks, tensors;
    Entry table[CAPACITY];
};

KERNEL(sum_squares, THREADS, 1) {
    await_earlier_kernels();
    const Entry& tensor = p.table[tensor_of(p.table, p.tensors, blockIdx.x)];
    f32 sum = 0;
    with_type(tensor.data, tensor.dtype, [&](auto data) {
        each_piece<8>(
            tensor, blockIdx.x, [&](auto piece) { return piece.load(data); },
            [&](auto, auto x) { sum += (x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3]); });
    });
    sum = Reducer<THREADS>().sum(sum);
    if (threadIdx.x == 0) p.partials[p.earlier_chunks + blockIdx.x] = sum;
}

KERNEL(finish_norm, 1024, 1) {
    await_earlier_kernels();
    f32 total = sum_in_block(p.partials, p.earlier_chunks);
    if (threadIdx.x == 0) *p.norm = sqrtf(total);
}
