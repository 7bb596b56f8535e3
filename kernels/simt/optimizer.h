// What Adam-like optimizers share: the table, the moments and rounding.
// Parameters and moments are of STATE_T, f32 or bf16.
//
// Host defines: AHEAD, CAPACITY, HAS_MAX_V, HAS_TENSOR_STEPS, STATE_T, STOCHASTIC, SYNCS_COPIES.

#pragma once

#include "optimizer_step.h"
#include "tensor_list.h"

struct Entry {
    STATE_T *param, *m, *v, *max_v;
    const void* grad;
    void* copy;
    i64 count;
    u32 first_chunk;
    u8 grad_type, copy_type, is_aligned;
};

struct Params {
    // That of the call's count, and then one for each tensor if they have counts of their own.
    const Step* steps;
    f32 *partials, *ratios;
    // On shards, LAMB is two calls. The first writes each tensor's sums of squares, and the second reads them.
    f32* shard_squares;
    const f32* whole_squares;
    f32 beta1, beta2, grad_share, square_share;
    f32 eps_inside, eps_outside, weight_decay, min_trust, max_trust;
    u32 adapts, first_tensor, tensors;
    Entry table[CAPACITY];
};

DEVICE bool is_skipped(const Params& p) { return p.steps->skip; }

// The tensor that a block works on.
struct Tensor {
    const Entry& entry;
    int position;
    u32 chunk;

    static DEVICE Tensor of(const Params& p, u32 chunk) {
        int position = tensor_of(p.table, p.tensors, chunk);
        return {p.table[position], position, chunk};
    }

    DEVICE Step step(const Params& p) const { return p.steps[HAS_TENSOR_STEPS ? 1 + p.first_tensor + position : 0]; }
};

struct State {
    Vec<STATE_T, VEC> param, m, v, max_v;
};

template <class P> DEVICE State load_state(const Entry& entry, P piece) {
    State state = {piece.load(entry.param), piece.load(entry.m), piece.load(entry.v)};
    if (HAS_MAX_V) state.max_v = piece.load(entry.max_v);
    return state;
}

// In the order of their noise.
enum Role { PARAM, FIRST_MOMENT, SECOND_MOMENT, MAX_SECOND_MOMENT };

// Stores values of the state, and returns them as stored.
template <class P>
DEVICE Vec<STATE_T, VEC> store_state(const Params& p, const Step& step, Tensor tensor, P piece, Role role,
                                     const f32 (&values)[VEC]) {
    f32 kept[VEC];
    UNROLL for (int i = 0; i < VEC; i++) {
        kept[i] = values[i];
        if (!STOCHASTIC) continue;
        u32 noise = mix(extend_key(step.noise_key, p.first_tensor + tensor.position) +
                        ((u32)piece.index + i) * GOLDEN);
        if (role >= SECOND_MOMENT) noise = mix(noise + GOLDEN);
        noise = role % 2 ? noise >> 16 : noise & 0xffff;
        if (is_finite(kept[i])) kept[i] = __uint_as_float((__float_as_uint(kept[i]) + noise) & 0xffff0000u);
    }
    const Entry& entry = tensor.entry;
    auto stored = Vec<STATE_T, VEC>::round(kept);
    piece.store(role == PARAM           ? entry.param
                : role == FIRST_MOMENT  ? entry.m
                : role == SECOND_MOMENT ? entry.v
                                        : entry.max_v,
                stored);
    if (role == PARAM && same_type<STATE_T, f32>) {
        if (entry.copy_type == CODE_F16) piece.store((f16*)entry.copy, values);
        if (entry.copy_type == CODE_BF16) piece.store((bf16*)entry.copy, values);
    }
    return stored;
}

// Takes over the elements of a copy that are no longer the rounded master weight. They are stored at once, so that
// LAMB's second pass need not read the copy again.
template <class T, class P>
DEVICE void follow_copy(const Entry& entry, P piece, Vec<STATE_T, VEC>& master, const Vec<T, VEC>& copy) {
    f32 values[VEC];
    widen(values, master);
    const auto rounded = Vec<T, VEC>::round(values);
    if (rounded.w[0] == copy.w[0] && rounded.w[1] == copy.w[1]) return;
    UNROLL for (int i = 0; i < VEC; i++)
        if (rounded[i] != copy[i]) values[i] = copy[i];
    master = Vec<STATE_T, VEC>::round(values);
    piece.store(entry.param, master);
}

// Forms the new moments of one chunk, and calls use(piece, old state, m, v).
template <class Use> DEVICE void update_moments(const Params& p, const Step& step, Tensor tensor, Use use) {
    with_type(tensor.entry.grad, tensor.entry.grad_type, [&](auto grads) {
        struct Loaded {
            State state;
            decltype(Piece<true>{}.load(grads)) grad;
            // Or f16's bits.
            Vec<bf16, VEC> copy;
        };
        const u8 synced_type = SYNCS_COPIES ? tensor.entry.copy_type : CODE_F32;
        auto load = [&](auto piece) {
            Loaded old = {load_state(tensor.entry, piece), piece.load(grads)};
            if (synced_type != CODE_F32) old.copy = piece.load((const bf16*)tensor.entry.copy);
            return old;
        };
        each_piece<AHEAD>(tensor.entry, tensor.chunk, load, [&](auto piece, Loaded old) {
            if (synced_type == CODE_BF16) follow_copy(tensor.entry, piece, old.state.param, old.copy);
            if (synced_type == CODE_F16)
                follow_copy(tensor.entry, piece, old.state.param, Vec<f16, VEC>{{old.copy.w[0], old.copy.w[1]}});
            f32 m[VEC], v[VEC];
            UNROLL for (int i = 0; i < VEC; i++) {
                f32 g = old.grad[i] * step.grad_factor;
                m[i] = p.beta1 * old.state.m[i] + p.grad_share * g;
                v[i] = p.beta2 * old.state.v[i] + p.square_share * g * g;
            }
            use(piece, old.state, m, v);
        });
    });
}

// Adam's direction, without the weight decay.
DEVICE f32 direction(const Params& p, const Step& step, f32 m, f32 v) {
    f32 denominator = fast_sqrt(v * step.v_factor + p.eps_inside) + p.eps_outside;
    return denominator == 0 ? 0 : fast_divide(m * step.m_factor, denominator);
}
