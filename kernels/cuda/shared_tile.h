// Matrices in shared memory, in the 128-byte swizzle that TMA writes and wgmma reads.
//
// A tile is cut into panels 128 bytes wide, and a panel's rows are dense. The 16-byte chunk c of row r lies at place
// c ^ r % 8 in its row, so the eight rows of a core matrix are in different banks.

#pragma once

#include "register_tile.h"

DEVICE u32 shared_offset(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory, aligned for tiles.
template <class Storage> DEVICE Storage& shared_storage() {
    extern __shared__ __align__(1024) u8 storage_bytes[];
    return *(Storage*)storage_bytes;
}

// ROWS × COLUMNS of a SharedTile, or with TRANSPOSED of its transpose, which the instructions read at no cost.
template <class T, int ROWS, int COLUMNS, u32 PANEL_BYTES, bool TRANSPOSED> struct SharedView {
    static_assert(!TRANSPOSED || sizeof(T) == 2, "tensor cores transpose only 16-bit values");
    // The tile's address, and the view's first row and chunk in it.
    u32 tile, row, chunk;

    // It starts at a core matrix of this view.
    template <int HEIGHT, int WIDTH>
    DEVICE SharedView<T, HEIGHT, WIDTH, PANEL_BYTES, TRANSPOSED> part(u32 first_row, u32 first_column) const {
        const u32 down = TRANSPOSED ? first_column : first_row, across = TRANSPOSED ? first_row : first_column;
        return {tile, row + down, chunk + across / (16 / (u32)sizeof(T))};
    }

    DEVICE SharedView<T, COLUMNS, ROWS, PANEL_BYTES, !TRANSPOSED> transposed() const { return {tile, row, chunk}; }

    // From the tile's start to line `line` of core matrix (i, j). A line is a row as it is stored.
    DEVICE u32 offset(u32 i, u32 j, u32 line) const {
        const u32 r = row + 8 * (TRANSPOSED ? j : i) + line, c = chunk + (TRANSPOSED ? i : j);
        return c / 8 * PANEL_BYTES + r * 128 + (c % 8 ^ line) * 16;
    }
};

template <class T, int ROWS, int COLUMNS> struct alignas(1024) SharedTile {
    static constexpr int PANEL_COLUMNS = 128 / sizeof(T), PANELS = COLUMNS / PANEL_COLUMNS;
    static_assert(ROWS % 8 == 0 && COLUMNS % PANEL_COLUMNS == 0, "the swizzle repeats every 8 rows of 128 bytes");
    T panels[PANELS][ROWS][PANEL_COLUMNS];

    DEVICE SharedView<T, ROWS, COLUMNS, ROWS * 128, false> view() const { return {shared_offset(this), 0, 0}; }
};

// 16 aligned bytes of global memory, or zeros. Any address will do for those, which saves a select in a hot loop.
struct Chunk {
    const void* from;
    bool exists;
    DEVICE Chunk(const void* from, bool exists) : from(from), exists(exists) {}
    DEVICE Chunk(const void* from_or_null) : Chunk(from_or_null, from_or_null != nullptr) {}
};

// Before sm_80 it is an ordinary copy.
DEVICE void cp_async(u32 to, Chunk bytes) {
    if constexpr (!IS_FROM_AMPERE)
        *(Words4*)__cvta_shared_to_generic(to) = bytes.exists ? *(const Words4*)bytes.from : Words4{};
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :
                     : "r"(to), "l"(bytes.from), "r"(bytes.exists ? 16 : 0)
                     : "memory");
}

// How long L2 keeps what a load brings. Data that `is_read_once` goes first, so that it does not push out the code and
// the activations of the small kernels in between.
struct CachePolicy {
    u64 bits;

    DEVICE explicit CachePolicy(bool is_read_once) {
        if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
        else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
    }
};

DEVICE void cp_async(u32 to, const void* from, CachePolicy policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(policy.bits)
                 : "memory");
}

// THREAD_COUNT threads start to fill a tile by cp.async, which serves where TMA is absent or rows are gathered.
// source(row, column) is the Chunk from there on.
template <int THREAD_COUNT, class T, int ROWS, int COLUMNS, class Source>
DEVICE void cp_async(SharedTile<T, ROWS, COLUMNS>& tile, u32 thread, Source source) {
    constexpr u32 WIDTH = 16 / sizeof(T), ACROSS = COLUMNS / WIDTH;
    static_assert(ROWS * ACROSS % THREAD_COUNT == 0, "every thread copies as many chunks");
    const auto view = tile.view();
    UNROLL for (u32 first = 0; first < ROWS * ACROSS; first += THREAD_COUNT) {
        const u32 row = (first + thread) / ACROSS, chunk = (first + thread) % ACROSS;
        cp_async(view.tile + view.offset(row / 8, chunk, row % 8), source(row, chunk * WIDTH));
    }
}

