// A warpgroup's product on sm_90's tensor cores, by wgmma. Four warps start it together, and go on while it runs:
//
//     wgmma_fence(d, a); wgmma(d, a, b); wgmma_commit(); ... wgmma_wait<0>(d);
//
// Until that wait they leave the registers of `d` and `a`, and the memory of `b`, alone. A branch between two groups
// can make ptxas run them one at a time, which its log reports as C7513.

#pragma once

#include "shared_tile.h"

// The compiler does not know that a product uses its registers later. This keeps their other uses on one side of it.
template <int ROWS, int COLUMNS> DEVICE void pin(Accumulator<ROWS, COLUMNS>& d) {
    UNROLL for (int n = 0; n < d.COUNT; n++) asm volatile("" : "+f"(d[n])::"memory");
}

template <class T, int ROWS, int COLUMNS> DEVICE void pin(RegisterTile<T, ROWS, COLUMNS>& a) {
    UNROLL for (int j = 0; j < a.ACROSS; j++)
        UNROLL for (int i = 0; i < a.DOWN; i++) asm volatile("" : "+r"(a.w[i][j])::"memory");
}

// Opens a group of products, after `written` have got their values.
template <class... Tiles> DEVICE void wgmma_fence(Tiles&... written) {
    (pin(written), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than the last PENDING groups are running, and so until `finished` may be read.
template <int PENDING, class... Tiles> DEVICE void wgmma_wait(Tiles&... finished) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(finished), ...);
}

// The matrix descriptor of `view` from its `step`-th chunk along K on. A transposed view starts where a panel does.
template <class T, int ROWS, int COLUMNS, u32 PANEL_BYTES, bool TRANSPOSED>
DEVICE u64 descriptor(SharedView<T, ROWS, COLUMNS, PANEL_BYTES, TRANSPOSED> view, int step) {
    // In units of 16 bytes: to the next eight lines, and to the next panel, which only a transposed operand crosses.
    constexpr u32 STRIDE = 1024 / 16, LEADING = TRANSPOSED ? PANEL_BYTES / 16 : 1, SWIZZLE_128 = 1;
    // Only the lower half varies, and no sum carries out of it.
    const u32 lower = (LEADING << 16 | (view.tile & 0x3ffff) >> 4) + view.offset(0, step, 0) / 16;
    return (u64)(SWIZZLE_128 << 30 | STRIDE) << 32 | lower;
}

// Inline PTX has no lists, so each width needs its registers spelled out, and the numbers of the operands after them.
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_224 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_256 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_8(j) "+f"(d.v[j][i][0]), "+f"(d.v[j][i][1]), "+f"(d.v[j][i + 1][0]), "+f"(d.v[j][i + 1][1])
#define SUMS_16(j) SUMS_8(j), SUMS_8(j + 1)
#define SUMS_32(j) SUMS_16(j), SUMS_16(j + 2)
#define SUMS_48(j) SUMS_32(j), SUMS_16(j + 4)
#define SUMS_64(j) SUMS_32(j), SUMS_32(j + 4)
#define SUMS_80(j) SUMS_64(j), SUMS_16(j + 8)
#define SUMS_96(j) SUMS_64(j), SUMS_32(j + 8)
#define SUMS_112(j) SUMS_96(j), SUMS_16(j + 12)
#define SUMS_128(j) SUMS_64(j), SUMS_64(j + 8)
#define SUMS_144(j) SUMS_128(j), SUMS_16(j + 16)
#define SUMS_160(j) SUMS_128(j), SUMS_32(j + 16)
#define SUMS_176(j) SUMS_128(j), SUMS_48(j + 16)
#define SUMS_192(j) SUMS_128(j), SUMS_64(j + 16)
#define SUMS_224(j) SUMS_128(j), SUMS_96(j + 16)
#define SUMS_256(j) SUMS_128(j), SUMS_128(j + 16)
#define WGMMA(n, k, type, operands)                                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." #type "." #type " {" NAMES_##n "}, "  \
                 operands ";"                                                                                \
                 : SUMS_##n(0)                                                                               \
                 : "r"(a.w[0]), "r"(a.w[1]), "r"(a.w[2]), "r"(a.w[3]), "l"(a_descriptor), "l"(b_descriptor), \
                   "n"((int)ADDS), "n"((int)(A == IN_SHARED_TRANSPOSED)), "n"((int)B_TRANSPOSED))
#define WGMMA_OF_TYPE(n, operands, transposes)                                      \
    if constexpr (same_type<T, f16>) WGMMA(n, 16, f16, operands transposes);        \
    else if constexpr (same_type<T, bf16>) WGMMA(n, 16, bf16, operands transposes); \
    else WGMMA(n, 32, e4m3, operands);
