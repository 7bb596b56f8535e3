#pragma once

#include "prelude.h"

// A tensor of batch, head, position and a dense last dimension.
template <class E> struct Heads {
    E* data;
    i64 batch_stride, head_stride, stride;

    DEVICE E* row(i64 batch, i64 head, i64 position) const {
        return data + batch * batch_stride + head * head_stride + position * stride;
    }
};
