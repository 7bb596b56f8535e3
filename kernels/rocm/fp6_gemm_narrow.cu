// The FP6 product for few tokens. A block owns PAIRS pairs of tiles of rows by BATCHES × 16 tokens, and its
// waves take turns along K. Weights and activations go from memory straight to registers, a step ahead.
// Limited by memory bandwidth.
//
// A packed lane holds two rows, g and g + 8. So the left operand's 16 rows are the values of g in two tiles,
// and the same words decode to two operands: no word is loaded twice. The four packed lanes of a row
// are dealt to the groups, PARTS to each.
//
// Host defines: BATCHES, BLOCK_SCALES, PAIRS, T, THREADS, WAVE.

#include "fp6_decode.h"
#include "unaligned.h"

constexpr int WAVES = THREADS / WAVE, PARTS = 4 / GROUPS, ROWS = PAIRS * 2 * TILE_ROWS;

struct Step {
    LaneWords weights[PAIRS][PARTS];
    // With BLOCK_SCALES, those of the rows in this lane's sums, which are not the rows that it decodes.
    u32 scales[PAIRS][2][SUMS];
    Share x[BATCHES][RUNS][PARTS];
};

typedef Sums WaveSums[BATCHES][PAIRS][2];

DEVICE void multiply_add(WaveSums& sums, const Step& step) {
    UNROLL for (int run = 0; run < RUNS; run++)
        UNROLL for (int part = 0; part < PARTS; part++) {
            Operand x[BATCHES];
            UNROLL for (int batch = 0; batch < BATCHES; batch++)
                x[batch] = Operand::from_own(step.x[batch][run][part]);
            UNROLL for (int pair = 0; pair < PAIRS; pair++) {
                u32 quads[4];
                split_run(step.weights[pair][part].w + 3 * run, quads);
                UNROLL for (int half = 0; half < 2; half++) {
                    const Operand weights = Operand::from_own(decode_run(quads, half));
                    UNROLL for (int batch = 0; batch < BATCHES; batch++) {
                        Sums& own = sums[batch][pair][half];
                        if (BLOCK_SCALES)
                            multiply_add_scaled(own, weights, x[batch], step.scales[pair][half], run);
                        else multiply_add(own, weights, x[batch]);
                    }
                }
            }
        }
}

// Adds this wave's tiles, from the last to the first. Only the last tile along K can be cut short, so the
// loads in the loop have no guards, which would make each wait for the ones before.
DEVICE void add_tiles(WaveSums& sums, const Params& p, i64 first_token, i64 first_tile) {
    const i64 k_tiles = (p.k + TILE_COLUMNS - 1) / TILE_COLUMNS;
    i64 tile = k_tiles - 1 - wave_in_block();
    if (tile < 0) return;

    // Tokens past the end repeat the last one, and their results are dropped.
    const u32 *weights[PAIRS], *scales[PAIRS];
    UNROLL for (int pair = 0; pair < PAIRS; pair++) {
        weights[pair] = tiles_of(p, first_tile + 2 * pair + left_row() / 8);
        scales[pair] =
            tiles_of(p, first_tile + 2 * pair + first_sum_row() / 8) + scale_word(first_sum_row() % 8);
    }
    const i64 token = first_token + right_row();
    const T* tokens[BATCHES];
    UNROLL for (int batch = 0; batch < BATCHES; batch++)
        tokens[batch] = p.x[least(token + batch * 16, p.m - 1)];

    auto load = [&](bool is_whole) __attribute__((always_inline)) {
        Step step;
        UNROLL for (int pair = 0; pair < PAIRS; pair++) {
            const auto words = Vec<u32, 2 * SUMS>::load_if(BLOCK_SCALES, scales[pair] + tile * TILE_WORDS);
            UNROLL for (int i = 0; i < 2 * SUMS; i++) step.scales[pair][i % 2][i / 2] = words.w[i];
        }
        UNROLL for (int part = 0; part < PARTS; part++) {
            const int t = lane_group() * PARTS + part, lane = left_row() % 8 * 4 + t;
            UNROLL for (int pair = 0; pair < PAIRS; pair++)
                step.weights[pair][part] = LaneWords::load(weights[pair] + tile * TILE_WORDS, lane);
            UNROLL for (int batch = 0; batch < BATCHES; batch++)
                UNROLL for (int run = 0; run < RUNS; run++) {
                    const i64 k = tile * TILE_COLUMNS + run * 32 + t * 8;
                    step.x[batch][run][part] = is_whole ? load_unaligned<8>(tokens[batch] + k)
                                                        : load_activations(p, token + batch * 16, k);
                }
        }
        return step;
    };
    Step step = (tile + 1) * TILE_COLUMNS <= p.k ? load(true) : load(false);
    for (tile -= WAVES; tile >= 0; tile -= WAVES) {
        const Step next = load(true);
        hold_order();
        multiply_add(sums, step);
        step = next;
    }
    multiply_add(sums, step);
}

KERNEL(fp6_gemm, THREADS, 8 / WAVES) {
    const u32 token_blocks = (p.m + BATCHES * 16 - 1) / (BATCHES * 16);
    const i64 first_token = (i64)(blockIdx.x % token_blocks) * BATCHES * 16;
    const i64 first_tile = (i64)(blockIdx.x / token_blocks) * PAIRS * 2;
    WaveSums sums = {};
    add_tiles(sums, p, first_token, first_tile);

    // The padding spreads a wave's stores over all banks.
    __shared__ __attribute__((aligned(16))) f32 wave_sums[WAVES][16][ROWS + 4];
    UNROLL for (int batch = 0; batch < BATCHES; batch++) {
        if (batch > 0) __syncthreads();
        UNROLL for (int pair = 0; pair < PAIRS; pair++)
            UNROLL for (int half = 0; half < 2; half++) {
                const int row = (2 * pair + first_sum_row() / 8) * TILE_ROWS + 8 * half + first_sum_row() % 8;
                __builtin_bit_cast(Vec<f32, SUMS>, sums[batch][pair][half])
                    .store(&wave_sums[wave_in_block()][right_row()][row]);
            }
        __syncthreads();
        for (u32 i = threadIdx.x; i < 16 * ROWS; i += THREADS) {
            f32 sum = 0;
            UNROLL for (int wave = 0; wave < WAVES; wave++) sum += wave_sums[wave][i / ROWS][i % ROWS];
            write_result(p, first_token + batch * 16 + i / ROWS, first_tile * TILE_ROWS + i % ROWS, sum);
        }
    }
}
