// A block's part of an FP6 product by mma.sync, transposed: decoded weights are the A operand, and TOKENS rows of x are B.
//
// A block has TEAMS teams, each with its own part of K and its own ring of STAGES, which it fills by cp.async. A team's
// warps share the activations, and each owns TILES tiles of rows.
// Limited by memory bandwidth at few tokens, and by the tensor cores at many.
//
// Host defines: BLOCK_SCALES, COLUMN_ORDER, SHARED_BYTES, STAGES, T, TEAMS, TEAM_WARPS, TILES, TOKENS.
// Host defines: X_ALIGNED, Y_ALIGNED.

#pragma once

#include "fp6_row_scales.h"
#include "shared_tile.h"

namespace split {

struct Params : ::Params {
    f32* sums;  // [split_k, m, n], or null.
    u32 split_k;
};

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, BLOCK_THREADS = TEAMS * TEAM_THREADS;
// A team copies so many tokens at once.
constexpr int TURN_TOKENS = TEAM_THREADS / 16, TURNS = (TOKENS + TURN_TOKENS - 1) / TURN_TOKENS;
constexpr int WARP_ROWS = TILES * TILE_ROWS, BLOCK_ROWS = TEAM_WARPS * WARP_ROWS;

typedef SharedTile<T, TOKENS, TILE_COLUMNS> Activations;

union Shared {
    struct {
        Activations x[TEAMS][STAGES];
        u32 weights[TEAMS * TEAM_WARPS][STAGES][TILES][TILE_WORDS];
    } stages;
    // The padding spreads a warp's stores over all banks.
    f32 partials[TEAMS][TOKENS][BLOCK_ROWS + 4];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host reckons another size");

// Where eight of a token's activations lie in a tile. Without COLUMN_ORDER a lane reads them whole, and these places
// keep those of two tokens in different banks.
DEVICE u32 offset_of(const Activations& x, u32 token, u32 chunk) {
    return x.view().offset(token / 8, COLUMN_ORDER ? chunk : chunk / 8 * 8 + chunk % 4 * 2 + chunk / 4 % 2, token % 8);
}

DEVICE RegisterTile<T, TOKENS, 32> load_run(const Activations& x, int run) {
    if (COLUMN_ORDER) return ldmatrix<OPERAND_B>(x.view().part<TOKENS, 32>(0, 32 * run));
    RegisterTile<T, TOKENS, 32> tile;
    UNROLL for (int i = 0; i < tile.DOWN; i++) {
        const u32 offset = offset_of(x, lane_index() / 4, 4 * run + lane_index() % 4) + i * 1024;
        const auto eight = Vec<T, 8>::load((const T*)((const u8*)&x + offset));
        UNROLL for (int j = 0; j < 4; j++) tile.w[i][j] = eight.w[j];
    }
    return tile;
}

// Work is the block's output tile. If it GATHERS, it gives the row of x for each of its tokens.
template <class Work> struct Warp {
    const Params& p;
    const Work& work;
    Shared& shared;
    const int warp = warp_index(), lane = lane_index(), team = warp / TEAM_WARPS, top = warp % TEAM_WARPS * WARP_ROWS;
    // The team's place among all that split K.
    const u32 part = work.rank * TEAMS + team, parts = p.split_k * TEAMS;
    const int first_k = work.k_tiles * part / parts, steps = work.k_tiles * (part + 1) / parts - first_k;
    const CachePolicy policy = CachePolicy(p.m <= TOKENS);
    RowScales<T> rows[TILES];
    // With GATHERS, the rows of x that the thread copies.
    int sources[TURNS];
    Accumulator<WARP_ROWS, TOKENS> sums = {};

    // Tiles past the end repeat the last one, and their results are dropped.
    DEVICE i64 row_tile(int t) const { return least((work.first_row + top) / TILE_ROWS + t, work.row_tiles - 1); }
    DEVICE const u32* weights(int t) const { return p.weight + (row_tile(t) * work.k_tiles + first_k) * TILE_WORDS; }
    DEVICE const u32* ranges() const { return work.ranges(p); }

    DEVICE void prefetch_weights() const {
        const int words = least<int>(steps, PREFETCH_STEPS) * TILE_WORDS;
        UNROLL for (int t = 0; t < TILES; t++) {
            UNROLL_BY(1) for (int word = 32 * lane; word < words; word += 32 * LANES) prefetch(weights(t) + word);
            if (BLOCK_SCALES && lane == 0) prefetch(ranges() + row_tile(t) * TILE_ROWS);
        }
    }

    // A token past the end keeps what the stage held, which reaches only its own sums.
    DEVICE void start_copies(int step, int stage, const u32* const (&from)[TILES]) const {
        // ptxas 13 may keep part of such an address in a uniform register, and with a cache policy then emits an illegal
        // instruction. It cannot take a minimum apart.
        const u32 unsplit = least(shared_offset(&shared.stages.weights[warp][stage][0][4 * lane]), 0xff000000u);
        UNROLL for (int t = 0; t < TILES; t++)
            UNROLL for (int first = 0; first < TILE_WORDS; first += 4 * LANES)
                if (first < CODE_WORDS || first + 4 * lane < TILE_WORDS)
                    cp_async(unsplit + 4 * (t * TILE_WORDS + first), from[t] + (i64)step * TILE_WORDS + first, policy);
        const u32 thread = threadIdx.x % TEAM_THREADS, chunk = thread % 16;
        const int column = (first_k + step) * TILE_COLUMNS + 8 * chunk;
        const T* source = p.x[work.first_token + thread / 16] + column;
        auto& tile = shared.stages.x[team][stage];
        UNROLL for (u32 turn = 0; turn < TURNS; turn++, source += TURN_TOKENS * p.x.stride) {
            const u32 token = turn * TURN_TOKENS + thread / 16, offset = offset_of(tile, token, chunk);
            if (token >= work.tokens) break;
            i64 k = p.k;
            if constexpr (Work::GATHERS) source = p.x[sources[turn]] + column, k = sources[turn] < 0 ? 0 : k;
            if (X_ALIGNED) cp_async(shared_offset(&tile) + offset, Chunk(source, column < k));
            else Vec<T, 8>::gather(source, k - column).store((T*)((u8*)&tile + offset));
        }
    }

    DEVICE void multiply(int stage) {
        LaneTile<T> tiles[TILES];
        UNROLL for (int t = 0; t < TILES; t++) tiles[t].load(shared.stages.weights[warp][stage][t], rows[t], lane);
        UNROLL for (int run = 0; run < RUNS; run++) {
            RegisterTile<T, WARP_ROWS, 32> decoded;
            UNROLL for (int t = 0; t < TILES; t++) tiles[t].decode(decoded, 2 * t, run);
            mma(sums, decoded, load_run(shared.stages.x[team][stage], run));
        }
    }

    DEVICE void main_loop() {
        if constexpr (Work::GATHERS)
            UNROLL for (int turn = 0; turn < TURNS; turn++)
                sources[turn] = work.source(turn * TURN_TOKENS + threadIdx.x % TEAM_THREADS / 16);
        const u32* from[TILES];
        UNROLL for (int t = 0; t < TILES; t++) from[t] = settled(weights(t) + 4 * lane);
        UNROLL_BY(1) for (int step = 0; step < STAGES - 1; step++) {
            if (step < steps) start_copies(step, step, from);
            cp_async_commit();
        }
        UNROLL for (int t = 0; t < TILES; t++) rows[t].load(p, ranges(), row_tile(t) * TILE_ROWS, lane);
        UNROLL_BY(1) for (int step = 0, stage = 0, last = STAGES - 1; step < steps; step++) {
            // After this, the step's operands are there, and no warp still reads those of the one before.
            cp_async_wait<STAGES - 2>();
            if (TEAM_WARPS == 1) __syncwarp();
            else sync_named<TEAM_THREADS>(1 + team);
            if (step + STAGES - 1 < steps) start_copies(step + STAGES - 1, last, from);
            cp_async_commit();
            multiply(stage);
            last = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
        }
        // racecheck loses track of the block's next barrier if its teams have passed unequal numbers of their own.
        if (TEAM_WARPS > 1 && steps * parts < work.k_tiles) sync_named<TEAM_THREADS>(1 + team);
    }

    // The first team of all adds the bias, and alone makes the sums of wide rows.
    DEVICE void leave_partials() {
        auto& partials = shared.partials[team];
        UNROLL for (int t = 0; t < TILES; t++)
            if (part > 0) rows[t].bias[0] = rows[t].bias[1] = {};
        sums.for_each([&](f32 sum, Position at) {
            partials[at.column][top + at.row] = rows[at.lane_row / 2].finish(sum, at.lane_row % 2);
        });
        UNROLL for (int t = 0; t < TILES; t++) {
            if (!BLOCK_SCALES || !__any_sync(~0u, rows[t].is_wide)) continue;
            UNROLL_BY(1) for (int token = 0; token < work.tokens; token += 8)
                wide_sums(work.for_token(p, token + lane / 4), part > 0 ? 0 : work.k_tiles, work.first_token + token,
                          row_tile(t), lane)
                    .for_each([&](f32 sum, Position at) {
                        partials[token + at.column][top + t * TILE_ROWS + at.row] = sum + rows[t].bias[at.lane_row][0];
                    });
        }
    }
};

// A thread adds up four rows for a token. The warps of a cluster take turns.
template <class Work> DEVICE void add_partials(const Params& p, const Work& work, const Shared& shared, int blocks) {
    const int first = (threadIdx.x / 32 * blocks + work.rank % blocks) * 32 + lane_index();
    for (int i = first; i < work.tokens * BLOCK_ROWS / 4; i += blocks * BLOCK_THREADS) {
        const int own_token = i / (BLOCK_ROWS / 4), own_row = i % (BLOCK_ROWS / 4) * 4;
        f32 total[4] = {};
        UNROLL_BY(4) for (int block = 0; block < blocks; block++) {
            const f32* partial = &(blocks > 1 ? in_block(&shared, block) : &shared)->partials[0][own_token][own_row];
            UNROLL for (int team = 0; team < TEAMS; team++) {
                const auto four = Vec<f32, 4>::load(partial + team * TOKENS * (BLOCK_ROWS + 4));
                UNROLL for (int n = 0; n < 4; n++) total[n] += four[n];
            }
        }
        const i64 token = work.first_token + own_token, row = work.first_row + own_row;
        if (row >= p.n) continue;
        if (p.sums) Vec<f32, 4>::round(total).scatter(p.sums + (work.rank * p.m + token) * p.n + row, p.n - row);
        else if (Y_ALIGNED) write(p.y[token] + row, total);
        else Vec<T, 4>::round(total).scatter(p.y[token] + row, p.n - row);
    }
}

}  // namespace split
