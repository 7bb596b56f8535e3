// FP6 codes as the 16×16 operand of a warp's matrix instruction.
//
// Host defines: MANTISSA_BITS, T.

#pragma once

#include "../simt/fp6.h"

constexpr bool IS_F16 = same_type<T, f16>;

constexpr int T_MANTISSA_BITS = IS_F16 ? 10 : 7;

// widen_pair() to T. Where the bits must move, extending each byte's sign first saves an instruction.
DEVICE u32 widen_to_t(u32 quad, int half) {
    constexpr int SHIFT = T_MANTISSA_BITS - MANTISSA_BITS;
    if (SHIFT == 8) return widen_pair(quad, half);
    u32 extended;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(quad), "r"(half ? 0xa280 : 0xb391));
    return extended << SHIFT & (0x80008000u | 0x001f001fu << SHIFT);
}

// f16 weights stay 2^12 or 2^14 too small until the epilogue. In bf16 that would underflow, so they are
// corrected here.
DEVICE u32 decode(u32 quad, int half) {
    u32 pair = widen_to_t(quad, half);
    if (IS_F16) return pair;
    constexpr u32 CORRECTION = (254 - EXPONENT_BIAS) * 0x00800080u, MINUS_ZEROS = 0x80008000u;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(CORRECTION), "r"(MINUS_ZEROS));
    return pair;
}

#define MMA(type)                                                    \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
        "{%0, %1, %2, %3};"                                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

DEVICE void multiply_add(f32 (&sums)[4], const u32 (&a)[4], const u32* b) {
    if constexpr (IS_F16) MMA("f16");
    else MMA("bf16");
}

// Adds the products of a run's codes with COUNT × 8 tokens.
template <int COUNT, class Activations>
DEVICE void multiply_run(f32 (&sums)[COUNT][4], const u32* words, Activations x_of_octet) {
    u32 quads[4];
    split_run(words, quads);
    UNROLL for (int i = 0; i < 4; i += 2) {
        u32 a[4] = {decode(quads[i], 0), decode(quads[i], 1), decode(quads[i + 1], 0), decode(quads[i + 1], 1)};
        UNROLL for (int octet = 0; octet < COUNT; octet++) multiply_add(sums[octet], a, x_of_octet(octet).w + i);
    }
}
