// Each thread keeps the greatest of its columns that is still left. A step takes the greatest of those, and then the
// block looks again through the columns of the one thread that had it. So the row is read about once.
// Guaranteed by choose: with a `k` above 1, a cluster is one block.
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
    begin_cluster();
    await_earlier_kernels();
    const T* row = p.x[row_of_cluster()];
    Entry own = greatest_of(row, p.width, thread_in_row(), ROW_THREADS, ~0ull);
    for (i64 place = 0; place < p.k; place++) {
        const Entry taken = greatest_in_cluster(own);
        const u32 column = column_of(taken), owner = column % THREADS;
        if (thread_in_row() == 0) p.indices[row_of_cluster()][place] = column;
        if (thread_in_row() == 0 && p.values.data) p.values[row_of_cluster()][place] = row[column];
        if (place + 1 == p.k) break;
        const Entry left = greatest_of(row, p.width, owner + threadIdx.x * THREADS, THREADS * THREADS, taken - 1);
        const Entry next = greatest_in_block(left, 1);
        if (threadIdx.x == owner) own = next;
    }
}
