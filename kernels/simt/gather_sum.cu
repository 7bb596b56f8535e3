// Weighted sums of a table's rows. A thread adds up one vector of one sum, with AT_ONCE terms in flight.
// Limited by memory bandwidth. Guaranteed by choose: every vector is whole and aligned.
//
// Host defines: T, THREADS, VEC.

#include "prelude.h"

struct Params {
    Rows<const T> table;
    Rows<T> y;
    const u32* rows;
    const f32* weights;
    i64 height, sums, vectors, terms;
};

KERNEL(gather_sum, THREADS, BLOCKS_IF_CHEAP(4)) {
    constexpr int AT_ONCE = 4;
    const i64 own = (i64)blockIdx.x * THREADS + threadIdx.x, sum = own / p.vectors, column = own % p.vectors * VEC;
    await_earlier_kernels();
    if (sum >= p.sums) return;
    f32 totals[VEC] = {};
    UNROLL_BY(1) for (i64 first = sum * p.terms, end = first + p.terms; first < end; first += AT_ONCE) {
        u32 rows[AT_ONCE];
        f32 weights[AT_ONCE];
        Vec<T, VEC> values[AT_ONCE];
        UNROLL for (int k = 0; k < AT_ONCE; k++) rows[k] = first + k < end ? p.rows[first + k] : ~0u;
        UNROLL for (int k = 0; k < AT_ONCE; k++) {
            values[k] = Vec<T, VEC>::load_if(rows[k] < p.height, p.table[rows[k]] + column);
            weights[k] = p.weights && rows[k] < p.height ? p.weights[first + k] : 1;
        }
        UNROLL for (int k = 0; k < AT_ONCE; k++)
            UNROLL for (int i = 0; i < VEC; i++) totals[i] += weights[k] * values[k][i];
    }
    write(p.y[sum] + column, totals);
}
