// The parts of a LAMB step, which needs a tensor's norms before it can change any element.
//
// Host defines: AHEAD, CHUNK.

#pragma once

#include "optimizer.h"

DEVICE f32 update_of(const Params& p, const Step& step, f32 param, f32 m, f32 v) {
    return direction(p, step, m, v) + p.weight_decay * param;
}

// Stores a chunk's moments and calls keep(piece, u). Every thread gets the chunk's sums of param² and u².
template <class Keep>
DEVICE void advance_moments(const Params& p, const Step& step, Tensor tensor, Reducer<THREADS>& reducer,
                            f32 (&squares)[2], Keep keep) {
    squares[0] = squares[1] = 0;
    update_moments(p, step, tensor,
                   [&](auto piece, const State& old, const f32(&new_m)[VEC], const f32(&new_v)[VEC]) {
                       auto param = old.param, m = store_state(p, step, tensor, piece, FIRST_MOMENT, new_m);
                       auto v = store_state(p, step, tensor, piece, SECOND_MOMENT, new_v);
                       f32 u[VEC];
                       UNROLL for (int i = 0; i < VEC; i++) {
                           u[i] = piece.has(i) ? update_of(p, step, param[i], m[i], v[i]) : 0;
                           squares[0] += param[i] * param[i];
                           squares[1] += u[i] * u[i];
                       }
                       keep(piece, u);
                   });
    reducer.sum(squares);
}

DEVICE i64 chunks_of(const Entry& tensor) { return (tensor.count + CHUNK - 1) / CHUNK; }

DEVICE f32 trust_ratio(const Params& p, const f32 (&squares)[2]) {
    f32 ratio = sqrtf(squares[0]) / sqrtf(squares[1]);
    ratio = ratio < p.min_trust ? p.min_trust : ratio > p.max_trust ? p.max_trust : ratio;
    return !p.adapts || squares[0] == 0 || squares[1] == 0 ? 1 : ratio;
}

// Moves a chunk's parameters by `size` times u, which it forms again from the stored moments.
DEVICE void update_from_moments(const Params& p, const Step& step, Tensor tensor, f32 size) {
    auto load = [&](auto piece) { return load_state(tensor.entry, piece); };
    each_piece<AHEAD>(tensor.entry, tensor.chunk, load, [&](auto piece, const State& state) {
        f32 param[VEC];
        UNROLL for (int i = 0; i < VEC; i++)
            param[i] = state.param[i] - size * update_of(p, step, state.param[i], state.m[i], state.v[i]);
        store_state(p, step, tensor, piece, PARAM, param);
    });
}
