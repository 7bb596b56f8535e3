// Copies or casts between any two layouts, or with FILLS writes one value.
// Choose has merged what dimensions it could into RANK, innermost
// first, and counts the innermost in vectors of VEC. Limited by memory bandwidth where VEC > 1.
//
// Host defines: DST_T, EACH, FILLS, RANK, SRC_T, THREADS, VEC.

#include "prelude.h"

struct Dimension {
    u64 size, src_stride, dst_stride;
};

struct Params {
    const SRC_T* src;
    DST_T* dst;
    u64 vectors;
    f32 value;
    Dimension dims[RANK];
};

template <class From, class To> DEVICE void put(const Vec<From, VEC>& vector, To* to) {
    if constexpr (same_type<From, To>) {
        vector.store(to);
    } else {
        f32 values[VEC];
        widen(values, vector);
        write(to, values);
    }
}

KERNEL(copy, THREADS, 1) {
    await_earlier_kernels();
    Vec<SRC_T, VEC> vectors[EACH];
    DST_T* to[EACH];
    UNROLL for (int k = 0; k < EACH; k++) {
        u64 index = ((u64)blockIdx.x * EACH + k) * THREADS + threadIdx.x, rest = index, src = 0, dst = 0;
        UNROLL for (int d = 0; d < RANK; d++) {
            u64 outer = d == RANK - 1 ? 0 : rest / p.dims[d].size, position = rest - outer * p.dims[d].size;
            src += position * p.dims[d].src_stride;
            dst += position * p.dims[d].dst_stride;
            rest = outer;
        }
        vectors[k] = Vec<SRC_T, VEC>::load_if(!FILLS && index < p.vectors, p.src + src);
        if (FILLS)
            UNROLL for (u32& word : vectors[k].w) word = __float_as_uint(p.value);
        to[k] = index < p.vectors ? p.dst + dst : nullptr;
    }
    UNROLL for (int k = 0; k < EACH; k++)
        if (to[k]) put(vectors[k], to[k]);
}