#define WGMMA_OF_WIDTH(n, a0, a1, a2, a3, a, b, adds, a_transposed, b_transposed)                       \
    if constexpr (N == n && A == IN_REGISTERS) {                                                        \
        WGMMA_OF_TYPE(n, "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", %" #adds ", 1, 1",         \
                      ", %" #b_transposed)                                                              \
    } else if constexpr (N == n) {                                                                      \
        WGMMA_OF_TYPE(n, "%" #a ", %" #b ", %" #adds ", 1, 1", ", %" #a_transposed ", %" #b_transposed) \
    }

enum WgmmaSource { IN_REGISTERS, IN_SHARED, IN_SHARED_TRANSPOSED };

// One instruction, for the 16 rows of `d` from core matrix `i` on. It takes either `a` or `a_descriptor`.
template <class T, WgmmaSource A, bool B_TRANSPOSED, bool ADDS, int M, int N>
DEVICE void wgmma_step(Accumulator<M, N>& d, int i, Words4 a, u64 a_descriptor, u64 b_descriptor) {
    static_assert(N % 16 == 0 && N <= 256 && (N <= 192 || N % 32 == 0), "this width is not spelled out");
    static_assert(same_type<T, f16> || same_type<T, bf16> || same_type<T, e4m3>);
    WGMMA_OF_WIDTH(16, 8, 9, 10, 11, 12, 13, 14, 15, 16)
    WGMMA_OF_WIDTH(32, 16, 17, 18, 19, 20, 21, 22, 23, 24)
    WGMMA_OF_WIDTH(48, 24, 25, 26, 27, 28, 29, 30, 31, 32)
    WGMMA_OF_WIDTH(64, 32, 33, 34, 35, 36, 37, 38, 39, 40)
    WGMMA_OF_WIDTH(80, 40, 41, 42, 43, 44, 45, 46, 47, 48)
    WGMMA_OF_WIDTH(96, 48, 49, 50, 51, 52, 53, 54, 55, 56)
    WGMMA_OF_WIDTH(112, 56, 57, 58, 59, 60, 61, 62, 63, 64)
    WGMMA_OF_WIDTH(128, 64, 65, 66, 67, 68, 69, 70, 71, 72)
    WGMMA_OF_WIDTH(144, 72, 73, 74, 75, 76, 77, 78, 79, 80)
    WGMMA_OF_WIDTH(160, 80, 81, 82, 83, 84, 85, 86, 87, 88)
    WGMMA_OF_WIDTH(176, 88, 89, 90, 91, 92, 93, 94, 95, 96)
    WGMMA_OF_WIDTH(192, 96, 97, 98, 99, 100, 101, 102, 103, 104)
    WGMMA_OF_WIDTH(224, 112, 113, 114, 115, 116, 117, 118, 119, 120)
    WGMMA_OF_WIDTH(256, 128, 129, 130, 131, 132, 133, 134, 135, 136)
}

// Starts d += a · bᵀ, or with OVERWRITES d = a · bᵀ. Each warp has its own rows of `a`, and all have the same `b`.
template <bool OVERWRITES = false, int M, int N, int K, class T, u32 B_PANEL, bool B_TRANSPOSED>
DEVICE void wgmma(Accumulator<M, N>& d, const RegisterTile<T, M, K>& a,
                  SharedView<T, N, K, B_PANEL, B_TRANSPOSED> b) {
    static_assert(K * sizeof(T) % 32 == 0, "an instruction takes 32 bytes along K");
    UNROLL for (int step = 0; step < a.ACROSS; step += 2)
        UNROLL for (int i = 0; i < d.DOWN; i += 2) {
            const Words4 words{{a.w[i][step], a.w[i + 1][step], a.w[i][step + 1], a.w[i + 1][step + 1]}};
            const u64 b_step = descriptor(b, step);
            if (step == 0) wgmma_step<T, IN_REGISTERS, B_TRANSPOSED, !OVERWRITES>(d, i, words, 0, b_step);
            else wgmma_step<T, IN_REGISTERS, B_TRANSPOSED, true>(d, i, words, 0, b_step);
        }
}

// The same with `a` in shared memory. Warp w of the four gets the sums of its rows from 16w on.
template <bool OVERWRITES = false, int N, int K, class T, u32 A_PANEL, bool A_TRANSPOSED,
          u32 B_PANEL, bool B_TRANSPOSED>
DEVICE void wgmma(Accumulator<16, N>& d, SharedView<T, 64, K, A_PANEL, A_TRANSPOSED> a,
                  SharedView<T, N, K, B_PANEL, B_TRANSPOSED> b) {
    static_assert(K * sizeof(T) % 32 == 0, "an instruction takes 32 bytes along K");
    constexpr WgmmaSource A = A_TRANSPOSED ? IN_SHARED_TRANSPOSED : IN_SHARED;
    wgmma_step<T, A, B_TRANSPOSED, !OVERWRITES>(d, 0, {}, descriptor(a, 0), descriptor(b, 0));
    UNROLL for (int step = 2; step < K * (int)sizeof(T) / 16; step += 2)
        wgmma_step<T, A, B_TRANSPOSED, true>(d, 0, {}, descriptor(a, step), descriptor(b, step));
}
