// An FP6 product with no matrix units: one tile of rows by TOKENS tokens a block. Each set of 32
// threads takes every SETS-th tile along K. Limited by f32 arithmetic.
//
// Host defines: BLOCK_SCALES, T, THREADS, TOKENS.

#pragma once

#include "fp6_gemm.h"

constexpr int SETS = THREADS / LANES;

// for_token(i) gives the Params in which to look for the activations of the block's i-th token.
template <class ForToken>
DEVICE void multiply_plainly(const Params& p, i64 first_token, i64 row_tile, ForToken for_token) {
    const i64 k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    const int lane = threadIdx.x % LANES, set = threadIdx.x / LANES;

    f32 sums[TOKENS][2] = {};
    for (i64 tile = set; tile < k_tiles; tile += SETS) {
        const u32* packed = p.weight + (row_tile * k_tiles + tile) * TILE_WORDS;
        const LaneWords words = LaneWords::load(packed, lane);
        const auto scales = load_lane_scales(packed, lane);
        UNROLL for (int run = 0; run < RUNS; run++) {
            u32 quads[4];
            split_run(words.w + 3 * run, quads);
            UNROLL for (int token = 0; token < TOKENS; token++) {
                Vec<T, 8> x =
                    load_run_activations(for_token(token), first_token + token, tile * TILE_COLUMNS + run * 32, lane);
                UNROLL for (int half = 0; half < 2; half++) {
                    f32 sum = 0;
                    UNROLL for (int i = 0; i < 8; i++)
                        sum +=
                            Vec<f16, 2>{{widen_pair(quads[i / 2], half)}}[i % 2] * F16_CORRECTION * x[i];
                    sums[token][half] += BLOCK_SCALES ? sum * block_scale<T>(scales.w[half], run) : sum;
                }
            }
            UNROLL for (int i = 0; i < 2 * TOKENS; i++) compute_now(sums[i / 2][i % 2]);
        }
    }

    __shared__ f32 shares[SETS][TOKENS][TILE_ROWS];
    Reducer<4, THREADS> lanes_of_a_row;
    UNROLL for (int token = 0; token < TOKENS; token++) {
        lanes_of_a_row.sum(sums[token]);
        if (lane % 4 == 0)
            UNROLL for (int half = 0; half < 2; half++)
                shares[set][token][lane / 4 + 8 * half] = sums[token][half];
    }
    __syncthreads();
    if (threadIdx.x >= TOKENS * TILE_ROWS) return;
    int token = threadIdx.x / TILE_ROWS, row = threadIdx.x % TILE_ROWS;
    f32 sum = 0;
    UNROLL for (int other = 0; other < SETS; other++) sum += shares[other][token][row];
    write_result(p, first_token + token, row_tile * TILE_ROWS + row, sum);
}
