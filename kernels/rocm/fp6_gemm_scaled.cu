// `fp6_scaled.h` by CDNA 4's MFMA with block scales, which multiplies 16 rows by 16 tokens over a whole tile.
//
// Lane 16q + r gives the scales of block q of row r and of token r. Of FP6 it gives that same block, as a stream of six
// bits a code. FP8 lies otherwise: it gives columns 16q to 16q + 15 of each half of the tile.
//
// Host defines: BLOCK_WAVES, MANTISSA_BITS.

#include "../simt/fp6_scaled.h"

struct ScaledMfma {
    static constexpr int TOKENS = 16;
    // The instruction's numbers for the formats.
    static constexpr int E4M3 = 0, FP6 = MANTISSA_BITS == 3 ? 2 : 3;
    typedef int Operand __attribute__((vector_size(32)));
    typedef f32 Sums __attribute__((vector_size(16)));

    static DEVICE int own_token(int lane) { return lane % 16; }
    static DEVICE int row_of_sum(int lane, int sum) { return lane / 16 * 4 + sum; }
    static DEVICE int token_of_sum(int lane, int) { return lane % 16; }

    // From four codes in bytes to 24 bits.
    static DEVICE u32 close_up(u32 bytes) {
        const u32 pairs = (bytes & 0x003f003fu) | (bytes >> 2 & 0x0fc00fc0u);
        return (pairs & 0xfff) | (pairs >> 4 & 0xfff000);
    }

    struct Weights {
        Operand codes;
        u32 scale;

        // Four packed lanes hold a block between them.
        DEVICE void load(const u32* tile, int lane) {
            const int row = lane % 16, run = lane / 16;
            scale = tile[scale_word(row)] >> 8 * run;
            u32 fours[8];
            UNROLL for (int part = 0; part < 4; part++) {
                u32 quads[4];
                load_quads(tile, row % 8 * 4 + part, run, quads);
                UNROLL for (int i = 0; i < 2; i++)
                    fours[2 * part + i] = close_up(codes_of_row(quads[2 * i], quads[2 * i + 1], row / 8));
            }
            codes = Operand{};
            UNROLL for (int word = 0; word < 6; word++) {
                const int first = word * 4 / 3, taken = word % 3 * 8;
                codes[word] = fours[first] >> taken | fours[first + 1] << (24 - taken);
            }
        }
    };

    struct Tokens {
        Operand codes;

        DEVICE void load(const Params& p, i64 token, i64 column, int lane) {
            UNROLL for (int i = 0; i < 4; i++) {
                const auto eight = load_codes(p, token, column + i / 2 * 64 + lane / 16 * 16 + i % 2 * 8);
                codes[2 * i] = eight.w[0], codes[2 * i + 1] = eight.w[1];
            }
        }
    };

    // The zeros pick the lowest byte of each scale's word.
    static DEVICE void multiply(f32 (&sums)[4], const Weights& weights, const Tokens& x, u32 token_scale) {
        const Sums before = {sums[0], sums[1], sums[2], sums[3]};
        const Sums after = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
            weights.codes, x.codes, before, FP6, E4M3, 0, weights.scale, 0, token_scale);
        UNROLL for (int i = 0; i < 4; i++) sums[i] = after[i];
    }
};

KERNEL(fp6_gemm, BLOCK_WAVES * 64, 1) { multiply_scaled<ScaledMfma>(p); }
