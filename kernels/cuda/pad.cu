// Copies a column-major matrix of 16-bit or 32-bit elements to another of any size, with zeros for what it lacks. A
// thread takes 16 bytes of a column. Limited by memory bandwidth.
// Guaranteed by choose: the padded one of the two has columns of aligned 16 bytes.
//
// Host defines: T, THREADS.

#include "../simt/prelude.h"

struct Params {
    // Each of its "rows" is a column.
    Rows<T> given, padded;
    u32 rows, columns, vectors, padded_columns;
};

constexpr int VECTOR = 16 / sizeof(T);

struct Place {
    u32 column, row;
    DEVICE explicit Place(const Params& p) {
        const u32 at = blockIdx.x * THREADS + threadIdx.x;
        column = at / p.vectors, row = at % p.vectors * VECTOR;
    }
    DEVICE i64 count(const Params& p) const { return column < p.columns ? (i64)p.rows - row : 0; }
};

KERNEL(pad, THREADS, 1) {
    await_earlier_kernels();
    const Place at(p);
    if (at.column >= p.padded_columns) return;
    Vec<T, VECTOR>::gather(p.given[at.column] + at.row, at.count(p)).store(p.padded[at.column] + at.row);
}

// Neighbouring lanes take neighbouring elements, since narrow stores that lie apart are slow.
KERNEL(unpad, THREADS, 1) {
    await_earlier_kernels();
    const u32 height = p.vectors * VECTOR, first = blockIdx.x * THREADS * VECTOR + threadIdx.x;
    Vec<T, 1> values[VECTOR];
    UNROLL for (int i = 0; i < VECTOR; i++)
        values[i] = Vec<T, 1>::load_if(first + i * THREADS < height * p.columns, p.padded.data + first + i * THREADS);
    UNROLL for (int i = 0; i < VECTOR; i++) {
        const u32 column = (first + i * THREADS) / height, row = (first + i * THREADS) % height;
        if (column < p.columns && row < p.rows) values[i].store(p.given[column] + row);
    }
}
