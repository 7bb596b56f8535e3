// Draws a token with no sorting. A cut is the least key that it keeps, and a sweep over the row finds two of its bits.
// Limited by those sweeps, which read from cache.
//
// Host defines: T, THREADS.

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

struct Distribution {
    const Params& p;
    const T* row;
    Reducer<THREADS>& block;
    f32 top;
    u32 floor = 0;

    DEVICE f32 weight(f32 logit) const {
        return key_of(logit) < floor ? 0 : logit == top ? 1 : fast_exp(fast_divide(logit - top, p.temperature));
    }

    // The greatest key, from which on `measure` adds up to the `share` of its total or to `amount`.
    template <class Measure> DEVICE u32 cut(Measure measure, f32 share, f32 amount) {
        u32 found = 0;
        UNROLL_BY(1) for (int shift = 30; shift >= 32 - KEY_BITS; shift -= 2) {
            f32 sums[4] = {};
            UNROLL_BY(4) for (i64 column = threadIdx.x; column < p.width; column += THREADS) {
                const f32 logit = read(row + column), own = measure(logit);
                UNROLL for (u32 digit = 0; digit < 4; digit++)
                    sums[digit] += key_of(logit) >= (found | digit << shift) ? own : 0;
            }
            block.sum(sums);
            if (shift == 30) amount = fmaxf(amount, share * sums[0]);
            found |= (u32)((sums[1] >= amount) + (sums[2] >= amount) + (sums[3] >= amount)) << shift;
        }
        return found;
    }

    // Each thread adds up a run of columns. Then the first finds the run, and the column in that.
    DEVICE i64 draw(f32 share) {
        const i64 len = (p.width + THREADS - 1) / THREADS;
        const auto weight_at = [&](i64 column) { return column < p.width ? weight(read(row + column)) : 0; };
        __shared__ f32 runs[THREADS];
        f32 own = 0;
        UNROLL_BY(4) for (i64 i = 0; i < len; i++) own += weight_at(threadIdx.x * len + i);
        runs[threadIdx.x] = own;
        f32 left = share * block.sum(own);
        __syncthreads();
        if (threadIdx.x > 0) return 0;
        // Where rounding leaves some over, the last that has any weight is taken.
        const auto find = [&](i64 count, auto weight_of) {
            i64 found = 0;
            f32 before = 0, passed = 0;
            UNROLL_BY(4) for (i64 i = 0; i < count; i++) {
                const f32 weight = weight_of(i);
                if (weight > 0 && passed <= left) found = i, before = passed;
                passed += weight;
            }
            left -= before;
            return found;
        };
        const i64 first = find(THREADS, [&](i64 run) { return runs[run]; }) * len;
        return first + find(len, [&](i64 i) { return weight_at(first + i); });
    }
};

KERNEL(sample, THREADS, 1) {
    await_earlier_kernels();
    const T* row = p.logits[blockIdx.x];
    const u32 counter = p.counters[blockIdx.x];
    Reducer<THREADS> block;
    i64 token = column_of(greatest_in_block(block, greatest_of(row, p.width, threadIdx.x, THREADS, ~0ull)));
    Distribution tokens{p, row, block, read(row + token)};
    if (!is_finite(tokens.top)) {
        if (threadIdx.x == 0) report(p.fault, BAD_LOGITS, blockIdx.x);
        token = 0;
    } else if (p.temperature > 0) {
        if (p.top_k < p.width) tokens.floor = tokens.cut([](f32) { return 1.0f; }, 0, p.top_k);
        if (p.top_p < 1) tokens.floor = tokens.cut([&](f32 logit) { return tokens.weight(logit); }, p.top_p, 1);
        const u32 noise = extend_key(extend_key(extend_key(extend_key(0, p.seed), p.seed >> 32), counter), blockIdx.x);
        token = tokens.draw((noise >> 8) * 0x1p-24f);
    }
    __syncthreads();
    if (threadIdx.x == 0) p.tokens[blockIdx.x] = token, p.counters[blockIdx.x] = counter + 1;
}
