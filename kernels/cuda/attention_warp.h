// What a warp does in attention on tensor cores. It owns 16 rows, and meets the others STEP at a time. Heads are padded
// with zeros to HEAD_WIDTH. The streamed rows come in pairs of tiles: `k` and `v`, or if it owns keys, `q` and `dy`.
// Guaranteed by choose: every row is made of aligned 16 bytes.
//
// Host defines: HAS_SOFTCAP, PASS, STEP, T, WARPS, HEAD_WIDTH.

#pragma once

#include "../simt/attention.h"
#include "shared_tile.h"

constexpr int ROWS = 16 * WARPS;
constexpr bool OWNS_KEYS = PASS != FORWARD && PASS != QUERY_GRADIENT;
constexpr bool MAKES_DV = PASS == VALUE_GRADIENT || PASS == KEY_AND_VALUE_GRADIENTS;
// Whether the gradient of the scores is needed, and so the second own tile.
constexpr bool DIFFERENTIATES = PASS != FORWARD && PASS != VALUE_GRADIENT;

typedef SharedTile<T, ROWS, HEAD_WIDTH> OwnTiles[DIFFERENTIATES ? 2 : 1];
typedef SharedTile<T, STEP, HEAD_WIDTH> StreamedTile;
typedef Accumulator<16, STEP> Scores;
typedef Accumulator<16, HEAD_WIDTH> Sums;

// A tile with the rows that stream past it. Past keys they do so for one head after another. A whole warp makes it.
struct Work : Tile {
    Range others;
    int steps;

    DEVICE Work(const Params& p, u32 index) : Tile(p, index, OWNS_KEYS) {
        others = share(p, OWNS_KEYS ? readers(p) : seen(p), STEP);
        // This tells the compiler that every lane has the same.
        others = {__shfl_sync(~0u, others.first, 0), __shfl_sync(~0u, others.end, 0)};
        // Statistics come in whole steps.
        if (OWNS_KEYS) others.first -= others.first % STEP;
        steps = (others.end - others.first + STEP - 1) / STEP * (OWNS_KEYS ? fold : 1);
    }

    // The first row of a step.
    DEVICE Query start() const { return {batch, OWNS_KEYS ? first_head : kv_head, others.first}; }

    DEVICE void advance(Query& at) const {
        at.index += STEP;
        if (OWNS_KEYS && at.index >= others.end) at.index = others.first, at.head++;
    }

    DEVICE Query own(int row) const { return OWNS_KEYS ? Query{batch, kv_head, top + row} : query(top + row); }

  private:
    DEVICE Range seen(const Params& p) const {
        const int first = top / fold, last = least((top + ROWS - 1) / fold, p.queries - 1);
        if (!p.key_ranges) return {reach(p, first).first, reach(p, last).end};
        Range own = Range::none();
        for (int query = first + lane_index(); query <= last; query += 32) own = own.joined(visible(p, batch, query));
#if __CUDA_ARCH__ >= 800
        return {__reduce_min_sync(~0u, own.first), __reduce_max_sync(~0u, own.end)};
#else
        UNROLL for (int step = 1; step < 32; step *= 2)
            own = own.joined({__shfl_xor_sync(~0u, own.first, step), __shfl_xor_sync(~0u, own.end, step)});
        return own;
#endif
    }
};

// A lane's two rows.
struct OwnRows {
    const Params& p;
    Query rows[2];
    // The others that it meets. For keys this leaves `key_ranges` out.
    Range seen[2];

    DEVICE OwnRows(const Params& p, const Work& work, int warp) : p(p) {
        UNROLL for (int i = 0; i < 2; i++) {
            rows[i] = work.own(16 * warp + 8 * i + lane_index() / 4);
            seen[i] =
                OWNS_KEYS ? reached_from(p, {rows[i].index, rows[i].index + 1}) : visible(p, work.batch, rows[i].index);
        }
    }

    DEVICE bool exists(int i) const { return rows[i].index < (OWNS_KEYS ? p.keys : p.queries); }

    // Which masks a step needs. Most lie wholly inside them, and pay only for the votes.
    struct Edges {
        bool at_start, at_end, in_ranges;
    };

