// A warp's product on tensor cores, by mma.sync: f16, bf16 from sm_80 on, and e4m3 from sm_89 with CUDA 12.4.

#pragma once

#include "register_tile.h"

#define MMA(k, type)                                                                                  \
    asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." #type "." #type                                  \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
        : "+f"(d.v[j][i][0]), "+f"(d.v[j][i][1]), "+f"(d.v[j][i + 1][0]), "+f"(d.v[j][i + 1][1])      \
        : "r"(a.w[i][step]), "r"(a.w[i + 1][step]), "r"(a.w[i][step + 1]), "r"(a.w[i + 1][step + 1]), \
          "r"(b.w[j][step]), "r"(b.w[j][step + 1]))

// sm_75 takes half as much along K.
#define MMA_OF_8(step)                                                                           \
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "    \
        "{%0, %1, %2, %3};"                                                                      \
        : "+f"(d.v[j][i][0]), "+f"(d.v[j][i][1]), "+f"(d.v[j][i + 1][0]), "+f"(d.v[j][i + 1][1]) \
        : "r"(a.w[i][step]), "r"(a.w[i + 1][step]), "r"(b.w[j][step]))

// d += a · bᵀ.
template <int M, int N, int K, class T>
DEVICE void mma(Accumulator<M, N>& d, const RegisterTile<T, M, K>& a, const RegisterTile<T, N, K>& b) {
    static_assert(K * sizeof(T) % 32 == 0, "an instruction takes 32 bytes along K");
    static_assert(same_type<T, f16> || same_type<T, bf16> || same_type<T, e4m3>);
    UNROLL for (int step = 0; step < a.ACROSS; step += 2)
        UNROLL for (int i = 0; i < d.DOWN; i += 2)
            UNROLL for (int j = 0; j < d.ACROSS; j++) {
                if constexpr (same_type<T, f16> && !IS_FROM_AMPERE) {
                    MMA_OF_8(step);
                    MMA_OF_8(step + 1);
                } else if constexpr (same_type<T, f16>) MMA(16, f16);
                else if constexpr (same_type<T, bf16>) MMA(16, bf16);
                else MMA(32, e4m3);
            }
}
