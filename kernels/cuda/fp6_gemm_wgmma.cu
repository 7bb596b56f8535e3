// The FP6 product by wgmma, transposed: decoded weights are the A operand, in registers, and TOKENS rows of x are B.
// The producer has TMA fill a pipeline of STAGES, each one tile of the weight deep. Each of the CONSUMERS warps owns
// TILES tiles of rows, and decodes their next run while the tensor cores work on the last.
//
// Blocks are persistent, unless y has so few output tiles that clusters of SPLIT blocks split K.
// Limited by memory bandwidth up to 64 tokens, and by the tensor cores beyond.
// Guaranteed by choose: at least SPLIT tiles along K.
//
// Host defines: BLOCKS, BLOCK_SCALES, COLUMN_ORDER, CONSUMERS, SHARED_BYTES, SHIFTS_REGISTERS, SPLIT, STAGES, T,
// Host defines: THREADS, TILES, TOKENS, Y_ALIGNED.

#include "fp6_row_scales.h"
#include "pipeline.h"
#include "scheduler.h"
#include "tma.h"
#include "wgmma.h"

static_assert(COLUMN_ORDER, "the tensor cores read x in its own order");
static_assert(STAGES >= 2, "a stage is released only during the next");
static_assert(!SHIFTS_REGISTERS || (THREADS == 384 && BLOCKS == 1), "the counts of registers are for one such block");

namespace mapped {

struct Params : ::Params {
    TensorMap x_map, weight_map;
};

constexpr int BLOCK_TILES = CONSUMERS * TILES, WARP_ROWS = TILES * TILE_ROWS;
// The map of the weight counts in 8 bytes.
constexpr int TILE_ELEMENTS = TILE_WORDS / 2;

struct Stage {
    SharedTile<T, TOKENS, TILE_COLUMNS> x;
    u32 weights[BLOCK_TILES][TILE_WORDS];
};

typedef TileScheduler<SPLIT> Scheduler;
typedef Pipeline<Stage, STAGES, CONSUMERS> Stages;
typedef SplitK<SPLIT, CONSUMERS, WARP_ROWS, TOKENS> Reduction;

struct Shared {
    union {
        Stages pipeline;
        Reduction reduction;
    };
    Words4 transposed[CONSUMERS][LANES];
};
static_assert(sizeof(Reduction) <= STAGES * sizeof(Stage), "the partial sums would overwrite the barriers");
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

// A block's part of the work, in tiles of the weight.
struct Work {
    int row_tiles, k_tiles, first_k, end_k;
    // The output tiles along the tokens, and along the rows.
    u32 down, across;

    DEVICE Work(const Params& p)
        : row_tiles(((int)p.n + TILE_ROWS - 1) / TILE_ROWS), k_tiles(((int)p.k + TILE_COLUMNS - 1) / TILE_COLUMNS),
          first_k(Scheduler::first_step(k_tiles)), end_k(Scheduler::end_step(k_tiles)),
          down(((int)p.m + TOKENS - 1) / TOKENS), across((row_tiles + BLOCK_TILES - 1) / BLOCK_TILES) {}

    // Calls visit(first token, first tile of rows).
    template <class Visit> DEVICE void for_each_output_tile(Visit visit) const {
        Scheduler().for_each_tile(down, across, [&](int i, int j) { visit(i * TOKENS, j * BLOCK_TILES); });
    }
};

DEVICE void produce(const Params& p, const Work& work, Stages::Producer producer) {
    bool has_waited = false;
    const CachePolicy policy(work.down == 1);
    p.x_map.prefetch_descriptor();
    work.for_each_output_tile([&](int first_token, int first_tile) {
        if (!has_waited) {
            // The first weights are on their way while the kernel before drains.
            for (int k = work.first_k; k < least<int>(work.first_k + PREFETCH_STEPS, work.end_k); k++)
                p.weight_map.prefetch_box({first_tile, k * TILE_ELEMENTS});
            await_earlier_kernels_alone();
            has_waited = true;
        }
        UNROLL_BY(1) for (int k = work.first_k; k < work.end_k; k++) {
            Stage& stage = producer.acquire();
            Barrier& full = producer.expect(sizeof stage.x + sizeof stage.weights);
            p.weight_map.load_box(stage.weights, {first_tile, k * TILE_ELEMENTS}, full, policy);
            p.x_map.load(stage.x, {first_token, k * TILE_COLUMNS}, full);
            producer.commit();
        }
    });
}

struct ConsumerWarp {
    const Params& p;
    const Work& work;
    Shared& shared;
    const int warp, lane;
    Stages::Consumer consumer;
    RowScales<T> rows[TILES];
    Accumulator<WARP_ROWS, TOKENS> sums;

