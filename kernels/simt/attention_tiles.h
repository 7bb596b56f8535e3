// A pass of attention for any strides and width, over a block's product of tiles. The weights of ROWS by 64 pairs pass
// through shared memory. A sum has PARTS of 64 columns.
//
// Host defines: PARTS, PASS, ROWS, T.

#pragma once

#include "attention.h"

// `Sums` is a block's ROWS by 64 sums, with the methods of the one in `tile_product.h`.
template <class Sums> class TiledAttention {
    static constexpr int STEP = 64, TEAM = Sums::BLOCK / ROWS;
    static constexpr bool OWNS_KEYS = PASS == KEY_GRADIENT || PASS == VALUE_GRADIENT;

    // One past the last query repeats it, and sees nothing.
    struct QueryRow {
        const T *q, *dy;
        Range seen;
        Statistic statistic;
    };

  public:
    struct Shared {
        f32 weights[ROWS][STEP + 1], factors[ROWS];
        QueryRow queries[OWNS_KEYS ? STEP : ROWS];
    };

    DEVICE TiledAttention(const Params& p, Shared& shared) : p(p), shared(shared), tile(p, blockIdx.x, OWNS_KEYS) {}

    DEVICE void run() {
        Range others = Range::none();
        if (OWNS_KEYS) {
            const Range readers = tile.readers(p);
            if (!readers.is_empty()) others = {readers.first * tile.fold, readers.end * tile.fold};
            keys = {tile.top, p.keys};
        } else {
            list_queries(tile.top, ROWS);
            UNROLL_BY(4) for (int row = 0; row < ROWS; row++) others = others.joined(shared.queries[row].seen);
            others = tile.share(p, others, STEP);
        }
        UNROLL_BY(1) for (int first = others.first; first < others.end; first += STEP) {
            if (OWNS_KEYS) list_queries(first, STEP);
            else keys = {first, others.end};
            weigh();
            UNROLL for (int part = 0; part < PARTS; part++)
                sums[part].add(
                    STEP, [&](int own, int other) { return shared.weights[own][other]; }, true,
                    [&](int column, int other) { return summed(other, part * 64 + column); }, false);
        }
        finish();
    }

  private:
    const Params& p;
    Shared& shared;
    const Tile tile;
    // From the first that is under way. One past the end repeats the last, and has a weight of 0.
    Range keys;
    Sums sums[PARTS];
    // Of the row that the thread's team has, in the forward pass.
    f32 top = -INFINITE, total = 0;

    DEVICE void list_queries(int first, int count) {
        if (threadIdx.x < count) {
            Query query = tile.query(first + threadIdx.x);
            const Range seen = visible(p, tile.batch, query.index);
            query.index = least(query.index, p.queries - 1);
            const Statistic statistic = PASS == FORWARD ? Statistic{} : *query.statistic(p);
            shared.queries[threadIdx.x] = {query.row(p.q), query.row(p.dy), seen, statistic};
        }
        __syncthreads();
    }

    // An element of `q` or `k`, or if `second` of `dy` or `v`.
    DEVICE f32 element(bool of_keys, bool second, int row, int column) const {
        if (!of_keys) return read((second ? shared.queries[row].dy : shared.queries[row].q) + column);
        return read((second ? p.v : p.k).row(tile.batch, tile.kv_head, least(keys.first + row, keys.end - 1)) + column);
    }

    DEVICE f32 summed(int other, int column) const {
        return element(!OWNS_KEYS, PASS == FORWARD || PASS == VALUE_GRADIENT, other, least(column, p.dim - 1));
    }

    // Calls visit(weight, product, query, whether it sees the key) for the thread's share of the pairs.
    template <class Visit> DEVICE void for_each_pair(bool second, Visit visit) {
        Sums products;
        products.add(
            p.dim, [&](int own, int column) { return element(OWNS_KEYS, second, own, column); }, true,
            [&](int other, int column) { return element(!OWNS_KEYS, second, other, column); }, true);
        products.for_each([&](f32& product, int own, int other) {
            const QueryRow& query = shared.queries[OWNS_KEYS ? other : own];
            visit(shared.weights[own][other], product, query, query.seen.has(keys.first + (OWNS_KEYS ? own : other)));
        });
    }

    DEVICE void weigh() {
        constexpr bool DIFFERENTIATES = PASS == QUERY_GRADIENT || PASS == KEY_GRADIENT;
        for_each_pair(false, [&](f32& weight, f32 product, const QueryRow& query, bool is_seen) {
            if (p.softcap > 0) product = squashed(p, product);
            weight = is_seen ? product * score_factor(p) : -INFINITE;
            if (PASS != FORWARD) weight = fast_exp2(weight - query.statistic.lse);
            if (DIFFERENTIATES && p.softcap > 0) weight *= 1 - product * product;
        });
        if (DIFFERENTIATES)
            for_each_pair(true, [](f32& weight, f32 product, const QueryRow& query, bool) {
                weight *= product - query.statistic.y_dot_dy;
            });
        __syncthreads();
        if (PASS == FORWARD) take_softmax();
    }

    DEVICE void take_softmax() {
        f32* const scores = shared.weights[threadIdx.x / TEAM] + threadIdx.x % TEAM;
        f32 next = top;
        UNROLL for (int i = 0; i < STEP; i += TEAM) next = fmaxf(next, scores[i]);
        next = Reducer<TEAM, Sums::BLOCK>().max(next);
        const f32 decay = fast_exp2(top - base_of(next));
        top = next, total *= decay;
        UNROLL for (int i = 0; i < STEP; i += TEAM) total += scores[i] = fast_exp2(scores[i] - base_of(top));
        scale_rows(decay);
    }

    DEVICE void scale_rows(f32 factor) {
        if (threadIdx.x % TEAM == 0) shared.factors[threadIdx.x / TEAM] = factor;
        __syncthreads();
        UNROLL for (int part = 0; part < PARTS; part++)
            sums[part].for_each([&](f32& sum, int own, int) { sum *= shared.factors[own]; });
    }

    DEVICE void finish() {
        const bool is_split = PASS == FORWARD && p.splits > 1;
        if (PASS == FORWARD) {
            total = Reducer<TEAM, Sums::BLOCK>().sum(total);
            const Query query = tile.query(tile.top + threadIdx.x / TEAM);
            const bool writes = threadIdx.x % TEAM == 0 && query.index < p.queries;
            if (!is_split) scale_rows(normalize(p, query, top, total, writes));
            else if (writes) query.partial(p, tile.split)[0] = top, query.partial(p, tile.split)[1] = total;
        }
        const Heads<T>& result =
            PASS == FORWARD ? p.y : PASS == QUERY_GRADIENT ? p.dq : PASS == KEY_GRADIENT ? p.dk : p.dv;
        const f32 factor = PASS == FORWARD || PASS == VALUE_GRADIENT ? 1 : p.scale;
        UNROLL for (int part = 0; part < PARTS; part++)
            sums[part].for_each([&](f32& sum, int own, int column) {
                const Query row =
                    OWNS_KEYS ? Query{tile.batch, tile.kv_head, tile.top + own} : tile.query(tile.top + own);
                if (row.index >= (OWNS_KEYS ? p.keys : p.queries) || part * 64 + column >= p.dim) return;
                if (is_split) row.partial(p, tile.split)[2 + part * 64 + column] = sum;
                else write(row.row(result) + part * 64 + column, sum * factor);
            });
    }
};

template <class Sums> DEVICE void attend(const Params& p) {
    __shared__ typename TiledAttention<Sums>::Shared shared;
    await_earlier_kernels();
    TiledAttention<Sums>(p, shared).run();
}
