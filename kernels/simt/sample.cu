// Draws a token with no sorting. A cut is the least key that it keeps, and a sweep over the row finds two of its bits.
// Limited by those sweeps, which read from cache.
//
// Host defines: CLUSTER, T, THREADS, WAVE.

#include "fault.h"
#include "noise.h"
#include "ranking.h"

struct Params {
    Rows<const T> logits;
    i32 *counters, *tokens;
    Fault* fault;
    i64 width, top_k, seed;
    f32 temperature, top_p;
};

// The bits in which the keys of T can differ.
constexpr int KEY_BITS = same_type<T, f32> ? 32 : same_type<T, f16> ? 20 : 16;

// For each value of a key's next two bits.
struct Sums {
    f32 from[4];
};

// The place at which a running sum of weights passes `left`, from which it takes the weights before that place.
// Where rounding leaves some over, it is the last that has any weight.
template <class Weight> DEVICE i64 find(i64 count, f32& left, Weight weight_of) {
    i64 found = 0;
    f32 before = 0, passed = 0;
    UNROLL_GUARDED(8) for (i64 i = 0; i < count; i++) {
        const f32 weight = weight_of(i);
        if (weight > 0 && passed <= left) found = i, before = passed;
        passed += weight;
    }
    left -= before;
    return found;
}

struct Distribution {
    const Params& p;
    const T* row;
    f32 top;
    Reducer<THREADS> block = {};
    u32 floor = 0;

    DEVICE f32 weight(f32 logit) const {
        return key_of(logit) < floor ? 0 : logit == top ? 1 : fast_exp(fast_divide(logit - top, p.temperature));
    }

    // The greatest key, from which on `measure` adds up to the `share` of its total or to `amount`.
    template <class Measure> DEVICE u32 cut(Measure measure, f32 share, f32 amount) {
        u32 found = 0;
        UNROLL_BY(1) for (int shift = 30; shift >= 32 - KEY_BITS; shift -= 2) {
            begin_cluster();
            Sums own = {};
            UNROLL_GUARDED(8) for (i64 column = thread_in_row(); column < p.width; column += ROW_THREADS) {
                const f32 logit = read(row + column), term = measure(logit);
                UNROLL for (u32 digit = 0; digit < 4; digit++)
                    own.from[digit] += key_of(logit) >= (found | digit << shift) ? term : 0;
            }
            block.sum(own.from);
            const Sums* of_blocks = exchange(own);
            f32 sums[4] = {};
            UNROLL for (int i = 0; i < 4 * CLUSTER; i++) sums[i % 4] += of_blocks[i / 4].from[i % 4];
            if (shift == 30) amount = fmaxf(amount, share * sums[0]);
            found |= (u32)((sums[1] >= amount) + (sums[2] >= amount) + (sums[3] >= amount)) << shift;
        }
        return found;
    }

    // Each thread adds up a run of columns. The block is found, and its first thread goes on to the wave, the run and
    // the column. Every other thread gets −1.
    DEVICE i64 draw(f32 share) {
        begin_cluster();
        const i64 len = (p.width + ROW_THREADS - 1) / ROW_THREADS;
        const auto weight_at = [&](i64 column) { return column < p.width ? weight(read(row + column)) : 0; };
        __shared__ f32 of_threads[THREADS], of_waves[WAVES];
        f32 own = 0;
        UNROLL_GUARDED(8) for (i64 i = 0; i < len; i++) own += weight_at(thread_in_row() * len + i);
        of_threads[threadIdx.x] = own;
        const f32 of_wave = Reducer<WAVE>().sum(own);
        if (threadIdx.x % WAVE == 0) of_waves[threadIdx.x / WAVE] = of_wave;
        __syncthreads();
        f32 of_block = 0, left = 0;
        UNROLL for (int wave = 0; wave < WAVES; wave++) of_block += of_waves[wave];
        const f32* of_blocks = exchange(of_block);
        UNROLL for (int rank = 0; rank < CLUSTER; rank++) left += of_blocks[rank];
        left *= share;
        if (find(CLUSTER, left, [&](i64 rank) { return of_blocks[rank]; }) * THREADS != thread_in_row()) return -1;
        const int first = find(WAVES, left, [&](i64 wave) { return of_waves[wave]; }) * WAVE;
        const i64 start = (thread_in_row() + first + find(WAVE, left, [&](i64 i) { return of_threads[first + i]; })) * len;
        return start + find(len, left, [&](i64 i) { return weight_at(start + i); });
    }
};

KERNEL(sample, THREADS, 1) {
    begin_cluster();
    await_earlier_kernels();
    const i64 number = row_of_cluster();
    const T* row = p.logits[number];
    // Every thread has read it by the first barrier.
    const u32 counter = p.counters[number];
    const i64 likeliest = column_of(greatest_in_cluster(greatest_of(row, p.width, thread_in_row(), ROW_THREADS, ~0ull)));
    Distribution tokens{p, row, read(row + likeliest)};
    i64 token = thread_in_row() > 0 ? -1 : is_finite(tokens.top) ? likeliest : 0;
    if (!is_finite(tokens.top)) {
        if (thread_in_row() == 0) report(p.fault, BAD_LOGITS, number);
    } else if (p.temperature > 0) {
        if (p.top_k < p.width) tokens.floor = tokens.cut([](f32) { return 1.0f; }, 0, p.top_k);
        if (p.top_p < 1) tokens.floor = tokens.cut([&](f32 logit) { return tokens.weight(logit); }, p.top_p, 1);
        const u32 noise = extend_key(extend_key(extend_key(extend_key(0, p.seed), p.seed >> 32), counter), number);
        token = tokens.draw((noise >> 8) * 0x1p-24f);
    }
    if (token >= 0) p.tokens[number] = token, p.counters[number] = counter + 1;
}
