// The gradient of an embedding, from positions that are sorted by their indices. A thread sums a vector of columns down a
// span of SPAN sorted positions. An entry that reaches over a span's edge leaves parts, which are then added in order.
// Limited by memory.
// Guaranteed by choose: rows are whole, aligned vectors.
//
// Host defines: DST_T, INDEX_T, SPAN, T, THREADS, VEC.

#include "fault.h"
#include "sorted.h"

struct Params {
    Rows<const T> dy;
    Rows<DST_T> dtable;
    const INDEX_T* indices;
    const Sorted* sorted;
    f32* parts;    // Two rows for each span: of the entry that began before it, and of one that begins in it and goes on.
    u8* is_used;   // For each entry. Null if the sums are added to the table.
    Fault* fault;
    i64 vectors;
    u32 len, entries, team_bits;
};

constexpr int IN_FLIGHT = 4;

DEVICE u32 key_at(const Params& p, i64 at) { return at >= 0 && at < p.len ? p.sorted[at].key : NONE; }

// A thread's span and columns.
struct Share {
    i64 span, column;

    static DEVICE Share own(const Params& p) {
        const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x;
        return {thread / p.vectors, thread % p.vectors * VEC};
    }

    DEVICE f32* part(const Params& p, i64 of_span, int which) const {
        return p.parts + (2 * of_span + which) * p.vectors * VEC + column;
    }

    DEVICE void finish(const Params& p, u32 entry, f32 (&sums)[VEC]) const {
        DST_T* const to = p.dtable[entry] + column;
        const auto held = Vec<DST_T, VEC>::load_if(!p.is_used, to);
        UNROLL for (int i = 0; i < VEC; i++) sums[i] += held[i];
        write(to, sums);
    }
};

KERNEL(clear_marks, THREADS, 1) {
    await_earlier_kernels();
    const u64 entry = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (entry < p.entries) p.is_used[entry] = 0;
}

// The sort is stable, so the first bad index among the sorted is the first of all.
KERNEL(mark_entries, THREADS, 1) {
    await_earlier_kernels();
    const i64 at = (i64)blockIdx.x * THREADS + threadIdx.x;
    const u32 key = key_at(p, at);
    if (key == NONE || key == key_at(p, at - 1)) return;
    const u32 position = p.sorted[at].position;
    if (key == p.entries) report(p.fault, BAD_INDEX, position, p.indices[position], p.entries);
    else if (p.is_used) p.is_used[key] = 1;
}

// A team of threads takes an entry.
KERNEL(clear_unused, THREADS, 1) {
    await_earlier_kernels();
    const i64 thread = (i64)blockIdx.x * THREADS + threadIdx.x, entry = thread >> p.team_bits, team = 1 << p.team_bits;
    if (entry >= p.entries || p.is_used[entry]) return;
    for (i64 at = thread & (team - 1); at < p.vectors; at += team) Vec<DST_T, VEC>{}.store(p.dtable[entry] + at * VEC);
}

KERNEL(sum_spans, THREADS, 1) {
    await_earlier_kernels();
    const Share share = Share::own(p);
    const i64 first = share.span * SPAN;
    if (first >= p.len) return;
    const u32 earlier = key_at(p, first - 1);
    f32 sums[VEC] = {};
    for (i64 at = first; at < first + SPAN; at += IN_FLIGHT) {
        u32 keys[IN_FLIGHT + 1];
        Vec<T, VEC> terms[IN_FLIGHT];
        UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
            const Sorted item = p.sorted[least<i64>(at + k, p.len - 1)];
            keys[k] = at + k < p.len ? item.key : NONE;
            terms[k] = Vec<T, VEC>::load(p.dy[item.position] + share.column);
        }
        keys[IN_FLIGHT] = key_at(p, at + IN_FLIGHT);
        UNROLL for (int k = 0; k < IN_FLIGHT; k++) {
            if (keys[k] >= p.entries) return;
            UNROLL for (int i = 0; i < VEC; i++) sums[i] += terms[k][i];
            const bool ends = keys[k + 1] != keys[k];
            if (!ends && at + k + 1 < first + SPAN) continue;
            if (ends && keys[k] != earlier) share.finish(p, keys[k], sums);
            else write(share.part(p, share.span, keys[k] != earlier), sums);
            UNROLL for (int i = 0; i < VEC; i++) sums[i] = 0;
        }
    }
}

KERNEL(join_parts, THREADS, 1) {
    await_earlier_kernels();
    const Share share = Share::own(p);
    const i64 first = share.span * SPAN;
    const u32 key = key_at(p, first + SPAN);
    if (key >= p.entries || key != key_at(p, first + SPAN - 1) || key == key_at(p, first - 1)) return;
    // The last span that starts with this key, by steps that grow and then shrink.
    i64 last = share.span + 1, step = 1;
    for (; key_at(p, (last + step) * SPAN) == key; step *= 2) last += step;
    for (step /= 2; step; step /= 2)
        if (key_at(p, (last + step) * SPAN) == key) last += step;

    f32 sums[VEC];
    widen(sums, Vec<f32, VEC>::load(share.part(p, share.span, 1)));
    UNROLL_BY(8) for (i64 span = share.span + 1; span <= last; span++) {
        const auto part = Vec<f32, VEC>::load(share.part(p, span, 0));
        UNROLL for (int i = 0; i < VEC; i++) sums[i] += part[i];
    }
    share.finish(p, key, sums);
}
