// One wave's product of two operands of 16 rows, left · rightᵀ, on each family's matrix cores. T is f16 or
// bf16.
//
// A wave is GROUPS groups of 16 lanes, and each lane of a group stands for one row of an operand. A group
// brings a share of 8 columns. Which columns those are is the caller's choice: it is the same for both
// operands, so their order within an instruction does not matter either.
//
// A lane's sums are those of its right_row() with SUMS neighbouring left rows, from first_sum_row() on.
//
// Host defines: FAMILY, T, WAVE.

#pragma once

#include "../simt/prelude.h"

#define CDNA2 1
#define CDNA3 2
#define CDNA4 3
#define RDNA3 4
#define RDNA4 5

template <class E, int N> struct Registers {
    typedef E Type __attribute__((vector_size(sizeof(E) * N)));
};

template <class E, int N, class From> DEVICE typename Registers<E, N>::Type as_registers(const From& bits) {
    return __builtin_bit_cast(typename Registers<E, N>::Type, bits);
}

constexpr int GROUPS = WAVE / 16, SUMS = 16 / GROUPS;
constexpr bool IS_F16 = same_type<T, f16>;
static_assert(WAVE == (FAMILY < RDNA3 ? 64 : 32));

typedef Vec<T, 8> Share;
typedef Registers<f32, SUMS>::Type Sums;

// In a scalar register, so that branches on it and addresses from it are scalar too.
DEVICE int wave_in_block() {
    return __builtin_amdgcn_readfirstlane((int)(threadIdx.x / WAVE));
}
DEVICE int lane_group() { return threadIdx.x % WAVE / 16; }
DEVICE int right_row() { return threadIdx.x % 16; }
DEVICE int first_sum_row() { return lane_group() * SUMS; }

// The low or the high 16 bits of two words.
DEVICE u32 join_halves(u32 first, u32 second, bool high) {
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

#if FAMILY == RDNA3

// Here both groups must hold both shares.
struct Operand {
    Share shares[2];

    template <class F> static DEVICE Operand of(F share_of_group) {
        return {{share_of_group(0), share_of_group(1)}};
    }

    static DEVICE Operand from_own(Share own) {
        Operand both;
        UNROLL for (int i = 0; i < Share::WORDS; i++) {
            const u32 other =
                __builtin_amdgcn_permlanex16(own.w[i], own.w[i], 0x76543210, 0xfedcba98, false, false);
            both.shares[0].w[i] = lane_group() ? other : own.w[i];
            both.shares[1].w[i] = lane_group() ? own.w[i] : other;
        }
        return both;
    }
};

// The instruction deals the rows of its result to the groups in turn. Feeding them in this order undoes that.
DEVICE int left_row() { return right_row() % 2 * 8 + right_row() / 2; }

#else

struct Operand {
    Share share;

    template <class F> static DEVICE Operand of(F share_of_group) { return {share_of_group(lane_group())}; }
    static DEVICE Operand from_own(Share own) { return {own}; }
};

DEVICE int left_row() { return right_row(); }

#endif

// Adds the product of `a` and `b`, each `count` elements of `type`, to `sums`.
#define ISSUE(instruction, type, count, a, b, ...)                        \
    sums = __builtin_amdgcn_##instruction((as_registers<type, count>(a)), \
                                          (as_registers<type, count>(b)), __VA_ARGS__)

// Every lane of the wave takes part.
DEVICE void multiply_add(Sums& sums, const Operand& left, const Operand& right) {
#if FAMILY == RDNA3
    if (IS_F16) ISSUE(wmma_f32_16x16x16_f16_w32, _Float16, 16, left, right, sums);
    else ISSUE(wmma_f32_16x16x16_bf16_w32, short, 16, left, right, sums);
#elif FAMILY == RDNA4
    if (IS_F16) ISSUE(wmma_f32_16x16x16_f16_w32_gfx12, _Float16, 8, left, right, sums);
    else ISSUE(wmma_f32_16x16x16_bf16_w32_gfx12, short, 8, left, right, sums);
#elif FAMILY == CDNA4
    if (IS_F16) ISSUE(mfma_f32_16x16x32_f16, _Float16, 8, left, right, sums, 0, 0, 0);
    else ISSUE(mfma_f32_16x16x32_bf16, __bf16, 8, left, right, sums, 0, 0, 0);
#else
    if (FAMILY == CDNA2 && IS_F16) {
        // Its 16-bit instructions flush subnormals. In f16 that is everything below 6e-5, as many gradients
        // are. The f32 instruction keeps them, at a quarter of the rate.
        UNROLL for (int i = 0; i < 8; i++)
            sums = __builtin_amdgcn_mfma_f32_16x16x4f32(left.share[i], right.share[i], sums, 0, 0, 0);
    } else {
        UNROLL for (int i = 0; i < Share::WORDS; i += 2) {
            const Words2 a = {{left.share.w[i], left.share.w[i + 1]}};
            const Words2 b = {{right.share.w[i], right.share.w[i + 1]}};
            if (IS_F16) ISSUE(mfma_f32_16x16x16f16, _Float16, 4, a, b, sums, 0, 0, 0);
            else ISSUE(mfma_f32_16x16x16bf16_1k, short, 4, a, b, sums, 0, 0, 0);
        }
    }
#endif
}
