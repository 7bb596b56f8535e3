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

// Of some labels.
struct Tally {
    f32 weight, kept;
    u64 first_bad;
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
    Tally* tallies;  // Of runs of a long batch.
    Fault* fault;
    i64 rows, batch_rows, classes, ignore_index, dloss_stride, tally_count, loss_count;
    f32 smoothing, z_loss, softcap, logit_scale, grad_scale;
    u32 is_mean, is_reduced, held_stride;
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

// This thread's share of the labels from `first` on, `stride` apart.
DEVICE Tally tally(const Params& p, i64 first, i64 stride) {
    LongSum weight;
    u32 kept = 0;
    u64 bad = NO_ROW;
    UNROLL_GUARDED(8) for (i64 row = first; row < p.batch_rows; row += stride) {
        i64 label = p.batch_labels[row];
        kept += is_kept(p, label);
        if (HAS_CLASS_WEIGHT && is_kept(p, label)) weight.add(weight_of(p, label));
        if (!is_kept(p, label) && label != p.ignore_index) bad = least<u64>(bad, row);
    }
    return {HAS_CLASS_WEIGHT ? weight.total : (f32)kept, (f32)kept, bad};
}

// Guaranteed by choose: at most 1024 blocks.
KERNEL(tally_labels, 1024, 1) {
    await_earlier_kernels();
    const Tally own = tally(p, blockIdx.x * 1024 + threadIdx.x, gridDim.x * 1024);
    f32 sums[2] = {own.weight, own.kept};
    Reducer<1024>().sum(sums);
    const u64 bad = lowest_in_block(own.first_bad);
    if (threadIdx.x == 0) p.tallies[blockIdx.x] = {sums[0], sums[1], bad};
}

KERNEL(count_labels, 1024, 1) {
    await_earlier_kernels();
    Tally own = {0, 0, NO_ROW};
    if (p.tally_count == 0) own = tally(p, threadIdx.x, 1024);
    else if (threadIdx.x < p.tally_count) own = p.tallies[threadIdx.x];
    Reducer<1024> reducer;
    f32 divisors[2] = {own.weight, own.kept};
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
    report_lowest(p.fault, BAD_LABEL, own.first_bad, p.batch_labels, p.classes);
}

KERNEL(sum_losses, 1024, 1) {
    await_earlier_kernels();
    f32 total = sum_in_block(p.row_losses, p.loss_count);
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

// The loss of a row with these `logits`, of which this thread has a `share`. Its gradient goes to `out`.
template <class Share> DEVICE f32 loss_of(const Params& p, i64 row, const T* logits, T* out, Share share) {
    const i64 raw_label = p.labels[row];
    if (!is_kept(p, raw_label)) {
        if (HAS_GRADIENT) share.write_zeros(out);
        return raw_label == p.ignore_index ? 0 : NOT_A_NUMBER;
    }
    begin_cluster();
    share.load();
    const int label = raw_label;
    const f32 loss_share = p.factors->loss, z_share = p.factors->z_loss, label_weight = weight_of(p, label);
    const f32 upstream = p.factors->gradient * upstream_of(p, row);
    const f32 z_label = transform(p, read(logits + label)).z;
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
    if constexpr (same_type<Share, RowShare>) others.reduce();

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
    loss = (loss_share == 0 ? 0 : loss_share * loss) + (p.z_loss == 0 ? 0 : z_share * p.z_loss * lse * lse);
    if (!HAS_GRADIENT) return loss;

    // The gradient of class j is `per_exponential` · exp(z[j] − max) − `per_weight` · w[j].
    const f32 apart_from_hard = loss_share * soft + (p.z_loss == 0 ? 0 : z_share * 2 * p.z_loss * lse);
    const f32 per_exponential = upstream * (loss_share * hard + apart_from_hard) / total;
    const f32 per_weight = upstream * loss_share * spread;
    const f32 at_label = upstream * (apart_from_hard * own - loss_share * hard * rest) / total;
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
    return loss;
}

KERNEL(row_loss, THREADS, BLOCKS) {
    await_earlier_kernels();
    const i64 row = row_of_cluster();
    const f32 loss = loss_of(p, row, p.logits[row], p.dlogits[row], RowShare(p.logits[row], p.classes));
    if (threadIdx.x == 0 && rank_in_cluster() == 0) p.row_losses[row] = loss;
}

// A row in shared memory that one thread has to itself. It starts at a word.
struct OwnRow {
    static constexpr int WORD = 4 / sizeof(T);
    const T* row;
    int width;

    DEVICE void load() const {}
    DEVICE void wait() const {}

    template <class Visit> DEVICE void each(Visit visit) const {
        int column = 0;
        UNROLL_BY(2) for (; column + WORD <= width; column += WORD) visit(column, Vec<T, WORD>::load(row + column));
        if (column < width) visit(column, Vec<T, 1>::load(row + column));
    }

    DEVICE void write_zeros(T* to) const {
        for (int column = 0; column < width; column++) write(to + column, 0.0f);
    }
};

// Moves a block's rows into shared memory, or out of it. Those that are dense and aligned go 16 bytes at a time.
template <bool INWARD, class E> DEVICE void move_rows(const Params& p, Rows<E> global, T* held, int rows) {
    constexpr int N = 16 / sizeof(T);
    const int width = p.classes, gap = p.held_stride - width, count = rows * width;
    const int whole = global.stride == width && (u64)global[0] % 16 == 0 ? count / N * N : 0;
    UNROLL_BY(2) for (int at = threadIdx.x * N; at < whole; at += THREADS * N) {
        auto vector = Vec<T, N>::load_if(INWARD, global[0] + at);
        int column = (u32)at % width, place = at + (u32)at / width * gap;
        UNROLL for (int i = 0; i < N; i++, place++) {
            const int word = i * sizeof(T) / 4, shift = i * sizeof(T) % 4 * 8;
            if (INWARD) Vec<T, 1>{{vector.w[word] >> shift}}.store(held + place);
            else vector.w[word] |= Vec<T, 1>::load(held + place).w[0] << shift;
            if (++column == width) column = 0, place += gap;
        }
        if constexpr (!INWARD) vector.store(global[0] + at);
    }
    for (int at = whole + threadIdx.x; at < count; at += THREADS) {
        E* const outside = global[at / width] + at % width;
        if constexpr (INWARD) Vec<T, 1>::load(outside).store(held + at + at / width * gap);
        else Vec<T, 1>::load(held + at + at / width * gap).store(outside);
    }
}

// For few classes. A block passes its rows through shared memory, an odd number of words apart, and a thread takes one.
KERNEL(narrow_row_losses, THREADS, BLOCKS) {
    await_earlier_kernels();
    const i64 first = (i64)blockIdx.x * THREADS, own = first + threadIdx.x;
    const int rows = least<i64>(THREADS, p.rows - first), width = p.classes;
    T* const held = (T*)chip();
    move_rows<true>(p, Rows<const T>{p.logits[first], p.logits.stride}, held, rows);
    __syncthreads();
    T* const row = held + threadIdx.x * p.held_stride;
    const f32 loss = own < p.rows ? loss_of(p, own, row, row, OwnRow{row, width}) : 0;
    const f32 total = Reducer<THREADS>().sum(loss);
    if (p.is_reduced && threadIdx.x == 0) p.row_losses[blockIdx.x] = total;
    if (!p.is_reduced && own < p.rows) p.row_losses[own] = loss;
    if (!HAS_GRADIENT) return;
    __syncthreads();
    move_rows<false>(p, Rows<T>{p.dlogits[first], p.dlogits.stride}, held, rows);
}