    DEVICE void main_loop() {
        // The tensor cores read one while the other is written.
        RegisterTile<T, WARP_ROWS, 32> decoded[2];
        pin(sums = {});
        UNROLL_BY(1) for (int k = work.first_k; k < work.end_k; k++) {
            const Stage& stage = consumer.wait();
            LaneTile<T> tiles[TILES];
            UNROLL for (int t = 0; t < TILES; t++) tiles[t].load(stage.weights[warp * TILES + t], rows[t], lane);
            const auto x = stage.x.view();
            UNROLL for (int run = 0; run < RUNS; run++) {
                UNROLL for (int t = 0; t < TILES; t++) tiles[t].decode(decoded[run % 2], 2 * t, run);
                wgmma_fence(decoded[run % 2]);
                wgmma(sums, decoded[run % 2], x.part<TOKENS, 32>(0, 32 * run));
                wgmma_commit();
                wgmma_wait<1>();
                if (run == 0) consumer.release_previous();
            }
        }
        wgmma_wait<0>();
        consumer.release();
        pin(sums);
    }

    // y needs neighbouring rows of one token, so the slice's four core matrices are transposed in shared memory.
    DEVICE void epilogue(Reduction::Slice& slice, i64 first_token, i64 first_row) const {
        constexpr int DOWN = Reduction::Slice::DOWN;
        slice.for_each([&](f32& sum, Position at) { sum = rows[at.lane_row / 2].finish(sum, at.lane_row % 2); });
        const auto rounded = slice.round<T>();
        u32 four[4];
        UNROLL for (int q = 0; q < 4; q++) four[q] = rounded.w[q % DOWN][q / DOWN];
        Words4* const transposed = shared.transposed[warp];
        __syncwarp();
        stmatrix<true>(shared_offset(transposed + (lane / 8 / DOWN * 8 + lane % 8) * DOWN + lane / 8 % DOWN), four);
        __syncwarp();
        const auto results = Vec<T, 8>::load((const T*)&transposed[lane]);
        const i64 token = first_token + lane / DOWN, row = first_row + lane % DOWN * 8;
        if (token >= p.m || row >= p.n) return;
        if (Y_ALIGNED) results.store(p.y[token] + row);
        else results.scatter(p.y[token] + row, p.n - row);
    }

    DEVICE void compute(int first_token, int first_tile) {
        const u32* ranges = p.weight + (i64)work.row_tiles * work.k_tiles * TILE_WORDS;
        bool is_wide = false;
        UNROLL for (int t = 0; t < TILES; t++) {
            rows[t] = {};
            rows[t].load(p, ranges, (i64)(first_tile + t) * TILE_ROWS, lane);
            is_wide |= rows[t].is_wide;
        }
        main_loop();
        shared.reduction.exchange(sums, warp);
        if (!BLOCK_SCALES || !__any_sync(~0u, is_wide))
            return shared.reduction.for_each_slice(sums, warp, [&](Reduction::Slice& slice, int token) {
                epilogue(slice, first_token + token, (i64)first_tile * TILE_ROWS);
            });
        const int end_token = least<i64>(first_token + TOKENS, p.m);
        UNROLL_BY(1) for (int tile = first_tile; tile < least(first_tile + TILES, work.row_tiles); tile++)
            UNROLL_BY(1) for (int token = first_token + 8 * Scheduler::rank(); token < end_token; token += 8 * SPLIT)
                multiply_wide(p, work.k_tiles, token, tile, lane);
    }
};

KERNEL(fp6_gemm, THREADS, BLOCKS) {
    Shared& shared = shared_storage<Shared>();
    const int lane = lane_index(), warp = warp_index();
    const Work work(p);
    shared.pipeline.init();
    __syncthreads();

    // With SHIFTS_REGISTERS, the producer has a whole warpgroup.
    if (warp >= CONSUMERS) {
        if (SHIFTS_REGISTERS) shrink_registers<24>();
        if (threadIdx.x == 32 * CONSUMERS) produce(p, work, shared.pipeline.producer());
    } else {
        if (SHIFTS_REGISTERS) grow_registers<240>();
        await_earlier_kernels_alone();
        ConsumerWarp own{p, work, shared, warp, lane, shared.pipeline.consumer()};
        work.for_each_output_tile([&](int token, int tile) { own.compute(token, tile + warp * TILES); });
    }
}

}  // namespace mapped
