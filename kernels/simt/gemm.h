// What the dense products share.
//
// Host defines: C_T, T.

#pragma once

#include "prelude.h"

template <class E> struct Matrix {
    E* data;
    i64 row_stride, column_stride;
    DEVICE E* at(i64 row, i64 column) const { return data + row * row_stride + column * column_stride; }
};

struct Params {
    Matrix<const T> a, b_transposed;
    Matrix<C_T> c;
    const f32* device_alpha;
    i64 m, n, k;
    f32 alpha, beta;
};

DEVICE f32 alpha_of(const Params& p) { return p.device_alpha ? *p.device_alpha : p.alpha; }
