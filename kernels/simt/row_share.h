// A row, shared out among the threads of a cluster in vectors of 16 bytes. It may start anywhere: the few elements
// outside its aligned body go to one thread each.
//
// Host defines: CLUSTER, ON_CHIP, T, THREADS.

#pragma once

#include "cluster.h"

constexpr int VEC = 16 / sizeof(T);

template <int N> DEVICE void store_anywhere(T* to, const Vec<T, N>& vector) {
    if (is_aligned(to, N * sizeof(T))) vector.store(to);
    else vector.scatter(to, N);
}

class RowShare {
    // Where there are threads enough for the edge, the body starts on a cache line, so that no two waves
    // share one.
    static constexpr int BODY_ALIGNMENT = THREADS >= 128 ? 128 : 16;
    const T* row;
    int head, first, end;  // the body starts at column `head`, and this block has its vectors first..end
    int edge_column;       // this thread's element outside the body, or -1
    Vec<T, 1> edge;

    DEVICE int column_of(int vector) const { return head + vector * VEC; }
    DEVICE Words4* held(int vector) const { return chip() + vector - first; }

    DEVICE Vec<T, VEC> fetch(int vector) const {
        return Vec<T, VEC>::load(ON_CHIP ? (const T*)held(vector) : row + column_of(vector));
    }

  public:
    DEVICE RowShare(const T* row, int width) : row(row) {
        head = least<int>(width, (BODY_ALIGNMENT - (u64)row % BODY_ALIGNMENT) % BODY_ALIGNMENT / sizeof(T));
        int vectors = (width - head) / VEC, each = (width / VEC + 8 * CLUSTER - 1) / (8 * CLUSTER) * 8,
            thread = threadIdx.x;
        first = rank_in_cluster() * each;
        end = least(vectors, first + each);
        edge_column = thread < head ? thread : thread + vectors * VEC;
        if (rank_in_cluster() > 0 || edge_column >= width) edge_column = -1;
    }

    // Starts the loads. wait() comes before each().
    DEVICE void load() {
        if (ON_CHIP)
            for (int v = first + threadIdx.x; v < end; v += THREADS) start_copy(held(v), row + column_of(v));
        edge = Vec<T, 1>::load_if(edge_column >= 0, row + edge_column);
    }

    DEVICE void wait() const {
        if (ON_CHIP) finish_copies();
    }

    // Calls visit(column, vector) for this thread's vectors, and for its single element.
    template <class Visit> DEVICE void each(Visit visit) const {
        constexpr int AT_ONCE = ON_CHIP ? 2 : 4;
        for (int v = first + threadIdx.x; v < end; v += AT_ONCE * THREADS) {
            Vec<T, VEC> x[AT_ONCE];
            UNROLL for (int k = 0; k < AT_ONCE; k++)
                if (v + k * THREADS < end) x[k] = fetch(v + k * THREADS);
            UNROLL for (int k = 0; k < AT_ONCE; k++)
                if (v + k * THREADS < end) visit(column_of(v + k * THREADS), x[k]);
        }
        if (edge_column >= 0) visit(edge_column, edge);
    }

    DEVICE void write_zeros(T* to) const {
        for (int v = first + threadIdx.x; v < end; v += THREADS)
            store_anywhere(to + column_of(v), Vec<T, VEC>{});
        if (edge_column >= 0) write(to + edge_column, 0.0f);
    }
};

template <class V> constexpr int length_of = 0;
template <class E, int N> constexpr int length_of<Vec<E, N>> = N;

// A running Σ exp(z − max), and EXTRAS plain sums that are reduced along with it.
template <int EXTRAS> struct ExpSum {
    f32 max, sums[1 + EXTRAS];

    // Starts finite, so that a masked z gives exp(−∞) rather than exp(NaN).
    static DEVICE ExpSum empty() { return {-F32_MAX, {}}; }

    DEVICE void raise_max(f32 to) {
        sums[0] *= fast_exp(max - to);
        max = to;
    }

    template <int N> DEVICE void add(const f32 (&z)[N]) {
        f32 top = max, sum = 0;
        UNROLL for (int i = 0; i < N; i++) top = fmaxf(top, z[i]);
        raise_max(top);
        UNROLL for (int i = 0; i < N; i++) sum += fast_exp(z[i] - top);
        sums[0] += sum;
    }

    // Leaves the whole row's result in every thread.
    DEVICE void reduce() {
        Reducer<THREADS> reducer;
        raise_max(reducer.max(max));
        reducer.sum(sums);
        if constexpr (CLUSTER > 1) {
            const ExpSum* blocks = exchange(*this);
            *this = empty();
            UNROLL for (int rank = 0; rank < CLUSTER; rank++) max = fmaxf(max, blocks[rank].max);
            UNROLL for (int rank = 0; rank < CLUSTER; rank++) {
                ExpSum other = blocks[rank];
                other.raise_max(max);
                UNROLL for (int i = 0; i <= EXTRAS; i++) sums[i] += other.sums[i];
            }
        }
    }
};
