// Multiplies a dense tensor in place, unless the factor is 1. The grid is small, so that case costs only a launch.
// Guaranteed by choose: the tensor is whole, aligned vectors.
//
// Host defines: T, THREADS, VEC.

#include "prelude.h"

struct Params {
    T* x;
    const f32* factor;
    u64 vectors;
};

constexpr int IN_FLIGHT = 4;

KERNEL(rescale, THREADS, 1) {
    await_earlier_kernels();
    const f32 factor = *p.factor;
    if (factor == 1) return;
    const u64 step = (u64)gridDim.x * THREADS;
    for (u64 first = blockIdx.x * THREADS + threadIdx.x; first < p.vectors; first += IN_FLIGHT * step) {
        Vec<T, VEC> held[IN_FLIGHT];
        UNROLL for (int k = 0; k < IN_FLIGHT; k++)
            held[k] = Vec<T, VEC>::load_if(first + k * step < p.vectors, p.x + (first + k * step) * VEC);
        UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
            f32 values[VEC];
            UNROLL for (int i = 0; i < VEC; i++) values[i] = held[k][i] * factor;
            if (first + k * step < p.vectors) write(p.x + (first + k * step) * VEC, values);
        }
    }
}