// Closes a group of this thread's copies.
DEVICE void cp_async_commit() {
    if constexpr (IS_FROM_AMPERE) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until no more than its last PENDING groups are under way.
template <int PENDING> DEVICE void cp_async_wait() {
    if constexpr (IS_FROM_AMPERE) asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier for THREAD_COUNT threads of the block, by a number from 1 to 15.
template <int THREAD_COUNT> DEVICE void sync_named(int barrier) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREAD_COUNT) : "memory");
}

// The same, which tells whether `holds` is true in any of them.
template <int THREAD_COUNT> DEVICE bool sync_named_or(int barrier, bool holds) {
    u32 any = holds;
    asm volatile("{ .reg .pred own, all; setp.ne.u32 own, %0, 0; bar.red.or.pred all, %1, %2, own; selp.u32 %0, 1, 0, all; }"
                 : "+r"(any)
                 : "r"(barrier), "n"(THREAD_COUNT)
                 : "memory");
    // ptxas must know that it is the same in every lane, or it uses no uniform register after a branch on it.
    return __any_sync(~0u, any);
}

// Counts towards it, and goes on.
template <int THREAD_COUNT> DEVICE void arrive_named(int barrier) {
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREAD_COUNT) : "memory");
}

// Four core matrices. Lane 8q + l gives the address of line l of matrix q.
#define LDMATRIX(modifier)                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(four[0]), "=r"(four[1]), "=r"(four[2]), "=r"(four[3])                   \
                 : "r"(address)                                                                 \
                 : "memory")
#define STMATRIX(modifier)                                                                      \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" \
                 :                                                                              \
                 : "r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])         \
                 : "memory")

// Which operand a tile will be. The two want their registers in different orders, and the wrong one costs moves.
enum Operand { OPERAND_A, OPERAND_B };

template <Operand OPERAND, class T, int ROWS, int COLUMNS, u32 PANEL_BYTES, bool TRANSPOSED>
DEVICE RegisterTile<T, ROWS, COLUMNS> ldmatrix(SharedView<T, ROWS, COLUMNS, PANEL_BYTES, TRANSPOSED> from) {
    constexpr int HIGH = ROWS % 16 == 0 ? 2 : 1, WIDE = 4 / HIGH;
    static_assert(COLUMNS * sizeof(T) % (16 * WIDE) == 0, "an instruction moves four core matrices");
    const auto down = [](u32 q) { return OPERAND == OPERAND_A ? q % HIGH : q / WIDE; };
    const auto across = [](u32 q) { return OPERAND == OPERAND_A ? q / HIGH : q % WIDE; };
    const u32 lane = lane_index();
    RegisterTile<T, ROWS, COLUMNS> tile;
    UNROLL for (int j = 0; j < tile.ACROSS; j += WIDE)
        UNROLL for (int i = 0; i < tile.DOWN; i += HIGH) {
            u32 four[4], address = from.tile + from.offset(i + down(lane / 8), j + across(lane / 8), lane % 8);
            if constexpr (TRANSPOSED) LDMATRIX(".trans");
            else LDMATRIX("");
            UNROLL for (int q = 0; q < 4; q++) tile.w[i + down(q)][j + across(q)] = four[q];
        }
    return tile;
}

// From sm_90 on, as is the next.
template <bool TRANSPOSED> DEVICE void stmatrix(u32 address, const u32 (&four)[4]) {
    if constexpr (TRANSPOSED) STMATRIX(".trans");
    else STMATRIX("");
}

template <class T, int ROWS, int COLUMNS, u32 PANEL_BYTES, bool TRANSPOSED>
DEVICE void stmatrix(SharedView<T, ROWS, COLUMNS, PANEL_BYTES, TRANSPOSED> to,
                     const RegisterTile<T, ROWS, COLUMNS>& tile) {
    static_assert(ROWS % 16 == 0 && COLUMNS * sizeof(T) % 32 == 0, "an instruction moves 2 × 2 core matrices");
    const u32 lane = lane_index();
    UNROLL for (int j = 0; j < tile.ACROSS; j += 2)
        UNROLL for (int i = 0; i < tile.DOWN; i += 2)
            stmatrix<TRANSPOSED>(to.tile + to.offset(i + lane / 8 % 2, j + lane / 16, lane % 8),
                                 {tile.w[i][j], tile.w[i + 1][j], tile.w[i][j + 1], tile.w[i + 1][j + 1]});
}

// From sm_90 on, it stands between writes by stmatrix, cp.async or plain stores, and reads by wgmma or TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