    DEVICE Edges edges(int first) const {
        bool is_covered = true;
        if (OWNS_KEYS && p.key_ranges)
            UNROLL for (int i = 0; i < STEP; i += 32)
                is_covered &=
                    given_range(p, rows[0].batch, first + i + lane_index()).covers(rows[0].index - lane_index() / 4, 16);
        return {(bool)__any_sync(~0u, later(seen[0].first, seen[1].first) > first),
                (bool)__any_sync(~0u, least(seen[0].end, seen[1].end) < first + STEP),
                OWNS_KEYS && !__all_sync(~0u, is_covered)};
    }

    DEVICE void mask(Scores& scores, int first, Edges edges) const {
        const int own = first + lane_index() % 4 * 2;
        // is_hidden(row, column) counts columns from the lane's first.
        const auto hide = [&](auto is_hidden) {
            UNROLL for (int n = 0; n < scores.COUNT; n++)
                if (is_hidden(n / 2 % 2, n / 4 * 8 + n % 2)) scores[n] = -INFINITE;
        };
        if (edges.at_start) hide([&](int i, int column) { return column < seen[i].first - own; });
        if (edges.at_end) hide([&](int i, int column) { return column >= seen[i].end - own; });
        if (edges.in_ranges)
            hide([&](int i, int column) { return !given_range(p, rows[0].batch, own + column).has(rows[i].index); });
    }

    // Neighbouring lanes trade words, so that a row's four store a whole sector.
    DEVICE void store(Sums& sums, const Heads<T>& to, const f32 (&factors)[2]) const {
        sums.for_each([&](f32& sum, Position at) { sum *= factors[at.lane_row]; });
        const auto rounded = sums.round<T>();
        const bool is_odd = lane_index() % 2;
        const int own = 8 * is_odd + 2 * (lane_index() & 2);
        UNROLL for (int i = 0; i < 2; i++) {
            T* const row = rows[i].row(to) + own;
            const int room = exists(i) ? p.dim - own : 0;
            UNROLL for (int j = 0; j < rounded.ACROSS; j += 2) {
                const u32 left = rounded.w[i][j], right = rounded.w[i][j + 1];
                const u32 traded = __shfl_xor_sync(~0u, is_odd ? left : right, 1);
                if (8 * j < room) *(Words2*)(row + 8 * j) = {{is_odd ? traded : left, is_odd ? right : traded}};
            }
        }
    }
};

// The online softmax. Weights are relative to a score that lags the greatest by up to LAG, so that the sums seldom
// need scaling. They are then below 2^LAG, which any T holds.
struct Softmax : OwnRows {
    static constexpr f32 LAG = 8;
    // Beyond this, a score must be rounded as its base was, or the greatest weight could be far from 1.
    static constexpr f32 HUGE_SCORE = 0x1p20f;
    Sums sums = {};
    // The totals are the lane's shares.
    f32 top[2] = {-INFINITE, -INFINITE}, totals[2] = {}, decays[2];
    using OwnRows::OwnRows;

    // Turns products into weights. It leaves `sums` alone, so a product may be adding to them.
    DEVICE void weigh(Scores& scores, int first, Edges edges) {
        if (HAS_SOFTCAP) scores.for_each([&](f32& score, Position) { score = squashed(p, score); });
        mask(scores, first, edges);
        f32 factor = score_factor(p);
        f32 greatest[2] = {-INFINITE, -INFINITE}, bases[2];
        scores.for_each([&](f32 score, Position at) { greatest[at.lane_row] = fmaxf(greatest[at.lane_row], score); });
        Reducer<4>().reduce(greatest, [](f32 a, f32 b) { return fmaxf(a, b); });
        UNROLL for (int i = 0; i < 2; i++) {
            const f32 score = __fmul_rn(greatest[i], factor), next = score > top[i] + LAG ? score : top[i];
            decays[i] = top[i] == -INFINITE ? 1 : fast_exp2(top[i] - next);
            top[i] = next, bases[i] = base_of(next), totals[i] *= decays[i];
        }
        if (__any_sync(~0u, fmaxf(fabsf(bases[0]), fabsf(bases[1])) > HUGE_SCORE)) {
            scores.for_each([&](f32& score, Position) { score = __fmul_rn(score, factor); });
            factor = 1;
        }
        scores.for_each([&](f32& score, Position at) {
            score = fast_exp2(score * factor - bases[at.lane_row]);
            totals[at.lane_row] += score;
        });
    }

