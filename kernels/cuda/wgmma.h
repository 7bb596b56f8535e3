// Hopper's warp-group product: four warps multiply 64×16 values in their registers by 16×TOKENS in shared memory,
// while they go on to other work. A warp's 16 rows and its sums are spread over its lanes as for mma.sync.
// T is f16 or bf16.
//
// Host defines: T, TOKENS.

#pragma once

#include "../simt/prelude.h"

// For 16 columns of a tile that the copy engine wrote as rows of 128 bytes, swizzled in groups of eight rows.
DEVICE u64 describe_operand(u32 shared) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = (1024ull >> 4) << 32, UNUSED_STRIDE = 1 << 16;
    return SWIZZLE_128 | GROUP_STRIDE | UNUSED_STRIDE | (shared & 0x3ffff) >> 4;
}

#define EIGHT(i)                                                                                   \
    "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]),     \
        "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#if TOKENS == 16
#define SUMS "%0, %1, %2, %3, %4, %5, %6, %7"
#define FACTORS "{%8, %9, %10, %11}, %12"
#define SUM_OPERANDS EIGHT(0)
#elif TOKENS == 32
#define SUMS "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FACTORS "{%16, %17, %18, %19}, %20"
#define SUM_OPERANDS EIGHT(0), EIGHT(8)
#elif TOKENS == 64
#define SUMS \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FACTORS "{%32, %33, %34, %35}, %36"
#define SUM_OPERANDS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
#elif TOKENS == 128
#define SUMS \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FACTORS "{%64, %65, %66, %67}, %68"
#define SUM_OPERANDS EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT(32), EIGHT(40), EIGHT(48), EIGHT(56)
#endif
#define QUOTE(number) #number
#define WGMMA(tokens, type)                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" QUOTE(tokens) "k16.f32." type "." type        \
                 " {" SUMS "}, " FACTORS ", 1, 1, 1, 0;"                                           \
                 : SUM_OPERANDS                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// Comes before each batch of products, after their registers are written.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void start_product(f32 (&sums)[TOKENS / 2], const u32* a, u64 b) {
    if constexpr (same_type<T, f16>) WGMMA(TOKENS, "f16");
    else WGMMA(TOKENS, "bf16");
}

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until no more than the last PENDING batches are running.
template <int PENDING> DEVICE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that products use their registers later. This pins a value to its place in the order.
DEVICE void pin(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Stores four 8×8 squares of results transposed. Lane 8i + j says where column j of square i goes.
DEVICE void store_turned(Words4* shared, const u32 (&squares)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared)),
                 "r"(squares[0]), "r"(squares[1]), "r"(squares[2]), "r"(squares[3])
                 : "memory");
}
