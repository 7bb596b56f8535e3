// Each thread keeps the greatest of its columns that is still left. A step takes the greatest of those, and then the
// block looks again through the columns of the one thread that had it. So the row is read about once.
//
// Host defines: T, THREADS.

#include "ranking.h"

struct Params {
    Rows<const T> x;
    Rows<i32> indices;
    Rows<T> values;
    i64 width, k;
};

KERNEL(top_k, THREADS, 1) {
    await_earlier_kernels();
    const T* row = p.x[blockIdx.x];
    Reducer<THREADS> block;
    Entry own = greatest_of(row, p.width, threadIdx.x, THREADS, ~0ull);
    for (i64 place = 0; place < p.k; place++) {
        const Entry taken = greatest_in_block(block, own);
        const u32 column = column_of(taken), owner = column % THREADS;
        if (threadIdx.x == 0) p.indices[blockIdx.x][place] = column;
        if (threadIdx.x == 0 && p.values.data) p.values[blockIdx.x][place] = row[column];
        if (place + 1 == p.k) break;
        const Entry left = greatest_of(row, p.width, owner + threadIdx.x * THREADS, THREADS * THREADS, taken - 1);
        const Entry next = greatest_in_block(block, left);
        if (threadIdx.x == owner) own = next;
    }
}
