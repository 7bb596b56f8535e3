// The FP6 product on Hopper, transposed: decoded weights are the register operand, and TOKENS rows of x the one in
// shared memory. One thread has the copy engine fill a ring of STAGES, each a tile deep. Each of WORKERS warps owns
// TILES tiles of rows, and decodes their next run while the tensor cores work on the last.
//
// Where y has few patches, a cluster of SPLIT blocks shares the K of one and adds up in a fixed order. Otherwise a
// block takes one patch after another, and the copies for the next run under the stores of the last.
// Limited by memory bandwidth up to 64 tokens, and by the tensor cores beyond.
// Guaranteed by choose: at least SPLIT tiles along K, and a cluster for each patch if SPLIT is above 1.
//
// Host defines: BLOCKS, BLOCK_SCALES, COLUMN_ORDER, SHARED_BYTES, SHIFTS_REGISTERS, SPLIT, STAGES, T, THREADS,
// Host defines: TILES, TOKENS, WORKERS, Y_ALIGNED.

#include "bulk_copy.h"
#include "fp6_row_scales.h"
#include "wgmma.h"

static_assert(COLUMN_ORDER, "the tensor cores read x in its own order");
static_assert(STAGES >= 2, "a stage is given back only during the next");
static_assert(!SHIFTS_REGISTERS || (THREADS == 384 && BLOCKS == 1), "the counts of registers are for one such block");

