// A stable counting sort of the tokens' choices, in which a block has a chunk of them. A choice's place is the number
// with a lesser key, and with the same key in earlier chunks, and before it in its own. Limited by latency.
//
// Host defines: CHUNK, INDEX_T.

#include "fault.h"

struct Params {
    const INDEX_T* index;
    u32 *ends, *choices, *tokens, *places;
    // A row for each chunk, and one for the totals. It has a count for each key, and then the chunk's first bad choice.
    Rows<u32> counts;
    Fault* fault;
    u32 len, each, experts, chunks;
};

constexpr u32 NONE = ~0u;

// The experts are followed by the mark of another device's, and then by every bad choice.
DEVICE u32 bad_key(const Params& p) { return p.experts + 1; }
DEVICE u32 key_of(const Params& p, u32 choice) { return least<u64>((i64)p.index[choice], bad_key(p)); }

// Leaves each choice's rank within its chunk in `places`.
KERNEL(rank_choices, CHUNK, 1) {
    await_earlier_kernels();
    __shared__ __attribute__((aligned(16))) u32 keys[CHUNK];
    const u32 choice = blockIdx.x * CHUNK + threadIdx.x, key = choice < p.len ? key_of(p, choice) : NONE;
    u32* const counts = p.counts[blockIdx.x];
    keys[threadIdx.x] = key;
    for (u32 i = threadIdx.x; i <= bad_key(p) + 1; i += CHUNK) counts[i] = i <= bad_key(p) ? 0 : NONE;
    __syncthreads();
    if (key == NONE) return;
    u32 rank = 0;
    UNROLL_BY(8) for (u32 other = 0; other < threadIdx.x; other++) rank += keys[other] == key;
    p.places[choice] = rank;
    atomicAdd(&counts[key], 1u);
    if (key == bad_key(p) && rank == 0) counts[key + 1] = choice;
}

// One block turns the counts into those of the earlier chunks, and the totals into the experts' ends.
KERNEL(add_counts, 1024, 1) {
    await_earlier_kernels();
    constexpr u32 AT_ONCE = 16;
    u32 *const totals = p.counts[p.chunks], bad = NONE;
    for (u32 key = threadIdx.x; key <= bad_key(p); key += 1024) {
        u32 total = 0;
        for (u32 first = 0; first < p.chunks; first += AT_ONCE) {
            u32 counts[AT_ONCE];
            UNROLL for (u32 i = 0; i < AT_ONCE; i++) counts[i] = p.counts[least(first + i, p.chunks - 1)][key];
            UNROLL for (u32 i = 0; i < AT_ONCE; i++)
                if (first + i < p.chunks) p.counts[first + i][key] = total, total += counts[i];
        }
        totals[key] = total;
    }
    for (u32 chunk = threadIdx.x; chunk < p.chunks; chunk += 1024) bad = least(bad, p.counts[chunk][bad_key(p) + 1]);
    // Its barriers also order the totals.
    report_lowest(p.fault, BAD_EXPERT, bad == NONE ? NO_ROW : bad, p.index, bad_key(p));
    u32 end = 0;
    for (u32 expert = threadIdx.x, key = 0; expert < p.experts; expert += 1024) {
        UNROLL_BY(8) for (; key <= expert; key++) end += totals[key];
        p.ends[expert] = end;
    }
}

KERNEL(place_choices, CHUNK, 1) {
    await_earlier_kernels();
    const u32 choice = blockIdx.x * CHUNK + threadIdx.x;
    if (choice >= p.len) return;
    const u32 key = key_of(p, choice);
    const u32 start = key == bad_key(p) ? p.len - p.counts[p.chunks][key] : key > 0 ? p.ends[key - 1] : 0;
    const u32 place = p.places[choice] += start + p.counts[blockIdx.x][key];
    p.choices[place] = choice;
    p.tokens[place] = choice / p.each;
}
