// Cross-entropy in three launches: check and count the labels; each row's loss and gradient; add up the
// losses. The first pass over a row sums the exponentials of the classes other than the label, from which
// both the loss and P[label] − 1 follow without cancellation. Limited by memory bandwidth.
//
// Host defines: BATCH_LABEL_T, BLOCKS, HAS_CLASS_WEIGHT, HAS_GRADIENT, HAS_LOGIT_SCALE, HAS_SMOOTHING,
// Host defines: HAS_SOFTCAP, LABEL_T, T, THREADS, WEIGHT_T.

#include "fault.h"
#include "row_share.h"

// What a row's loss and z-loss are multiplied by, and the gradient on top of that.
struct Factors {
    f32 loss, z_loss, gradient;
};

struct Params {
    Rows<const T> logits;
    Rows<T> dlogits;
    const LABEL_T* labels;
    const BATCH_LABEL_T* batch_labels;
    const WEIGHT_T* class_weight;
    const f32 *dloss, *divisor, *earlier_loss;
    f32 *row_losses, *loss, *gradient_unit;
    Factors* factors;
    Fault* fault;
    i64 rows, batch_rows, classes, ignore_index, dloss_stride;
    f32 smoothing, z_loss, softcap, logit_scale, grad_scale;
    u32 is_mean;
};

DEVICE bool is_kept(const Params& p, i64 label) {
    return label != p.ignore_index && (u64)label < (u64)p.classes;
}
DEVICE f32 weight_of(const Params& p, i64 column) {
    return HAS_CLASS_WEIGHT ? read(p.class_weight + column) : 1;
}
DEVICE f32 upstream_of(const Params& p, i64 row) { return p.dloss ? p.dloss[row * p.dloss_stride] : 1; }

// About a 1024th of the largest gradient that the options allow.
DEVICE f32 gradient_unit(const Params& p, Reducer<1024>& reducer, Factors factors) {
    f32 upstream = 0, weight = !HAS_CLASS_WEIGHT;
    for (i64 row = threadIdx.x; row < p.rows; row += 1024)
        if (is_kept(p, p.labels[row])) upstream = fmaxf(upstream, fabsf(upstream_of(p, row)));
    if (HAS_CLASS_WEIGHT)
        for (i64 j = threadIdx.x; j < p.classes; j += 1024) weight = fmaxf(weight, fabsf(weight_of(p, j)));
    upstream = reducer.max(upstream), weight = reducer.max(weight);
    f32 unit = fabsf(factors.gradient) * upstream *
               (fabsf(factors.loss) * weight + 64 * p.z_loss * fabsf(factors.z_loss)) / 1024;
    return unit >= F32_MIN_NORMAL && is_finite(unit) ? unit : 1;
}

KERNEL(count_labels, 1024, 1) {
    await_earlier_kernels();
    LongSum weight;
    u32 kept = 0;
    u64 bad = NO_ROW;
    UNROLL_GUARDED(8) for (i64 row = threadIdx.x; row < p.batch_rows; row += 1024) {
        i64 label = p.batch_labels[row];
        kept += is_kept(p, label);
        if (HAS_CLASS_WEIGHT && is_kept(p, label)) weight.add(weight_of(p, label));
        if (!is_kept(p, label) && label != p.ignore_index) bad = least<u64>(bad, row);
    }
    Reducer<1024> reducer;
    f32 divisors[2] = {HAS_CLASS_WEIGHT ? weight.total : (f32)kept, (f32)kept};
    reducer.sum(divisors);
    if (p.divisor) divisors[0] = divisors[1] = *p.divisor;
    auto share = [&](f32 divisor) { return !p.is_mean ? 1 : divisor == 0 ? 0 : 1 / divisor; };
    Factors factors = {share(divisors[0]), share(divisors[1]), p.grad_scale * p.logit_scale};
    if (p.gradient_unit) {
        f32 unit = gradient_unit(p, reducer, factors);
        factors.gradient /= unit;
        if (threadIdx.x == 0) *p.gradient_unit = unit;
    }
    if (threadIdx.x == 0) *p.factors = factors;
    report_lowest(p.fault, BAD_LABEL, bad, p.batch_labels, p.classes);
}

KERNEL(sum_losses, 1024, 1) {
    await_earlier_kernels();
    f32 total = sum_in_block(p.row_losses, p.rows);
    if (threadIdx.x == 0) *p.loss = p.earlier_loss ? *p.earlier_loss + total : total;
}

// A logit after scaling and capping, and its derivative apart from the factor logit_scale.
struct Logit {
    f32 z, slope;
};

