// What the grouped products share. With OUTER, the groups' rows lie along K, and each group has a matrix of `c`.
// Otherwise they lie along M, each has a matrix of `b`, and the rows after the last are one more group, with no terms.
//
// Host defines: C_T, OUTER, T.

#pragma once

#include "group_ends.h"

// One matrix, or one for each group.
template <class E> struct Stack {
    E* data;
    // The rows to take, if it is not null.
    const i32* rows;
    i64 group_stride, row_stride, column_stride;
    u32 height, width;

    DEVICE E* row(int group, u32 index) const { return data + group * group_stride + index * row_stride; }
};

struct Params {
    Stack<const T> a, b, bias;
    Stack<C_T> c;
    const i32* ends;
    Fault* fault;
    int groups, rows, m, n, k;
};

// A group's part of the work: rows of `c`, and terms of the sums.
struct Group {
    int index, top, bottom, first_k, end_k;
};

// Calls visit(Group) for each in turn, until that returns true.
template <class Visit> DEVICE void for_each_group(const Params& p, Visit visit) {
    UNROLL_BY(1) for (int index = 0, start = 0; index < p.groups + !OUTER; index++) {
        const int given = index < p.groups ? least(p.ends[index], p.rows) : p.rows, end = given < start ? start : given;
        if (visit(OUTER ? Group{index, 0, p.m, start, end} : Group{index, start, end, 0, index < p.groups ? p.k : 0}))
            return;
        start = end;
    }
}
