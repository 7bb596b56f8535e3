// Rotates new queries and keys, and stores keys and values in a cache. A thread takes VECTOR pairs of lanes of one
// head. Limited by memory bandwidth, or with one token by the launch.
//
// Host defines: INTERLEAVED, T, TABLE_T, THREADS, VECTOR.

#include "fault.h"
#include "heads.h"

struct Params {
    Heads<const T> q, k, v;
    Heads<T> q_out, k_cache, v_cache;
    Rows<const TABLE_T> cosines, sines;
    const i32* lengths;
    i32* key_ranges;
    Fault* fault;
    // A length is below `limit`.
    i64 limit, window;
    u32 batch, heads, kv_heads, tokens, dim, pairs;
};

DEVICE bool fits(const Params& p, i64 length) { return length >= 0 && length < p.limit; }

// The pair `first` and those after it. Lanes that are not turned are paired with their neighbours.
DEVICE void turn(const Params& p, const T* from, T* to, u32 first, i64 position, bool turns, bool is_zero) {
    const bool is_turned = turns && first < p.pairs, are_apart = is_turned && !INTERLEAVED;
    const u32 low = are_apart ? first : 2 * first, high = low + (are_apart ? p.pairs : VECTOR);
    Vec<T, VECTOR> given[2] = {Vec<T, VECTOR>::load_if(!is_zero, from + low),
                               Vec<T, VECTOR>::load_if(!is_zero && high < p.dim, from + high)};
    if (is_turned && !is_zero) {
        const auto cosines = Vec<TABLE_T, VECTOR>::load(p.cosines[position] + first);
        const auto sines = Vec<TABLE_T, VECTOR>::load(p.sines[position] + first);
        f32 results[2][VECTOR];
        UNROLL for (int i = 0; i < VECTOR; i++) {
            const int a = INTERLEAVED ? 2 * i : i, b = INTERLEAVED ? a + 1 : a + VECTOR;
            const f32 x = given[a / VECTOR][a % VECTOR], y = given[b / VECTOR][b % VECTOR];
            results[a / VECTOR][a % VECTOR] = x * cosines[i] - y * sines[i];
            results[b / VECTOR][b % VECTOR] = y * cosines[i] + x * sines[i];
        }
        UNROLL for (int half = 0; half < 2; half++) given[half] = Vec<T, VECTOR>::round(results[half]);
    }
    given[0].store(to + low);
    if (high < p.dim) given[1].store(to + high);
}

KERNEL(kv_append, THREADS, 1) {
    await_earlier_kernels();
    if (blockIdx.x == gridDim.x - 1) {
        u64 bad = NO_ROW;
        for (u32 batch = threadIdx.x; batch < p.batch && bad == NO_ROW; batch += THREADS)
            if (!fits(p, p.lengths[batch])) bad = batch;
        return report_lowest(p.fault, BAD_LENGTH, bad, p.lengths, p.limit);
    }
    // Every token has a thread, for its range, even if it has no head or lane.
    const u32 across = p.dim > 0 ? (p.dim - 1) / (2 * VECTOR) + 1 : 1, all_heads = p.heads + 2 * p.kv_heads;
    const u32 items = (all_heads > 0 ? all_heads : 1) * across, blocks = (items - 1) / THREADS + 1;
    const u32 item = blockIdx.x % blocks * THREADS + threadIdx.x, head = item / across, first = item % across * VECTOR;
    const u32 token = blockIdx.x / blocks % p.tokens, batch = blockIdx.x / blocks / p.tokens;
    const bool has_room = fits(p, p.lengths[batch]);
    const i64 position = (i64)p.lengths[batch] + token;
    if (item == 0) {
        i32* range = p.key_ranges + ((i64)batch * p.tokens + token) * 2;
        range[0] = has_room ? position + 1 - least(p.window, position + 1) : 0;
        range[1] = has_room ? position + 1 : 0;
    }
    if (head >= all_heads || p.dim == 0) return;
    if (head < p.heads)
        return turn(p, p.q.row(batch, head, token), p.q_out.row(batch, head, token), first, position, true, !has_room);
    if (!has_room) return;
    const bool is_key = head < p.heads + p.kv_heads;
    const u32 own = (head - p.heads) % p.kv_heads;
    if (is_key) turn(p, p.k.row(batch, own, token), p.k_cache.row(batch, own, position), first, position, true, false);
    else turn(p, p.v.row(batch, own, token), p.v_cache.row(batch, own, position), first, position, false, false);
}
