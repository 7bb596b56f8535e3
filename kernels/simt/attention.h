// What the kernels of attention share. Scores are kept in base 2.
//
// Every pass has one form. A block owns some rows, queries or keys, and streams the others past them. Each pair gets a
// weight, and an own row sums the others' rows by their weights. So no two blocks add to one sum.
//
// Host defines: T.

#pragma once

#include "heads.h"

constexpr f32 LOG2_E = 1.4426950409f;

enum Pass { FORWARD, QUERY_GRADIENT, KEY_GRADIENT, VALUE_GRADIENT, KEY_AND_VALUE_GRADIENTS };

DEVICE int later(int a, int b) { return a > b ? a : b; }

struct Range {
    int first, end;

    static DEVICE Range none() { return {0x7fffffff, 0}; }
    DEVICE bool is_empty() const { return first >= end; }
    DEVICE bool has(int position) const { return first <= position && position < end; }
    DEVICE bool covers(int start, int len) const { return first <= start && start + len <= end; }
    DEVICE Range within(Range other) const { return {later(first, other.first), least(end, other.end)}; }
    DEVICE Range joined(Range other) const {
        return other.is_empty() ? *this : Range{least(first, other.first), later(end, other.end)};
    }
};

// Of a query, for the backward pass. One that sees nothing has an `lse` of +∞, and so weights of 0.
struct alignas(8) Statistic {
    f32 lse, y_dot_dy;
};

struct Params {
    Heads<const T> q, k, v, dy;
    Heads<T> y, dq, dk, dv;
    f32* lse;
    const i32* key_ranges;
    const void* sinks;
    void* dsinks;
    // For each query and split of the keys: the score that the weights are relative to, their total, and the sums.
    f32* partials;
    Statistic* statistics;  // [batch, heads, padded_queries]
    Range* readers;  // With `key_ranges`, the queries that may see each tile of keys: [batch, tiles].
    int batch, heads, kv_heads, queries, keys, dim, before, after, padded_queries;
    // A unit is a head, or with its keys a whole group of them. Each has so many tiles of own rows.
    int units, tiles, tile_rows, splits;
    // The units that are worked on together, so that what they stream stays in L2.
    int section;
    u32 sinks_are_f32;
    f32 scale, softcap;  // The second is 0 if there is no cap.
};

struct Query {
    int batch, head, index;

    DEVICE i64 number(const Params& p, int stride) const { return ((i64)batch * p.heads + head) * stride + index; }
    DEVICE Statistic* statistic(const Params& p) const { return p.statistics + number(p, p.padded_queries); }
    DEVICE f32* partial(const Params& p, int split) const {
        return p.partials + (number(p, p.queries) * p.splits + split) * (p.dim + 2);
    }
    template <class E> DEVICE E* row(const Heads<E>& tensor) const { return tensor.row(batch, head, index); }
};

// The keys that `causal` and `window` allow. Both ends grow with the query.
DEVICE Range reach(const Params& p, int query) {
    const int position = query + (p.keys - p.queries);
    return Range{position - p.before, position + p.after + 1}.within({0, p.keys});
}

// The queries that they allow to see some of `keys`.
DEVICE Range reached_from(const Params& p, Range keys) {
    const int ahead = p.queries - p.keys;
    return Range{keys.first + ahead - p.after, least(keys.end, p.keys) + ahead + p.before}.within({0, p.queries});
}

// A query past the end has that of the last.
DEVICE Range given_range(const Params& p, int batch, int query) {
    const i32* ends = p.key_ranges + ((i64)batch * p.queries + least(query, p.queries - 1)) * 2;
    return {ends[0], ends[1]};
}

DEVICE Range visible(const Params& p, int batch, int query) {
    if (query >= p.queries) return Range::none();
    const Range seen = p.key_ranges ? reach(p, query).within(given_range(p, batch, query)) : reach(p, query);
    return seen.is_empty() ? Range::none() : seen;
}

// A block's own rows. Those of a unit's queries go through its heads first.
struct Tile {
    int batch, first_head, kv_head, fold, number, top, split;

    // Within a section, the tiles that a causal mask leaves the most work come first.
    DEVICE Tile(const Params& p, u32 index, bool owns_keys) {
        const u32 item = index / p.splits, first_unit = item / (p.section * p.tiles) * p.section;
        const u32 within = item - first_unit * p.tiles, width = least<u32>(p.section, p.batch * p.units - first_unit);
        const u32 unit = first_unit + within % width;
        fold = p.heads / p.units;
        batch = unit / p.units, first_head = unit % p.units * fold, kv_head = first_head / (p.heads / p.kv_heads);
        number = owns_keys ? within / width : p.tiles - 1 - within / width;
        top = number * p.tile_rows, split = index % p.splits;
    }

    DEVICE Query query(int row) const { return {batch, first_head + row % fold, row / fold}; }

    // The queries that may see some of the tile's keys.
    DEVICE Range readers(const Params& p) const {
        return p.key_ranges ? p.readers[(i64)batch * p.tiles + number] : reached_from(p, {top, top + p.tile_rows});
    }

    // This split's part of `all`, in whole steps.
    DEVICE Range share(const Params& p, Range all, int step) const {
        if (all.is_empty()) return {0, 0};
        const int len = ((all.end - all.first - 1) / (step * p.splits) + 1) * step;
        return {least(all.first + split * len, all.end), least(all.first + (split + 1) * len, all.end)};
    }
};

// A product of a query and a key goes through squashed(), if there is a cap. Times score_factor() it is then a score.
DEVICE f32 score_factor(const Params& p) { return (p.softcap > 0 ? p.softcap : p.scale) * LOG2_E; }

DEVICE f32 squashed(const Params& p, f32 product) {
    const f32 x = product * (p.scale * fast_reciprocal(p.softcap));
    // Near 0 the quotient has an absolute error, which a large cap would magnify.
    return fabsf(x) < 0.03f ? x - x * x * (x * (1.0f / 3)) : 1 - 2 * fast_reciprocal(1 + fast_exp2(x * (2 * LOG2_E)));
}

// What weights are taken relative to, given a score that may be −∞.
DEVICE f32 base_of(f32 top) { return top == -INFINITE ? 0 : top; }

DEVICE f32 sink_of(const Params& p, int head) {
    if (!p.sinks) return -INFINITE;
    return LOG2_E * (p.sinks_are_f32 ? read((const f32*)p.sinks + head) : read((const T*)p.sinks + head));
}

// The factor for a query's sums, whose weights are relative to `top`. One thread for each query `writes` its `lse`.
DEVICE f32 normalize(const Params& p, Query query, f32 top, f32 total, bool writes) {
    const f32 sink = sink_of(p, query.head), base = base_of(fmaxf(top, sink)), decay = fast_exp2(top - base);
    const f32 whole = total * decay + fast_exp2(sink - base);
    if (writes && p.lse) p.lse[query.number(p, p.queries)] = whole == 0 ? -INFINITE : base / LOG2_E + fast_log(whole);
    return whole == 0 ? 0 : decay * fast_reciprocal(whole);
}
