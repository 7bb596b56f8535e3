// The FP6 product for many tokens: the dense kernel's tile, with weights decoded in registers on their way to
// shared memory, once for every TILE tokens. Limited by the matrix cores.
//
// Host defines: BIAS_T, BLOCK_SCALES.

#include "fp6_decode.h"
#include "tile_product.h"
#include "unaligned.h"

// Feeds the rows of the weight from `top` on. A step is two runs of a packed tile, and a thread takes one
// lane's.
class WeightPanel {
    const int lane = threadIdx.x % LANES, tile = threadIdx.x / LANES;
    const u32* source;
    u32 words[6];

  public:
    DEVICE WeightPanel(const Params& p, i64 top) : source(tiles_of(p, top / TILE_ROWS + tile) + lane * 4) {}

    // The packed form is padded with zeros.
    DEVICE bool needs_guards() const {
        return false;
    }
    DEVICE void fetch_guarded(i64 k, i64) { fetch(k); }

    DEVICE void fetch(i64 k) {
        const u64 step = (u64)k / STEP;
        const u32* packed = source + step / 2 * TILE_WORDS;
        UNROLL for (int i = 0; i < 6; i += 2) {
            const u32 word = step % 2 * 6 + i;
            const auto two = Vec<u32, 2>::load(packed + word / 4 * LANES * 4 + word % 4);
            words[i] = two.w[0], words[i + 1] = two.w[1];
        }
    }

    DEVICE void stage(Stage& to) const {
        const int row = tile * TILE_ROWS + lane / 4, column = lane % 4 * 8;
        UNROLL for (int run = 0; run < 2; run++) {
            u32 quads[4];
            split_run(words + 3 * run, quads);
            UNROLL for (int half = 0; half < 2; half++)
                decode_run(quads, half).store(to.at(row + 8 * half, run * 32 + column));
        }
    }
};

// The two block scales of a step for each column of a lane's sums. Shared memory has no room for them.
struct StepScales {
    u32 bytes[TileProduct::ACROSS][SUMS];

    static DEVICE StepScales load(const TileProduct& tile, const Params& p, i64 k) {
        const u64 step = (u64)k / STEP;
        StepScales scales;
        UNROLL for (int j = 0; j < tile.ACROSS; j++) {
            const u32* packed = tiles_of(p, (tile.left + tile.wave_left) / TILE_ROWS + j);
            const u32* words = packed + step / 2 * TILE_WORDS + scale_word(first_sum_row());
            // Neighbouring rows are two words apart.
            UNROLL for (int e = 0; e < SUMS; e++) scales.bytes[j][e] = ((const u16*)words)[4 * e + step % 2];
        }
        return scales;
    }
};

DEVICE void add_scaled_step(TileProduct& tile, Stage& x, Stage& weights, const StepScales& scales) {
    UNROLL for (int column = 0; column < STEP; column += GROUPS * 8) {
        auto operand = [column](Stage& stage, int row) {
            return Operand::of([&](int group) { return Share::load(stage.at(row, column + group * 8)); });
        };
        Operand tokens[TileProduct::DOWN];
        UNROLL for (int i = 0; i < tile.DOWN; i++)
            tokens[i] = operand(x, tile.wave_top + i * 16 + right_row());
        UNROLL for (int j = 0; j < tile.ACROSS; j++) {
            const Operand channels = operand(weights, tile.wave_left + j * 16 + left_row());
            UNROLL for (int i = 0; i < tile.DOWN; i++)
                multiply_add_scaled(tile.sums[i][j], channels, tokens[i], scales.bytes[j], column / 32);
        }
    }
}

// TileProduct::add with block scales, which apply to the sums of each matrix instruction: a scaled weight
// may lie outside the range of T.
DEVICE void add_scaled(TileProduct& tile, Panel<true> x, WeightPanel weights, const Params& p) {
    __shared__ Stage x_stage, weight_stage;
    StepScales next;
    auto fetch = [&](i64 k) __attribute__((always_inline)) {
        weights.fetch(k);
        next = StepScales::load(tile, p, k);
        if (k + STEP <= p.k) x.fetch(k);
        else x.fetch_guarded(k, p.k);
    };
    if (p.k > 0) fetch(0);
    for (i64 k = 0; k < p.k; k += STEP) {
        const StepScales scales = next;
        x.stage(x_stage);
        weights.stage(weight_stage);
        __syncthreads();
        if (k + STEP < p.k) fetch(k + STEP);
        add_scaled_step(tile, x_stage, weight_stage, scales);
        __syncthreads();
    }
}

KERNEL(fp6_gemm, THREADS, RESIDENT_BLOCKS) {
    TileProduct tile(blockIdx.x, p.m, p.n);
    const Panel<true> x(p.x.data, p.x.stride, tile.top, p.m);
    if constexpr (BLOCK_SCALES) add_scaled(tile, x, WeightPanel(p, tile.left), p);
    else tile.add(x, WeightPanel(p, tile.left), 0, p.k);

    UNROLL for (int j = 0; j < tile.ACROSS; j++) {
        const i64 channel = tile.column(j), channels = p.n - channel;
        const auto scales = BLOCK_SCALES ? Vec<f32, SUMS>{} : load_up_to<SUMS>(p.scales + channel, channels);
        const auto bias = p.bias ? load_up_to<SUMS>(p.bias + channel, channels) : Vec<BIAS_T, SUMS>{};
        UNROLL for (int i = 0; i < tile.DOWN; i++) {
            f32 results[SUMS];
            UNROLL for (int e = 0; e < SUMS; e++)
                results[e] = tile.sums[i][j][e] * (BLOCK_SCALES ? 1 : scales[e]) + bias[e];
            if (tile.row(i) < p.m) write_up_to(p.y[tile.row(i)] + channel, results, channels);
        }
    }
}
