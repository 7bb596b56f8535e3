// TMA, the tensor memory accelerator of sm_90 and later: one thread starts the copy of a box of a tensor, and the
// hardware does the addressing, the bounds and the swizzle.

#pragma once

#include "shared_tile.h"

// PTX lists coordinates innermost first, as operands 0 to 4. Those past the rank repeat one, and go unused.
#define TMA_OF_RANK(rank, coordinates, name, before, after, ...)                                          \
    if constexpr (RANK == rank)                                                                           \
        asm volatile(name "." #rank "d" before "[%5, {" coordinates "}]" after ";"                        \
                     :                                                                                    \
                     : "r"(at[RANK - 1]), "r"(at[(2 * RANK - 2) % RANK]), "r"(at[(3 * RANK - 3) % RANK]), \
                       "r"(at[(4 * RANK - 4) % RANK]), "r"(at[0]), __VA_ARGS__                            \
                     : "memory");
#define TMA(...)                                  \
    static_assert(RANK <= 5);                     \
    TMA_OF_RANK(1, "%0", __VA_ARGS__)             \
    TMA_OF_RANK(2, "%0, %1", __VA_ARGS__)         \
    TMA_OF_RANK(3, "%0, %1, %2", __VA_ARGS__)     \
    TMA_OF_RANK(4, "%0, %1, %2, %3", __VA_ARGS__) \
    TMA_OF_RANK(5, "%0, %1, %2, %3, %4", __VA_ARGS__)

// The driver's description of a tensor and of its boxes, from tensor_map.rs. It stays in the kernel's parameters.
// `at` is a box's first element, with an index for each dimension, outermost first.
struct alignas(64) TensorMap {
    u64 opaque[16];

    // What lies outside the tensor comes as zeros, and counts among the bytes that `full` expects.
    template <int RANK> DEVICE void load_box(void* to, const int (&at)[RANK], Barrier& full) const {
        TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7]", "l"(this),
            "r"(shared_offset(to)), "r"(shared_offset(&full)))
    }

    template <int RANK> DEVICE void load_box(void* to, const int (&at)[RANK], Barrier& full, CachePolicy policy) const {
        TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
            ", [%7], %8", "l"(this), "r"(shared_offset(to)), "r"(shared_offset(&full)), "l"(policy.bits))
    }

    // What lies outside the tensor is dropped. It comes after the writers' fence_async_proxy() and a barrier.
    template <int RANK> DEVICE void store_box(const void* from, const int (&at)[RANK]) const {
        TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6]", "l"(this), "r"(shared_offset(from)))
    }

    // For a map whose boxes are the panels of such a tile.
    template <class T, int ROWS, int COLUMNS, int RANK>
    DEVICE void load(SharedTile<T, ROWS, COLUMNS>& tile, const int (&at)[RANK], Barrier& full) const {
        for_each_panel(tile, at, [&](void* panel, const int (&box)[RANK]) { load_box(panel, box, full); });
    }

    // The same for a panel that every block of a cluster of SHARERS needs. Each brings its share of the rows to all of
    // them, and that share is the map's box.
    template <int SHARERS, class T, int ROWS, int RANK>
    DEVICE void multicast(SharedTile<T, ROWS, 128 / sizeof(T)>& panel, const int (&whole)[RANK], Barrier& full) const {
        if constexpr (SHARERS == 1) return load(panel, whole, full);
        static_assert(ROWS % (8 * SHARERS) == 0, "a share starts where the swizzle does");
        const int first = blockIdx.x % SHARERS * (ROWS / SHARERS);
        int at[RANK];
        UNROLL for (int i = 0; i < RANK; i++) at[i] = whole[i] + (i == RANK - 2 ? first : 0);
        TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ",
            ", [%7], %8", "l"(this), "r"(shared_offset(panel.panels[0][first])), "r"(shared_offset(&full)),
            "h"((u16)((1 << SHARERS) - 1)))
    }

    template <class T, int ROWS, int COLUMNS, int RANK>
    DEVICE void store(const SharedTile<T, ROWS, COLUMNS>& tile, const int (&at)[RANK]) const {
        for_each_panel(tile, at, [&](const void* panel, const int (&box)[RANK]) { store_box(panel, box); });
    }

    // These two read no value, so they may come before await_earlier_kernels().
    DEVICE void prefetch_descriptor() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }

    template <int RANK> DEVICE void prefetch_box(const int (&at)[RANK]) const {
        TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", "", "l"(this))
    }

  private:
    template <class Tile, int RANK, class Copy>
    static DEVICE void for_each_panel(Tile& tile, const int (&at)[RANK], Copy copy) {
        int box[RANK];
        UNROLL for (int i = 0; i < RANK; i++) box[i] = at[i];
        UNROLL for (int panel = 0; panel < Tile::PANELS; panel++, box[RANK - 1] += Tile::PANEL_COLUMNS)
            copy(tile.panels[panel], box);
    }
};

// Waits until this thread's stores have read their shared memory, which may then be written again or given up.
DEVICE void tma_store_wait() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Starts the copy of a run of aligned 16 bytes, which count among those that `full` expects.
DEVICE void load_bytes(void* to, const void* from, u32 bytes, Barrier& full) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_offset(to)), "l"(from), "r"(bytes), "r"(shared_offset(&full))
                 : "memory");
}