    // Between weigh() and adding those weights.
    DEVICE bool needs_rescaling() const { return __any_sync(~0u, decays[0] != 1 || decays[1] != 1); }
    DEVICE void rescale() {
        sums.for_each([&](f32& sum, Position at) { sum *= decays[at.lane_row]; });
    }

    DEVICE void finish() {
        Reducer<4>().sum(totals);
        f32 factors[2];
        UNROLL for (int i = 0; i < 2; i++)
            factors[i] = normalize(p, rows[i], top[i], totals[i], exists(i) && lane_index() % 4 == 0);
        store(sums, p.y, factors);
    }

    DEVICE void leave_partials(int split) {
        Reducer<4>().sum(totals);
        UNROLL for (int i = 0; i < 2; i++) {
            if (!exists(i)) continue;
            f32* const partial = rows[i].partial(p, split);
            if (lane_index() % 4 == 0) write<f32, 2>(partial, {top[i], totals[i]});
            UNROLL for (int j = 0; j < sums.ACROSS; j++)
                if (8 * j < p.dim) write(partial + 2 + 8 * j + lane_index() % 4 * 2, sums.v[j][i]);
        }
    }
};

// `Cores` starts products, and waits until only so many are under way.
template <class Cores> struct Gradients : OwnRows {
    // Of the own rows of `q` or `k`, and of those of `v`.
    Sums first_sums = {}, second_sums = {};
    Statistic statistics[2];

    DEVICE Gradients(const Params& p, const Work& work, int warp) : OwnRows(p, work, warp) {
        UNROLL for (int i = 0; !OWNS_KEYS && i < 2; i++)
            statistics[i] = exists(i) ? *rows[i].statistic(p) : Statistic{};
    }

    // `streamed` has the statistics of the step's queries, if it has queries.
    DEVICE void add(Cores& cores, const OwnTiles& own, const StreamedTile& first, const StreamedTile& second,
                    const Statistic* streamed, int position) {
        const auto statistic = [&](Position at) { return OWNS_KEYS ? streamed[at.column] : statistics[at.lane_row]; };
        Scores weights, slopes, dweights;
        cores.multiply(weights, own[0], first);
        if (DIFFERENTIATES) cores.multiply(dweights, own[DIFFERENTIATES], second);
        const Edges masks = edges(position);
        cores.template wait<DIFFERENTIATES>(weights);
        UNROLL for (int n = 0; HAS_SOFTCAP && n < weights.COUNT; n++)
            weights[n] = squashed(p, weights[n]), slopes[n] = 1 - weights[n] * weights[n];
        mask(weights, position, masks);
        const f32 factor = score_factor(p);
        weights.for_each([&](f32& weight, Position at) { weight = fast_exp2(weight * factor - statistic(at).lse); });
        if (MAKES_DV) cores.add(second_sums, weights, second);
        if (DIFFERENTIATES) {
            cores.template wait<MAKES_DV>(dweights);
            dweights.for_each([&](f32& dweight, Position at) { dweight -= statistic(at).y_dot_dy; });
            UNROLL for (int n = 0; n < weights.COUNT; n++)
                dweights[n] *= HAS_SOFTCAP ? weights[n] * slopes[n] : weights[n];
            cores.add(first_sums, dweights, first);
            cores.template wait<0>(first_sums);
        }
        if (MAKES_DV) cores.template wait<0>(second_sums);
    }

    DEVICE void finish() {
        if (DIFFERENTIATES) store(first_sums, OWNS_KEYS ? p.dk : p.dq, {p.scale, p.scale});
        if (MAKES_DV) store(second_sums, p.dv, {1, 1});
    }
};
