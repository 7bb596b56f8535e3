// Vectors in global memory at any element's address. AMD's loads and stores need no more alignment than that,
// so each of these is still one instruction for every 16 bytes.

#pragma once

#include "../simt/prelude.h"

template <int N, class E> DEVICE Vec<E, N> load_unaligned(const E* from) {
    Vec<E, N> v;
    __builtin_memcpy(v.w, from, sizeof(E) * N);
    return v;
}

// The first `count` elements, which may be more than N or none, and then zeros.
template <int N, class E> DEVICE Vec<E, N> load_up_to(const E* from, i64 count) {
    return count >= N ? load_unaligned<N>(from) : Vec<E, N>::gather(from, count);
}

template <int N, class E> DEVICE void write_up_to(E* to, const f32 (&values)[N], i64 count) {
    const Vec<E, N> v = Vec<E, N>::round(values);
    if (count >= N) __builtin_memcpy((void*)to, v.w, sizeof(E) * N);
    else v.scatter(to, count);
}