namespace mapped {

struct Params : ::Params {
    TensorMap x_map, weight_map;
};

constexpr int BLOCK_TILES = WORKERS * TILES, SUM_COUNT = TOKENS / 2;
// The stages of weights that are fetched into L2 early, and the patches of tokens in a band.
constexpr int PREFETCH = 2, BAND = 8;
// A box of x is 128 bytes wide, and the map of the weight counts in 8 bytes.
constexpr int BOX_COLUMNS = 64, TILE_ELEMENTS = TILE_WORDS / 2;
// Results move in units of four 8×8 squares: all of a worker's rows by UNIT_TOKENS.
constexpr int UNIT_TOKENS = 16 / TILES, UNITS = TOKENS / UNIT_TOKENS;

struct alignas(1024) Stage {
    T x[TILE_COLUMNS / BOX_COLUMNS][TOKENS][BOX_COLUMNS];
    u32 weights[BLOCK_TILES][TILE_WORDS];
};

struct Shared {
    union {
        Stage stages[STAGES];
        // For each unit that a worker of this block finishes, every block's share.
        f32 shares[SPLIT > 1 ? WORKERS : 1][SPLIT > 1 ? (UNITS + SPLIT - 1) / SPLIT : 1][SPLIT][2][LANES][4];
    };
    Words4 turned[WORKERS][LANES];
    Barrier filled[STAGES], emptied[STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

// A block's part of the work, in tiles.
struct Work {
    int row_tiles, k_tiles, rank, first_k, end_k;
    u32 across, down;

    DEVICE Work(const Params& p)
        : row_tiles(((int)p.n + TILE_ROWS - 1) / TILE_ROWS), k_tiles(((int)p.k + TILE_COLUMNS - 1) / TILE_COLUMNS),
          rank(blockIdx.x % SPLIT), first_k(k_tiles * rank / SPLIT), end_k(k_tiles * (rank + 1) / SPLIT),
          across(((int)p.m + TOKENS - 1) / TOKENS), down((row_tiles + BLOCK_TILES - 1) / BLOCK_TILES) {}

    // Calls visit(first token, first tile of rows) for each of the block's patches. They go through bands of
    // tokens, so that those under way at once share their operands in L2.
    template <class Visit> DEVICE void each_patch(Visit visit) const {
        for (u32 patch = blockIdx.x / SPLIT; patch < across * down; patch += gridDim.x / SPLIT) {
            const u32 first = patch / (BAND * down) * BAND, within = patch % (BAND * down);
            const u32 width = least<u32>(BAND, across - first);
            visit((int)(first + within % width) * TOKENS, (int)(within / width) * BLOCK_TILES);
            if (SPLIT > 1) break;
        }
    }
};

DEVICE void feed(const Params& p, const Work& work, Shared& shared) {
    Ring ring;
    bool has_waited = false;
    p.x_map.prefetch_self();
    work.each_patch([&](int first_token, int first_tile) {
        if (!has_waited) {
            // The first weights are on their way while the kernel before drains.
            for (int k = work.first_k; k < least(work.first_k + PREFETCH, work.end_k); k++)
                p.weight_map.prefetch(first_tile, k * TILE_ELEMENTS);
            await_earlier_kernels();
            has_waited = true;
        }
        UNROLL_BY(1) for (int k = work.first_k; k < work.end_k; k++, ring.advance()) {
            Stage& stage = shared.stages[ring.stage];
            Barrier& filled = shared.filled[ring.stage];
            shared.emptied[ring.stage].wait(ring.lap ^ 1);
            filled.arrive_expecting(sizeof stage.x + sizeof stage.weights);
            p.weight_map.start_copy(stage.weights, first_tile, k * TILE_ELEMENTS, filled);
            UNROLL for (int box = 0; box < TILE_COLUMNS / BOX_COLUMNS; box++)
                p.x_map.start_copy(stage.x[box], first_token, k * TILE_COLUMNS + box * BOX_COLUMNS, filled);
        }
    });
}

struct Worker {
    const Params& p;
    const Work& work;
    Shared& shared;
    const int index, lane;
    Ring ring;
    RowScales rows[TILES];
    f32 sums[TILES][SUM_COUNT];

    DEVICE void multiply() {
        // The tensor cores read one set while the other is written.
        u32 decoded[2][TILES][8];
        UNROLL for (int i = 0; i < TILES * SUM_COUNT; i++) pin(sums[i / SUM_COUNT][i % SUM_COUNT] = 0);
        int last_stage = -1;
        UNROLL_BY(1) for (int k = work.first_k; k < work.end_k; k++, ring.advance()) {
            const Stage& stage = shared.stages[ring.stage];
            shared.filled[ring.stage].wait(ring.lap);
            LaneTile tiles[TILES];
            UNROLL for (int t = 0; t < TILES; t++) tiles[t].load(stage.weights[index * TILES + t], rows[t], lane);
            const u64 x = describe_operand(shared_address(stage.x));
            UNROLL for (int run = 0; run < RUNS; run++) {
                UNROLL for (int t = 0; t < TILES; t++) {
                    tiles[t].decode_run(decoded[run % 2][t], run);
                    UNROLL for (int i = 0; i < 8; i++) pin(decoded[run % 2][t][i]);
                }
                begin_products();
                UNROLL for (int half = 0; half < 2; half++) {
                    const int column = run * 32 + half * 16;
                    const int bytes = column / BOX_COLUMNS * sizeof stage.x[0] + column % BOX_COLUMNS * sizeof(T);
                    UNROLL for (int t = 0; t < TILES; t++)
                        start_product(sums[t], decoded[run % 2][t] + 4 * half, x + bytes / 16);
                }
                commit_products();
                await_products<1>();
                if (run == 0 && last_stage >= 0 && lane == 0) shared.emptied[last_stage].arrive();
            }
            last_stage = ring.stage;
        }
        await_products<0>();
        if (lane == 0) shared.emptied[last_stage].arrive();
        UNROLL for (int i = 0; i < TILES * SUM_COUNT; i++) pin(sums[i / SUM_COUNT][i % SUM_COUNT]);
    }

    // A square is eight rows, counted down through the worker's tiles, by eight tokens. A lane has two of its tokens.
    static DEVICE int tile_of(int square) { return square / 2 % TILES; }

    DEVICE void read_unit(f32 (&values)[8], int unit) const {
        UNROLL for (int i = 0; i < 8; i++)
            values[i] = sums[tile_of(i / 2)][(unit * UNIT_TOKENS / 8 + i / 4 / TILES) * 4 + i % 4];
    }

    // y needs neighbouring rows of one token, so the squares are turned in shared memory.
    DEVICE void write_unit(const f32 (&values)[8], i64 first_token, i64 first_row) const {
        constexpr int EIGHTS = 2 * TILES;
        u32 squares[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const RowScales& own = rows[tile_of(i)];
            squares[i] = Vec<T, 2>::round({own.finish(values[2 * i], i % 2), own.finish(values[2 * i + 1], i % 2)}).w[0];
        }
        Words4* const turned = shared.turned[index];
        __syncwarp();
        store_turned(turned + (lane / 8 / EIGHTS * 8 + lane % 8) * EIGHTS + lane / 8 % EIGHTS, squares);
        __syncwarp();
        const auto results = Vec<T, 8>::load((const T*)&turned[lane]);
        const i64 token = first_token + lane / EIGHTS, row = first_row + lane % EIGHTS * 8;
        if (token >= p.m || row >= p.n) return;
        if (Y_ALIGNED) results.store(p.y[token] + row);
        else results.scatter(p.y[token] + row, p.n - row);
    }

    // The units go round the cluster, so that every worker of every block has some to finish.
    DEVICE void post_shares() {
        // The shares lie over the stages, with which every block must have finished.
        cluster_arrive();
        cluster_wait();
        UNROLL for (int unit = 0; unit < UNITS; unit++) {
            f32 values[8];
            read_unit(values, unit);
            auto* to = in_block(shared.shares[index][unit / SPLIT][work.rank], (index * UNITS + unit) % SPLIT);
            UNROLL for (int i = 0; i < 8; i += 4)
                write<f32, 4>(to[i / 4][lane], {values[i], values[i + 1], values[i + 2], values[i + 3]});
        }
        cluster_arrive();
        cluster_wait();
    }

    DEVICE void write_own_units(int first_token, i64 first_row) const {
        const int first = (work.rank + index * UNITS * (SPLIT - 1)) % SPLIT;
        UNROLL for (int slot = 0; slot * SPLIT < UNITS; slot++) {
            const int unit = first + slot * SPLIT;
            if (unit >= UNITS) break;
            f32 values[8] = {};
            if (SPLIT == 1) read_unit(values, slot);
            else UNROLL for (int i = 0; i < 2 * SPLIT; i++) {
                const auto share = Vec<f32, 4>::load(shared.shares[index][slot][i / 2][i % 2][lane]);
                UNROLL for (int j = 0; j < 4; j++) values[i % 2 * 4 + j] += share[j];
            }
            write_unit(values, first_token + unit * UNIT_TOKENS, first_row);
        }
    }

    DEVICE void make_patch(int first_token, int first_tile) {
        const u32* ranges = p.weight + (i64)work.row_tiles * work.k_tiles * TILE_WORDS;
        bool is_wide = false;
        UNROLL for (int t = 0; t < TILES; t++) {
            rows[t] = {};
            rows[t].load(p, ranges, (i64)(first_tile + t) * TILE_ROWS, lane);
            is_wide |= rows[t].is_wide;
        }
        multiply();
        if (SPLIT > 1) post_shares();
        if (!BLOCK_SCALES || !__any_sync(~0u, is_wide)) return write_own_units(first_token, (i64)first_tile * TILE_ROWS);
        const int end_token = least<i64>(first_token + TOKENS, p.m);
        UNROLL_BY(1) for (int tile = first_tile; tile < least(first_tile + TILES, work.row_tiles); tile++)
            UNROLL_BY(1) for (int token = first_token + 8 * work.rank; token < end_token; token += 8 * SPLIT)
                multiply_wide(p, work.k_tiles, token, tile, lane);
    }
};

KERNEL(fp6_gemm, THREADS, BLOCKS) {
    extern __shared__ Stage dynamic_shared[];
    Shared& shared = *(Shared*)dynamic_shared;
    const int lane = threadIdx.x % 32, warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Work work(p);
    if (threadIdx.x < STAGES) {
        shared.filled[threadIdx.x].init(1);
        shared.emptied[threadIdx.x].init(WORKERS);
    }
    __syncthreads();

    // With SHIFTS_REGISTERS, the feeder has a whole warp group, which hands its registers to the workers.
    if (warp >= WORKERS) {
        if (SHIFTS_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 32 * WORKERS) feed(p, work, shared);
    } else {
        if (SHIFTS_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        await_earlier_kernels();
        Worker worker{p, work, shared, warp, lane};
        work.each_patch([&](int token, int tile) { worker.make_patch(token, tile + warp * TILES); });
    }
}

}  // namespace mapped
