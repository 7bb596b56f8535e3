// KL and Jensen-Shannon divergences. No element depends on another, so each gets its loss and gradient in one
// pass; a block leaves the sum of its losses, and one last block adds those in order. Limited by memory
// bandwidth.
//
// Host defines: HAS_LABELS, IS_JSD, LABEL_T, LOG_TARGET, PER_ELEMENT, T, THREADS, TURNS, VEC.

#include "elementwise.h"

struct Params {
    Rows<const T> x, target;
    Rows<T> dx;
    Rows<f32> losses;  // with PER_ELEMENT
    Rows<const f32> dlosses;
    const f32* dloss;
    const LABEL_T* labels;
    f32 *partials, *loss;
    f32* counted_share;  // with HAS_LABELS, what takes the place of `share`
    Grid grid;
    i64 blocks, rows, ignore_index;
    f32 share, grad_scale, beta, student_share;
};

struct Term {
    f32 loss, slope;
};

// A probability of 0 makes its term 0, even where the logarithm beside it is not finite.
DEVICE f32 weighted(f32 probability, f32 log_ratio) { return probability == 0 ? 0 : probability * log_ratio; }

DEVICE Term kl(f32 x, f32 t) { return {weighted(t, __logf(t) - x), -t}; }

DEVICE Term kl_log_target(f32 x, f32 log_t) {
    f32 t = fast_exp(log_t);
    return {weighted(t, log_t - x), -t};
}

DEVICE Term kl_reversed(f32 x, f32 log_t) {
    f32 q = fast_exp(x);
    return {weighted(q, x - log_t), weighted(q, x - log_t + 1)};
}

// Everything is relative to the larger probability, so the mixture neither underflows nor meets ∞ − ∞.
DEVICE Term mixed(const Params& p, f32 log_q, f32 log_p) {
    f32 top = fmaxf(fmaxf(log_q, log_p), -F32_MAX), below_q = log_q - top, below_p = log_p - top;
    f32 ratio = fast_exp(below_q + below_p), scale = fast_exp(top);
    f32 student = p.student_share * (below_q == 0 ? 1 : ratio), teacher = p.beta * (below_p == 0 ? 1 : ratio);
    f32 log_mixture = __logf(student + teacher), slope = weighted(student * scale, below_q - log_mixture);
    return {slope + weighted(teacher * scale, below_p - log_mixture), slope};
}

DEVICE f32 share_of(const Params& p) { return HAS_LABELS ? *p.counted_share : p.share; }

KERNEL(count_rows, 1024, 1) {
    await_earlier_kernels();
    u32 kept = 0;
    UNROLL_BY(8) for (i64 row = threadIdx.x; row < p.rows; row += 1024)
        kept += p.labels[row] != p.ignore_index;
    f32 count = Reducer<1024>().sum((f32)kept);
    if (threadIdx.x == 0) *p.counted_share = count == 0 ? 0 : 1 / count;
}

KERNEL(terms, THREADS, 4) {
    await_earlier_kernels();
    Place places[TURNS];
    deal(p.grid, places);
    Vec<T, VEC> x[TURNS], target[TURNS];
    UNROLL for (int k = 0; k < TURNS; k++) x[k] = places[k].load(p.x), target[k] = places[k].load(p.target);
    const f32 factor = share_of(p) * p.grad_scale * (p.dloss ? *p.dloss : 1);
    f32 sum = 0;
    UNROLL for (int k = 0; k < TURNS; k++) {
        const Place place = places[k];
        f32 losses[VEC] = {}, dx[VEC] = {};
        auto evaluate = [&](auto formula) {
            UNROLL for (int i = 0; i < VEC; i++) {
                Term term = formula(x[k][i], target[k][i]);
                losses[i] = term.loss, dx[i] = factor * term.slope;
            }
        };
        if (HAS_LABELS && (place.count == 0 || p.labels[place.row()] == p.ignore_index)) {
        } else if (!IS_JSD && !LOG_TARGET) evaluate([&](f32 x, f32 t) { return kl(x, t); });
        else if (!IS_JSD || p.beta == 0) evaluate([&](f32 x, f32 t) { return kl_log_target(x, t); });
        else if (p.student_share == 0) evaluate([&](f32 x, f32 t) { return kl_reversed(x, t); });
        else evaluate([&](f32 x, f32 t) { return mixed(p, x, t); });

        if (PER_ELEMENT) {
            place.store(p.losses, losses);
            if (p.dlosses.data) {
                Vec<f32, VEC> upstream = place.load(p.dlosses);
                UNROLL for (int i = 0; i < VEC; i++) dx[i] *= upstream[i];
            }
        }
        if (place.count < VEC)
            UNROLL for (int i = 0; i < VEC; i++) losses[i] = i < (int)place.count ? losses[i] : 0;
        UNROLL for (int i = 0; i < VEC; i++) sum += losses[i];
        if (p.dx.data) place.store(p.dx, dx);
    }
    if (PER_ELEMENT) return;
    sum = Reducer<THREADS>().sum(sum);
    if (threadIdx.x == 0) p.partials[blockIdx.x] = sum;
}

KERNEL(sum_terms, 1024, 1) {
    await_earlier_kernels();
    f32 total = sum_in_block(p.partials, p.blocks);
    if (threadIdx.x == 0) *p.loss = total * share_of(p);
}
