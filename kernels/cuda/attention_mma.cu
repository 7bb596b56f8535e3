// Attention by mma.sync. A block takes a tile, and all its warps copy the streamed rows by cp.async, STAGES − 1 steps
// ahead. The heads of a group share a tile, so for decoding a block is one warp with a split of the keys.
// Limited by reading shared memory, or in decoding by memory bandwidth.
//
// Host defines: PASS, SHARED_BYTES, STAGES, STEP, T, WARPS, HEAD_WIDTH.

#include "attention_warp.h"
#include "mma.h"

constexpr int BLOCK = 32 * WARPS;

struct Shared {
    OwnTiles own;
    StreamedTile streamed[STAGES][2];
    Statistic statistics[STAGES][STEP];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

struct Cores {
    int warp;

    DEVICE void multiply(Scores& scores, const SharedTile<T, ROWS, HEAD_WIDTH>& own, const StreamedTile& others) const {
        scores = {};
        UNROLL for (int k = 0; k < HEAD_WIDTH; k += 16)
            mma(scores, ldmatrix<OPERAND_A>(own.view().part<16, 16>(16 * warp, k)),
                ldmatrix<OPERAND_B>(others.view().part<STEP, 16>(0, k)));
    }

    DEVICE void add(Sums& sums, const Scores& weights, const StreamedTile& others) const {
        UNROLL for (int k = 0; k < STEP; k += 16)
            mma(sums, weights.columns<16>(k).round<T>(),
                ldmatrix<OPERAND_B>(others.view().transposed().part<HEAD_WIDTH, 16>(0, k)));
    }

    template <int, class Finished> DEVICE void wait(Finished&) const {}
};

// What lies past the rows in use comes as zeros.
DEVICE void start_copies(const Params& p, const Work& work, Query at, Shared& shared, int stage) {
    const int rows = work.others.end - at.index;
    UNROLL for (int i = 0; i < 2; i++) {
        const Heads<const T>& tensor = OWNS_KEYS ? (i ? p.dy : p.q) : (i ? p.v : p.k);
        const T* const first = settled(at.row(tensor));
        cp_async<BLOCK>(shared.streamed[stage][i], threadIdx.x, [&](int row, int column) {
            return Chunk(first + row * tensor.stride + column, row < rows && column < p.dim);
        });
    }
    if (OWNS_KEYS && 2 * threadIdx.x < STEP)
        start_copy((Words4*)shared.statistics[stage] + threadIdx.x, at.statistic(p) + 2 * threadIdx.x);
}

// Calls visit(stage, position) for each step.
template <class Visit> DEVICE void stream(const Params& p, const Work& work, Shared& shared, Visit visit) {
    if (work.steps == 0) return;
    UNROLL for (int i = 0; i <= DIFFERENTIATES; i++)
        cp_async<BLOCK>(shared.own[i], threadIdx.x, [&](int row, int column) {
            const Query own = work.own(row);
            const T* first = own.row(OWNS_KEYS ? (i ? p.v : p.k) : (i ? p.dy : p.q));
            return Chunk(first + column, own.index < (OWNS_KEYS ? p.keys : p.queries) && column < p.dim);
        });
    Query at = work.start(), ahead = at;
    UNROLL_BY(1) for (int step = 1 - STAGES; step < work.steps; step++) {
        // After this, the step's operands are there, and no warp still reads those of the one before.
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        if (step + STAGES - 1 < work.steps) start_copies(p, work, ahead, shared, (step + STAGES - 1) % STAGES);
        work.advance(ahead);
        cp_async_commit();
        if (step < 0) continue;
        visit(step % STAGES, at.index);
        work.advance(at);
    }
}

KERNEL(attention, BLOCK, 1) {
    Shared& shared = shared_storage<Shared>();
    Cores cores = {warp_index()};
    await_earlier_kernels();
    const Work work(p, blockIdx.x);
    if constexpr (PASS == FORWARD) {
        Softmax softmax(p, work, cores.warp);
        stream(p, work, shared, [&](int stage, int position) {
            Scores scores;
            cores.multiply(scores, shared.own[0], shared.streamed[stage][0]);
            softmax.weigh(scores, position, softmax.edges(position));
            if (softmax.needs_rescaling()) softmax.rescale();
            cores.add(softmax.sums, scores, shared.streamed[stage][1]);
        });
        if (p.splits > 1) softmax.leave_partials(work.split);
        else softmax.finish();
    } else {
        Gradients<Cores> gradients(p, work, cores.warp);
        stream(p, work, shared, [&](int stage, int position) {
            gradients.add(cores, shared.own, shared.streamed[stage][0], shared.streamed[stage][1],
                shared.statistics[stage], position);
        });
        gradients.finish();
    }
}