DEVICE Logit transform(const Params& p, f32 x) {
    // The product is not left to fuse with a later subtraction, which would make z − max(z) differ from 0.
    if (!HAS_SOFTCAP) return {HAS_LOGIT_SCALE ? unfused_product(x, p.logit_scale) : x, 1};
    f32 t = tanhf(x * (p.logit_scale / p.softcap));
    return {unfused_product(p.softcap, t), 1 - t * t};
}

template <int N> DEVICE void replace_at(f32 (&values)[N], int position, f32 value) {
    if ((u32)position < N)
        UNROLL for (int i = 0; i < N; i++) values[i] = i == position ? value : values[i];
}

enum { EXPONENTIALS, WEIGHTED_LOGITS, WEIGHTS };

KERNEL(row_loss, THREADS, BLOCKS) {
    await_earlier_kernels();
    const i64 row = row_of_cluster(), raw_label = p.labels[row];
    const bool leader = threadIdx.x == 0 && rank_in_cluster() == 0;
    RowShare share(p.logits[row], p.classes);
    if (!is_kept(p, raw_label)) {
        if (HAS_GRADIENT) share.write_zeros(p.dlogits[row]);
        if (leader) p.row_losses[row] = raw_label == p.ignore_index ? 0 : NOT_A_NUMBER;
        return;
    }
    begin_cluster();
    share.load();
    const int label = raw_label;
    const f32 loss_share = p.factors->loss, z_share = p.factors->z_loss, label_weight = weight_of(p, label);
    const f32 upstream = p.factors->gradient * upstream_of(p, row);
    const f32 z_label = transform(p, read(p.logits[row] + label)).z;
    // Smoothing sums logits relative to this, so that a large common offset does not cancel.
    const f32 pivot = is_finite(z_label) ? z_label : 0;
    share.wait();

    auto others = ExpSum < HAS_SMOOTHING ? 2 : 0 > ::empty();
    share.each([&](int column, auto x) {
        constexpr int N = length_of<decltype(x)>;
        f32 z[N];
        UNROLL for (int i = 0; i < N; i++) z[i] = transform(p, x[i]).z;
#if HAS_SMOOTHING
        UNROLL for (int i = 0; i < N; i++) {
            others.sums[WEIGHTED_LOGITS] += weight_of(p, column + i) * (z[i] - pivot);
            others.sums[WEIGHTS] += weight_of(p, column + i);
        }
#endif
        replace_at(z, label - column, -INFINITE);
        others.add(z);
    });
    others.reduce();

    const f32 max = fmaxf(others.max, z_label);
    others.raise_max(max);
    const f32 rest = others.sums[EXPONENTIALS], own = fast_exp(z_label - max), total = rest + own;
    const f32 log_total = own == 1 ? log1pf(rest) : logf(total), lse = max + log_total;
    const f32 hard = (1 - p.smoothing) * label_weight;
    f32 loss = hard * ((max - z_label) + log_total), spread = 0, soft = 0;
#if HAS_SMOOTHING
    spread = p.smoothing / p.classes;
    soft = spread * others.sums[WEIGHTS];
    loss += soft * ((max - pivot) + log_total) - spread * others.sums[WEIGHTED_LOGITS];
#endif
    if (leader)
        p.row_losses[row] =
            (loss_share == 0 ? 0 : loss_share * loss) + (p.z_loss == 0 ? 0 : z_share * p.z_loss * lse * lse);
    if (!HAS_GRADIENT) return;

    // The gradient of class j is `per_exponential` · exp(z[j] − max) − `per_weight` · w[j].
    const f32 apart_from_hard = loss_share * soft + (p.z_loss == 0 ? 0 : z_share * 2 * p.z_loss * lse);
    const f32 per_exponential = upstream * (loss_share * hard + apart_from_hard) / total;
    const f32 per_weight = upstream * loss_share * spread;
    const f32 at_label = upstream * (apart_from_hard * own - loss_share * hard * rest) / total;
    T* out = p.dlogits[row];
    share.each([&](int column, auto x) {
        constexpr int N = length_of<decltype(x)>;
        f32 gradient[N], slope[N];
        UNROLL for (int i = 0; i < N; i++) {
            Logit logit = transform(p, x[i]);
            gradient[i] = per_exponential * fast_exp(logit.z - max);
            slope[i] = logit.slope;
        }
        replace_at(gradient, label - column, at_label);
        UNROLL for (int i = 0; i < N; i++) {
            if (HAS_SMOOTHING) gradient[i] -= per_weight * weight_of(p, column + i);
            gradient[i] *= slope[i];
        }
        store_anywhere(out + column, Vec<T, N>::round(gradient));
    });
}
