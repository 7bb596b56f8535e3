// `fp6_scaled.h` by sm_120's mma.sync with block scales, which multiplies 16 rows by 8 tokens over one block of 32.
//
// Lane 4g + t gives eight codes of rows g and g + 8, and of token g, one in each byte. Their order within a block is
// the same on both sides, so a packed lane's run serves as it is. Lane 4g gives the scales of row g and of token g, and
// lane 4g + 1 that of row g + 8.
//
// Host defines: BLOCK_WAVES, MANTISSA_BITS.

#include "../simt/fp6_scaled.h"

// The pairs of zeros pick the lowest byte of a scale's word, and the first lanes of each four.
#define MMA_SCALED(type)                                                                                      \
    asm("mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32." type ".e4m3.f32.ue8m0" \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};"      \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                          \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(row_scale), "r"(token_scale))

struct ScaledMma {
    static constexpr int TOKENS = 8;

    static DEVICE int own_token(int lane) { return lane / 4; }
    static DEVICE int row_of_sum(int lane, int sum) { return lane / 4 + sum / 2 * 8; }
    static DEVICE int token_of_sum(int lane, int sum) { return lane % 4 * 2 + sum % 2; }

    struct Weights {
        u32 codes[RUNS][4], scales;

        DEVICE void load(const u32* tile, int lane) {
            const LaneWords words = LaneWords::load(tile, lane);
            scales = tile[scale_word(lane / 4 + lane % 2 * 8)];
            UNROLL for (int run = 0; run < RUNS; run++) {
                u32 quads[4];
                split_run(words.w + 3 * run, quads);
                UNROLL for (int i = 0; i < 4; i++)
                    codes[run][i] = codes_of_row(quads[i / 2 * 2], quads[i / 2 * 2 + 1], i % 2);
            }
        }
    };

    struct Tokens {
        Vec<u8, 8> codes[RUNS];

        DEVICE void load(const Params& p, i64 token, i64 column, int lane) {
            UNROLL for (int run = 0; run < RUNS; run++)
                codes[run] = load_codes(p, token, column + 32 * run + lane % 4 * 8);
        }
    };

    static DEVICE void multiply(f32 (&sums)[4], const Weights& weights, const Tokens& x, u32 token_scale) {
        UNROLL for (int run = 0; run < RUNS; run++) {
            const u32 *a = weights.codes[run], *b = x.codes[run].w, row_scale = weights.scales >> 8 * run;
            if constexpr (MANTISSA_BITS == 2) MMA_SCALED("e3m2");
            else MMA_SCALED("e2m3");
        }
    }
};

KERNEL(fp6_gemm, BLOCK_WAVES * 32, 1) { multiply_scaled<ScaledMma>(p); }
