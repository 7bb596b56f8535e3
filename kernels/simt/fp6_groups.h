// What the grouped FP6 products share. Each group is an FP6 product of its own, whose rows are cut into pieces. The host
// launches blocks for the most pieces that there can be, and each finds its own, so no other group's weights are read.
// Guaranteed by choose: TILE_ROWS divides N.
//
// Host defines: BLOCK_SCALES, LANE_GROUPS.

#pragma once

#include "fp6_gemm.h"
#include "group_ends.h"

namespace grouped {

struct Params {
    // Its m is the height of x, and its n that of one group's weight.
    ::Params first;
    const i32* ends;
    Fault* fault;
    const i32* x_rows;  // Or null.
    int groups, rows;
};

// Of a value in each of 32 lanes: what those before this one make together, and what all do.
struct Scan {
    int before = 0, all;

    template <class Join> DEVICE Scan(int value, Join join) : all(value) {
        UNROLL for (int step = 1; step < LANES; step *= 2) {
            const int other = __float_as_uint(shuffle_xor(__uint_as_float(all), step));
            if (threadIdx.x & step) before = join(before, other);
            all = join(all, other);
        }
    }
};

// The rows after the last group are one more.
struct Group {
    int index, top, rows;
    // Which of its pieces is the block's.
    int piece;
};

// That of the `piece`-th, with no rows if there are fewer. Every block waits for this before it loads a weight, so
// each lane walks only LANE_GROUPS.
template <int HEIGHT> DEVICE Group find_group(const Params& p, int piece) {
    const auto greater = [](int a, int b) { return a < b ? b : a; };
    const auto plus = [](int a, int b) { return a + b; };
    const auto walk = [&](int top, auto visit) {
        // Up to 512 groups, the ends stay in registers from one walk to the next.
        UNROLL_BY(17) for (int turn = 0; turn < LANE_GROUPS; turn++) {
            const int index = threadIdx.x % LANES * LANE_GROUPS + turn;
            const int bottom = greater(top, index < p.groups ? least(p.ends[index], p.rows) : p.rows);
            visit(index, top, bottom - top, (u32)(bottom - top + HEIGHT - 1) / HEIGHT);
            top = bottom;
        }
        return top;
    };
    const int top = Scan(walk(0, [](int, int, int, int) {}), greater).before;
    int count = 0;
    walk(top, [&](int, int, int, int pieces) { count += pieces; });
    piece -= Scan(count, plus).before;
    Group own = {};
    walk(top, [&](int index, int top, int rows, int pieces) {
        if (piece >= 0 && piece < pieces) own = {index, top, rows, piece};
        piece -= pieces;
    });
    return {Scan(own.index, plus).all, Scan(own.top, plus).all, Scan(own.rows, plus).all, Scan(own.piece, plus).all};
}

// A block's output tile in its group's product.
struct Piece {
    const Params& whole;
    // Its x is still that of all groups.
    ::Params product;
    const u32* group_ranges;
    int top, tokens;
    i64 first_token, first_row;

    // The row of x for one of the piece's tokens, or -1 for zeros.
    DEVICE int source(int token) const {
        if (token >= tokens) return -1;
        const int row = top + first_token + token, listed = whole.x_rows ? whole.x_rows[row] : row;
        return (u32)listed < whole.first.m ? listed : -1;
    }

    // The product with that token in every row of x.
    DEVICE ::Params for_token(int token) const {
        const int row = source(token);
        ::Params own = product;
        own.x = {product.x[row < 0 ? 0 : row], 0};
        own.k = row < 0 ? 0 : product.k;
        return own;
    }
};

// Calls multiply(Piece) if the block has HEIGHT tokens by WIDTH channels of some group.
template <int HEIGHT, int WIDTH, class Multiply> DEVICE void with_own_piece(const Params& p, Multiply multiply) {
    ::Params own = p.first;
    const u32 across = (own.n + WIDTH - 1) / WIDTH;
    const Group group = find_group<HEIGHT>(p, blockIdx.x / across);
    if (group.rows == 0) return;
    const int first_token = group.piece * HEIGHT, first_row = blockIdx.x % across * WIDTH;
    const int tokens = least(HEIGHT, group.rows - first_token);
    own.y.data = own.y[group.top], own.m = group.rows;
    if (group.index == p.groups) {
        for (int i = threadIdx.x; i < tokens * WIDTH; i += blockDim.x)
            if (first_row + i % WIDTH < own.n) write(own.y[first_token + i / WIDTH] + first_row + i % WIDTH, 0.0f);
        return;
    }
    const i64 words = own.n / TILE_ROWS * ((own.k + TILE_COLUMNS - 1) / TILE_COLUMNS) * TILE_WORDS;
    const i64 rows_above = group.index * own.n;
    const u32* const ranges = own.weight + p.groups * words + rows_above;
    own.weight += group.index * words;
    if (!BLOCK_SCALES) own.scales += rows_above;
    if (own.bias) own.bias += rows_above;
    multiply(Piece{p, own, ranges, group.top, tokens, first_token, first_row});
}

}  // namespace grouped
